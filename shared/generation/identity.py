"""What a core serves, by name and by fingerprint."""

from dataclasses import dataclass

from baton.shared.engine.engine import Engine


@dataclass(frozen=True)
class Identity:
    names: tuple[str, ...]  # the model's, in the API
    fingerprint: str  # Replies carry it as `system_fingerprint`.

    @classmethod
    def of(cls, names: tuple[str, ...], engine: Engine) -> "Identity":
        return cls(names, f"{engine.fingerprint.weights} {engine.fingerprint.precision}")
