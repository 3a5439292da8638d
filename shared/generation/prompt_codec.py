"""Converts prompts between text and tokens in short steps. Requests take turns step by step, so a
long prompt holds up neither the event loop nor other prompts, and it stops with its request."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from baton.shared.generation.checks import check_ids
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.pacing import pause
from baton.shared.protocol.request import PromptInputs
from baton.shared.text import pieces
from baton.shared.text.detokenizer import Detokenizer
from baton.shared.text.tokenizer import Frame, Tokenizer

_SHORT = 20_000  # The event loop itself tokenizes fewer characters than this.
_TOKENS_IN_A_STEP = 2048


class PromptCodec:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def encode(
        self, text: str, inputs: PromptInputs, context: int | None, with_offsets: bool
    ) -> tuple[list[int], list[int]]:
        """Returns the tokens, and their offsets if they are wanted. Tokens that the tokenizer adds,
        such as BOS, take up no characters."""
        field = inputs.field
        before, after = self._tokenizer.frame if inputs.add_special_tokens else Frame()
        check_ids((*before, *after), self._vocabulary, field)
        tokens, offsets = list(before), [0] * len(before)
        async for piece in self._pieces(text, field, with_offsets):
            check_ids(piece.tokens, self._vocabulary, field)
            tokens += piece.tokens
            offsets += piece.offsets
            # A prompt that is only somewhat too long is counted to its end, for the error message.
            if context and len(tokens) > 2 * context and piece.end < len(text):
                raise ApiError(
                    f"This model's maximum context length is {context} tokens, but the first "
                    f"{piece.end} characters of {field} already take {len(tokens)}. Shorten it.",
                    field,
                )
        tokens += after
        return tokens, offsets + [len(text)] * len(after) if with_offsets else []

    async def decode(
        self, tokens: list[int], field: str, with_offsets: bool
    ) -> tuple[str, list[int]]:
        """Returns the text, special tokens included, and the tokens' offsets if they are wanted."""
        detokenizer = Detokenizer(self._tokenizer, opens_text=True)
        texts: list[str] = []
        offsets: list[int] = []
        for start in range(0, len(tokens), _TOKENS_IN_A_STEP):
            if start:
                await pause()
            step = tokens[start : start + _TOKENS_IN_A_STEP]
            check_ids(step, self._vocabulary, field)
            if with_offsets:
                new_texts, new_offsets = zip(*map(detokenizer.push, step), strict=True)
                texts.append("".join(new_texts))
                offsets += new_offsets
            else:
                texts.append(detokenizer.extend(step))
        return "".join([*texts, detokenizer.flush()]), offsets

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _pieces(
        self, text: str, field: str, with_offsets: bool
    ) -> AsyncIterator[pieces.Piece]:
        steps = pieces.encode_in_pieces(self._tokenizer, text, with_offsets)
        if len(text) < _SHORT:
            for short in steps:
                yield short
            return
        try:
            while piece := await asyncio.wrap_future(self._thread.submit(next, steps, None)):
                yield piece
        except pieces.UnbrokenTextError:
            raise ApiError(
                f"{field} goes on for more than {pieces.MAX_UNBROKEN_BYTES:,} bytes without a "
                "break between words, which is more than Baton tokenizes. Shorten it.",
                field,
            ) from None
