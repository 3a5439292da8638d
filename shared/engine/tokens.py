"""The tokens of a prompt, and those of a sample, which shares its prompt with the others."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import overload

import numpy as np
from numpy.typing import NDArray


class SharedPrompt:
    """A prompt's tokens, kept once for all its samples. Prompts are compared by identity."""

    def __init__(self, tokens: Iterable[int] | bytes) -> None:
        self.ids = array("i", tokens)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def distinct(self) -> NDArray[np.int64]:
        """Each of its tokens once, for the repetition penalty."""
        return np.flatnonzero(np.bincount(self.ids))


class Tokens(Sequence[int]):
    """A sample's prompt, followed by its answer so far."""

    __slots__ = ("_prompt_length", "answer", "prompt")

    def __init__(self, prompt: SharedPrompt, answer: Iterable[int] = ()) -> None:
        self.prompt = prompt
        self.answer = array("i", answer)
        self._prompt_length = len(prompt)

    def __len__(self) -> int:
        return self._prompt_length + len(self.answer)

    def __iter__(self) -> Iterator[int]:
        return chain(self.prompt.ids, self.answer)

    @overload
    def __getitem__(self, at: int) -> int: ...

    @overload
    def __getitem__(self, at: slice) -> "array[int]": ...

    def __getitem__(self, at: int | slice) -> "int | array[int]":
        """A slice must be contiguous. Its step is ignored."""
        split = self._prompt_length
        if not isinstance(at, slice):
            at = range(len(self))[at]
            return self.prompt.ids[at] if at < split else self.answer[at - split]
        start, stop, _ = at.indices(split + len(self.answer))
        if split <= start <= stop:
            return self.answer[start - split : stop - split]
        return self.prompt.ids[start:stop] + self.answer[: max(0, stop - split)]
