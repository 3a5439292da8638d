"""Guesses what each worker has cached, from the prompts that it was sent."""

import functools
from collections import OrderedDict
from typing import Any

import msgspec
import xxhash

SHORTEST_STEP = 64  # bytes
REMEMBERED = 30_000  # prefixes for each worker


@functools.cache
def _skimmer(field: str) -> msgspec.json.Decoder[Any]:
    """It skips all other fields without building anything, however many they are."""
    fields = [(name, msgspec.Raw, msgspec.Raw(b"null")) for name in ("cache_salt", field)]
    return msgspec.json.Decoder(msgspec.defstruct("Skimmed", fields))


def prompt_text(body: bytes, field: str) -> bytes:
    """A request's cache salt and its prompt, as JSON without white space. The body is only
    skimmed: a worker parses it, and says what is wrong with it."""
    try:
        salt, prompt = map(bytes, msgspec.structs.astuple(_skimmer(field).decode(body)))
        return (b'""' if salt == b"null" else salt) + prompt.translate(None, b" \t\n\r")
    except (msgspec.DecodeError, ValueError, RecursionError):
        return body


class Prefixes:
    """The hashes of ever longer beginnings of a prompt. Each beginning is a sixteenth longer than
    the one before, so even the longest prompt has fewer than 200."""

    def __init__(self, prompt: bytes) -> None:
        text, digest, end = memoryview(prompt), xxhash.xxh3_64(), 0
        self.size = max(1, len(text))
        self.lengths: dict[int, int] = {}  # by hash
        while (further := end + max(SHORTEST_STEP, end // 16)) <= len(text):
            digest.update(text[end:further])
            self.lengths[digest.intdigest()] = end = further


class SeenPrefixes:
    """The beginnings of the prompts that one worker was sent most recently."""

    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def share_of(self, prompt: Prefixes) -> float:
        """How much of the prompt, from 0 to 1, the worker has seen before."""
        known = (length for name, length in prompt.lengths.items() if name in self._seen)
        return max(known, default=0) / prompt.size

    def add(self, prompt: Prefixes) -> None:
        for name in reversed(prompt.lengths):  # As in a worker's cache, the end is forgotten first.
            self._seen[name] = None
            self._seen.move_to_end(name)
        while len(self._seen) > REMEMBERED:
            self._seen.popitem(last=False)
