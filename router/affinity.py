"""A guess at what each worker has cached, from the prompts that it was sent."""

from collections import OrderedDict

import msgspec
import xxhash

from baton.shared.protocol.body import Body

SHORTEST_STEP = 64  # bytes
REMEMBERED = 30_000  # prefixes for each worker


class Prefixes:
    """The hashes of ever longer beginnings of a request's prompt. They lie a sixteenth apart, so
    even the longest prompt has fewer than 200."""

    def __init__(self, body: Body) -> None:
        prompt = [body.get("cache_salt", ""), body.get("messages") or body.get("prompt")]
        text, digest, end = memoryview(msgspec.json.encode(prompt)), xxhash.xxh3_64(), 0
        self.size = len(text)
        self.lengths: dict[int, int] = {}  # by hash
        while (further := end + max(SHORTEST_STEP, end // 16)) <= len(text):
            digest.update(text[end:further])
            self.lengths[digest.intdigest()] = end = further


class SeenPrefixes:
    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def share_of(self, prompt: Prefixes) -> float:
        known = (length for name, length in prompt.lengths.items() if name in self._seen)
        return max(known, default=0) / prompt.size

    def add(self, prompt: Prefixes) -> None:
        for name in reversed(prompt.lengths):  # As in a worker's cache, the end is forgotten first.
            self._seen[name] = None
            self._seen.move_to_end(name)
        while len(self._seen) > REMEMBERED:
            self._seen.popitem(last=False)
