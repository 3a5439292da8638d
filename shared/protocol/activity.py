"""What a worker tells the live page. It holds no prompt and no answer."""

from msgspec import Struct

ROUTE = "/activity"
RECENT = 200  # requests


class Phases(Struct, frozen=True):
    """The seconds that one prompt spent in each phase. It has an age in place of a start time,
    so that the machines' clocks need not agree."""

    request: str  # the request's id, which a batch's prompts and even other requests may share
    number: float  # tells it from the worker's other prompts
    age: float
    queue: float
    prefill: float  # In a split, this includes the prefill worker's own queue.
    transfer: float
    decode: float
    prompt_tokens: int
    output_tokens: int
    ended: bool


class Activity(Struct, frozen=True):
    running: int
    waiting: int
    kv_usage: float
    requests: list[Phases]
    expert_loads: list[list[int]]  # [layers, experts]: how often each was chosen, modulo 2^32
