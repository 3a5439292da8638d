"""What a core serves, by name and by fingerprint."""

from dataclasses import dataclass

import msgspec
import xxhash

from baton.shared.engine.engine import Engine
from baton.shared.generation.defaults import Defaults
from baton.shared.generation.model_text import ModelText
from baton.shared.protocol import routed
from baton.shared.protocol.errors import ApiError


@dataclass
class Identity:
    """The fingerprint covers all that decides an answer's bits, and nothing else. Its first half
    covers what decides a KV cache, which is all that a prefill worker must share with decode."""

    names: tuple[str, ...]  # the model's, in the API
    fingerprint: str  # Replies carry it as `system_fingerprint`.
    parts: dict[str, str]  # what it was made from, to tell an operator how two workers differ

    @classmethod
    def of(
        cls,
        names: tuple[str, ...],
        engine: Engine,
        text: ModelText,
        defaults: Defaults,
    ) -> "Identity":
        others = {
            **text.definition(),
            "end tokens": sorted(text.end_tokens),
            "sampling defaults": defaults,
        }
        identity = cls(names, "", {name: _digest(value) for name, value in others.items()})
        identity.follow(engine)
        return identity

    def follow(self, engine: Engine) -> None:
        """Updates the fingerprint's first half to the weights that the engine has now."""
        cache = engine.fingerprint
        values = _digest(cache.weights), cache.precision, engine.kernels
        arithmetic = dict(zip(routed.KV_PARTS, values, strict=True))
        language = {name: value for name, value in self.parts.items() if name not in arithmetic}
        self.fingerprint = f"fp_{_digest(arithmetic)}_{_digest(language)}"
        self.parts = arithmetic | language

    def check(self, planned_under: str) -> None:
        """Refuses a task that was planned under another fingerprint. A task for prefill names only
        the first half of one."""
        if not self.fingerprint.startswith(planned_under):
            raise ApiError(
                f"The task was planned under the fingerprint {planned_under[:100]!a}, but this "
                f"worker has {self.fingerprint}.",
                status=routed.OTHER_FINGERPRINT,
            )


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value, order="deterministic"))[:12]
