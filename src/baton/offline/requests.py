"""Turns the arguments of `LLM.generate` and `LLM.chat` into requests, with the same checks that
a dialect makes of an HTTP request."""

from collections.abc import Mapping, Sized
from typing import Any, TypeVar

import msgspec

from baton.sampling_params import SamplingParams
from baton.shared.protocol import constraints
from baton.shared.protocol.body import checked_body, convert
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import Priority, TokenId, TopCount
from baton.shared.protocol.messages import Conversation
from baton.shared.protocol.request import GenerationRequest, PromptInputs, SamplingFields

T = TypeVar("T")


class Params(SamplingFields, frozen=True, kw_only=True):
    """A `SamplingParams` that has been checked."""

    logprobs: TopCount | bool | None = None  # As in vLLM, True stands for 1.
    prompt_logprobs: TopCount | bool | None = None
    structured_outputs: dict[str, Any] = msgspec.field(default_factory=dict)
    detokenize: bool = True


class PromptFields(msgspec.Struct, forbid_unknown_fields=True):
    """A `TextPrompt` or a `TokensPrompt` that has been checked."""

    prompt: str | None = None
    prompt_token_ids: list[TokenId] | None = None
    cache_salt: str = ""


class _Priority(msgspec.Struct):
    priority: Priority = 0


def read_params(params: SamplingParams) -> Params:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params holds {type(params).__name__}, not SamplingParams")
    checked = _read(
        vars(params) | {"allowed_token_ids": _or_none(params.allowed_token_ids)}, Params
    )
    if checked.stop and not checked.detokenize:
        raise ApiError("stop needs detokenize to be true.", "stop")
    return checked


def _or_none(tokens: Sized | None) -> Sized | None:
    return tokens if tokens is not None and len(tokens) else None


def read_priority(priority: object) -> int:
    return _read({"priority": priority}, _Priority).priority


def read_prompt(prompt: object) -> PromptFields:
    if isinstance(prompt, Mapping):
        return _read(prompt, PromptFields)
    return _read(
        {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}, PromptFields
    )


def read_conversation(fields: Mapping[str, Any]) -> Conversation:
    return _read(fields, Conversation)


def completion_request(prompt: PromptFields, params: Params) -> GenerationRequest:
    given = prompt.prompt if prompt.prompt_token_ids is None else prompt.prompt_token_ids
    if given is None:
        raise ApiError("A prompt needs prompt or prompt_token_ids.", "prompt")
    inputs = PromptInputs(prompts=[given], field="prompt", add_special_tokens=True)
    return _request(inputs, params, prompt.cache_salt, keeps_prompt_text=False)


def chat_request(conversation: Conversation | str, params: Params) -> GenerationRequest:
    """As in vLLM, tools are only shown to the model. Its answer is neither constrained by them
    nor parsed. A string is a conversation that has been rendered already."""
    inputs = PromptInputs(prompts=[conversation], field="messages", add_special_tokens=False)
    return _request(inputs, params, cache_salt="", keeps_prompt_text=True)


def _request(
    inputs: PromptInputs, params: Params, cache_salt: str, keeps_prompt_text: bool
) -> GenerationRequest:
    found = constraints.structured_outputs(params.structured_outputs)
    return GenerationRequest(
        inputs=inputs,
        sampling=params,
        logprobs=_count(params.logprobs),
        prompt_logprobs=_count(params.prompt_logprobs),
        constraint=constraints.only_constraint(found),
        parses_reasoning=inputs.field == "messages",
        keeps_prompt_text=keeps_prompt_text,
        cache_salt=cache_salt,
        clamps_max_tokens=True,
    )


def _count(given: int | None) -> int | None:
    return None if given is None else int(given)


def _read(fields: Mapping[str, Any], kind: type[T]) -> T:
    body = msgspec.to_builtins(dict(fields), str_keys=True, enc_hook=_as_python)
    return convert(checked_body(body), kind)


def _as_python(value: Any) -> Any:
    """Scripts often pass numbers and token ids from NumPy or torch."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"Baton cannot take a value of type {type(value).__name__}")
    return value.tolist()
