"""What a worker tells the live page. It holds no prompt and no answer."""

from msgspec import Struct

ROUTE = "/activity"
TIMES_HEADER = "X-Baton-Times"  # `Times` as JSON, on a decode worker's reply to the router


class Times(Struct, frozen=True):
    """The seconds that a request had spent on a decode worker when its reply's headers were sent.
    For a stream that is at the first token, and otherwise at the end. With several prompts, the
    phases are those of the one that got the first token."""

    queue: float
    prefill: float  # In a split, this includes the prefill worker's own queue.
    transfer: float
    decode: float
    prompt_tokens: int
    output_tokens: int
    token_gap: float | None  # the mean time from one token of a sample to its next


class TokenGaps:
    """Adds up the times from each token of a sample to its next."""

    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self._latest: dict[int, float] = {}  # by sample

    def note(self, sample: int, now: float) -> float | None:
        """Returns the gap before this token, unless it is the sample's first."""
        before, self._latest[sample] = self._latest.get(sample), now
        if before is None:
            return None
        self.count += 1
        self.seconds += now - before
        return now - before

    @staticmethod
    def mean(*parts: "TokenGaps") -> float | None:
        count = sum(each.count for each in parts)
        return sum(each.seconds for each in parts) / count if count else None


class Activity(Struct, frozen=True):
    running: int
    waiting: int
    kv_usage: float
    expert_loads: list[list[int]]  # [layers, experts]: how often each was chosen, modulo 2^32
    expert_layers: list[int] = []  # the number of each of those layers; dense ones are left out
    model: str = ""
