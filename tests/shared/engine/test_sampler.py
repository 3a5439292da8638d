import random
from unittest import mock

import pytest
import torch

from baton.shared.engine.plan import ScheduledSequence
from baton.shared.engine.sampler import SamplingSlot, sample, uniform
from baton.shared.engine.tokens import SharedPrompt, Tokens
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
        ({"allowed_tokens": (3, 2)}, 2),
        ({"bad_sequences": ((0,), (1, 2, 1))}, 2),  # The answer so far is 1, 1 and the draft 2.
        ({"bad_sequences": ((1, 0), (2, 3, 0), (0, 1, 1, 2, 0))}, 0),  # The prompt does not count.
        ({"allowed_tokens": (3,), "bad_sequences": ((3,),)}, 3),
    ],
)
def test_adjustments_change_the_token_but_not_the_logprobs(native, settings, token):
    logits = torch.tensor([[2.0, 1.9, 1.8, 1.7]])
    expected = logits.log_softmax(-1)[0, token].item()
    params = Sampling(9, logprobs=0, **settings)
    tokens = Tokens(SharedPrompt([0]), [1, 1])
    pick = SamplingSlot(
        ScheduledSequence(tokens, 2, 1, [2, 3], [0], 16, params, index=0, prompt_length=1),
        ahead=1,
    )
    (sampled,) = sample(native, logits, [pick])
    assert sampled.logprobs.entries == [(token, pytest.approx(expected))]


def test_random_numbers_are_uniform_and_depend_on_every_part_of_their_key():
    values = sorted(uniform(s, i, p) for s in range(10) for i in range(10) for p in range(100))
    assert len(set(values)) == 10_000
    assert max(abs(value - rank / 10_000) for rank, value in enumerate(values)) < 0.02


def test_adjustments_have_the_bits_of_their_plain_definitions(monkeypatch):
    rng, logits = random.Random(0), torch.randn(5000, generator=torch.Generator().manual_seed(0))
    prompt, answer = rng.choices(range(5000), k=3000), rng.choices(range(500), k=700)
    bias = {token: rng.uniform(-100, 100) for token in rng.sample(range(5000), 2000)}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.1}
    expected = logits.clone()
    expected[list(bias)] += torch.tensor(list(bias.values()))
    seen = expected[prompt + answer]
    expected[prompt + answer] = torch.where(seen > 0, seen / 1.3, seen * 1.3)
    answered, counts = torch.tensor(answer).unique(return_counts=True)
    expected[answered] -= counts * 0.7 - 0.1

    def divide_as_on_a_gpu(x, y):
        return x.div(y) if torch.is_tensor(y) else x * (1 / y)

    monkeypatch.setattr(torch.Tensor, "__truediv__", divide_as_on_a_gpu)

    tokens, params = (
        Tokens(SharedPrompt(prompt), answer),
        Sampling(999, logit_bias=bias, **penalties),
    )
    scheduled = ScheduledSequence(tokens, len(tokens) - 1, 1, [], [0], 16, params, 0, len(prompt))
    sample(mock.Mock(**{"sample.return_value": [0]}), logits[None], [SamplingSlot(scheduled)])
    assert torch.equal(logits, expected)
