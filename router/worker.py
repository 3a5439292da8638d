"""One worker, as the router knows it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp

from baton.router.affinity import SeenPrefixes
from baton.router.penalty import Penalty
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.routed import Status

Role = Literal["prefill", "decode"]
UNHEARD = "it has not answered yet"


class WorkerError(Exception):
    """A worker could not serve a request, but another one may."""

    def __init__(self, worker: "Worker", what: str) -> None:
        super().__init__(f"The {worker.role} worker at {worker.url} {what.rstrip('.')}.")
        self.worker = worker


class WorkerDownError(WorkerError):
    """The worker failed while it had the request, so the request may be the cause."""


class WorkerBusyError(WorkerError):
    """The worker has no room for the request."""


class WorkerChangedError(WorkerError):
    """The worker no longer has the fingerprint that the request was planned under."""


class WorkerFaultError(WorkerError):
    """The worker answered with an error of its own. The client gets `answer` if no other worker
    does better."""

    def __init__(self, worker: "Worker", what: str, answer: ApiError) -> None:
        super().__init__(worker, what)
        self.answer = answer


class HandoffError(WorkerError):
    """A prefill worker did not lend a prompt, although it still answers."""


class PromptDeclinedError(HandoffError):
    """A sound prefill worker cannot take this prompt, for instance because of its length."""


@dataclass(eq=False)
class Worker:
    url: str
    role: Role
    healthy: bool = False  # whether it has passed its last health check
    problem: str = UNHEARD
    status: Status = field(default_factory=Status)
    refused: bool = False  # for its fingerprint
    accepted: Status | None = None  # its last status that was not refused
    penalty: Penalty = field(default_factory=Penalty)
    fault: str = ""  # how it failed the last generation, if that was with an error of its own
    drained: bool = False  # by the operator
    updating: bool = False  # It gets no new requests, because its weights are about to change.
    unlisted: bool = False  # It has left the addresses of the name under which it was found.
    removed: bool = False
    listens: bool = False  # whether its present process has taken a health check's connection
    has_answered: bool = False  # whether that process has answered one, even with an error
    requests: int = 0
    last_chosen: int = 0
    seen: SeenPrefixes = field(default_factory=SeenPrefixes)
    suspected: asyncio.Event = field(default_factory=asyncio.Event)  # Set it to probe at once.
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _calls: set[asyncio.Timeout] = field(default_factory=set)

    @property
    def id(self) -> str:
        return self.url.partition("://")[2]

    @property
    def is_baton(self) -> bool:
        """False for any other OpenAI server, which knows neither tasks nor hand-offs."""
        return bool(self.status.instance)

    @property
    def draining(self) -> bool:
        return self.drained or self.unlisted or self.status.draining

    @property
    def set_aside(self) -> bool:
        """Whether it gets no prompts for now, because a hand-off has failed."""
        return self.role == "prefill" and self.penalty.in_force

    @property
    def available(self) -> bool:
        return self.healthy and not self.draining and not self.set_aside

    @property
    def has_room(self) -> bool:
        """A prefill worker on probation gets one request at a time."""
        return not (self.penalty.cause and self.role == "prefill" and self.requests)

    def state(self, router_refuses: bool = False) -> str:
        """Returns a word or two for the live page."""
        if not self.healthy:
            is_loading = self.listens and not self.has_answered
            return "loading" if is_loading else "refused" if self.refused else "down"
        if self.status.paused:
            return "paused"
        if self.status.draining:
            return "shutting down"
        if self.updating:
            return "updating"
        if self.draining or router_refuses:
            return "draining" if self.requests else "drained"
        return "set aside" if self.set_aside else "failing" if self.fault else "healthy"

    def describe(self) -> dict[str, Any]:
        names = "id", "url", "role", "draining", "requests", "refused"
        described = {name: getattr(self, name) for name in names} | {
            "healthy": self.healthy and not self.set_aside,
            "problem": (self.penalty.cause or self.fault or None) if self.healthy else self.problem,
            "fingerprint": self.status.fingerprint or None,
            "fingerprint_parts": self.status.parts,
        }
        return described | ({"pid": self.status.pid} if self.status.pid else {})

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Counts a request until the block ends."""
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    def claim_for(self, task: "asyncio.Task[None]") -> None:
        """Counts a request from now, even before `task` has begun, until `task` ends."""
        claim = contextlib.ExitStack()
        claim.enter_context(self.claim())
        task.add_done_callback(lambda _: claim.close())

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        """Wraps any wait for this worker. A request may take long, so the wait has no deadline of
        its own. It ends when the worker fails a health check or is removed."""
        if self.removed or not self.healthy:
            raise WorkerError(self, "is gone")
        try:
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                try:
                    yield
                finally:
                    self._calls.discard(call)
        except (aiohttp.ClientError, TimeoutError) as error:
            self.suspected.set()
            if self.removed:
                raise WorkerError(self, "is gone") from error
            if isinstance(error, aiohttp.ClientConnectorError):
                raise WorkerError(self, f"cannot be reached: {error.strerror}") from error
            cause = "its connection broke" if self.healthy else self.problem
            raise WorkerDownError(self, f"failed: {cause}") from error

    def mark_down(self, problem: str, refused: bool = False) -> None:
        self.healthy, self.problem, self.refused = False, problem, refused
        self.interrupt()

    def interrupt(self) -> None:
        """Ends every wait for this worker, so that its requests move elsewhere."""
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)
