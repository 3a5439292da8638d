"""Shortens a request's prompts, if it asks for that with `truncate_prompt_tokens`."""

from dataclasses import replace

from baton.shared.generation.model_text import ModelText
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_PROMPT_TOKENS
from baton.shared.protocol.request import PromptInputs, Truncation
from baton.shared.text.tokenizer import Frame


async def truncated(inputs: PromptInputs, text: ModelText, room: int) -> PromptInputs:
    """The prompts as token ids, without a truncation. `room` is the length that -1 stands for."""
    if (truncation := inputs.truncation) is None:
        return inputs
    if truncation.length < 0:
        if room < 1:
            message = "max_tokens fills the context, so truncate_prompt_tokens would leave nothing."
            raise ApiError(message, "max_tokens")
        truncation = truncation._replace(length=room)
    frame = text.tokenizer.frame if inputs.add_special_tokens else Frame()
    prompts = [
        _cut(prompt.tokens, truncation, Frame() if isinstance(given, list) else frame)
        for given, prompt in zip(
            inputs.prompts, await text.encode(inputs, MAX_PROMPT_TOKENS), strict=True
        )
    ]
    return replace(inputs, prompts=prompts, truncation=None)


def _cut(tokens: list[int], truncation: Truncation, frame: Frame) -> list[int]:
    """As in vLLM, the tokens that the tokenizer has added stay if they fit."""
    length, side = truncation
    if len(tokens) <= length:
        return tokens
    before, after = frame if sum(map(len, frame)) <= length else Frame()
    head = len(before) if side == "left" else length - len(after)
    return tokens[:head] + tokens[len(tokens) - (length - head) :]
