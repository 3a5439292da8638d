"""Admission control: whether a server takes on another request.

Every request takes one place. One that costs more than `ORDINARY` also draws on a budget, which
only such requests share. So large requests can crowd out each other, but not ordinary ones.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from baton.shared.protocol.cost import Cost
from baton.shared.protocol.errors import ApiError

RETRY_SECONDS = 1
ORDINARY = Cost(body_bytes=256 << 10, prompt_tokens=32 << 10, samples=8, reply_bytes=8 << 20)
BUDGET = Cost(body_bytes=256 << 20, prompt_tokens=16 << 20, samples=8192, reply_bytes=512 << 20)
_PLACES_A_BUDGET = 1024  # A server with several times as many places has as many budgets.


class Hold:
    """What one admitted request has drawn from the budget."""

    def __init__(self, left: dict[str, int], under_way: bool) -> None:
        self.drawn: dict[str, int] = {}
        self._left = left
        self._under_way = under_way

    def need(self, **amounts: int) -> None:
        """Raises the request's cost to `amounts`, which are named as in `Cost`, or raises a 429."""
        for name, amount in amounts.items():
            more = amount - self.drawn.get(name, 0)
            if amount <= getattr(ORDINARY, name) or more <= 0:
                continue
            if more > self._left[name] and not self._under_way:
                message = (
                    f"The request needs {amount:,} {name.replace('_', ' ')}, and other large "
                    "requests leave no room for them. Try again shortly."
                )
                raise ApiError(message, status=429, retry_after=RETRY_SECONDS)
            self._left[name] -= more
            self.drawn[name] = amount


class Admission:
    def __init__(self, limit: int, has_other_work: Callable[[], bool] = lambda: False) -> None:
        """Draining also waits until `has_other_work` is false, as for a worker's leases."""
        self.draining = False
        self.admitted = 0
        self.ended = 0  # requests since the start
        self.large_ended = 0  # those of them that drew on the budget
        self._limit = limit
        self._has_other_work = has_other_work
        budgets = max(1, limit // _PLACES_A_BUDGET)
        self._budget = {name: amount * budgets for name, amount in BUDGET._asdict().items()}
        self._left = dict(self._budget)

    @property
    def has_large_requests(self) -> bool:
        return self._left != self._budget

    def check_open(self) -> None:
        if self.draining:
            raise ApiError("The server is shutting down.", status=503, retry_after=RETRY_SECONDS)

    @contextlib.contextmanager
    def admit(self, under_way: bool = False) -> Iterator[Hold]:
        """Counts a request until the block ends. One that was already `under_way` on another
        worker is never turned away for load."""
        self.check_open()
        if self.admitted >= self._limit and not under_way:
            message = f"The server is at its limit of {self._limit} requests. Try again shortly."
            raise ApiError(message, status=429, retry_after=RETRY_SECONDS)
        self.admitted += 1
        hold = Hold(self._left, under_way)
        try:
            yield hold
        finally:
            self.admitted -= 1
            self.ended += 1
            self.large_ended += bool(hold.drawn)
            for name, amount in hold.drawn.items():
                self._left[name] += amount

    async def drain(self, seconds: float) -> None:
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.admitted or self._has_other_work():
                    await asyncio.sleep(0.05)
