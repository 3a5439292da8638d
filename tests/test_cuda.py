"""The torch back end on a GPU, through real processes. test_oracle.py covers each family there."""

import pytest
import torch

from tests.support.models import random_tokens
from tests.support.oracle import assert_greedy, load_oracle

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize(("arch", "method"), [("granitemoe", "ngram"), ("deepseek_v32", "mtp")])
async def test_the_split_on_cuda_equals_transformers(servers, tiny_of, arch, method):
    model, prompt = tiny_of(arch), random_tokens(320)
    speculation = f'{{"method": "{method}", "num_speculative_tokens": 2}}'
    fleet = servers.start("up", model, "--device", "cuda", "--speculative-config", speculation)
    (choice,) = await fleet.choices(prompt)
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert_greedy(load_oracle(model), prompt, tokens, logprobs)
    assert await fleet.metric("baton:kv_received_tokens_total") == 319

    ask = {"n": 3, "temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2, "min_tokens": 2}
    choices = await fleet.choices(prompt, **ask, logit_bias={"5": 1})
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    await fleet.until_empty()
