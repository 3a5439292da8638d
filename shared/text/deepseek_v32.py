"""DeepSeek-V3.2's chat encoding, written out here because the model ships no chat template."""

from dataclasses import dataclass

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation, Message
from baton.shared.text.call_syntax import ToolFormat
from baton.shared.text.effort import is_thinking, with_effort
from baton.shared.text.reasoning import END_THINK, THINK
from baton.shared.text.rewriting import tool_objects, with_calls_as_text, with_instructions
from baton.shared.text.tool_formats import TOOL_FORMATS, deepseek_tag


@dataclass(frozen=True)
class DeepseekV32Chat:
    tool_format: ToolFormat = TOOL_FORMATS["deepseek_v32"]
    has_foreign_calls = False
    sources = ("deepseek_v32",)

    def render(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, tool_objects(conversation)
        options = with_effort(conversation, ["none"])
        if not conversation.add_generation_prompt:
            raise ApiError("This encoding needs add_generation_prompt.", "add_generation_prompt")
        if tools:
            messages = with_instructions(messages, tools, self.tool_format)
        asks = [at for at, message in enumerate(messages) if message.role in ("user", "developer")]
        thinking = is_thinking(options, default=False)
        # Reasoning is kept only from the last question on.
        thinking_from = asks[-1] if thinking and asks else len(messages)
        roles = ["", *(message.role for message in messages), ""]
        turns = (
            _turn(
                with_calls_as_text(message, self.tool_format),
                at >= thinking_from,
                *roles[at : at + 3 : 2],
            )
            for at, message in enumerate(messages)
        )
        return deepseek_tag("begin of sentence") + "".join(turns)


def _turn(message: Message, thinking: bool, role_before: str, role_after: str) -> str:
    text = message.text
    cue = THINK if thinking else END_THINK
    if message.role == "system":
        return text
    if message.role == "assistant":
        reasoning = message.reasoning or message.reasoning_content or ""
        return (reasoning + END_THINK if thinking else "") + text + deepseek_tag("end of sentence")
    if message.role == "tool":
        opening = "" if role_before == "tool" else "\n\n<function_results>"
        closing = "" if role_after == "tool" else f"\n</function_results>\n\n{cue}"
        return f"{opening}\n<result>{text}</result>{closing}"
    if message.role == "developer":
        text = f"\n\n# The user's message is: {text}"
    return deepseek_tag("User") + text + deepseek_tag("Assistant") + cue
