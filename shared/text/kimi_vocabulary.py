"""Converts Kimi's tiktoken.model to a tokenizer.json. The file holds only the tokens and their
ranks. The rest is in the checkpoint's own code, which Baton never runs, so it is stated here."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton.shared.models.gguf.pre_tokenizers import PRE_TOKENIZERS

_FILE = "tiktoken.model"
_RESERVED = 256  # ids after the ranks, for special tokens


def is_in(folder: Path, settings: Mapping[str, Any]) -> bool:
    """Other publishers' tiktoken files go with other patterns, so the class must be Moonshot's."""
    return settings.get("tokenizer_class") == "TikTokenTokenizer" and (folder / _FILE).exists()


def as_json(folder: Path, settings: Mapping[str, Any]) -> str:
    """`settings` are those of tokenizer_config.json, which names some of the reserved ids."""
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = _ranks(folder / _FILE)
    (pattern,) = PRE_TOKENIZERS["kimi-k2"].patterns
    converter: Any = TikTokenConverter
    converter = converter(pattern=pattern)
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own reader needs the package tiktoken.
    tokenizer = converter.converted()
    named = {int(token): each for token, each in settings.get("added_tokens_decoder", {}).items()}
    for token in sorted({*range(len(ranks), len(ranks) + _RESERVED), *named}):
        entry = named.get(token, {"content": f"<|reserved_token_{token}|>"})
        text, special = entry["content"], entry.get("special", True)
        tokenizer.add_tokens([AddedToken(text, special=special, normalized=False)])
        if tokenizer.token_to_id(text) != token:
            raise ValueError(f"the id {token} of {text} does not fit {_FILE}")
    return str(tokenizer.to_str())


def _ranks(file: Path) -> dict[bytes, int]:
    try:
        rows = map(bytes.split, filter(None, file.read_bytes().splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    except ValueError:
        raise ValueError(f"each line of {_FILE} must be a token in base64 and its rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"the ranks in {_FILE} must count up from 0")
    if not all(bytes([byte]) in ranks for byte in range(256)):
        raise ValueError(f"{_FILE} must have a token for each byte")
    return ranks
