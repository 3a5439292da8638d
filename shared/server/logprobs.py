"""Logprobs in each of the shapes that clients know."""

import functools
from collections.abc import Callable, Sequence

from baton.shared.protocol.replies import Json
from baton.shared.protocol.sampling import PromptLogprob

Row = Sequence[tuple[int, float]]  # a token with its logprob, then the most likely ones


class Logprobs:
    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self.token_bytes = functools.cache(token_bytes)
        self.text = functools.cache(self._text)

    def _text(self, token: int) -> str:
        piece = self.token_bytes(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # OpenAI's spelling of a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def characters(self, token: int) -> int:
        return sum(byte & 0xC0 != 0x80 for byte in self.token_bytes(token))

    def for_completion(
        self, tokens: Sequence[int], rows: Sequence[Row | None], offsets: Sequence[int]
    ) -> Json:
        return {
            "tokens": list(map(self.text, tokens)),
            "token_logprobs": [row and _finite(row[0][1]) for row in rows],
            "top_logprobs": [row and self._by_text(row) for row in rows],
            "text_offset": offsets,
        }

    def _by_text(self, row: Row) -> dict[str, float]:
        return {self.text(token): _finite(logprob) for token, logprob in row}

    def for_chat(self, rows: Sequence[Row]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = list(self.token_bytes(token))
            return {"token": self.text(token), "logprob": _finite(logprob), "bytes": piece}

        entries = ([entry(*pair) for pair in row] for row in rows)
        return {"content": [chosen | {"top_logprobs": top} for chosen, *top in entries]}

    def for_prompt(self, scores: Sequence[PromptLogprob], alternatives: int) -> list[Json | None]:
        """vLLM's `prompt_logprobs`. Nothing predicts the first token."""

        def entries(scored: PromptLogprob) -> Json:
            ranked = enumerate(scored.logprobs[: alternatives + 1])
            return {
                str(token): {
                    "logprob": _finite(logprob),
                    "rank": place or scored.rank,
                    "decoded_token": self.text(token),
                }
                for place, (token, logprob) in ranked
            }

        return [None, *map(entries, scores)]


def _finite(logprob: float) -> float:
    """JSON has no -inf or NaN. OpenAI sends -9999 in their place."""
    return logprob if logprob > -9999 else -9999.0
