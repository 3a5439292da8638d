"""The router's record of recent requests, for the live page. It holds no prompt and no answer.

Only the router sees all of a request: its wait for a worker, and every worker that it was on.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.router.worker import Worker, WorkerDownError, WorkerError, WorkerFaultError
from baton.shared.http import request_log
from baton.shared.http.replies import ClientGoneError
from baton.shared.protocol.activity import Times, TokenGaps
from baton.shared.protocol.errors import ApiError

KEPT = 2000  # ended requests
SHOWN_UNDER_WAY = 500  # Listing thousands every second would hold up the streams.
KEPT_ATTEMPTS = 8

State = Literal["waiting", "running", "finished", "failed", "abandoned"]


class Attempt(Struct):
    """A request's time on one decode worker."""

    after: float  # seconds since the request arrived
    decode: str
    prefill: str | None = None
    failure: str | None = None


class Row(Struct, frozen=True):
    """A request as the page gets it. What is not known, or not yet, is None."""

    number: int  # Unlike the id, which the client may choose, this is the request's alone.
    id: str
    route: str
    arrival: float  # on the router's monotonic clock
    seconds: float
    state: State
    status: int  # of its error, even one that ended a stream, or else 200
    moves: int
    attempts: list[Attempt]
    first_token: float | None
    token_gap: float | None
    phases: dict[str, float] | None  # They add up to `seconds`.
    prompt_tokens: int | None
    output_tokens: int | None


class Entry:
    """Collects what happens to one request."""

    def __init__(self, number: int, route: str) -> None:
        self.state: State = "waiting"
        self.status = 200
        self._number, self._id, self._route = number, request_log.current(), route
        self._arrival = time.monotonic()
        self._attempts: list[Attempt] = []
        self._moves = 0
        self._times: Times | None = None
        self._first_token: float | None = None
        self._tokens = 0  # of a stream
        self._gaps = TokenGaps()

    def note_attempt(self, decoder: Worker) -> None:
        self.state = "running"
        self._attempts.append(Attempt(time.monotonic() - self._arrival, decoder.id))
        del self._attempts[:-KEPT_ATTEMPTS]

    def note_prefiller(self, prefiller: Worker | None) -> None:
        self._attempts[-1].prefill = prefiller.id if prefiller else None

    def note_failure(self, error: WorkerError, decoder: Worker) -> None:
        """The attempt has failed. The request counts as moved if it has lost its decode worker."""
        failure = str(error)
        if isinstance(error, WorkerFaultError):  # Its message may quote the prompt.
            failure = f"The worker at {error.worker.url} answered with an error."
        self.state, self._attempts[-1].failure = "waiting", failure
        lost = isinstance(error, WorkerDownError) or decoder.removed
        self._moves += lost and error.worker is decoder

    def note_times(self, header: str) -> None:
        """Takes the `Times` in a worker's header, unless an earlier worker has sent tokens."""
        if not self._tokens:
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                self._times = msgspec.json.decode(header, type=Times)
                self._first_token = time.monotonic() - self._times.decode

    def note_token(self, choice: int) -> None:
        now = time.monotonic()
        if not self._tokens:
            self._first_token = now
        self._gaps.note(choice, now)
        self._tokens += 1

    def note_events(self) -> None:
        """A server that is not Baton has sent events, whose tokens the router does not count."""
        self._first_token = self._first_token or time.monotonic()

    @property
    def output_tokens(self) -> int | None:
        return self._tokens or (self._times.output_tokens if self._times else None)

    def row(self) -> Row:
        seconds, times = time.monotonic() - self._arrival, self._times
        first = self._first_token and max(0.0, self._first_token - self._arrival)
        told_gap = times.token_gap if times else None
        phases = None
        if times and first is not None:
            on_worker = {"queue": times.queue, "prefill": times.prefill, "transfer": times.transfer}
            before = max(0.0, first - sum(on_worker.values()))
            phases = {"router": before, **on_worker, "decode": seconds - first}
        elif self.state == "waiting" or not self._attempts:
            phases = {"router": seconds}
        return Row(
            number=self._number,
            id=self._id,
            route=self._route,
            arrival=self._arrival,
            seconds=seconds,
            state=self.state,
            status=self.status,
            moves=self._moves,
            attempts=self._attempts,
            first_token=first,
            token_gap=TokenGaps.mean(self._gaps) if self._gaps.count else told_gap,
            phases=phases,
            prompt_tokens=times.prompt_tokens if times else None,
            output_tokens=self.output_tokens,
        )


class Journal:
    def __init__(self) -> None:
        self._instance = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._under_way: dict[Entry, None] = {}
        self._ended: deque[Row] = deque(maxlen=KEPT)
        self._ended_count = 0

    @contextlib.contextmanager
    def entry(self, route: str) -> Iterator[Entry]:
        """Records a request. The way in which the block ends is its outcome."""
        entry, left = Entry(next(self._numbers), route), False
        self._under_way[entry] = None
        try:
            yield entry
            entry.status = request_log.record().failure or 200  # An error may have ended a stream.
        except (asyncio.CancelledError, ClientGoneError, ConnectionResetError):
            left = True
            raise
        except Exception as error:
            entry.status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            entry.state = "abandoned" if left else "finished" if entry.status == 200 else "failed"
            del self._under_way[entry]
            self._ended.append(entry.row())
            self._ended_count += 1

    def report(self, cursor: str) -> dict[str, Any]:
        """Returns the requests under way, and those that have ended since the report that gave
        `cursor`. With any other cursor it returns all that are kept."""
        instance, _, seen = cursor.partition("-")
        is_own = instance == self._instance and seen.isdecimal() and len(seen) < 20
        news = max(0, self._ended_count - int(seen)) if is_own else KEPT
        newest = itertools.islice(reversed(self._under_way), SHOWN_UNDER_WAY)
        waiting = sum(entry.state == "waiting" for entry in self._under_way)
        return {
            "instance": self._instance,
            "cursor": f"{self._instance}-{self._ended_count}",
            "now": time.monotonic(),
            "waiting": waiting,
            "running": len(self._under_way) - waiting,
            "under_way": [entry.row() for entry in newest],
            "ended": list(itertools.islice(reversed(self._ended), min(news, KEPT)))[::-1],
        }
