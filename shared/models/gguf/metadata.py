"""Typed access to a GGUF file's metadata, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from baton.shared.errors import SetupError

T = TypeVar("T", int, float, bool, str)


class Metadata:
    """The keys that start with `prefix`, which its methods leave out. It notes which were read."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.source = source  # the file's name in errors
        self._values, self._prefix = values, prefix
        self._read: set[str] = set()

    def section(self, name: str) -> "Metadata":
        return Metadata(self._values, self.source, f"{self._prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns a value. One with no default is required."""
        value = self._value(key, default)
        if kind is float and type(value) in (int, float):
            # The shortest decimal with these 32 bits is what the source's config.json had.
            value = float(str(np.float32(value)))
            if not math.isfinite(value):
                raise self.error(key, f"must be a finite number, not {value}")
        if type(value) is not kind:
            raise self.error(key, f"must be {kind.__name__}, not {value!r:.80}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if (size := self.get(key, int, default)) < 1:
            raise self.error(key, f"must be at least 1, not {size}")
        return size

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.get(key, kind) if key in self else None

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self._value(key, default)
        kinds = (int, float) if kind is float else (kind,)
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            raise self.error(key, f"must be an array of {kind.__name__}")
        return values

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), list)

    def of_layers(self, key: str, kind: type[T], layers: int, default: T | None = None) -> list[T]:
        """Returns each layer's value of a key that holds an array, or one value for them all."""
        if not self.is_array(key):
            return [self.get(key, kind, default)] * layers
        if len(values := self.array(key, kind)) < layers:
            raise self.error(key, f"must have a value for each of the {layers} layers")
        each = (
            Metadata({self._prefix + key: value}, self.source, self._prefix) for value in values
        )
        return [one.get(key, kind) for one in each][:layers]

    def require(self, key: str, supported: object) -> None:
        """Refuses any value but `supported`, which an absent key stands for."""
        if (value := self._value(key, supported)) != supported:
            raise self.error(key, f"= {value!r:.80} is not supported")

    def pass_over(self, *keys: str) -> None:
        """Counts keys that change no answer as read."""
        self._read.update(self._prefix + key for key in keys)

    def refuse_unread(self) -> None:
        """Refuses a key that was not read, unless its value says that the feature is off."""
        for key, value in self._values.items():
            if key.startswith(self._prefix) and key not in self._read and value:
                raise self.error(
                    key.removeprefix(self._prefix), f"= {value!r:.80} is not supported"
                )

    def error(self, key: str, problem: str) -> SetupError:
        return SetupError(f"{self.source}: {self._prefix}{key} {problem}.")

    def _value(self, key: str, default: Any) -> Any:
        self._read.add(self._prefix + key)
        if (value := self._values.get(self._prefix + key, default)) is None:
            raise self.error(key, "is missing")
        return value
