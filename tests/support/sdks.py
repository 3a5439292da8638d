"""Reads replies and streams with the types of OpenAI's and Anthropic's SDKs."""

import functools

import anthropic
import openai
import pydantic

from tests.support.dialects import MESSAGES, RESPONSES
from tests.support.servers import CHAT, strict_json


@functools.cache
def _event_types(path):
    kind = {
        CHAT: openai.types.chat.ChatCompletionChunk,
        MESSAGES: anthropic.types.RawMessageStreamEvent,
        RESPONSES: openai.types.responses.ResponseStreamEvent,
    }
    return pydantic.TypeAdapter(kind[path])


def events_in(stream):
    """The JSON of each event. An event that has a name must have it as its type too."""
    events = []
    *texts, rest = stream.split("\n\n")
    assert rest == ""
    for text in texts:
        name, has_data, data = text.rpartition("data: {")
        if has_data:
            events.append(strict_json("{" + data))
            assert name in ("", f"event: {events[-1].get('type')}\n")
    return events


def valid_events(path, stream):
    """The events of a stream, each of which has passed the validation of its API's SDK."""
    events = [each for each in events_in(stream) if each.get("type") != "ping"]
    for event in events:
        _event_types(path).validate_python(event)
    return events


def answer_in(path, reply):
    """A whole reply's reasoning, text, calls, and numbers of input and output tokens."""
    usage = reply["usage"]
    if path == CHAT:
        message = reply["choices"][0]["message"]
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = [(each["name"], strict_json(each["arguments"])) for each in functions]
        counts = usage["prompt_tokens"], usage["completion_tokens"]
        return message.get("reasoning", ""), message["content"] or "", calls, *counts
    counts = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0), usage["output_tokens"]
    if path == MESSAGES:
        blocks = anthropic.types.Message.model_validate(reply).content
        thought = "".join(each.thinking for each in blocks if each.type == "thinking")
        text = "".join(each.text for each in blocks if each.type == "text")
        calls = [(each.name, each.input) for each in blocks if each.type == "tool_use"]
        return thought, text, calls, *counts
    response = openai.types.responses.Response.model_validate(reply)
    items = response.output
    thought = "".join(each.content[0].text for each in items if each.type == "reasoning")
    calls = [(i.name, strict_json(i.arguments)) for i in items if i.type == "function_call"]
    return thought, response.output_text, calls, *counts
