"""transformers as the judge of an answer."""

import os

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DeepseekV3Config,
    logging,
)

from baton.runtime.policy import INDEXERS
from baton.shared.models.hub import locate
from baton.shared.models.model_folder import read_json
from baton.shared.ops.batch import NO_STATE, Batch, StateSegment, WindowBlocks

logging.set_verbosity_error()  # It lists every tensor of an MTP layer as unexpected.


def load_oracle(model):
    folder = locate(str(model))
    settings, options = read_json(folder / "config.json"), {}
    if settings["model_type"] == "kimi_k2":  # Its publisher names V3's class.
        options["config"] = DeepseekV3Config.from_dict(settings | {"model_type": "deepseek_v3"})
    reader = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    return reader.from_pretrained(folder, dtype=torch.float32, use_kernels=False, **options)


@torch.inference_mode()
def expected_logprobs(oracle, prompt, answer):
    """Returns the oracle's logprobs before each token of the answer: [len(answer), vocabulary]."""
    torch.set_num_threads(1 if "PYTEST_XDIST_WORKER" in os.environ else 2)
    tokens = torch.tensor([prompt + answer[:-1]])
    return oracle(tokens, logits_to_keep=len(answer)).logits[0].log_softmax(-1)


def assert_greedy(oracle, prompt, tokens, logprobs, tolerance=1e-3):
    """If each token is the oracle's best after those before it, this is its greedy answer too."""
    best = expected_logprobs(oracle, prompt, tokens).max(-1)
    assert tokens == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=tolerance, rtol=0)


def assert_sampled_greedily(oracle, prompt, answer, tolerance=1e-3):
    tokens, logprobs = [each.token for each in answer], [each.logprob for each in answer]
    assert_greedy(oracle, prompt, tokens, logprobs, tolerance)


def divergences(llm, oracle, tokens):
    """Returns the KL divergence from the oracle at each position of `tokens`."""
    model, size = llm.engine.model, llm.engine.executor.size.block_size
    batch, blocks = Batch(size, indexers=INDEXERS), list(range(len(tokens) // size + 1))
    batch.add(
        tokens,
        0,
        blocks,
        outputs=len(tokens),
        segments=[StateSegment(len(tokens), NO_STATE, 0)],
        window=WindowBlocks(0, blocks),
    )
    program = model.backend.prepare(
        model.decoder.logits, llm.engine.executor.driver.caches, len(tokens)
    )
    got = program(batch).log_softmax(-1).cpu()
    expected = expected_logprobs(oracle, tokens[:1], [*tokens[1:], 0])
    return (expected.exp() * (expected - got)).sum(-1)
