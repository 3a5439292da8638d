"""DeepSeek-V3.2's chat encoding. The model ships no template."""

from collections.abc import Mapping, Sequence
from typing import Any

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.requests import Message
from baton.shared.text.chat import plain_message


def _tag(name: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{name.replace(' ', space)}{bar}>"


class DeepseekV32Chat:
    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool, options: Mapping[str, Any]
    ) -> str:
        if not add_generation_prompt:
            raise ApiError("This encoding needs add_generation_prompt.", "add_generation_prompt")
        if any(message.role == "tool" or message.tool_calls for message in messages):
            raise ApiError("messages must hold no tool calls with this encoding.", "messages")
        asks = [at for at, message in enumerate(messages) if message.role in ("user", "developer")]
        thinking = options.get("thinking") or options.get("enable_thinking")
        # Only the last question is thought about. Earlier reasoning is dropped.
        thinking_from = asks[-1] if thinking and asks else len(messages)
        turns = (_turn(message, at >= thinking_from) for at, message in enumerate(messages))
        return _tag("begin of sentence") + "".join(turns)


def _turn(message: Message, thinking: bool) -> str:
    text: str = plain_message(message)["content"]
    if message.role == "system":
        return text
    if message.role == "assistant":
        reasoning = message.reasoning or message.reasoning_content or ""
        return (f"{reasoning}</think>" if thinking else "") + text + _tag("end of sentence")
    if message.role == "developer":
        text = f"\n\n# The user's message is: {text}"
    return _tag("User") + text + _tag("Assistant") + ("<think>" if thinking else "</think>")
