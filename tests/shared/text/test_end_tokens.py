"""Answers end at all of a family's end tokens, whichever of them the checkpoint lists."""

import json

import pytest

from tests.support.checkpoint_text import CheckpointText, save_checkpoint

GEMMA = ["<eos>", "<turn|>", "<|tool_response>"]
GEMMA_MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
GEMMA_TEMPLATE = (
    "{# <|channel>thought #}{% for m in messages %}{{ m.content }}"
    """{% for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function }}<|"|>{% endfor %}"""
    "<turn|>{% endfor %}"
)


@pytest.mark.parametrize(
    ("special", "stated", "ends"),
    [
        (["<|end|>", "<|return|>", "<|call|>"], "<|end|>", {"<|return|>", "<|call|>"}),
        (["<|end|>", "<|call|>"], "<|end|>", {"<|end|>"}),
        (GEMMA, "<turn|>", set(GEMMA)),
    ],
    ids=["harmony", "another family", "gemma4"],
)
def test_the_vocabulary_corrects_the_stated_ends(tmp_path, special, stated, ends):
    ids = CheckpointText(save_checkpoint(tmp_path, "any", special)).text.tokenizer.added_tokens()
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[stated]}))
    assert CheckpointText(tmp_path).text.end_tokens == {ids[text] for text in {"</s>", *ends}}


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_text", "gemma4_unified"])
async def test_gemma_4_has_its_parsers_by_default(tmp_path, model_type):
    save_checkpoint(tmp_path, model_type, GEMMA + GEMMA_MARKERS, chat_template=GEMMA_TEMPLATE)
    model, thought = CheckpointText(tmp_path), "<|channel>thought\nHm.<channel|>"
    assert await model.reply(f"{thought}Yes.<turn|>No.") == {"reasoning": "Hm.", "content": "Yes."}
    assert model.text.tool_format().name == "gemma4"
    if model_type == "gemma4":
        text = f"{thought}<|tool_call>call:f{{}}<tool_call|><|tool_response>response:f"
        found = await model.reply(text, tools=[{"type": "function", "function": {"name": "f"}}])
        assert found == {"reasoning": "Hm.", "name": "f", "arguments": "{}"}
    model.text.close()
