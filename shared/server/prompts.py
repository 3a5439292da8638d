"""From a parsed request to what the engine runs, checked against the model."""

import asyncio
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from baton.shared.models.config import ModelConfig, end_tokens
from baton.shared.options import PromptOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.requests import ChatRequest, CompletionRequest
from baton.shared.protocol.routed import Pinned
from baton.shared.protocol.sampling import SamplingParams
from baton.shared.text.chat import ChatTemplate, special_tokens
from baton.shared.text.deepseek_v32 import DeepseekV32Chat
from baton.shared.text.tokenizer import Tokenizer

_LONG = 20_000  # characters or tokens; more would hold up the event loop

T = TypeVar("T")


class Prompts:
    def __init__(self, folder: Path, vocabulary: int, options: PromptOptions) -> None:
        self.tokenizer = Tokenizer(folder)
        self._template = _chat_encoding(folder, options)
        self._vocabulary = vocabulary
        ends = {
            *end_tokens(folder),
            self.tokenizer.token_id(special_tokens(folder).get("eos_token", "")),
        }
        self._end_tokens = frozenset(t for t in ends if t is not None and t < vocabulary)
        self._seeds = random.Random(options.seed)
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    def check_ids(self, tokens: Sequence[int], field: str) -> None:
        if (largest := max(tokens, default=0)) >= self._vocabulary:
            raise ApiError(
                f"{field} holds the token id {largest}, but the model's ids end at "
                f"{self._vocabulary - 1}.",
                field,
            )

    async def tokens(
        self, request: CompletionRequest | ChatRequest, context: int | None = None
    ) -> list[int]:
        """With a `context`, text that is far too long is refused without tokenizing it all."""
        if isinstance(request, ChatRequest):
            prompt: str | list[int] = self._template.render(
                request.messages, request.add_generation_prompt, request.chat_template_kwargs
            )
        else:
            prompt = request.prompt
        if isinstance(prompt, str):
            if context and len(prompt) > (enough := max(_LONG, 16 * context)):
                await self._check_opening(prompt[:enough], context, _prompt_field(request))
            encode = partial(self.tokenizer.encode, prompt, request.add_special_tokens)
            prompt = await self._run(encode, len(prompt))
        self.check_ids(prompt, _prompt_field(request))
        return prompt

    async def _check_opening(self, opening: str, context: int, field: str) -> None:
        count = len(await self._run(partial(self.tokenizer.encode, opening), len(opening)))
        if count > 2 * context:  # The margin covers any token that the cut has split.
            raise ApiError(
                f"This model's maximum context length is {context} tokens, but the first "
                f"{len(opening)} characters of {field} already take {count}. Shorten it.",
                field,
            )

    async def text(self, tokens: list[int]) -> str:
        self.check_ids(tokens, "tokens")
        return await self._run(partial(self.tokenizer.decode, tokens), len(tokens))

    async def _run(self, work: Callable[[], T], size: int) -> T:
        if size < _LONG:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def seed(self, request: CompletionRequest | ChatRequest) -> int:
        return self._seeds.getrandbits(63) if request.seed is None else request.seed % 2**64

    def params(
        self, request: CompletionRequest | ChatRequest, pinned: Pinned, context: int
    ) -> SamplingParams:
        max_tokens = _max_tokens(request, len(pinned.prompt), context)
        logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
        self.check_ids(list(logit_bias), "logit_bias")
        self.check_ids(request.stop_token_ids, "stop_token_ids")
        stops = (request.stop,) if isinstance(request.stop, str) else request.stop
        return SamplingParams(
            max_tokens=max_tokens,
            seed=pinned.seed,
            temperature=request.temperature,
            top_k=request.top_k if 0 < request.top_k < self._vocabulary else 0,
            top_p=request.top_p,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=logit_bias,
            min_tokens=request.min_tokens,
            end_tokens=frozenset() if request.ignore_eos else self._end_tokens,
            stop_tokens=frozenset(request.stop_token_ids),
            stop=tuple(filter(None, stops)),
            include_stop=request.include_stop_str_in_output,
            skip_special_tokens=request.skip_special_tokens,
            logprobs=request.alternatives,
        )


def _chat_encoding(folder: Path, options: PromptOptions) -> ChatTemplate | DeepseekV32Chat:
    if options.tokenizer_mode == "deepseek_v32":
        return DeepseekV32Chat()
    template = ChatTemplate(folder, options.chat_template)
    is_v32 = ModelConfig.read(folder).text("model_type") == "deepseek_v32"
    return DeepseekV32Chat() if is_v32 and not template.exists else template


def _prompt_field(request: CompletionRequest | ChatRequest) -> str:
    return "messages" if isinstance(request, ChatRequest) else "prompt"


def _max_tokens(request: CompletionRequest | ChatRequest, prompt_length: int, context: int) -> int:
    field = _prompt_field(request)
    if prompt_length == 0:
        raise ApiError(f"{field} must not be empty.", field)
    max_tokens = request.max_completion_tokens or request.max_tokens
    max_tokens = max_tokens or max(1, context - prompt_length)
    if prompt_length + max_tokens > context:
        raise ApiError(
            f"This model's maximum context length is {context} tokens, but the request needs "
            f"{prompt_length + max_tokens}: {prompt_length} in the prompt and {max_tokens} for "
            f"max_tokens. Shorten the prompt or lower max_tokens.",
            field if prompt_length >= context else "max_tokens",
        )
    if request.min_tokens > max_tokens:
        message = f"min_tokens is {request.min_tokens}, above max_tokens of {max_tokens}."
        raise ApiError(message, "min_tokens")
    return max_tokens
