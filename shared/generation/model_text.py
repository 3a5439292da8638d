"""What a checkpoint says about text: its tokenizer, chat template, end tokens and grammars."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from baton.shared.errors import SetupError
from baton.shared.generation.checks import check_ids, check_total
from baton.shared.generation.prompt_codec import PromptCodec
from baton.shared.models.config import ModelConfig, end_tokens, suppressed_tokens
from baton.shared.models.model_folder import read_json
from baton.shared.options import PromptOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation, Message
from baton.shared.protocol.pacing import pause
from baton.shared.protocol.request import PromptInputs
from baton.shared.protocol.task import Prompt
from baton.shared.text import harmony
from baton.shared.text.call_syntax import ToolFormat
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.continuation import render_prompt
from baton.shared.text.deepseek_v4 import DeepseekV4Chat, Wording
from baton.shared.text.deepseek_v32 import DeepseekV32Chat
from baton.shared.text.effort import with_defaults
from baton.shared.text.end_tokens import corrected_ends
from baton.shared.text.grammar_compiler import GrammarCompiler
from baton.shared.text.harmony_chat import HarmonyChat
from baton.shared.text.reasoning import (
    HARMONY,
    REASONING_FORMATS,
    ReasoningFormat,
    reasoning_in,
    reasoning_named,
)
from baton.shared.text.render_threads import RenderThreads
from baton.shared.text.tokenizer import Tokenizer
from baton.shared.text.tool_formats import TOOL_FORMATS, format_in, format_named

ChatEncoding = ChatTemplate | HarmonyChat | DeepseekV32Chat | DeepseekV4Chat

# Clients of these families rely on finding the reasoning in the content, unless a parser is named.
_REASONING_ONLY_BY_FLAG = {
    *("deepseek_v2", "deepseekv2", "deepseek_v3", "deepseek_v32"),
    *("granitemoe", "llama", "mixtral", "qwen3_moe"),
}


class ModelText:
    """Turns requests' prompts into tokens. It reads the model's folder only when it is made."""

    def __init__(self, folder: Path, vocabulary: int, options: PromptOptions) -> None:
        self.vocabulary = vocabulary  # the model's, which may differ from the tokenizer's
        self.tokenizer = Tokenizer(folder)
        options = _with_both_parsers(options)
        self.template = _chat_encoding(folder, self.tokenizer, options)
        self._defaults = _checked_defaults(self.template, options.template_defaults)
        self._joins_parts = options.joins_parts
        self.reasoning = _reasoning(folder, self.tokenizer, self.template, options)
        stated = (t for t in (*end_tokens(folder), self.tokenizer.end_token) if t is not None)
        ends = corrected_ends(stated, self.tokenizer.added_tokens())
        self.end_tokens = frozenset(t for t in ends if t < vocabulary)
        self.suppressed_tokens = sorted({t for t in suppressed_tokens(folder) if t < vocabulary})
        self.grammars = GrammarCompiler(self.tokenizer, vocabulary, self.end_tokens)
        self._renderer = RenderThreads()
        self._codec = PromptCodec(self.tokenizer, vocabulary)

    async def encode(
        self,
        inputs: PromptInputs,
        context: int | None = None,
        with_text: bool = False,
        with_offsets: bool = False,
    ) -> list[Prompt]:
        """Each prompt's tokens and, if they are wanted, its text and the tokens' offsets in it.
        Given a `context`, text that is far too long for it is refused without being tokenized in
        full. Cancelling this stops the work."""
        prompts: list[Prompt] = []
        total = 0
        for given in inputs.prompts:
            if prompts:
                await pause()  # A batch may have a thousand prompts.
            if isinstance(given, Conversation):
                given = self.adapted(given)
                render = partial(render_prompt, self.template.render)
                given = await self._renderer.render(render, given)
            if isinstance(given, str):
                tokens, offsets = await self._codec.encode(given, inputs, context, with_offsets)
                prompt = Prompt(tokens, given if with_text else None, offsets)
            elif context and len(given) > context:
                prompt = Prompt(given)  # The planner refuses it.
            elif with_text:
                prompt = Prompt(given, *await self._codec.decode(given, inputs.field, with_offsets))
            else:
                check_ids(given, self.vocabulary, inputs.field)
                prompt = Prompt(given)
            prompts.append(prompt)
            total += len(prompt.tokens)
            if context:
                check_total(total, inputs.field)
        return prompts

    def adapted(self, conversation: Conversation) -> Conversation:
        """Applies the server's settings for the chat template."""
        if self._joins_parts:
            messages = [
                structs.replace(each, content=each.text) if isinstance(each.content, list) else each
                for each in conversation.messages
            ]
            conversation = structs.replace(conversation, messages=messages)
        return with_defaults(conversation, self._defaults)

    async def decode(self, tokens: list[int]) -> str:
        text, _ = await self._codec.decode(tokens, "tokens", with_offsets=False)
        return text

    def tool_format(self) -> ToolFormat:
        """The format in which the model calls tools. It raises an `ApiError` if Baton lacks it."""
        if self.template.has_foreign_calls:
            raise ApiError(
                "The model's chat template asks for a format of tool calls that Baton lacks, so "
                'it cannot take tools. Leave them out, or set tool_choice to "none". To impose '
                f"one of {', '.join(TOOL_FORMATS)}, start the server with --tool-call-parser.",
                "tools",
            )
        return self.template.tool_format

    def definition(self) -> dict[str, object]:
        """Returns all that decides prompts and text, as JSON values, for the fingerprint. It holds
        no path."""
        template, pretrained = self.template, self.tokenizer.pretrained
        named_tokens = sorted(pretrained.special_tokens_map.items())
        # Workers that know only <think> state whether they parse it, and must still match.
        reasoning = self.reasoning.name if self.reasoning else False
        settings = filter(None, (self._defaults, self._joins_parts))
        return {
            "tokenizer": [self.tokenizer.to_json(), named_tokens, pretrained.split_special_tokens],
            "chat template": [*template.sources, *settings],
            "tool format": None if template.has_foreign_calls else template.tool_format.name,
            "reasoning parser": reasoning == "think" or reasoning,
            **({"suppressed tokens": self.suppressed_tokens} if self.suppressed_tokens else {}),
        }

    def close(self) -> None:
        self._renderer.close()
        self._codec.close()
        self.grammars.close()


def _checked_defaults(template: ChatEncoding, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Tries the defaults once, because ones that the template refuses would fail every chat."""
    if defaults:
        trial = Conversation(messages=[Message("user", "Hi")], chat_template_kwargs=dict(defaults))
        try:
            template.render(trial)
        except ApiError as error:
            raise SetupError(f"--default-chat-template-kwargs: {error}") from None
    return dict(defaults)


def _with_both_parsers(options: PromptOptions) -> PromptOptions:
    """Harmony is one format for both calls and reasoning, so either flag stands for the other."""
    if options.tool_format == harmony.TOOL_PARSER:
        return replace(options, reasoning_parser=options.reasoning_parser or HARMONY.name)
    if options.reasoning_parser == HARMONY.name:
        return replace(options, tool_format=options.tool_format or harmony.TOOL_PARSER)
    return options


def _reasoning(
    folder: Path, tokenizer: Tokenizer, chat: ChatEncoding, options: PromptOptions
) -> ReasoningFormat | None:
    parser = options.reasoning_parser
    calls_in_harmony = chat.tool_format.name == harmony.TOOL_PARSER
    if isinstance(chat, HarmonyChat) or calls_in_harmony or parser == HARMONY.name:
        if not calls_in_harmony or parser not in (None, HARMONY.name):
            raise SetupError(
                f"Harmony, the format of gpt-oss, needs --tool-call-parser {harmony.TOOL_PARSER} "
                f"and --reasoning-parser {HARMONY.name}. Name no other parser."
            )
        return HARMONY
    if parser:
        return reasoning_named(parser, tokenizer.added_tokens())
    if isinstance(chat, DeepseekV4Chat):
        return REASONING_FORMATS["think"]
    if read_json(folder / "config.json").get("model_type") in _REASONING_ONLY_BY_FLAG:
        return None
    return reasoning_in("".join(chat.sources))


def _chat_encoding(folder: Path, tokenizer: Tokenizer, options: PromptOptions) -> ChatEncoding:
    if (mode := options.tokenizer_mode) == "auto":
        template = ChatTemplate(tokenizer, options.chat_template, options.tool_format)
        if format_in(template.sources[0]).name == harmony.TOOL_PARSER:
            return HarmonyChat(template)
        mode = ModelConfig.read(folder).text("model_type")
        if template.exists or mode not in ("deepseek_v32", "deepseek_v4"):
            return template
    calls = format_named(options.tool_format or mode)
    if mode == "deepseek_v32":
        return DeepseekV32Chat(calls)
    return DeepseekV4Chat(Wording.read(folder), calls)
