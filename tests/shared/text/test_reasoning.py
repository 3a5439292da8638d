"""A checkpoint's reasoning is found by its own tags, and its effort is obeyed or refused."""

import contextlib
import json

import pytest

from baton.shared.dialects import chat, completions
from baton.shared.generation.defaults import Defaults
from baton.shared.generation.identity import Identity
from baton.shared.generation.model_text import ModelText
from baton.shared.generation.planner import Planner
from baton.shared.options import PromptOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.sampling import Sampled
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.output import OutputProcessor
from tests.support.templates import refusing, template
from tests.support.vocabularies import EOS, save_tokenizer

HI = {"messages": [{"role": "user", "content": "Hi"}]}
MISTRAL, GEMMA = ["[THINK]", "[/THINK]"], ["<|channel>", "<channel|>"]
THOUGHT = "<think>Hm, so.</think>\n\n"


async def reply(folder, cue, text, model_type="qwen3", parser=None, special=()):
    """The reasoning and the content, if a model writes `text` after a template that ends in `cue`.
    The request stops at a comma."""
    save_tokenizer(folder, chat_template=template() + cue, extra_special_tokens=list(special))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    options = PromptOptions(reasoning_parser=parser)
    with contextlib.closing(ModelText(folder, 1000, options)) as model:
        planner = Planner(model, Defaults(), options, Identity(("m",), "", {}), context=1000)
        task = await planner.plan(chat.parse(HI | {"stop": ","}))
    output, found = OutputProcessor(task, 0, model.tokenizer, None), {}
    for token in [*model.tokenizer.encode(text, False), EOS]:
        event = output.push(Sampled(token))
        for kind, piece in event.parts:
            found[kind] = found.get(kind, "") + piece
        if event.finish_reason:
            return found.get("reasoning"), found.get("content")


@pytest.mark.parametrize(
    ("cue", "thought", "special"),
    [
        ("{# <think> #}", THOUGHT, []),
        ("<think>\n", "Hm, so.</think>", ["<think>", "</think>"]),
        ("{# <think> <arg_key> #}", "\n" + THOUGHT, []),
        ("{# [THINK] #}", "[THINK]Hm, so.[/THINK]", MISTRAL),
        ("{# <|channel>thought #}", "<|channel>thought\nHm, so.<channel|>", GEMMA),
        ("{{ '<|channel>thought\n' }}", "Hm, so.<channel|>", GEMMA),
    ],
    ids=["qwen3", "minimax_m2", "glm45", "mistral", "gemma4", "gemma4 after a result"],
)
async def test_the_template_tells_the_tags_and_stops_wait_for_them(tmp_path, cue, thought, special):
    assert await reply(tmp_path, cue, thought + "Yes, yes.", special=special) == ("Hm, so.", "Yes")


async def test_reasoning_that_the_prompt_has_closed_is_not_looked_for(tmp_path):
    cue = "<|channel>thought\n<channel|>"
    assert await reply(tmp_path, cue, "Yes, yes.", special=GEMMA) == (None, "Yes")


@pytest.mark.parametrize(
    ("model_type", "parser", "expected"),
    [
        ("qwen3_moe", None, (None, "<think>Hm")),
        ("qwen3", "none", (None, "<think>Hm")),
        ("qwen3_moe", "qwen3", ("Hm, so.", "Yes")),
        ("mistral", "mistral", ("Hm, so.", "Yes")),
        ("minimax_m2", "minimax_m2_append_think", (None, THOUGHT + "Yes")),
    ],
)
async def test_the_flag_goes_before_the_familys_default(tmp_path, model_type, parser, expected):
    text = THOUGHT + "Yes, yes."
    assert await reply(tmp_path, "{# <think> #}", text, model_type, parser) == expected


SWITCH = "{{ 'off' if enable_thinking is false }}"
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
LEVELS = refusing("reasoning_effort | default('low') not in ['low', 'xhigh']")


def render(chat_template, **fields):
    (conversation,) = chat.read(HI | fields).inputs().prompts
    return chat_template.render(conversation)


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        ("Aim high.", {}),
        (SWITCH, dict.fromkeys(EFFORTS, "") | {"none": "off"}),
        ("{{ 'on' if thinking }}", dict.fromkeys(EFFORTS, "on") | {"none": ""}),
        (LEVELS + "{{ reasoning_effort }}", {"low": "low", "xhigh": "xhigh"}),
        ("{{ 'High' if reasoning_effort == 'high' else 'Max' }}", {"high": "High", "max": "Max"}),
    ],
    ids=["has none", "a switch", "off by default", "refuses others", "ignores others"],
)
def test_an_effort_reaches_the_template_or_is_refused(small_tokenizer, ending, shown):
    ours = ChatTemplate(small_tokenizer, template() + ending)
    for effort in EFFORTS:
        if effort in shown:
            assert render(ours, reasoning_effort=effort).endswith(f"[assistant]{shown[effort]}")
            continue
        with pytest.raises(ApiError, match=", ".join(shown) or "Leave the field out") as refusal:
            render(ours, reasoning_effort=effort)
        assert refusal.value.param == "reasoning_effort"


def test_an_effort_may_not_contradict_the_templates_variables(small_tokenizer):
    ours = ChatTemplate(small_tokenizer, template() + SWITCH)
    off, on = ({"chat_template_kwargs": {"enable_thinking": each}} for each in (False, True))
    assert render(ours, reasoning_effort="none", **off) == render(ours, **off)
    for effort, switch in ("none", on), ("medium", off):
        with pytest.raises(ApiError, match=r"contradicts chat_template_kwargs\.enable_thinking"):
            render(ours, reasoning_effort=effort, **switch)


def test_a_completion_has_no_effort():
    with pytest.raises(ApiError, match="reasoning_effort is not supported"):
        completions.parse({"prompt": "Hi", "reasoning_effort": "low"})
