"""The sequences that wait for blocks."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator

from baton.shared.engine.request import Request
from baton.shared.engine.sequence import Sequence


class WaitingQueue:
    """A queue of requests for each priority. Each request has a line of its own sequences, in the
    order of their choices."""

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[Request, list[Sequence]]] = {}
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    def heads(self) -> Iterator[Sequence]:
        """Yields the first sequence of each request."""
        queues = (self._queues[priority] for priority in sorted(self._queues))
        return (line[0] for lines in queues for line in lines.values())

    def add(self, sequence: Sequence, front: bool = False) -> None:
        """A request that had no line goes to the back of its queue, or else to its `front`."""
        request = sequence.request
        if request not in (lines := self._queues.setdefault(request.priority, OrderedDict())):
            lines[request] = []
            lines.move_to_end(request, last=not front)
        bisect.insort(lines[request], sequence, key=lambda each: each.choice)
        self._members.add(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._members:
            self._members.remove(sequence)
            lines = self._queues[(request := sequence.request).priority]
            lines[request].remove(sequence)
            if not lines[request]:
                del lines[request]
            if not lines:
                del self._queues[request.priority]

    def end_turn(self, request: Request) -> None:
        """Sends a request to the back of its queue."""
        if request in (lines := self._queues.get(request.priority, OrderedDict())):
            lines.move_to_end(request)
