"""Checks against a model's vocabulary and context, which the types of a request cannot express."""

from collections.abc import Iterable

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_CHOICES
from baton.shared.protocol.task import Task
from baton.shared.text.tool_formats import TOOL_FORMATS


def check_ids(tokens: Iterable[int], vocabulary: int, field: str) -> None:
    if (largest := max(tokens, default=0)) >= vocabulary:
        raise ApiError(
            f"{field} holds the token id {largest}, but the model's ids end at {vocabulary - 1}.",
            field,
        )


def check_length(prompt_length: int, max_tokens: int, context: int, field: str) -> None:
    if prompt_length + max_tokens > context:
        raise ApiError(
            f"This model's maximum context length is {context} tokens, but the request needs "
            f"{prompt_length + max_tokens}: {prompt_length} in the prompt and {max_tokens} "
            f"for max_tokens. Shorten the prompt or lower max_tokens.",
            field if prompt_length >= context else "max_tokens",
        )


def check_task(task: Task, sent: list[list[int]], vocabulary: int, context: int) -> None:
    """A task may have been planned on another worker, whose pool is larger. And whatever comes
    from a socket must not reach the kernels unchecked."""
    sampling = task.sampling
    if task.choices > MAX_CHOICES or len(sent) > task.choices:
        raise ApiError("The task has too many choices, or tokens for more than it has.")
    for prompt in task.prompts:
        check_ids(prompt.tokens, vocabulary, "prompt")
        check_length(len(prompt.tokens), max(1, sampling.max_tokens), context, "prompt")
    for tokens in (*sent, sampling.logit_bias, sampling.end_tokens, sampling.stop_tokens):
        check_ids(tokens, vocabulary, "task")
    if sampling.top_k >= vocabulary or sampling.seed >= 2**64:
        raise ApiError("The task's top_k or seed is out of range.")
    if task.text.format.tool_format not in (None, *TOOL_FORMATS):
        raise ApiError("The task names an unknown format of tool calls.")
