"""Reads a checkpoint's config.json, with errors that name the key."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from baton.shared.errors import SetupError
from baton.shared.models.hub import read_json


class ModelConfig:
    """Typed access to a configuration. Where a method takes several keys, they are alternative
    spellings of one setting. A null counts as absent, and a setting with no default is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        return cls(read_json(folder / "config.json"))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def _get(self, keys: tuple[str, ...], kinds: tuple[type, ...], default: Any) -> Any:
        """Returns the value of the first of `keys` that is present, after checking its type."""
        key = next((key for key in keys if key in self), keys[0])
        value = self._values.get(key, default)
        if value is None:
            raise SetupError(f"config.json lacks {key}.")
        if type(value) not in kinds:
            raise SetupError(f"config.json: {key} must be {kinds[0].__name__}, not {value!r}.")
        return value

    def integer(self, *keys: str, default: int | None = None, minimum: int = 1) -> int:
        value = int(self._get(keys, (int,), default))
        if value < minimum:
            raise SetupError(f"config.json: {keys[0]} must be at least {minimum}, not {value}.")
        return value

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._get(keys, (float, int), default))

    def flag(self, *keys: str, default: bool = False) -> bool:
        return bool(self._get(keys, (bool,), default))

    def text(self, *keys: str, default: str | None = None) -> str:
        return str(self._get(keys, (str,), default))

    def integers(self, key: str) -> list[int]:
        """Returns a setting that may be one integer, a list of them or absent, as a list."""
        value = self._get((key,), (list, int), [])
        return [ModelConfig({key: item}).integer(key, minimum=0) for item in _as_list(value)]

    def section(self, *keys: str) -> "ModelConfig":
        """Returns a nested object, which is empty if it is absent."""
        return ModelConfig(self._get(keys, (dict,), {}))

    def require(self, key: str, supported: object) -> None:
        """Refuses any value but `supported`, since the forward pass would silently get it wrong."""
        if self._values.get(key, supported) != supported:
            raise SetupError(f"config.json: {key} = {self._values[key]!r} is not supported.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def end_tokens(folder: Path) -> frozenset[int]:
    """Returns the tokens that end an answer. Instruction-tuned models list theirs in
    generation_config.json."""
    files = [folder / "config.json", folder / "generation_config.json"]
    configs = [ModelConfig(read_json(file)) for file in files if file.exists()]
    return frozenset(token for config in configs for token in config.integers("eos_token_id"))
