import shutil

import pytest

from baton.shared.errors import SetupError
from baton.shared.protocol.errors import ApiError
from tests.support.checkpoint_text import HI, CheckpointText, save_checkpoint
from tests.support.templates import template

BEGIN, END = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER, ASSISTANT, DSML = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "\uff5cDSML\uff5c"
ENCODER = """
raise SystemExit("This file is not to be run.")
TOOLS_TEMPLATE = "After {thinking_end_token}, use {dsml_token}:\\n" "{tool_schemas}."
REASONING_EFFORT_PROMPTS: Dict[str, str] = {"low": "", "high": ("Think. "), "max": "Ponder. "}
derived: str = TOOLS_TEMPLATE + "!"
"""
FIRST_ENCODER = 'REASONING_EFFORT_MAX = ("Think. ")'
TOOLS = [{"type": "function", "function": {"name": "add"}}]
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "1+1?"},
    {"role": "assistant", "content": "2", "reasoning_content": "Add them."},
    {"role": "user", "content": "2+2?"},
]


def save_encoder(folder, source):
    (folder / "encoding").mkdir()
    (folder / "encoding/encoding_dsv4.py").write_text(source)


def load(folder, encoder=None, model_type="deepseek_v4", **options):
    save_checkpoint(folder, model_type, ["<think>", "</think>", DSML])
    if encoder:
        save_encoder(folder, encoder)
    return CheckpointText(folder, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = load(tmp_path_factory.mktemp("v4"), ENCODER)
    yield model
    model.text.close()


@pytest.mark.parametrize(
    ("fields", "preface", "earlier", "cue"),
    [
        ({}, "Think. ", "", "<think>"),
        ({"reasoning_effort": "low"}, "", "", "<think>"),
        ({"reasoning_effort": "none"}, "", "", "</think>"),
        ({"chat_template_kwargs": {"reasoning_effort": "max"}}, "Ponder. ", "", "<think>"),
        ({"chat_template_kwargs": {"thinking": False}}, "", "", "</think>"),
        (
            {"chat_template_kwargs": {"drop_thinking": False}},
            "Think. ",
            "<think>Add them.",
            "<think>",
        ),
    ],
)
def test_the_effort_and_the_switches_shape_the_prompt(model, fields, preface, earlier, cue):
    turns = f"{USER}1+1?{ASSISTANT}{earlier}</think>2{END}{USER}2+2?{ASSISTANT}{cue}"
    assert model.prompt(messages=TALK, **fields) == f"{BEGIN}{preface}Be brief.{turns}"


def test_with_tools_reasoning_is_kept_and_results_join_the_users_turn(model):
    calls = [{"id": n, "function": {"name": "add", "arguments": f'{{"n": {n}}}'}} for n in "12"]
    messages = [
        *TALK[:2],
        TALK[2] | {"tool_calls": calls},
        *({"role": "tool", "content": n, "tool_call_id": n} for n in "21"),
        TALK[3],
    ]
    invokes = "".join(
        f'<@invoke name="add">\n<@parameter name="n" string="false">{n}</@parameter>\n</@invoke>\n'
        for n in "12"
    )
    assert model.prompt(messages=messages, tools=TOOLS, reasoning_effort="low") == (
        f'{BEGIN}Be brief.\n\nAfter </think>, use @:\n{{"name": "add"}}.{USER}1+1?{ASSISTANT}'
        f"<think>Add them.</think>2\n\n<@tool_calls>\n{invokes}</@tool_calls>{END}{USER}"
        f"<tool_result>1</tool_result>\n\n<tool_result>2</tool_result>\n\n2+2?{ASSISTANT}<think>"
    ).replace("@", DSML)


async def test_its_parsers_are_the_default(model):
    call = (
        f'\n\n<{DSML}tool_calls>\n<{DSML}invoke name="add">\n</{DSML}invoke>\n</{DSML}tool_calls>'
    )
    found = await model.reply(f"Hm.</think>See.{call}</s>", tools=TOOLS)
    assert found == {"reasoning": "Hm.", "content": "See.", "name": "add", "arguments": "{}"}
    assert await model.reply("Yes.</s>", reasoning_effort="none") == {"content": "Yes."}


@pytest.mark.parametrize(
    ("encoder", "prefaces"), [(FIRST_ENCODER, {"high": "", "max": "Think. "}), (None, {"high": ""})]
)
def test_the_checkpoints_encoder_decides_the_efforts(model, tmp_path, encoder, prefaces):
    other = load(tmp_path, encoder)
    for effort, preface in prefaces.items():
        assert (
            other.prompt(reasoning_effort=effort) == f"{BEGIN}{preface}{USER}Hi{ASSISTANT}<think>"
        )
    for fields in (
        {"reasoning_effort": "low"},
        {"chat_template_kwargs": {"reasoning_effort": [1]}},
    ):
        with pytest.raises(ApiError, match=rf"none, {', '.join(prefaces)}\."):
            other.prompt(**fields)
    assert f'<{DSML}invoke name="NAME">' in other.prompt(tools=TOOLS)
    assert other.text.definition() != model.text.definition()


@pytest.mark.parametrize("encoder", ["def (", "TOOLS_TEMPLATE = 'No place for them.'"])
def test_a_damaged_encoder_is_named(tmp_path, encoder):
    with pytest.raises(SetupError, match=r"encoding_dsv4\.py"):
        load(tmp_path, encoder)


def test_a_template_goes_before_the_encoding_and_the_flag_before_both(tmp_path):
    assert "[user]Hi" in load(tmp_path, chat_template=template()).prompt()
    assert USER in load(tmp_path, model_type="llama", tokenizer_mode="deepseek_v4").prompt()


@pytest.mark.slow
async def test_a_server_takes_the_wording_from_its_checkpoint(servers, tiny, tmp_path):
    save_encoder(folder := shutil.copytree(tiny, tmp_path / "model"), ENCODER)
    flags = (f"--{each}=deepseek_v4" for each in ("tokenizer-mode", "reasoning-parser"))
    worker = servers.start("serve", folder, *flags)
    text = (await worker.ok("/detokenize", await worker.ok("/tokenize", HI)))["prompt"]
    assert text == f"{BEGIN}Think. {USER}Hi{ASSISTANT}<think>"
