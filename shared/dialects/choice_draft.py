"""Puts a choice together from pieces, as a client does with a stream's chunks."""

import itertools
from collections.abc import Iterable

from baton.shared.dialects.dialect import Json
from baton.shared.dialects.long_json import EncodedList
from baton.shared.protocol.events import NewToken, Part


class ChoiceDraft:
    def __init__(self, index: int) -> None:
        self.fields: Json = {"index": index}
        self.unrendered: list[NewToken] = []
        self.parts: list[Part] = []  # A message is rendered once, when it has all its parts.

    def keep_parts(self, parts: Iterable[Part]) -> None:
        for kind, run in itertools.groupby(parts, lambda part: part.kind):
            texts = [part.text for part in run]
            joined = texts if kind == "name" else ["".join(texts)]  # Each name begins a call.
            self.parts += [Part(kind, text) for text in joined]

    def merge(self, piece: Json) -> None:
        """Text and what there is for each token are appended. Other fields are replaced, unless
        by None."""
        fields = self.fields
        for name, value in piece.items():
            if name == "text":
                fields[name] = fields.get(name, "") + value
            elif name in ("token_ids", "prompt_logprobs"):
                fields.setdefault(name, EncodedList()).extend(value)
            elif name == "logprobs" and value:
                columns = fields[name] = fields.get(name) or {}
                for column, items in value.items():
                    columns.setdefault(column, EncodedList()).extend(items)
            elif value is None:
                fields.setdefault(name)
            elif isinstance(value, dict):
                fields[name] = fields.get(name, {}) | value
            else:
                fields[name] = value
