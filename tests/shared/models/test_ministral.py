"""A Mistral whose config.json has layer_types, which transformers runs as Ministral."""

from tests.support.engines import LocalLLM, greedy
from tests.support.oracle import assert_sampled_greedily, load_oracle
from tests.support.saved import Draft
from tests.support.tiny_configs import FULL, SLIDING

PROMPT = list(range(3, 43))


def test_only_the_sliding_layers_have_the_window(tmp_path):
    draft = Draft("mistral", head_dim=16, sliding_window=8, layer_types=[FULL, SLIDING])
    folder = draft.save(tmp_path)
    with LocalLLM(folder, max_model_len=64) as llm:
        assert_sampled_greedily(load_oracle(folder), PROMPT, llm.answer(PROMPT, greedy(4)))
