"""What the Messages and the Responses API ask for, in chat's terms."""

import logging

import pytest

from baton.shared.dialects import chat, messages, responses
from baton.shared.protocol.errors import ApiError
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.tokenizer import Tokenizer
from tests.support.dialects import CONVERSATION, MESSAGES, RESPONSES, SCHEMA
from tests.support.templates import template
from tests.support.vocabularies import save_tokenizer

HI = [{"role": "user", "content": "Hi"}]
PATCH = {"type": "custom", "name": "patch", "format": {"syntax": "regex", "definition": "a|b"}}
FILES = {"type": "namespace", "name": "files", "description": "On disk."}
FILES |= {"tools": [{"type": "function", "name": name} for name in ("read", "write")]}


def in_messages(**fields):
    return messages.parse({"messages": HI} | fields)


def in_responses(**fields):
    return responses.parse({"input": "Hi"} | fields)


def conversation_of(request):
    return request.inputs.prompts[0]


@pytest.mark.parametrize(("dialect", "path"), [(messages, MESSAGES), (responses, RESPONSES)])
def test_a_hosted_tool_is_left_out_with_a_line_in_the_log(caplog, dialect, path):
    with caplog.at_level(logging.INFO):
        tools = conversation_of(dialect.parse(CONVERSATION[path])).tools
    assert [tool["function"]["name"] for tool in tools] == ["f"]
    assert "left out of the prompt: 'web_search" in caplog.text


@pytest.mark.parametrize("parse", [in_messages, in_responses])
def test_context_management_gets_a_line_in_the_log(caplog, parse):
    with caplog.at_level(logging.INFO):
        parse(context_management=[{"type": "compaction"}])
    assert "context_management is not applied" in caplog.text


def test_sampling_and_structured_output_are_those_of_chat():
    common = {"temperature": 0.5, "top_k": 3, "seed": 1, "cache_salt": "s"}
    expected = chat.parse({"messages": HI, "max_tokens": 9, "stop": ["x"]} | common)
    shape = {"format": {"type": "json_schema", "schema": SCHEMA, "strict": True}}
    for request in (
        in_messages(max_tokens=9, stop_sequences=["x"], output_config=shape, **common),
        in_responses(max_output_tokens=9, stop=["x"], text=shape, **common),
    ):
        for name in ("temperature", "top_k", "seed", "max_tokens", "stop"):
            assert getattr(request.sampling, name) == getattr(expected.sampling, name)
        assert (request.constraint.schema, request.constraint.strict) == (SCHEMA, True)
        assert (request.cache_salt, request.clamps_max_tokens) == ("s", True)


def test_an_answer_that_the_client_has_begun_is_continued():
    begun = in_messages(messages=[*HI, {"role": "assistant", "content": "It is"}])
    assert conversation_of(begun).continue_final_message
    assert not conversation_of(in_messages()).continue_final_message


def test_custom_tools_and_namespaces_become_functions():
    call = {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "a"}
    read = {"type": "function_call", "call_id": "2", "name": "read", "namespace": "files"}
    result = {"type": "custom_tool_call_output", "call_id": "1", "output": "Done."}
    allowed = {"type": "allowed_tools", "tools": [{"name": "write", "namespace": "files"}]}
    request = in_responses(
        input=[*HI, call, read, result], tools=[PATCH, FILES], tool_choice=allowed
    )
    conversation = conversation_of(request)
    patch, *files = (tool["function"] for tool in conversation.tools)
    assert patch["parameters"]["properties"]["input"]["pattern"] == "^(?:a|b)$"
    assert files == [{"name": "files__read", "description": "On disk."}, {"name": "files__write"}]
    _, answer, reported = conversation.messages
    called = [(each.function.name, each.function.arguments) for each in answer.tool_calls]
    assert called == [("patch", {"input": "a"}), ("files__read", "")]
    assert (reported.role, reported.text, reported.tool_call_id) == ("tool", "Done.", "1")
    assert [function.name for function in request.tool_use.functions] == ["files__write"]


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        ("", ["", "", "", ""]),
        ("{{ 'on' if enable_thinking else 'off' }}", ["off", "on", "on", "on"]),
        (
            "{{ reasoning_effort if reasoning_effort in ('low', 'high') else '?' }}",
            ["low", "low", "high", "high"],
        ),
    ],
    ids=["no reasoning", "a switch", "two levels"],
)
def test_an_agents_effort_is_fitted_to_the_template(tmp_path, ending, shown):
    ours = ChatTemplate(Tokenizer(save_tokenizer(tmp_path)), template() + ending)

    def end_of(request):
        return ours.render(conversation_of(request)).rpartition("]")[2]

    efforts = "none", "minimal", "medium", "max"
    assert [end_of(in_responses(reasoning={"effort": each})) for each in efforts] == shown
    assert end_of(in_messages(thinking={"type": "disabled"})) == shown[0]
    assert end_of(in_messages(thinking={"type": "adaptive"})) == shown[-1]


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]


@pytest.mark.parametrize(
    ("parse", "field", "value"),
    [
        (in_responses, "previous_response_id", "resp_1"),
        (in_responses, "conversation", "conv_1"),
        (in_responses, "background", True),
        (in_responses, "include", ["message.output_text.logprobs"]),
        (in_responses, "input", [{"type": "item_reference", "id": "msg_1"}]),
        (in_responses, "input", IMAGE),
        (in_responses, "n", 2),
        (in_responses, "text", {"format": {"type": "json_schema"}}),
        (in_responses, "tool_choice", {"type": "web_search"}),
        (in_responses, "tool_choice", {"type": "allowed_tools", "tools": [{"name": "absent"}]}),
        (in_responses, "tools", [FILES | {"tools": [FILES]}]),
        (in_messages, "container", "c"),
        (in_messages, "messages", IMAGE),
        (in_messages, "stop_sequences", [1]),
        (in_messages, "tool_choice", {"type": "tool", "name": "absent"}),
    ],
)
def test_what_baton_lacks_is_refused_by_name(parse, field, value):
    with pytest.raises(ApiError, match=field) as refusal:
        parse(**{"tools": [{"name": "f"}], field: value})
    assert (refusal.value.status, refusal.value.param) == (400, field)
