"""What the sequences of one task have in common."""

from dataclasses import dataclass


@dataclass(eq=False)
class Request:
    """The scheduler takes turns between requests, however many sequences each has."""

    priority: int = 0  # A lower one is admitted sooner, and preempted later.
    lagging: bool = False  # Its reader is far behind, so its sequences wait and hold no blocks.
    borrows: bool = False  # Another worker may be holding blocks until this request is admitted.
