"""Logprobs from logits, for a prompt's own tokens and for sampled ones."""

from collections.abc import Sequence

from torch import Tensor

from baton.shared.engine.plan import ScheduledSequence
from baton.shared.ops.interface import Backend
from baton.shared.protocol.sampling import TokenLogprobs


def logprobs_at(backend: Backend, logits: Tensor, token: int, top: int) -> TokenLogprobs:
    """From one row of logits: the logprob and rank of `token`, and the `top` most likely."""
    likelier = int((logits > logits[token]).count_nonzero())
    return TokenLogprobs(backend.logprobs(logits, token, top), rank=likelier + 1)


def score_prompts(
    backend: Backend, logits: Tensor, spans: Sequence[ScheduledSequence]
) -> tuple[Tensor, list[list[TokenLogprobs]]]:
    """Returns the rows of `logits` that are left to sample from, and each sequence's prompt
    logprobs from this step."""
    if not any(span.scored for span in spans):
        return logits, [[] for _ in spans]
    rows, left, scores = iter(range(len(logits))), [], []
    for span in spans:
        top = span.params.prompt_logprobs or 0
        following = (span.tokens[position + 1] for position in span.scored)
        scores.append([logprobs_at(backend, logits[next(rows)], each, top) for each in following])
        left += [next(rows) for _ in range(span.outputs)]
    return logits[left], scores
