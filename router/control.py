"""Pauses a whole fleet, and rolls new weights through it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

import msgspec

from baton.router.affinity import SeenPrefixes
from baton.router.calls import error_in
from baton.router.fleet import Fleet
from baton.router.worker import Worker, WorkerError
from baton.shared.http import request_log
from baton.shared.http.control_api import PAUSE, RESET, RESUME, STAGED, Update, Weights
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.gate import POLL_SECONDS, Gate, PauseMode, to_its_end

log = logging.getLogger(__name__)

T = TypeVar("T")
_TRIES = 3  # how often a worker's switch is tried, if the worker keeps dying meanwhile


class FleetControl:
    def __init__(self, fleet: Fleet, admin_key: str | None) -> None:
        self._key = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        self.gate = Gate(self._abort)
        self._fleet = fleet
        self._running: dict[asyncio.Timeout, ApiError | None] = {}  # with why each was aborted
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def passage(self) -> AsyncIterator[None]:
        """Holds a request back while the fleet is paused, and lets an abort interrupt it later."""
        async with self.gate.passage():
            interrupter = asyncio.timeout(None)
            try:
                async with interrupter:
                    self._running[interrupter] = None
                    yield
            except TimeoutError as error:
                raise self._running[interrupter] or error from None
            finally:
                del self._running[interrupter]

    async def update_weights(self, path: str, abort: bool) -> str:
        return await to_its_end(self._update(path, abort))

    async def reset_prefix_cache(self, disk: bool) -> None:
        await self._tell_all(f"{RESET}?reset_external={disk}")
        for worker in self._fleet.workers:
            worker.seen = SeenPrefixes()

    async def pause(self, mode: PauseMode) -> None:
        await to_its_end(self._pause(mode))

    async def resume(self) -> None:
        try:
            await self._tell_all(RESUME)
        finally:
            self.gate.set_paused(None)

    async def _pause(self, mode: PauseMode) -> None:
        """Only the mode "keep" pauses the workers too. The router carries out the others alone."""
        if mode == "keep":
            async with self._lock:  # It would freeze the requests that an update is waiting for.
                self.gate.set_paused(mode)
                return await self._tell_all(f"{PAUSE}?mode=keep&clear_cache=false")
        was_frozen = self.gate.paused == "keep"
        self.gate.set_paused(mode)
        if was_frozen:
            await self._tell_all(RESUME)
        await self.gate.settled()

    def _abort(self, error: ApiError) -> None:
        for interrupter in self._running:
            if not interrupter.expired():
                self._running[interrupter] = error
                interrupter.reschedule(0)

    async def _update(self, path: str, abort: bool) -> str:
        async with self._lock:
            self.gate.check_not_frozen()
            try:
                weights = await self._stage_everywhere(path)
                async with self.gate.closed(abort) if abort else contextlib.nullcontext():
                    await self._roll(path, weights)
            except ApiError as error:
                log.warning("The update of the weights failed. %r", str(error))
                with contextlib.suppress(ApiError):
                    await self._tell_all(STAGED, "DELETE")
                raise
            decoders = (each for each in self._answering() if each.role == "decode")
            return next((each.status.fingerprint for each in decoders), "")

    async def _stage_everywhere(self, path: str) -> Weights:
        """A worker that is down would come back with the old weights, so all must answer."""
        await self._until_up(lambda: self._fleet.workers)
        if foreign := [each.id for each in self._fleet.workers if not each.is_baton]:
            raise ApiError(f"{foreign[0]} is not a Baton worker, so it cannot follow.", status=409)
        if not (workers := self._answering()):
            raise ApiError("The fleet has no worker.", status=503)
        staged = set(await _all(self._stage(each, path) for each in workers))
        if len(staged) > 1:
            raise ApiError("The workers find different weights there.", "model_path", status=409)
        return staged.pop()

    async def _roll(self, path: str, weights: Weights) -> None:
        """Switches one worker at a time, prefill first, and also those that join meanwhile."""
        done: list[str] = []
        while left := [each for each in self._fleet.workers if each.id not in done]:
            name = min(left, key=lambda each: each.role == "decode").id
            entries = [each for each in left if each.id == name]  # It may be listed in both roles.
            try:
                for each in entries:
                    each.updating = True
                await self._switch(entries, path, weights)
            except ApiError as error:
                changed = ", ".join(done) or "none"
                message = f"{error} The workers that have the new weights are: {changed}."
                raise ApiError(message, status=502) from None
            finally:
                for each in entries:
                    each.updating = False
            done.append(name)

    async def _switch(self, entries: list[Worker], path: str, weights: Weights) -> None:
        worker = entries[0]
        for turn in range(1, _TRIES + 1):
            await self._fleet.probe(worker)
            await self._until_up(lambda: [] if worker.removed else [worker])
            if worker.removed or worker.refused:
                return
            try:
                if turn > 1 and await self._stage(worker, path) != weights:
                    raise ApiError(f"{worker.id} finds other weights there by now.", status=409)
                while any(each.requests for each in entries):
                    await asyncio.sleep(POLL_SECONDS)
                await self._call(worker, "PUT", STAGED, weights)
            except ApiError as error:
                if turn == _TRIES or error.status not in (404, 503):  # restarted, or down
                    raise
            else:
                await _all(map(self._fleet.probe, entries))
                return

    async def _until_up(self, workers: Callable[[], Iterable[Worker]]) -> None:
        deadline = time.monotonic() + self._fleet.options.worker_wait
        while down := [each for each in workers() if not (each.healthy or each.refused)]:
            if time.monotonic() >= deadline:
                message = f"{down[0].id} is down: {down[0].problem.rstrip('.')}."
                raise ApiError(f"{message} Remove it, or wait until it is back.", status=503)
            await asyncio.sleep(10 * POLL_SECONDS)

    def _answering(self) -> list[Worker]:
        """Returns the healthy Baton workers. One listed in both roles appears once, as decode."""
        listed = sorted(self._fleet.workers, key=lambda each: each.role == "decode")
        return list({each.id: each for each in listed if each.healthy and each.is_baton}.values())

    async def _stage(self, worker: Worker, path: str) -> Weights:
        reply = await self._call(worker, "POST", STAGED, Update(path))
        try:
            return msgspec.json.decode(reply, type=Weights)
        except msgspec.DecodeError:
            raise ApiError(f"{worker.id} sent a reply that cannot be read.", status=502) from None

    async def _tell_all(self, path: str, method: str = "POST") -> None:
        await _all(self._call(each, method, path) for each in self._answering())

    async def _call(self, worker: Worker, method: str, path: str, body: object = None) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json"} | request_log.header() | self._key
        try:
            async with (
                worker.call(),
                self._fleet.session.request(
                    method, worker.url + path, data=data, headers=headers, allow_redirects=False
                ) as reply,
            ):
                if reply.status in (200, 204):
                    return await reply.read()
                error = await error_in(reply) or ApiError(f"Status {reply.status}.", status=502)
        except WorkerError as failure:
            raise ApiError(str(failure), status=503) from None
        status = 502 if error.status in (401, 403) else error.status  # The caller's key was right.
        raise ApiError(f"{worker.id}: {error}", error.param, status)


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Lets every call finish, and then raises the first error."""
    results: list[T] = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
