"""Logprobs in each of the shapes that OpenAI's and vLLM's clients know."""

import functools
from collections.abc import Sequence

from baton.shared.dialects.dialect import Json, TokenBytes
from baton.shared.protocol.sampling import TokenLogprobs

Entries = Sequence[tuple[int, float]]  # as in `TokenLogprobs`


@functools.lru_cache(1 << 18)
def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # OpenAI's spelling of a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class LogprobFormats:
    def __init__(self, token_bytes: TokenBytes, as_ids: bool = False) -> None:
        self.token_bytes = token_bytes
        self._as_ids = as_ids

    def text(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else _spelling(self.token_bytes(token))

    def for_completion(
        self, tokens: Sequence[int], rows: Sequence[Entries | None], offsets: Sequence[int]
    ) -> Json:
        return {
            "tokens": list(map(self.text, tokens)),
            "token_logprobs": [row and _finite(row[0][1]) for row in rows],
            "top_logprobs": [row and self._by_text(row) for row in rows],
            "text_offset": offsets,
        }

    def _by_text(self, row: Entries) -> dict[str, float]:
        return {self.text(token): _finite(logprob) for token, logprob in row}

    def for_chat(self, rows: Sequence[Entries]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = list(self.token_bytes(token))
            return {"token": self.text(token), "logprob": _finite(logprob), "bytes": piece}

        entries = ([entry(*pair) for pair in row] for row in rows)
        return {"content": [chosen | {"top_logprobs": top} for chosen, *top in entries]}

    def for_prompt(self, rows: Sequence[TokenLogprobs], alternatives: int) -> list[Json | None]:
        """vLLM's `prompt_logprobs`. Nothing predicts the first token."""

        def entries(row: TokenLogprobs) -> Json:
            ranked = enumerate(row.entries[: alternatives + 1])
            return {
                str(token): {
                    "logprob": _finite(logprob),
                    "rank": position or row.rank,
                    "decoded_token": _spelling(self.token_bytes(token)),
                }
                for position, (token, logprob) in ranked
            }

        return [None, *map(entries, rows)]


def _finite(logprob: float) -> float:
    """JSON has no -inf or NaN. OpenAI sends -9999 in their place."""
    return logprob if logprob > -9999 else -9999.0
