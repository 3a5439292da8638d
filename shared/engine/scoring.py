"""The logprobs of a prompt's own tokens."""

from collections.abc import Sequence

from torch import Tensor

from baton.shared.engine.plan import ScheduledSequence
from baton.shared.ops.interface import Backend
from baton.shared.protocol.sampling import PromptLogprob


def score_prompts(
    backend: Backend, logits: Tensor, spans: Sequence[ScheduledSequence]
) -> tuple[Tensor, list[list[PromptLogprob]]]:
    """The rows of `logits` that are left to sample from, and each span's scores."""
    if not any(span.scored for span in spans):
        return logits, [[] for _ in spans]
    rows, left, scores = iter(range(len(logits))), [], []
    for span in spans:
        top = span.params.prompt_logprobs or 0
        following = (span.tokens[position + 1] for position in span.scored)
        scores.append([_score(backend, logits[next(rows)], token, top) for token in following])
        left += [next(rows) for _ in range(span.outputs)]
    return logits[left], scores


def _score(backend: Backend, logits: Tensor, token: int, top: int) -> PromptLogprob:
    likelier = int((logits > logits[token]).count_nonzero())
    return PromptLogprob(backend.logprobs(logits, token, top), rank=likelier + 1)
