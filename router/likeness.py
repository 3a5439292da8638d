"""Compares the workers' fingerprints."""

from collections.abc import Iterable
from typing import NamedTuple

from baton.shared.protocol.routed import KV_PARTS, Status

Parts = tuple[tuple[str, str], ...]


class Kind(NamedTuple):
    """What decides the answers that a worker takes part in. A prefill worker supplies only a KV
    cache, so its chat template, its sampling defaults and so on decide nothing."""

    decodes: bool
    parts: Parts  # of its fingerprint; a server that is not Baton has none

    @classmethod
    def of(cls, status: Status, role: str) -> "Kind":
        return cls(role == "decode", tuple(status.parts.items()))

    def differences(self, others: Iterable["Kind"]) -> list[str]:
        """Returns the names of the parts in which any of `others` differs from this kind."""
        ours, names = dict(self.parts), dict[str, None]()
        for other in others:
            theirs = dict(other.parts)
            compared = ours | theirs if self.decodes and other.decodes else KV_PARTS
            names |= dict.fromkeys(name for name in compared if ours.get(name) != theirs.get(name))
        return list(names)
