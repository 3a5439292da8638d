"""What a request makes a server hold."""

from typing import NamedTuple

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_REPLY_BYTES
from baton.shared.protocol.task import Task

# About how much JSON a reply takes for each of these.
TOKEN_BYTES = 8
LOGPROB_BYTES = 64


class Cost(NamedTuple):
    body_bytes: int = 0
    prompt_tokens: int = 0
    samples: int = 0
    reply_bytes: int = 0


def token_bytes(alternatives: int | None) -> int:
    """The size of one token in a reply, with its logprobs unless `alternatives` is None."""
    return TOKEN_BYTES + (0 if alternatives is None else LOGPROB_BYTES * (1 + alternatives))


def expected_tokens(task: Task, context: int) -> int:
    """How many tokens a task's answers are taken to have before they exist. Most answers end long
    before their max_tokens, and many requests set none. So it counts only if nothing ends them
    sooner, or if they have logprobs and a max_tokens below what the `context` leaves."""
    sampling, longest = task.sampling, max(len(prompt.tokens) for prompt in task.prompts)
    stated = sampling.logprobs is not None and longest + sampling.max_tokens < context
    each = sampling.max_tokens if stated or not sampling.end_tokens else sampling.min_tokens
    return task.choices * each


def check_reply_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise ApiError(
            f"The reply would take about {size:,} bytes, but it may take {MAX_REPLY_BYTES:,}. "
            "Stream it, or ask for a lower max_tokens, fewer samples or fewer logprobs.",
            "max_tokens",
        )
