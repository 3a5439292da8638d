"""Plans a request: checks it against the model, and decides all that it leaves open."""

import hashlib
import random
import secrets
import time
from typing import TypeVar

from msgspec.structs import replace

from baton.shared.generation.checks import check_ids, check_length
from baton.shared.generation.defaults import Defaults
from baton.shared.generation.identity import Identity
from baton.shared.generation.model_text import ModelText
from baton.shared.generation.truncation import truncated
from baton.shared.options import PromptOptions
from baton.shared.protocol.body import convert
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_PROMPT_LOGPROBS, BadSequences
from baton.shared.protocol.messages import Conversation
from baton.shared.protocol.request import GenerationRequest
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Grammar, OutputFormat, Prompt, Task, TextOptions
from baton.shared.text.reasoning import reasoning_in

_PROMPT_ENDING = 16  # tokens, which is enough to hold a reasoning tag

T = TypeVar("T")


class Planner:
    def __init__(
        self,
        text: ModelText,
        defaults: Defaults,
        options: PromptOptions,
        identity: Identity,
        context: int,
    ) -> None:
        """A request may have `context` tokens at most."""
        self.defaults = defaults
        self._text = text
        self._names = identity.names
        self._identity = identity
        self._context = context
        self._returns_experts = options.returns_experts
        self._takes_priorities = options.scheduling_policy == "priority"
        self._max_logprobs = options.max_logprobs
        self._seeds = random.Random(options.seed)

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self._names:
            served = ", ".join(self._names)
            message = f"The model {asked[:200]!r} does not exist. This server has {served}."
            raise ApiError(message, "model", status=404)
        return asked or self._names[0]

    async def plan(self, request: GenerationRequest) -> Task:
        model = self.model_name(request.model)
        if request.priority < 0 and not self._takes_priorities:
            message = "A priority below 0 needs a server with --scheduling-policy priority."
            raise ApiError(message, "priority")
        room = self._context - (request.sampling.max_tokens or 1)
        prompts = await self._text.encode(
            await truncated(request.inputs, self._text, room),
            self._context,
            with_text=request.keeps_prompt_text,
            with_offsets=request.keeps_prompt_text and request.logprobs is not None,
        )
        sampling = self._sampling(request, prompts)
        text = self._text_options(request, prompts[0])
        return Task(
            grammar=await self._grammar(request, text.format),
            prompts=prompts,
            sampling=sampling,
            samples=request.sampling.n,
            text=text,
            cache_salt=_digest(request.cache_salt),
            priority=request.priority,
            id=secrets.token_hex(16),
            created=int(time.time()),
            model=model,
            fingerprint=self._identity.fingerprint,
            stream=request.stream,
            reply_options=request.reply_options,
        )

    def _sampling(self, request: GenerationRequest, prompts: list[Prompt]) -> Sampling:
        asked, defaults, vocabulary = request.sampling, self.defaults, self._text.vocabulary
        seed = self._seeds.getrandbits(63) if asked.seed is None else asked.seed % 2**64
        _check_reply_size(request, prompts)
        _check_logprobs(request, self._max_logprobs)
        logit_bias = {int(token): bias for token, bias in asked.logit_bias.items()}
        check_ids(logit_bias, vocabulary, "logit_bias")
        check_ids(asked.stop_token_ids, vocabulary, "stop_token_ids")
        check_ids(asked.allowed_token_ids or (), vocabulary, "allowed_token_ids")
        top_k = _given_or(asked.top_k, defaults.top_k)
        max_tokens = self._max_tokens(request, prompts)
        return Sampling(
            max_tokens=max_tokens,
            seed=seed,
            temperature=_given_or(asked.temperature, defaults.temperature),
            top_k=top_k if 0 < top_k < vocabulary else 0,
            top_p=_given_or(asked.top_p, defaults.top_p),
            min_p=_given_or(asked.min_p, defaults.min_p),
            presence_penalty=asked.presence_penalty,
            frequency_penalty=asked.frequency_penalty,
            repetition_penalty=_given_or(asked.repetition_penalty, defaults.repetition_penalty),
            logit_bias=dict.fromkeys(self._text.suppressed_tokens, -100.0) | logit_bias,
            min_tokens=min(asked.min_tokens, max_tokens),
            end_tokens=frozenset() if asked.ignore_eos else self._text.end_tokens,
            stop_tokens=frozenset(asked.stop_token_ids),
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            allowed_tokens=asked.allowed_token_ids,
            bad_sequences=self._bad_sequences(asked.bad_words),
            experts_from=self._experts_from(request, prompts),
        )

    def _experts_from(self, request: GenerationRequest, prompts: list[Prompt]) -> int | None:
        start, field = request.sampling.routed_experts_prompt_start, "routed_experts_prompt_start"
        if not _given_or(request.sampling.return_routed_experts, self._returns_experts):
            return None
        if start > (length := min(len(prompt.tokens) for prompt in prompts)):
            raise ApiError(f"{field} is {start}, but the prompt has only {length} tokens.", field)
        return start

    def _bad_sequences(self, words: tuple[str, ...]) -> BadSequences:
        """The tokens of each word, as it begins a text and as it follows a space."""
        if not words:
            return ()
        if not all(map(str.strip, words)):
            raise ApiError("bad_words holds a word that is empty or white space.", "bad_words")
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        encoded = (tuple(self._text.tokenizer.encode(each, False)) for each in spellings)
        known = [each for each in encoded if each and max(each) < self._text.vocabulary]
        return convert(list(dict.fromkeys(known)), BadSequences, "bad_words")

    def _max_tokens(self, request: GenerationRequest, prompts: list[Prompt]) -> int:
        asked, field = request.sampling, request.inputs.field
        lengths, context = [len(prompt.tokens) for prompt in prompts], self._context
        if 0 in lengths:
            raise ApiError(f"{field} must not be empty.", field)
        room = max(1, context - max(lengths))
        wanted = asked.max_tokens or min(room, self.defaults.max_new_tokens or room)
        max_tokens = min(wanted, room) if request.clamps_max_tokens else wanted
        for length in lengths:
            check_length(length, max_tokens, context, field)
        if asked.min_tokens > wanted:
            message = f"min_tokens is {asked.min_tokens}, above max_tokens of {wanted}."
            raise ApiError(message, "min_tokens")
        return max_tokens

    def _text_options(self, request: GenerationRequest, prompt: Prompt) -> TextOptions:
        asked, tokenizer = request.sampling, self._text.tokenizer
        calls = self._text.tool_format() if request.tool_use else None
        form = OutputFormat("none", calls.name if calls else None, bool(request.constraint))
        markers = calls.markers if calls else ""
        if request.parses_reasoning and (tags := self._text.reasoning):
            reasoning = tags.after(tokenizer.decode(prompt.tokens[-_PROMPT_ENDING:]))
            form = replace(form, reasoning=reasoning, reasoning_format=tags.name)
            markers += tags.markers if reasoning != "none" else ""
        stops = (asked.stop,) if isinstance(asked.stop, str) else asked.stop
        return TextOptions(
            stop=tuple(filter(None, stops)),
            include_stop=asked.include_stop_str_in_output,
            skip_special_tokens=asked.skip_special_tokens,
            kept_tokens=frozenset(tokenizer.encode(markers, False) if markers else ()),
            format=form,
            thinking_budget=self._thinking_budget(request, form),
        )

    def _thinking_budget(self, request: GenerationRequest, form: OutputFormat) -> int | None:
        """Returns the most tokens of reasoning, or None if there is no limit or no reasoning."""
        tokens, field = request.sampling.thinking_token_budget, "thinking_token_budget"
        if tokens < 0:
            return None
        if not request.parses_reasoning:
            raise ApiError(f"{field} is only for a conversation.", field)
        if not self._text.reasoning and reasoning_in("".join(self._text.template.sources)):
            raise ApiError(f"{field} needs a server with --reasoning-parser.", field)
        return None if form.reasoning == "none" else min(tokens, self._context)

    async def _grammar(self, request: GenerationRequest, form: OutputFormat) -> Grammar | None:
        if not (request.constraint or request.tool_use):
            return None
        field = request.constraint.field if request.constraint else "tools"
        if request.sampling.ignore_eos:
            raise ApiError(f"ignore_eos cannot go with {field}, which ends answers.", "ignore_eos")
        if request.sampling.allowed_token_ids:
            message = f"allowed_token_ids and {field} each constrain the answer. Keep one."
            raise ApiError(message, "allowed_token_ids")
        return await self._text.grammars.build(field, form, request.constraint, request.tool_use)


def _digest(salt: str) -> str:
    """Shortens a salt to its hash, because it travels to a prefill worker with each prompt."""
    return hashlib.sha256(salt.encode()).hexdigest() if salt else ""


def _given_or(given: T | None, default: T) -> T:
    return default if given is None else given


def _check_logprobs(request: GenerationRequest, most: int | None) -> None:
    is_chat = isinstance(request.inputs.prompts[0], Conversation)
    for field, count in (
        ("top_logprobs" if is_chat else "logprobs", request.logprobs),
        (request.prompt_logprobs_field, request.prompt_logprobs),
    ):
        if most is not None and (count or 0) > most:
            raise ApiError(f"{field} is {count}, but the server's --max-logprobs is {most}.", field)


def _check_reply_size(request: GenerationRequest, prompts: list[Prompt]) -> None:
    if request.prompt_logprobs is None:
        return
    tokens = sum(len(prompt.tokens) for prompt in prompts)
    count = request.sampling.n * tokens * (1 + request.prompt_logprobs)
    if count > MAX_PROMPT_LOGPROBS:
        field = request.prompt_logprobs_field
        raise ApiError(
            f"With {field}, the reply would hold {count:,} prompt logprobs, but it may hold "
            f"{MAX_PROMPT_LOGPROBS:,}. Ask for fewer alternatives, samples or prompts.",
            field,
        )
