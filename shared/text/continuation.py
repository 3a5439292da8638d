"""Leaves a conversation's last message open, so that the model goes on with it."""

from collections.abc import Callable

from msgspec.structs import replace

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation

_FIELD = "continue_final_message"
_MARK = "baton_goes_on_here"


def render_prompt(render: Callable[[Conversation], str], conversation: Conversation) -> str:
    """Calls `render`. For an open message it marks the end of the text, and cuts the prompt there.
    That works with any chat encoding."""
    if not conversation.continue_final_message:
        return render(conversation)
    *earlier, last = conversation.messages
    if last.tool_calls:
        raise ApiError("The last of the messages has tool calls, so it cannot go on.", "messages")
    *first, text = last.texts or [""]
    ending = f"{text}{_MARK} "  # The space shows whether the template trims a message.
    marked = replace(last, content=[*first, ending] if isinstance(last.content, list) else ending)
    whole = render(replace(conversation, messages=[*earlier, marked], add_generation_prompt=True))
    prompt, mark, rest = whole.rpartition(_MARK)
    if not mark:
        raise ApiError(f"{_FIELD} is set, but the chat template drops the last message.", _FIELD)
    return prompt if rest.startswith(" ") or not text.strip() else prompt.rstrip()
