"""From a request and its prompts' tokens to what the engine runs, checked against the model."""

import asyncio
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from baton.shared.models.config import end_tokens
from baton.shared.options import PromptOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD
from baton.shared.protocol.requests import MAX_PROMPT_LOGPROBS, CompletionRequest
from baton.shared.protocol.routed import Pinned
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.structure import FunctionCall
from baton.shared.server.defaults import Defaults
from baton.shared.server.forms import calling_of, constraint_of
from baton.shared.server.prompts import Prompts, Request
from baton.shared.text.chat import special_tokens
from baton.shared.text.form import END_THINK, THINK, AnswerForm
from baton.shared.text.guide import Guide, Guides

_PROMPT_TAIL = 16  # tokens: enough to hold a reasoning tag


@dataclass(frozen=True)
class Prompt:
    """One of a request's, with all that decides its answer."""

    tokens: list[int]
    params: Sampling
    form: AnswerForm
    guide: Guide | None
    echo: str | None


class Planner:
    def __init__(self, folder: Path, prompts: Prompts, options: PromptOptions) -> None:
        self.defaults = Defaults.read(folder, options)
        self._prompts = prompts
        self._parts_reasoning = options.reasoning
        own_end = prompts.tokenizer.token_id(special_tokens(folder).get("eos_token", ""))
        ends = {*end_tokens(folder), own_end}
        self._end_tokens = frozenset(t for t in ends if t is not None and t < prompts.vocabulary)
        self._guides = Guides(folder, prompts.tokenizer, prompts.vocabulary, self._end_tokens)
        self._seeds = random.Random(options.seed)
        self._grammar_thread = ThreadPoolExecutor(1, "grammar")

    def seed(self, request: Request) -> int:
        return self._seeds.getrandbits(63) if request.seed is None else request.seed % 2**64

    async def plan(self, request: Request, pinned: Pinned, context: int) -> list[Prompt]:
        _check_reply_size(request, pinned)
        form = self._form(request, pinned.prompts[0])
        shared = self._params(request, form, pinned.seed)
        params = [
            replace(shared, max_tokens=self._max_tokens(request, len(tokens), context))
            for tokens in pinned.prompts
        ]
        guide, echoes = await self._guide(request, form), await self._echoes(request, pinned)
        return [
            Prompt(tokens, own, form, guide, echo)
            for tokens, own, echo in zip(pinned.prompts, params, echoes, strict=True)
        ]

    def _form(self, request: Request, prompt: list[int]) -> AnswerForm:
        if isinstance(request, CompletionRequest):
            return AnswerForm(constraint=constraint_of(request))
        calling = calling_of(request, self._prompts.template.calls)
        return AnswerForm(self._reasoning(prompt), constraint_of(request), calling)

    def _reasoning(self, prompt: list[int]) -> Literal["none", "possible", "begun"]:
        """A template begins the reasoning, closes it empty, or leaves it to the model."""
        if not self._parts_reasoning:
            return "none"
        ending = self._prompts.tokenizer.decode(prompt[-_PROMPT_TAIL:]).rstrip()
        if ending.endswith(END_THINK):
            return "none"
        return "begun" if ending.endswith(THINK) else "possible"

    async def _guide(self, request: Request, form: AnswerForm) -> Guide | None:
        if not (field := form.guided_by):
            return None
        if request.ignore_eos:
            raise ApiError(f"ignore_eos cannot go with {field}, which ends answers.", "ignore_eos")
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._grammar_thread, self._guides.of, form, field)

    async def _echoes(self, request: Request, pinned: Pinned) -> Sequence[str | None]:
        if not (isinstance(request, CompletionRequest) and request.echo):
            return [None] * len(pinned.prompts)
        if len(given := request.prompts) != len(pinned.prompts):
            raise ApiError(f"{FIELD} is for another number of prompts.", FIELD)
        return [each if isinstance(each, str) else await self._prompts.text(each) for each in given]

    def _params(self, request: Request, form: AnswerForm, seed: int) -> Sampling:
        logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
        self._prompts.check_ids(list(logit_bias), "logit_bias")
        self._prompts.check_ids(request.stop_token_ids, "stop_token_ids")
        stops = (request.stop,) if isinstance(request.stop, str) else request.stop
        return Sampling(
            max_tokens=0,  # Each prompt has its own.
            seed=seed,
            temperature=request.temperature,
            top_k=request.top_k if 0 < request.top_k < self._prompts.vocabulary else 0,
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
            kept_tokens=self._markers(form),
            logprobs=request.alternatives,
            prompt_logprobs=request.prompt_alternatives,
        )

    def _markers(self, form: AnswerForm) -> frozenset[int]:
        """The tokens that the answer's reader must see, special or not."""
        text = THINK + END_THINK if form.reasoning != "none" else ""
        text += form.calling.format.write([FunctionCall("")] * 2) if form.calling else ""
        return frozenset(
            self._prompts.tokenizer.encode(text, add_special_tokens=False) if text else ()
        )

    def _max_tokens(self, request: Request, prompt_length: int, context: int) -> int:
        field = request.prompt_field
        if prompt_length == 0:
            raise ApiError(f"{field} must not be empty.", field)
        if request.wants_no_tokens and not request.echo:
            raise ApiError(
                "max_tokens must be at least 1, or else echo must be true.", "max_tokens"
            )
        max_tokens = request.max_completion_tokens or request.max_tokens
        if max_tokens is None:
            max_tokens = min(context - prompt_length, self.defaults.max_tokens or context)
        max_tokens = max(1, max_tokens)
        if prompt_length + max_tokens > context:
            raise ApiError(
                f"This model's maximum context length is {context} tokens, but the request needs "
                f"{prompt_length + max_tokens}: {prompt_length} in the prompt and {max_tokens} "
                f"for max_tokens. Shorten the prompt or lower max_tokens.",
                field if prompt_length >= context else "max_tokens",
            )
        if request.min_tokens > max_tokens:
            message = f"min_tokens is {request.min_tokens}, above max_tokens of {max_tokens}."
            raise ApiError(message, "min_tokens")
        return max_tokens


def _check_reply_size(request: Request, pinned: Pinned) -> None:
    if (alternatives := request.prompt_alternatives) is None:
        return
    count = request.n * sum(map(len, pinned.prompts)) * (1 + alternatives)
    if count > MAX_PROMPT_LOGPROBS:
        field = "echo" if request.prompt_logprobs is None else "prompt_logprobs"
        raise ApiError(
            f"With {field}, the reply would hold {count:,} prompt logprobs, but it may hold "
            f"{MAX_PROMPT_LOGPROBS:,}. Ask for fewer alternatives, samples or prompts.",
            field,
        )
