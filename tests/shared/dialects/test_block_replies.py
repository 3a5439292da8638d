"""The replies of the Messages and the Responses API, for answers that are given as parts."""

import pytest

from baton.shared.dialects.registry import DIALECTS
from baton.shared.protocol.events import NewToken, Part, PromptComputed
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Prompt, Task
from tests.support.dialects import MESSAGES, RESPONSES
from tests.support.sdks import answer_in, valid_events

HI = [{"role": "user", "content": "Hi"}]
THOUGHT = [("reasoning", "H"), None, ("reasoning", "m.")]
TEXT = [("content", "It"), ("content", " is")]
CALL = [("name", "f"), ("arguments", '{"input"'), ("arguments", ': "a"}')]


def rendered(path, parts, finish="stop", stop=None, **fields):
    """The whole reply and the stream's events. Each part, or None, is one token."""
    dialect, tokens = DIALECTS[path], []
    request = dialect.parse({"input" if path == RESPONSES else "messages": HI} | fields)
    task = Task([Prompt([1] * 20)], Sampling(99), id="x", reply_options=request.reply_options)
    for part in parts:
        tokens.append(NewToken(0, 1, None, "", [Part(*part)] if part else []))
    tokens[-1].finish_reason, tokens[-1].stop_reason = finish, stop
    events, reply = [PromptComputed(0, 16, (), None), *tokens], dialect.reply(task, bytes)
    stream = b"".join([dialect.stream.opening(task), *map(reply.chunk, events), reply.closing()])
    return dialect.reply(task, bytes).whole(events), valid_events(path, stream.decode())


def test_a_message_opens_extends_and_closes_each_block_in_turn():
    whole, events = rendered(MESSAGES, THOUGHT + TEXT + CALL * 2)
    assert answer_in(MESSAGES, whole) == ("Hm.", "It is", [("f", {"input": "a"})] * 2, 20, 11)
    assert len({block.get("id") for block in whole["content"][2:]}) == 2
    kinds = [each["type"].removeprefix("content_block_") for each in events]
    thought, other = ["start", *["delta"] * 3, "stop"], ["start", "delta", "delta", "stop"]
    assert kinds == ["message_start", *thought, *other * 3, "message_delta", "message_stop"]
    blocks = [each["content_block"] for each in events if "content_block" in each]
    assert (blocks[0]["thinking"], blocks[1]["text"], blocks[2]["input"]) == ("", "", {})
    usage = events[-2]["usage"]
    assert usage == whole["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (4, 16)
    assert usage["output_tokens_details"] == {"thinking_tokens": 3}


@pytest.mark.parametrize(
    ("parts", "ending", "max_tokens", "reason"),
    [
        (TEXT, ("stop", None), 99, "end_turn"),
        ([None], ("stop", None), 99, "end_turn"),
        (TEXT, ("stop", "!"), 99, "stop_sequence"),
        (CALL, ("stop", None), 99, "tool_use"),
        (CALL[:2], ("length", None), 99, "max_tokens"),
        (TEXT, ("length", None), 100, "model_context_window_exceeded"),
    ],
)
def test_a_message_says_why_it_ended(parts, ending, max_tokens, reason):
    whole, events = rendered(MESSAGES, parts, *ending, max_tokens=max_tokens)
    assert events[-2]["delta"] == {"stop_reason": reason, "stop_sequence": ending[1]}
    assert whole["stop_reason"] == reason


def test_a_responses_events_are_numbered_and_end_with_the_whole_response():
    whole, events = rendered(RESPONSES, THOUGHT + TEXT + CALL * 2, instructions="Be brief.")
    assert answer_in(RESPONSES, whole) == ("Hm.", "It is", [("f", {"input": "a"})] * 2, 20, 11)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert (events[-1]["type"], events[-1]["response"]) == ("response.completed", whole)
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == whole["output"]
    assert len({each["id"] for each in done}) == 4
    assert (whole["instructions"], whole["store"]) == ("Be brief.", False)
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == 16
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}


def test_a_call_comes_back_as_the_kind_of_tool_that_was_offered():
    custom = {"type": "custom", "name": "f"}
    group = {"type": "namespace", "name": "g", "description": "", "tools": [custom]}
    whole, events = rendered(RESPONSES, [("name", "g__f"), *CALL[1:]], tools=[group])
    (call,) = whole["output"]
    wanted = {"type": "custom_tool_call", "name": "f", "namespace": "g", "input": "a"}
    assert wanted.items() <= call.items()
    assert [each["delta"] for each in events if "delta" in each] == ["a"]


def test_a_response_that_reaches_its_limit_is_incomplete():
    whole, events = rendered(RESPONSES, TEXT + CALL[:2], "length")
    assert [item["status"] for item in whole["output"]] == ["completed", "incomplete"]
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}
    assert events[-1]["type"] == "response.incomplete"
