"""One conversation in chat, Messages and Responses."""

from tests.support.schemas import few, record, whole
from tests.support.servers import CHAT

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SCHEMA = record(rows=few(whole(0, 1), 3))
_FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
_ARGUMENTS = '{"rows": [1]}'


def texts(kind, *each):
    return [{"type": kind, "text": text} for text in each]


# Each has instructions, a question, reasoning with a call, its result, and a later system message.
CONVERSATION = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": texts("text", "Hi", "é")},
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning": "Hm.",
                "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": _ARGUMENTS}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "23"},
            {"role": "system", "content": "It is late."},
            {"role": "user", "content": "Again"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 200,
    },
    MESSAGES: {
        "system": texts("text", "x-anthropic-billing-header: cch=1;", "Be brief."),
        "messages": [
            {"role": "user", "content": texts("text", "Hi", "é")},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "any"},
                    {"type": "text", "text": "Wait.", "cache_control": {"type": "ephemeral"}},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"rows": [1]}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "23"}],
            },
            {"role": "system", "content": "It is late."},
            {"role": "user", "content": "Again"},
        ],
        "tools": [
            {"name": "f", "description": "Does it.", "input_schema": SCHEMA},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "max_tokens": 200,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": texts("input_text", "Hi", "é")},
            {"type": "reasoning", "summary": [], "content": texts("reasoning_text", "Hm.")},
            {"type": "message", "role": "assistant", "content": texts("output_text", "Wait.")},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": _ARGUMENTS},
            {"type": "function_call_output", "call_id": "c", "output": "23"},
            {"role": "developer", "content": "It is late."},
            {"role": "user", "content": "Again"},
        ],
        "tools": [{"type": "function", **_FUNCTION}, {"type": "web_search"}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_output_tokens": 200,
    },
}
