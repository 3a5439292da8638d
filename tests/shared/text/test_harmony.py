"""gpt-oss's format: its prompts, its channels, its grammar and its end tokens."""

import datetime
import json
import random
import time

import pytest

from baton.shared.errors import SetupError
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.task import OutputFormat
from tests.support.checkpoint_text import HI, CheckpointText, save_checkpoint
from tests.support.grammars import read
from tests.support.servers import CHAT
from tests.support.templates import template

SPECIAL = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")]
SPECIAL += ["<|return|>", "<|call|>"]
# Like the real one, it has the date, prints any effort, and joins texts that may be missing.
TEMPLATE = (
    "<|start|>system<|message|>Current date: {{ strftime_now('%Y-%m-%d') }} "
    "{{ reasoning_effort or 'medium' }}"
    "{% for tool in tools or [] %}{{ ' ' + tool.function.name + ':' + tool.function.description }}"
    "{% for p in tool.function.get('parameters', {}).get('properties', {}).values() if p.enum %}"
    "{{ '=' + p.default }}{% endfor %}{% endfor %}<|end|>"
    "{% for m in messages %}<|start|>"
    "{% if m.role == 'assistant' %}assistant<|channel|>final{% else %}{{ m.role }}{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ cue }}{% endif %}"
)
PARAMETERS = {"properties": {"n": {"enum": [1, 2], "default": 1}}, "required": ["n"]}
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get.all", "description": "All"}},
]
NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
THOUGHT = f"{ANALYSIS}Hm, so.{NEXT}"
HEADERS = [
    "<|channel|>commentary to=functions.get <|constrain|>json",
    "<|channel|>commentary to=functions.get<|constrain|>json",
    "<|channel|>analysis to=functions.get code",
    " to=functions.get<|channel|>commentary json",
    " to=functions.get<|channel|>commentary <|constrain|>json",
    " to=functions.get<|channel|>commentary",
]
CALL = HEADERS[0] + '<|message|>{"n":2}<|call|>'
CALLED = {"name": "get", "arguments": '{"n":2}'}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    return save_checkpoint(folder, "gpt_oss", SPECIAL, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def model(folder):
    model = CheckpointText(folder)
    yield model
    model.text.close()


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{THOUGHT}{FINAL}1 < 2", "Hm, so.", "1 < 2"),
        (
            f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{THOUGHT}{FINAL}Yes.",
            "Hm, so.\nHm, so.",
            "Wait.\nYes.",
        ),
        ("<|start|>assistant<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("<|channel|>commentary to=python<|message|>1+1", "1+1", ""),
        (f"{THOUGHT}<|channel|>fin", "Hm, so.", ""),
        (f"{ANALYSIS}a <|en", "a <|en", ""),
        (" today has no header", "", " today has no header"),
    ],
    ids=["usual", "preamble", "json", "unknown tool", "cut header", "cut marker", "no header"],
)
def test_channels_are_read_alike_however_the_text_is_cut(text, reasoning, content):
    form, rng = OutputFormat("possible", reasoning_format="openai_gptoss"), random.Random(0)
    for _ in range(20):
        assert read(form, text, rng, {}) == {
            "reasoning": reasoning,
            "content": content,
            "calls": [],
        }


@pytest.mark.parametrize("skips", [True, False])
async def test_end_closes_a_message_and_return_the_answer(model, skips):
    text = f"{THOUGHT}{FINAL}Yes.<|return|>More."
    found = await model.reply(text, skip_special_tokens=skips)
    assert found == {"reasoning": "Hm, so.", "content": "Yes."}


@pytest.mark.parametrize("header", HEADERS)
async def test_a_calls_recipient_may_stand_on_either_side_of_the_channel(model, header):
    text = f'{THOUGHT}{COMMENTARY}Wait.{NEXT}{header}<|message|>{{"n":2}}<|call|>'
    found = await model.reply(text, tools=TOOLS, include_stop_str_in_output=True)
    assert found == {"reasoning": "Hm, so.", "content": "Wait.", **CALLED}
    other = text.replace("get", "get.all").replace('"n":2', "")
    assert (await model.reply(other, tools=TOOLS))["name"] == "get.all"
    for wrong in (
        text.replace("2", "3"),
        text.replace("get", "put"),
        text.replace("}", "}<|end|>"),
    ):
        assert await model.reply(wrong, tools=TOOLS) is None


async def test_tools_leave_the_model_free_to_answer(model):
    found = await model.reply(f"{THOUGHT * 2}{FINAL} to=functions.get<|return|>", tools=TOOLS)
    assert found == {"reasoning": "Hm, so.\nHm, so.", "content": " to=functions.get"}


@pytest.mark.parametrize("choice", ["required", {"function": {"name": "get"}}])
async def test_a_required_call_may_follow_reasoning_and_nothing_else(model, choice):
    asked = {"tools": TOOLS, "tool_choice": choice}
    assert await model.reply(CALL, **asked) == CALLED
    assert await model.reply(THOUGHT + CALL, **asked) == {"reasoning": "Hm, so.", **CALLED}
    for wrong in (f"{FINAL}No.<|return|>", f"{ANALYSIS}Hm.<|return|>", THOUGHT * 2 + CALL):
        assert await model.reply(wrong, **asked) is None


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "with tools"])
async def test_a_constraint_holds_for_the_final_channel(model, tools):
    asked = {"response_format": {"type": "json_object"}, "tools": tools}
    for header in (FINAL, "<|channel|>final <|constrain|>json<|message|>"):
        found = await model.reply(f'{THOUGHT}{header}{{"a": 1}}<|return|>', **asked)
        assert found == {"reasoning": "Hm, so.", "content": '{"a": 1}'}
    for wrong in (f"{FINAL}No.", "{}", f"{COMMENTARY}Wait.{NEXT}{FINAL}{{}}", ANALYSIS + "{}"):
        assert await model.reply(wrong + "<|return|>", **asked) is None
    assert await model.reply(CALL, **asked) == (CALLED if tools else None)


def test_constrained_content_may_spell_out_a_marker():
    form, text = OutputFormat("possible", "openai", True, "openai_gptoss"), f'["{NEXT}{CALL}"]'
    assert read(form, FINAL + text, random.Random(0), {})["content"] == text


@pytest.mark.parametrize(
    ("cue", "text", "found"),
    [
        (FINAL, "Yes.<|return|>", {"content": "Yes."}),
        (FINAL, f"Wait.{NEXT}{CALL}", {"content": "Wait.", **CALLED}),
        (ANALYSIS, f"Hm.{NEXT}{CALL}", {"reasoning": "Hm.", **CALLED}),
    ],
)
async def test_a_template_may_open_a_channel(model, cue, text, found):
    assert await model.reply(text, tools=TOOLS, chat_template_kwargs={"cue": cue}) == found


@pytest.mark.parametrize(
    ("stop", "content"),
    [
        (",", "Wait\nYes"),
        (["final", "assistant", "<", "so"], "Wait\nYes, yes."),
        (["tY", "ai"], "W"),
        (["tY", "yes.!"], "Wait\nYes, yes."),
        ("<|end|>", None),
    ],
)
async def test_stop_strings_pass_over_reasoning_and_headers(model, stop, content):
    text = f"{THOUGHT}{COMMENTARY}Wait{NEXT}{FINAL}Yes, yes.<|return|>"
    found = await model.reply(text, stop=stop)
    assert (found["reasoning"], found.get("content")) == ("Hm, so.", content)


def call(name, arguments, call_id):
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def test_earlier_turns_are_messages_and_keep_only_unanswered_reasoning(model):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One?"},
        {"role": "assistant", "reasoning": "Old.", "tool_calls": [call("get.all", "", None)]},
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "1.", "reasoning": "Old."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "Two?"},
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning_content": "Hm, so.",
            "tool_calls": [call("get", '{"n":2}', "a"), call("get.all", {"all": True}, "b")],
        },
        {"role": "tool", "content": "[]", "tool_call_id": "b"},
        {"role": "tool", "content": '{"two": 2}', "tool_call_id": "a"},
    ]
    day = {"current_date": "2025-08-05"}
    prompt = model.prompt(messages=messages, tools=TOOLS, chat_template_kwargs=day)
    to, json_call = "assistant to=functions.", "<|channel|>commentary json<|message|>"
    assert prompt.split("<|start|>")[1:] == [
        "system<|message|>Current date: 2025-08-05 medium get:=1 get.all:All<|end|>",
        "system<|message|>Be brief.<|end|>",
        "user<|message|>One?<|end|>",
        f"{to}get.all{json_call}{{}}<|call|>",
        f"functions.get.all to=assistant{COMMENTARY}1<|end|>",
        f"assistant{FINAL}1.<|end|>",
        "developer<|message|># Instructions\n\nBe kind.<|end|>",
        "user<|message|>Two?<|end|>",
        f"assistant{ANALYSIS}Hm, so.<|end|>",
        f"assistant{COMMENTARY}Wait.<|end|>",
        f'{to}get{json_call}{{"n":2}}<|call|>',
        f'{to}get.all{json_call}{{"all": true}}<|call|>',
        f'functions.get to=assistant{COMMENTARY}{{"two": 2}}<|end|>',
        f"functions.get.all to=assistant{COMMENTARY}[]<|end|>",
        "assistant",
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reasoning_effort": "none"}, "It takes low, medium, high"),
        ({"reasoning_effort": "max"}, "It takes low, medium, high"),
        ({"chat_template_kwargs": {"current_date": 5}}, "must be a date"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "no call before it"),
    ],
)
def test_what_harmony_cannot_say_is_refused(model, fields, message):
    with pytest.raises(ApiError, match=message):
        model.prompt(**fields)


@pytest.mark.parametrize("zone", ["EAST-14", "WEST+12"])  # At any hour, one is in another day.
def test_the_prompt_has_the_effort_and_the_date_in_utc(model, monkeypatch, zone):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        before = datetime.datetime.now(datetime.UTC)
        prompt = model.prompt(reasoning_effort="high")
    time.tzset()
    days = before, datetime.datetime.now(datetime.UTC)
    assert any(f"date: {day:%Y-%m-%d} high<|end|>" in prompt for day in days)


@pytest.mark.parametrize("flag", [{"tool_format": "openai"}, {"reasoning_parser": "openai_gptoss"}])
def test_either_parser_selects_the_other(tmp_path, flag):
    save_checkpoint(tmp_path, "gpt_oss", SPECIAL, chat_template=template())
    text = CheckpointText(tmp_path, **flag).text
    assert (text.tool_format().name, text.reasoning.name) == ("openai", "openai_gptoss")


@pytest.mark.parametrize("flag", [{"tool_format": "hermes"}, {"reasoning_parser": "none"}])
def test_another_parser_is_refused(folder, flag):
    with pytest.raises(SetupError, match="Name no other parser"):
        CheckpointText(folder, **flag)


@pytest.mark.slow
async def test_a_random_model_is_held_to_a_call_in_a_stream_too(servers, tiny):
    """Its vocabulary has none of the markers, so the model spells them out."""
    worker = servers.start("serve", tiny, f"--chat-template={TEMPLATE}")
    tool = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    body = HI | {"tools": [tool], "tool_choice": "required", "seed": 0, "max_tokens": 300}
    body["chat_template_kwargs"] = {"current_date": "2025-08-05"}
    # Random reasoning would never end, so the model may not begin a channel's name with "a".
    beginnings = [await worker.ok("/tokenize", {"prompt": "analysis"[:n]}) for n in range(1, 9)]
    body["logit_bias"] = {each["tokens"][0]: -100 for each in beginnings}
    (choice,) = (await worker.ok(CHAT, body))["choices"]
    function = choice["message"]["tool_calls"][0]["function"]
    assert (choice["finish_reason"], function["name"]) == ("tool_calls", "get")
    assert json.loads(function["arguments"]) in ({"n": 1}, {"n": 2})
    deltas = [chunk["choices"][0]["delta"] for chunk in await worker.stream(CHAT, body)]
    pieces = [call["function"]["arguments"] for d in deltas for call in d.get("tool_calls", ())]
    assert "".join(pieces) == function["arguments"]
