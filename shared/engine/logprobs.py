"""Logprobs from logits, for a prompt's own tokens and for sampled ones."""

from collections.abc import Sequence

from torch import Tensor

from baton.shared.engine.plan import ScheduledSequence
from baton.shared.ops.interface import Backend
from baton.shared.protocol.sampling import TokenLogprobs


def logprobs_at(backend: Backend, logits: Tensor, token: int, top: int) -> TokenLogprobs:
    """Returns the logprob and rank of `token` in one row of logits, and the `top` most likely."""
    likelier = int((logits > logits[token]).count_nonzero())
    return TokenLogprobs(backend.logprobs(logits, token, top), rank=likelier + 1)


def score_prompts(
    backend: Backend, logits: Tensor, sequences: Sequence[ScheduledSequence]
) -> tuple[Tensor, list[list[TokenLogprobs]]]:
    """Returns the rows of `logits` that are left to sample from, and each sequence's prompt
    logprobs from this step."""
    if not any(scheduled.scored for scheduled in sequences):
        return logits, [[] for _ in sequences]
    rows, left, scores = iter(range(len(logits))), [], []
    for scheduled in sequences:
        top = scheduled.params.prompt_logprobs or 0
        following = (scheduled.tokens[position + 1] for position in scheduled.scored)
        scores.append([logprobs_at(backend, logits[next(rows)], each, top) for each in following])
        left += [next(rows) for _ in range(scheduled.outputs)]
    return logits[left], scores
