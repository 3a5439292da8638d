"""transformers as the judge of an answer."""

import torch
from transformers import AutoModelForCausalLM

from baton.shared.models.hub import locate


def load_oracle(model):
    return AutoModelForCausalLM.from_pretrained(locate(str(model)), dtype=torch.float32)


@torch.inference_mode()
def expected_logprobs(oracle, prompt, answer):
    """[len(answer), vocabulary]: what the oracle predicts before each token of the answer."""
    torch.set_num_threads(2)
    tokens = torch.tensor([prompt + answer[:-1]])
    return oracle(tokens, logits_to_keep=len(answer)).logits[0].log_softmax(-1)


def assert_greedy(oracle, prompt, tokens, logprobs, tolerance=1e-3):
    """If each token is the oracle's best after those before it, this is its greedy answer too."""
    best = expected_logprobs(oracle, prompt, tokens).max(-1)
    assert tokens == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=tolerance, rtol=0)


def assert_sampled_greedily(oracle, prompt, answer, tolerance=1e-3):
    tokens, logprobs = zip(*(sampled.logprobs[0] for sampled in answer), strict=True)
    assert_greedy(oracle, prompt, list(tokens), logprobs, tolerance)
