from types import SimpleNamespace

import pytest

from baton.shared.generation.truncation import truncated
from baton.shared.protocol.request import PromptInputs, Truncation
from baton.shared.protocol.task import Prompt
from baton.shared.text.tokenizer import Frame

BOS, EOS = 8, 9
TOKENS = [BOS, 1, 2, 3, EOS]


@pytest.mark.parametrize(
    ("truncation", "of_text", "of_ids"),
    [
        (Truncation(3), [BOS, 3, EOS], [2, 3, EOS]),
        (Truncation(3, "right"), [BOS, 1, EOS], [BOS, 1, 2]),
        (Truncation(2), [BOS, EOS], [3, EOS]),
        (Truncation(1), [EOS], [EOS]),
        (Truncation(-1), [BOS, 2, 3, EOS], [1, 2, 3, EOS]),
    ],
)
async def test_the_tokenizers_own_tokens_stay_if_they_fit(truncation, of_text, of_ids):
    async def encode(inputs, context):
        return [Prompt(TOKENS)] * 2

    text = SimpleNamespace(tokenizer=SimpleNamespace(frame=Frame([BOS], [EOS])), encode=encode)
    inputs = PromptInputs(
        prompts=["abc", TOKENS], field="prompt", add_special_tokens=True, truncation=truncation
    )
    assert (await truncated(inputs, text, room=4)).prompts == [of_text, of_ids]
