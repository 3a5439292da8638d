"""What a checkpoint says about text: its tokenizer, chat template, end tokens and grammars."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from baton.shared.generation.checks import check_ids
from baton.shared.models.config import ModelConfig, end_tokens
from baton.shared.options import PromptOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation
from baton.shared.protocol.request import PromptInput, PromptInputs
from baton.shared.protocol.task import Prompt
from baton.shared.text.chat import ChatTemplate, special_tokens
from baton.shared.text.deepseek_v32 import DeepseekV32Chat
from baton.shared.text.grammar_compiler import GrammarCompiler
from baton.shared.text.tokenizer import Tokenizer
from baton.shared.text.tool_formats import TOOL_FORMATS

_LONG = 20_000  # Tokenizing more characters than this would hold up the event loop.

T = TypeVar("T")


class ModelText:
    def __init__(self, folder: Path, vocabulary: int, options: PromptOptions) -> None:
        self.folder = folder
        self.vocabulary = vocabulary  # the model's, which may differ from the tokenizer's
        self.tokenizer = Tokenizer(folder)
        self.template = _chat_encoding(folder, options)
        own_end = self.tokenizer.token_id(special_tokens(folder).get("eos_token", ""))
        ends = {*end_tokens(folder), own_end}
        self.end_tokens = frozenset(t for t in ends if t is not None and t < vocabulary)
        self.grammars = GrammarCompiler(self.tokenizer, vocabulary, self.end_tokens)
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def encode(self, inputs: PromptInputs, context: int | None = None) -> list[Prompt]:
        """Each prompt's tokens, and its text unless it came as tokens. Given a `context`, text
        that is far too long for it is refused without being tokenized in full."""
        return [await self._encode(prompt, inputs, context) for prompt in inputs.prompts]

    async def decode(self, tokens: list[int]) -> str:
        check_ids(tokens, self.vocabulary, "tokens")
        return await self._run(partial(self.tokenizer.decode, tokens), len(tokens))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self.grammars.close()

    async def _encode(
        self, given: PromptInput, inputs: PromptInputs, context: int | None
    ) -> Prompt:
        if isinstance(given, Conversation):
            given = self.template.render(given)
        if isinstance(given, str):
            if context and len(given) > (enough := max(_LONG, 16 * context)):
                await self._check_opening(given[:enough], context, inputs.field)
            encode = partial(self.tokenizer.encode, given, inputs.add_special_tokens)
            prompt = Prompt(await self._run(encode, len(given)), given)
        else:
            prompt = Prompt(given)
        check_ids(prompt.tokens, self.vocabulary, inputs.field)
        return prompt

    async def _check_opening(self, opening: str, context: int, field: str) -> None:
        count = len(await self._run(partial(self.tokenizer.encode, opening), len(opening)))
        if count > 2 * context:  # The margin covers any token that the cut has split.
            raise ApiError(
                f"This model's maximum context length is {context} tokens, but the first "
                f"{len(opening)} characters of {field} already take {count}. Shorten it.",
                field,
            )

    async def _run(self, work: Callable[[], T], size: int) -> T:
        if size < _LONG:
            await asyncio.sleep(0)  # Others get a turn, since a batch may have a thousand prompts.
            return work()
        return await asyncio.wrap_future(self._thread.submit(work))


def _chat_encoding(folder: Path, options: PromptOptions) -> ChatTemplate | DeepseekV32Chat:
    calls = TOOL_FORMATS[options.tool_format] if options.tool_format else None
    v32 = DeepseekV32Chat(calls) if calls else DeepseekV32Chat()
    if options.tokenizer_mode == "deepseek_v32":
        return v32
    template = ChatTemplate(folder, options.chat_template, calls)
    is_v32 = ModelConfig.read(folder).text("model_type") == "deepseek_v32"
    return v32 if is_v32 and not template.exists else template
