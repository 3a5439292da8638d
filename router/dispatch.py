"""Takes one generation request through the fleet.

A decode worker plans the request into a task. Prefill and decode then work on that task at once.
If either fails, other workers of the same fingerprint get the same task, and the tokens that the
client has had.
"""

import contextlib

import msgspec
from aiohttp import web

from baton.router.calls import call, raise_refusal, read_msgpack, restarted
from baton.router.fleet import Fleet
from baton.router.leases import hold_leases
from baton.router.relay import Relay
from baton.router.retries import Retries
from baton.router.worker import (
    Worker,
    WorkerChangedError,
    WorkerDownError,
    WorkerError,
    WorkerFaultError,
)
from baton.shared.dialects.dialect import Dialect
from baton.shared.http import request_log
from baton.shared.protocol import routed
from baton.shared.protocol.body import parse_body_in_steps
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, Ticket
from baton.shared.protocol.pacing import paced
from baton.shared.protocol.task import Task


class Dispatch:
    def __init__(
        self, fleet: Fleet, retries: Retries, relay: Relay, dialect: Dialect, body: bytes
    ) -> None:
        self._fleet = fleet
        self._session = fleet.session
        self._threshold = fleet.options.split_threshold
        self._retries = retries
        self._relay = relay
        self._dialect = dialect
        self._body = body
        self._task: Task | None = None  # once a worker has planned it

    async def run(
        self, passage: contextlib.AbstractAsyncContextManager[None]
    ) -> web.StreamResponse:
        try:
            with self._relay.stream.kept_alive():
                async with passage:
                    await self._retries.run(self._attempt)
        except ApiError as error:
            if not self._relay.begun:
                raise
            request_log.record().note_error(error.status, error.param)
            return await self._relay.finish(self._relay.stream.failure(error))
        finally:
            self._relay.note_in_log()
        return await self._relay.finish()

    async def _attempt(self, decoder: Worker) -> None:
        if self._relay.begun and not (self._task and decoder.is_baton):
            message = "The worker failed. Only a Baton worker's stream can be resumed."
            raise ApiError(message, status=502)
        had = self._relay.tokens
        self._relay.entry.note_attempt(decoder)
        try:
            await (self._generate if decoder.is_baton else self._pass_on)(decoder)
            decoder.fault = ""
        except WorkerError as error:
            self._relay.entry.note_failure(error, decoder)
            if isinstance(error, WorkerFaultError) and error.worker is decoder:
                decoder.fault = "it answered its last request with an error of its own"
            # A request that was only turned away may still be planned anew, by any worker.
            lost = error.worker is decoder and isinstance(error, WorkerDownError)
            if self._task and (lost or decoder.removed or self._relay.begun):
                self._retries.fingerprint = self._task.fingerprint
            if self._retries.fingerprint is None:
                self._relay.stream.task = None  # A keep-alive would bind the client to this task.
                if isinstance(error, WorkerChangedError) and error.worker is decoder:
                    self._task = None
            if self._relay.tokens > had:
                self._retries.note_progress()
            raise

    async def _generate(self, decoder: Worker) -> None:
        task, uncached = await self._prepare(decoder)
        relay = self._relay
        relay.stream.task = task
        worth_handing_off = [
            count >= self._threshold and not task.sampling.wants_experts_of(len(prompt.tokens))
            for count, prompt in zip(uncached, task.prompts, strict=False)
        ]
        splits = any(worth_handing_off) and decoder.status.consumes
        prefiller = self._retries.prefiller(task.fingerprint) if splits else None
        relay.entry.note_prefiller(prefiller)
        request_log.record().facts |= {
            "prompt_tokens": sum(len(prompt.tokens) for prompt in task.prompts),
            "decode": decoder.id,
            "prefill": (prefiller or decoder).id,
        }
        leases: contextlib.AbstractAsyncContextManager[list[Ticket | None]] = (
            hold_leases(self._fleet, prefiller, task, worth_handing_off)
            if prefiller
            else contextlib.nullcontext([])
        )
        async with leases as tickets:
            cached = relay.cached_tokens if relay.sent else None
            assignment = msgspec.msgpack.encode(
                routed.Assignment(task, tickets, relay.sent, cached)
            )
            path = routed.GENERATE + self._dialect.route
            async with call(self._session, decoder, path, assignment, routed.MSGPACK) as reply:
                await raise_refusal(reply)
                if prefiller:
                    failure = reply.headers.get(routed.TRANSFER_FAILURE)
                    self._retries.note_transfer(prefiller, failure)
                await relay.forward(reply)

    async def _prepare(self, decoder: Worker) -> tuple[Task, list[int]]:
        """The task, and how many tokens of each of its prompts `decoder` has not cached."""
        if self._task and self._task.fingerprint == decoder.status.fingerprint:
            task = msgspec.msgpack.encode(self._task)
            async with call(self._session, decoder, routed.LOOKUP, task, routed.MSGPACK) as reply:
                return self._task, await read_msgpack(decoder, reply, list[int])
        path = routed.PREPARE + self._dialect.route
        async with call(self._session, decoder, path, self._body) as reply:
            prepared = await read_msgpack(decoder, reply, routed.Prepared)
        changed = prepared.task.fingerprint != decoder.status.fingerprint
        if changed and self._fleet.options.require_same_fingerprint:
            raise restarted(decoder)
        self._task = prepared.task
        return prepared.task, prepared.uncached_tokens

    async def _pass_on(self, server: Worker) -> None:
        """Another kind of OpenAI server gets the client's request, and answers it alone."""
        self._task = None  # Its stream cannot be resumed.
        body = await paced(parse_body_in_steps(self._body))
        body.pop(FIELD, None)  # With it, a client could make the server connect anywhere.
        request_log.record().facts |= {"decode": server.id, "prefill": server.id}
        data = msgspec.json.encode(body)
        async with call(self._session, server, self._dialect.route, data) as reply:
            await raise_refusal(reply)
            await self._relay.forward(reply)
