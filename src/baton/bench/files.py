"""Datasets from a user's file."""

import itertools
import logging
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field

from baton.bench.dataset import Conversation, Sample
from baton.bench.records import read_records
from baton.shared.errors import SetupError
from baton.shared.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# vLLM's bounds on a ShareGPT turn, in tokens, so that the two benches measure the same load.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_TURN = 4, 1024, 2048
_DEFAULT_OUTPUT = 256


class _CustomRecord(Struct):
    prompt: Annotated[str, Meta(min_length=1)]
    output_tokens: Annotated[int, Meta(ge=1)] | None = None


class _Message(Struct):
    speaker: str = field(name="from")
    value: str | None = None  # Public dumps have some nulls, which count as too short.


class _ShareGptRecord(Struct):
    conversations: list[_Message]


@dataclass(frozen=True)
class RecordOrder:
    """How the records of a file are taken."""

    shuffled: bool = True
    repeating: bool = True  # if the file has too few records


_DEFAULT_ORDER = RecordOrder()


@dataclass(frozen=True)
class CustomDataset:
    path: Path
    output_length: int | None = None
    order: RecordOrder = _DEFAULT_ORDER

    def draw(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> list[Conversation]:
        def sample(record: _CustomRecord) -> Sample:
            wanted = self.output_length or record.output_tokens or _DEFAULT_OUTPUT
            return Sample(record.prompt, len(tokenizer.encode(record.prompt)), wanted)

        records = read_records(self.path, _CustomRecord)
        if self.order.shuffled:
            rng.shuffle(records)
        return _take(([sample(record)] for record in records), count, self.path, self.order)


@dataclass(frozen=True)
class ShareGptDataset:
    """Questions from a ShareGPT file. By default, each asks for an answer as long as the file's."""

    path: Path
    output_length: int | None = None
    turns: int = 1
    order: RecordOrder = _DEFAULT_ORDER

    def draw(self, tokenizer: Tokenizer, count: int, rng: random.Random) -> list[Conversation]:
        records = read_records(self.path, _ShareGptRecord)
        if self.order.shuffled:
            rng.shuffle(records)
        usable = filter(None, (self._turns(record, tokenizer) for record in records))
        return _take(usable, count, self.path, self.order)

    def _turns(self, record: _ShareGptRecord, tokenizer: Tokenizer) -> Conversation:
        samples = (
            Sample(
                question.value or "",
                len(tokenizer.encode(question.value or "")),
                self.output_length or len(tokenizer.encode(answer.value or "", False)),
            )
            for question, answer in itertools.pairwise(record.conversations)
            if question.speaker.lower() in ("human", "user")
        )
        return list(itertools.takewhile(self._fits, itertools.islice(samples, self.turns)))

    def _fits(self, turn: Sample) -> bool:
        return (
            _SHORTEST <= turn.prompt_tokens <= _LONGEST_PROMPT
            and turn.prompt_tokens + turn.output_tokens <= _LONGEST_TURN
            and bool(self.output_length or turn.output_tokens >= _SHORTEST)
        )


def _take(
    conversations: Iterable[Conversation], count: int, path: Path, order: RecordOrder
) -> list[Conversation]:
    found = list(itertools.islice(conversations, count))
    if not found:
        raise SetupError(
            f"{path} has no question of {_SHORTEST} to {_LONGEST_PROMPT} tokens from a human or "
            f"user, with an answer of at least {_SHORTEST}."
        )
    if not order.repeating:
        return found
    if len(found) < count:
        log.warning("%s has %d usable records. They repeat, and may hit a cache.", path, len(found))
    return list(itertools.islice(itertools.cycle(found), count))
