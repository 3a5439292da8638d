"""A prompt is what transformers' `apply_chat_template` makes of the conversation."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer

from baton.shared.dialects import chat
from baton.shared.errors import SetupError
from baton.shared.models.hub import locate
from baton.shared.protocol.errors import ApiError
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.continuation import render_prompt
from baton.shared.text.tokenizer import Tokenizer
from tests.support.models import GRANITE, SMOL
from tests.support.templates import TEMPLATES, refusing, template
from tests.support.vocabularies import save_tokenizer

TEXTS = ["Hi {{ 1 }}", " é漢\n", '"<b>" & \\', "", "2+2?"]
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f", "description": "Does it."}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
CALLED = [*HI, {"role": "assistant", "content": None, "tool_calls": [CALL]}]


def render(chat_template, messages, **fields):
    (conversation,) = chat.read({"messages": messages} | fields).inputs().prompts
    return render_prompt(chat_template.render, conversation)


def shuffled(rng, fields):
    return dict(rng.sample(sorted(fields.items()), len(fields)))


def random_tool(rng, name):
    schema = shuffled(rng, {"type": "object", "properties": {"z": {}, "é": {}}, "required": ["z"]})
    optional = {"description": rng.choice(TEXTS), "parameters": schema, "strict": False, "x-own": 1}
    function = {"name": name} | dict(rng.sample(sorted(optional.items()), rng.randint(0, 4)))
    return shuffled(rng, {"type": "function", "function": shuffled(rng, function)})


def random_message(rng, role):
    parts = [{"type": "text", "text": text} for text in rng.sample(TEXTS, rng.randint(1, 3))]
    message = {"role": role, "content": rng.choice([rng.choice(TEXTS), parts])}
    if role == "assistant" and rng.random() < 0.5:
        message[rng.choice(["reasoning", "reasoning_content"])] = "Hm."
    if role == "assistant" and rng.random() < 0.5:
        function = {"name": "f", "arguments": json.dumps({"z": rng.choice(TEXTS), "é": [1.5]})}
        message["tool_calls"] = [CALL | {"function": function}] * rng.randint(1, 2)
    return message | ({"tool_call_id": "c", "name": "f"} if role == "tool" else {})


def for_transformers(message, as_text, as_parts):
    """transformers leaves it to its caller to parse arguments and to shape the content."""
    content = message["content"]
    if message["role"] in as_text and isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    if message["role"] in as_parts and isinstance(content, str):
        content = [{"type": "text", "text": content}]
    calls = [
        call | {"function": {"name": "f", "arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": content, "tool_calls": calls or None}


@pytest.mark.parametrize(("source", "as_text", "as_parts"), TEMPLATES.values(), ids=list(TEMPLATES))
def test_random_conversations_render_as_in_transformers(tmp_path, source, as_text, as_parts):
    save_tokenizer(tmp_path, chat_template=source)
    ours, theirs = ChatTemplate(Tokenizer(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    rng = random.Random(source)
    for _ in range(60):
        roles = ["system"] * rng.randint(0, 1)
        roles += rng.choices(["user", "assistant", "tool"], k=rng.randint(1, 6))
        messages = [random_message(rng, role) for role in roles]
        fields = {
            "tools": [random_tool(rng, name) for name in "fg"[: rng.randint(0, 2)]],
            "add_generation_prompt": rng.random() < 0.7,
        }
        variables = rng.choice([{}, {"mood": "calm"}, {"eos_token": "|"}])
        expected = theirs.apply_chat_template(
            [for_transformers(message, as_text, as_parts) for message in messages],
            tokenize=False,
            **fields | {"tools": fields["tools"] or None} | variables,
        )
        assert render(ours, messages, **fields, chat_template_kwargs=variables) == expected


@pytest.mark.parametrize(("model", "tools"), [(GRANITE, [TOOL]), (SMOL, None)])
def test_a_real_models_prompt_is_that_of_transformers(model, tools):
    tokenizer = Tokenizer(locate(model, weights=False))
    roles = ["system", "user", "assistant", "tool", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, TEXTS, strict=True)]
    expected = tokenizer.pretrained.apply_chat_template(
        messages, tools, tokenize=False, add_generation_prompt=True
    )
    ours = ChatTemplate(tokenizer)
    assert render(ours, messages, tools=tools or []) == expected
    assert not ours.has_foreign_calls


@pytest.mark.parametrize("place", ["settings", "files"])
def test_the_template_named_tool_use_is_for_conversations_with_tools(tmp_path, place):
    named = {"default": "plain {{ messages[0].content }}", "tool_use": template()}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    save_tokenizer(tmp_path, chat_template=listed if place == "settings" else "stale")
    if place == "files":
        (tmp_path / "chat_template.jinja").write_text(named["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    tokenizer = Tokenizer(tmp_path)
    ours = ChatTemplate(tokenizer)
    assert render(ours, HI) == render(ours, HI, tools=[TOOL], tool_choice="none") == "plain Hi"
    assert render(ours, HI, tools=[TOOL]) == f"<s>[tool]{json.dumps(TOOL)}[user]Hi</s>[assistant]"
    assert render(ChatTemplate(tokenizer, "tool_use"), HI) == "<s>[user]Hi</s>[assistant]"


def test_a_template_that_reads_one_part_gets_all_the_text(small_tokenizer):
    ours = ChatTemplate(small_tokenizer, "{{ messages[0].content[0].text }}")
    assert (
        render(ours, [{"role": "user", "content": ["a", {"type": "text", "text": "b"}]}]) == "a\nb"
    )


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("refusal", "refusal"),
        ("thinking", "thinking"),
        ("input_text", "text"),
        ("output_text", "text"),
    ],
)
def test_other_parts_that_hold_text_count_as_text(small_tokenizer, kind, key):
    messages = [{"role": "assistant", "content": [{"type": kind, key: "No."}]}]
    assert "[assistant]No.</s>" in render(ChatTemplate(small_tokenizer, template()), messages)


def test_a_refusal_stands_in_for_the_content(small_tokenizer):
    messages = [{"role": "assistant", "content": None, "refusal": "No."}]
    assert "[assistant]No.</s>" in render(ChatTemplate(small_tokenizer, template()), messages)


def test_a_part_whose_text_is_misplaced_is_refused():
    with pytest.raises(ApiError, match="not in `content`"):
        chat.parse({"messages": [{"role": "user", "content": [{"type": "text", "content": "Hi"}]}]})


@pytest.mark.parametrize(
    "source",
    [
        template("{{ m.content if m.role != 'tool' }}"),
        template(check=refusing("m.role == 'tool'")),
        template(check=refusing("(m.role == 'user') != (loop.index0 is even)")),
    ],
    ids=["drops it", "refuses it", "wants roles to alternate"],
)
def test_results_reach_a_template_without_the_tool_role(small_tokenizer, source):
    results = [{"role": "tool", "content": text, "tool_call_id": "c"} for text in "12"]
    prompt = render(ChatTemplate(small_tokenizer, source), [*CALLED, *results, *HI], tools=[TOOL])
    assert prompt.endswith(
        "</tool_call></s>[user]<tool_response>\n1\n</tool_response>\n"
        "<tool_response>\n2\n</tool_response>\nHi</s>[assistant]"
    )


@pytest.mark.parametrize(
    ("call", "written"),
    [
        ("{{ '!' + call.function.arguments | tojson }}", '!{"a": 1}'),
        ("{{ '!' + call.function.arguments }}", '!{"a":1}'),
        ("", '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'),
    ],
    ids=["wants an object", "wants text", "shows no calls"],
)
def test_any_template_shows_the_tools_and_the_earlier_calls(small_tokenizer, call, written):
    ours = ChatTemplate(small_tokenizer, template(call=call, tools=""))
    prompt = render(ours, CALLED, tools=[TOOL], add_generation_prompt=False)
    assert prompt.startswith("<s>[system]## Tools")
    assert '{"name": "f", "description": "Does it."}' in prompt
    assert prompt.endswith(f"[user]Hi</s>[assistant]{written}</s>")


def test_tools_reach_a_template_without_the_system_role(small_tokenizer):
    ours = ChatTemplate(small_tokenizer, template(tools="", check=refusing("m.role == 'system'")))
    prompt = render(ours, HI, tools=[TOOL])
    assert prompt.startswith("<s>[user]## Tools")
    assert prompt.endswith("\n\nHi</s>[assistant]")


@pytest.mark.parametrize(
    ("check", "role"), [("", "system"), ("{{ 'developer'[:0] }}", "developer")]
)
def test_developer_is_system_unless_the_template_knows_it(small_tokenizer, check, role):
    ours = ChatTemplate(small_tokenizer, template(check=check))
    assert f"[{role}]Be brief." in render(ours, [{"role": "developer", "content": "Be brief."}])


def test_tools_join_a_developer_message_where_only_the_first_may_be_system(small_tokenizer):
    check = refusing("m.role == 'system' and not loop.first")
    ours = ChatTemplate(small_tokenizer, template(tools="", check=check))
    prompt = render(ours, [{"role": "developer", "content": "Be brief."}, *HI], tools=[TOOL])
    assert prompt.startswith("<s>[system]Be brief.\n\n## Tools")


@pytest.mark.parametrize(
    ("check", "shown"),
    [
        ("", "[system]a[system]b[user]c[user]d[assistant]e[system]f[user]g"),
        (
            refusing("m.role == 'system' and not loop.first"),
            "[system]a\n\nb[user]c[user]d[assistant]e[user]f[user]g",
        ),
        (
            refusing("not loop.first and m.role in ('system', loop.previtem.role)"),
            "[system]a\n\nb[user]c\n\nd[assistant]e[user]f\n\ng",
        ),
    ],
    ids=["takes all", "takes one system message", "wants turns too"],
)
def test_an_agents_many_system_messages_reach_any_template(small_tokenizer, check, shown):
    roles = "system", "developer", "user", "user", "assistant", "system", "user"
    messages = [{"role": r, "content": text} for r, text in zip(roles, "abcdefg", strict=True)]
    prompt = render(ChatTemplate(small_tokenizer, template(check=check)), messages)
    assert prompt.replace("</s>", "") == f"<s>{shown}[assistant]"


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content | trim }}"])
@pytest.mark.parametrize("text", ["It is", "It is ", "Hi"])
def test_a_last_message_is_left_open_as_in_transformers(small_tokenizer, content, text):
    messages = [*HI, {"role": "assistant", "content": text}]
    expected = small_tokenizer.pretrained.apply_chat_template(
        messages, chat_template=template(content), tokenize=False, continue_final_message=True
    )
    ours = ChatTemplate(small_tokenizer, template(content))
    assert render(ours, messages, continue_final_message=True) == expected


def test_what_cannot_be_left_open_is_refused(small_tokenizer):
    for source, messages, fields, reason in [
        (template(), HI, {"add_generation_prompt": True}, "contradicts"),
        (template(), CALLED, {}, "has tool calls"),
        ("{{ messages[0].content }}", HI * 2, {}, "drops the last message"),
    ]:
        ours = ChatTemplate(small_tokenizer, source)
        with pytest.raises(ApiError, match=reason):
            render(ours, messages, continue_final_message=True, **fields)


@pytest.mark.parametrize(
    ("source", "is_foreign"),
    [
        (template(), False),
        (template(call=""), False),
        (template(call="", tools=""), False),
        (template(call="<tool_call>\n<function=f>{{ call.function.arguments }}</tool_call>"), True),
        (template(call='{"name": "f", "parameters": {{ call.function.arguments }}}'), True),
        (template(call="functools[{{ call.function | tojson }}]"), True),
        (template(call="", tools="{{ tools }} Write <function=NAME>{...}</function>."), True),
    ],
    ids=["hermes", "lists tools", "knows no tools", "xml", "bare json", "array", "only asks"],
)
def test_a_format_that_baton_lacks_is_not_taken_for_hermes(small_tokenizer, source, is_foreign):
    ours = ChatTemplate(small_tokenizer, source)
    assert (ours.tool_format.name == "hermes" and not ours.has_foreign_calls) != is_foreign
    assert not ChatTemplate(small_tokenizer, source, "hermes").has_foreign_calls


def ids_shown(tokenizer, signs, ids):
    """The ids of calls and results in the prompt of two rounds, whose results come in reverse."""
    call = signs + "({{ call.id }}){{ call.function.arguments }}"
    result = "{{ m.content }}{% if m.tool_call_id %}({{ m.tool_call_id }}){% endif %}"
    turn = [{"role": "assistant", "tool_calls": [CALL | {"id": each} for each in ids]}]
    turn += [{"role": "tool", "content": "1", "tool_call_id": each} for each in reversed(ids)]
    prompt = render(ChatTemplate(tokenizer, template(result, call)), [*HI, *turn, *turn])
    return re.findall(r"\((.*?)\)", prompt)


def test_mistrals_template_gets_ids_of_nine_characters(small_tokenizer):
    shown = ids_shown(small_tokenizer, "[TOOL_CALLS]", ["call_0123456789abcdef_0_0", "a1B2c3D4e"])
    first, kept, second = shown[0], "a1B2c3D4e", shown[4]
    assert shown == [first, kept, kept, first, second, kept, kept, second]
    assert first != second
    assert all(re.fullmatch("[0-9a-z]{9}", each) for each in (first, second))


def test_kimis_template_gets_ids_that_name_and_count_the_calls(small_tokenizer):
    signs = "<|tool_calls_section_begin|><|tool_call_argument_begin|>"
    expected = [f"functions.f:{number}" for number in (0, 1, 1, 0, 2, 3, 3, 2)]
    assert ids_shown(small_tokenizer, signs, ["a", "b"]) == expected
    assert ids_shown(small_tokenizer, "", ["a", "b"]) == list("abbaabba")


def test_an_empty_template_file_is_named(tmp_path):
    (file := save_tokenizer(tmp_path) / "chat_template.jinja").write_text("\n")
    tokenizer = Tokenizer(tmp_path)
    with pytest.raises(ApiError, match=r"chat_template\.jinja, is empty"):
        render(ChatTemplate(tokenizer), HI)
    with pytest.raises(SetupError, match=f"{file} is empty"):
        ChatTemplate(tokenizer, str(file))


def test_a_template_with_a_syntax_error_is_refused_at_the_start(small_tokenizer):
    with pytest.raises(SetupError, match="line 2"):
        ChatTemplate(small_tokenizer, "Hi\n{% for %}")


@pytest.mark.parametrize("is_given", [True, False], ids=["--chat-template", "the checkpoint's"])
def test_a_template_file_saved_on_windows_reads_the_same(tmp_path, is_given):
    source = "{% for m in messages %}\n{{ m.content }}!\n{% endfor %}"
    file = save_tokenizer(tmp_path) / ("t.txt" if is_given else "chat_template.jinja")
    file.write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert render(ChatTemplate(Tokenizer(tmp_path), str(file) if is_given else None), HI) == "Hi!\n"


def test_a_template_cannot_leave_its_sandbox(small_tokenizer):
    ours = ChatTemplate(small_tokenizer, "{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ApiError, match="unsafe"):
        render(ours, HI)


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "continue_final_message", "messages"]
)
def test_a_request_cannot_set_the_renderers_own_options(small_tokenizer, name):
    with pytest.raises(ApiError, match=f"may not set {name}"):
        render(
            ChatTemplate(small_tokenizer, template()), HI, chat_template_kwargs={name: "{{ 1 }}"}
        )
