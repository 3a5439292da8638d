"""The default model's calls arrive as it writes them."""

import json

import pytest

from tests.support.models import GRANITE, undated_template
from tests.support.servers import CHAT

PARAMETERS = {
    "type": "object",
    "properties": {
        "limit": {"type": "integer", "description": "How many lines to read"},
        "offset": {"type": "integer", "description": "The line to start from"},
        "path": {"type": "string", "description": "The file to read"},
    },
    "required": ["path"],
}


@pytest.mark.slow
async def test_optional_arguments_may_follow_a_required_one_that_is_declared_last(
    servers, tmp_path
):
    function = {"name": "read_file", "description": "Read a file", "parameters": PARAMETERS}
    body = {
        "messages": [
            {"role": "user", "content": "Read notes.txt, starting at line 40, and only 15 lines."}
        ],
        "tools": [{"type": "function", "function": function}],
        "temperature": 0,
        "max_tokens": 60,
        "return_token_ids": True,
    }
    flags = "--quantization", "w8a8", "--chat-template", undated_template(tmp_path)
    reply = await servers.start("serve", GRANITE, *flags).ok(CHAT, body)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert arguments == {"path": "notes.txt", "offset": 40, "limit": 15}
    assert next(iter(arguments)) == "path"
    assert reply["prompt_token_ids"] == reply["choices"][0]["prompt_token_ids"]
