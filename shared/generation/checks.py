"""The checks of a request or a task that their types cannot express."""

from collections.abc import Iterable, Sized

from baton.shared.protocol import limits
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation
from baton.shared.protocol.request import GenerationRequest, PromptInputs
from baton.shared.protocol.task import Task
from baton.shared.text.reasoning import REASONING_FORMATS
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


def check_total(prompt_tokens: int, field: str) -> None:
    """Limits the tokens of all of a request's prompts together."""
    if prompt_tokens > limits.MAX_PROMPT_TOKENS:
        raise ApiError(
            f"{field} holds more than {limits.MAX_PROMPT_TOKENS:,} tokens. Send several requests.",
            field,
        )


def check_inputs(inputs: PromptInputs) -> None:
    for prompt in inputs.prompts:
        if isinstance(prompt, Conversation):
            _check_size(prompt.messages, limits.MAX_MESSAGES, inputs.field, "messages")


def check_request(request: GenerationRequest) -> None:
    """Refuses sizes past their limits before any work is spent on them."""
    check_inputs(request.inputs)
    _check_salt(request.cache_salt)


def _check_salt(salt: str) -> None:
    _check_size(salt, limits.MAX_SALT_LENGTH, "cache_salt", "characters")


def _check_size(value: Sized, most: int, field: str, unit: str) -> None:
    if len(value) > most:
        raise ApiError(f"{field} holds {len(value):,} {unit}, but it may hold {most:,}.", field)


def check_task(task: Task, sent: list[list[int]], vocabulary: int, context: int) -> None:
    """Refuses a task that this worker cannot run. It may have been planned on a worker with a
    larger pool, and nothing from a socket may reach the kernels unchecked."""
    sampling = task.sampling
    if task.choices > limits.MAX_CHOICES or len(sent) > task.choices:
        raise ApiError("The task has too many choices, or tokens for more than it has.")
    if any(len(tokens) > sampling.max_tokens for tokens in sent):
        raise ApiError("The tokens that were sent go past the end of an answer.")
    _check_salt(task.cache_salt)
    _check_size(sampling.logit_bias, limits.MAX_LOGIT_BIASES, "logit_bias", "entries")
    _check_size(sampling.stop_tokens, limits.MAX_STOP_TOKENS, "stop_token_ids", "ids")
    check_total(total := sum(len(prompt.tokens) for prompt in task.prompts), "prompt")
    scored = 0 if sampling.prompt_logprobs is None else 1 + sampling.prompt_logprobs
    if task.samples * total * scored > limits.MAX_PROMPT_LOGPROBS:
        raise ApiError("The task asks for too many prompt logprobs.")
    for prompt in task.prompts:
        check_length(len(prompt.tokens), max(1, sampling.max_tokens), context, "prompt")
        check_ids(prompt.tokens, vocabulary, "prompt")
    listed = sampling.logit_bias, sampling.end_tokens, sampling.stop_tokens
    for tokens in (*sent, *listed, sampling.allowed_tokens or (), *sampling.bad_sequences):
        check_ids(tokens, vocabulary, "task")
    if sampling.min_tokens > sampling.max_tokens:
        raise ApiError("The task's min_tokens is above its max_tokens.")
    if sampling.top_k >= vocabulary or sampling.seed >= 2**64:
        raise ApiError("The task's top_k or seed is out of range.")
    if task.text.format.tool_format not in (None, *TOOL_FORMATS):
        raise ApiError("The task names an unknown format of tool calls.")
    if task.text.format.reasoning_format not in REASONING_FORMATS:
        raise ApiError("The task names an unknown format of reasoning.")
