"""The sequences that wait for blocks."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator

from baton.shared.engine.request import Request
from baton.shared.engine.sequence import Sequence


class WaitingQueue:
    """A queue of requests. Each has a line of its own sequences, in the order of their choices."""

    def __init__(self) -> None:
        self._lines: OrderedDict[Request, list[Sequence]] = OrderedDict()
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    def heads(self) -> Iterator[Sequence]:
        """Yields the first sequence of each request."""
        return (line[0] for line in self._lines.values())

    def add(self, sequence: Sequence, front: bool = False) -> None:
        """A request that had no line goes to the back of the queue, or else to its `front`."""
        if sequence.request not in self._lines:
            self._lines[sequence.request] = []
            self._lines.move_to_end(sequence.request, last=not front)
        bisect.insort(self._lines[sequence.request], sequence, key=lambda each: each.choice)
        self._members.add(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._members:
            self._members.remove(sequence)
            self._lines[sequence.request].remove(sequence)
            if not self._lines[sequence.request]:
                del self._lines[sequence.request]

    def end_turn(self, request: Request) -> None:
        """Sends a request to the back of the queue."""
        if request in self._lines:
            self._lines.move_to_end(request)
