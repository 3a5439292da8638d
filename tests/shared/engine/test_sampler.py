import pytest
import torch

from baton.shared.engine.plan import ScheduledSequence
from baton.shared.engine.sampler import SamplingSlot, sample, uniform
from baton.shared.protocol.sampling import Sampling


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 0),
        ({"presence_penalty": 0.5}, 0),  # Token 0 is only in the prompt.
        ({"repetition_penalty": 2.0}, 3),
        ({"logit_bias": {1: 0.35}, "presence_penalty": 0.2}, 1),
        ({"logit_bias": {1: 0.35}, "frequency_penalty": 0.2}, 0),  # It has come twice.
        ({"min_tokens": 4, "end_tokens": frozenset({0}), "stop_tokens": frozenset({1})}, 2),
        ({"min_tokens": 3, "end_tokens": frozenset({0})}, 0),
    ],
)
def test_adjustments_change_the_token_but_not_the_logprobs(native, settings, token):
    logits = torch.tensor([[2.0, 1.9, 1.8, 1.7]])
    expected = logits.log_softmax(-1)[0, token].item()
    params = Sampling(9, logprobs=0, **settings)
    pick = SamplingSlot(
        ScheduledSequence([0, 1, 1], 2, 1, [2, 3], [0], 16, params, index=0, prompt_length=1),
        ahead=1,
    )
    (sampled,) = sample(native, logits, [pick])
    assert sampled.logprobs.entries == [(token, pytest.approx(expected))]


def test_random_numbers_are_uniform_and_depend_on_every_part_of_their_key():
    values = sorted(uniform(s, i, p) for s in range(10) for i in range(10) for p in range(100))
    assert len(set(values)) == 10_000
    assert max(abs(value - rank / 10_000) for rank, value in enumerate(values)) < 0.02
