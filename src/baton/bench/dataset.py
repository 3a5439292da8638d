"""The types of a bench's prompts, and the dataset that generates random ones."""

import math
import random
from dataclasses import dataclass
from typing import Protocol

from baton.shared.text.tokenizer import Tokenizer

_FITTING_ROUNDS = 20


@dataclass(frozen=True)
class Sample:
    prompt: str
    prompt_tokens: int
    output_tokens: int


Conversation = list[Sample]  # Each turn is sent with the turns and answers before it.


class Dataset(Protocol):
    def draw(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> list[Conversation]: ...


@dataclass(frozen=True)
class RandomDataset:
    """Random prompts of a chosen number of tokens. They are text, because not every server takes
    token ids."""

    input_length: int
    output_length: int
    range_ratio: float = 0.0
    prefix_length: int = 0
    prefixes: int = 1  # The number of distinct prefixes. Conversations take them in turn.
    turns: int = 1

    def draw(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> list[Conversation]:
        vocabulary = tokenizer.ordinary_tokens()
        prefixes = [rng.choices(vocabulary, k=self.prefix_length) for _ in range(self.prefixes)]
        added = len(tokenizer.encode(""))  # Special tokens that the server adds, such as BOS.

        def sample(prefix: list[int]) -> Sample:
            length = len(prefix) + max(1, self._vary(self.input_length, rng) - added)
            tokens = prefix
            # Decoding tokens and encoding the text again may change their number.
            for _ in range(_FITTING_ROUNDS):
                filled = tokens + rng.choices(vocabulary, k=max(0, length - len(tokens)))
                text = tokenizer.decode(filled[:length])
                tokens = tokenizer.encode(text, add_special_tokens=False)
                if len(tokens) == length:
                    break
            return Sample(text, len(tokens) + added, self._vary(self.output_length, rng))

        return [
            [sample([] if turn else prefixes[number % self.prefixes]) for turn in range(self.turns)]
            for number in range(count)
        ]

    def _vary(self, length: int, rng: random.Random) -> int:
        low, high = length * (1 - self.range_ratio), length * (1 + self.range_ratio)
        return rng.randint(max(1, math.floor(low)), math.ceil(high))
