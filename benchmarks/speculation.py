"""Compares decode's speed with the default speculation and without any, on the default model."""

import argparse
import statistics

import torch
from torch import Tensor

from baton.cli.up import DEFAULT_MODEL
from baton.shared.protocol.messages import Conversation, Message
from benchmarks.figures import spread
from benchmarks.inprocess import InProcess

CODE = """def merge(left, right):
    result = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    result.extend(left[i:])
    result.extend(right[j:])
    return result
"""
CLASS = """class Stock:
    def __init__(self, capacity):
        self.capacity = capacity
        self.items = {}
        self.history = []

    def total(self):
        return sum(self.items.values())

    def add(self, name, count):
        if count <= 0:
            raise ValueError(f"Cannot add {count} of {name}")
        if self.total() + count > self.capacity:
            raise ValueError(f"There is no room for {count} of {name}")
        self.items[name] = self.items.get(name, 0) + count
        self.history.append((name, count))

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"There are fewer than {count} of {name}")
        self.items[name] -= count
        if not self.items[name]:
            del self.items[name]
        self.history.append((name, -count))

    def undo(self):
        name, change = self.history.pop()
        self.items[name] = self.items.get(name, 0) - change

    def scarce(self, limit=3):
        return sorted(name for name, count in self.items.items() if count < limit)

    def report(self):
        width = max(map(len, self.items), default=0)
        lines = [f"{name:{width}} {count:5}" for name, count in sorted(self.items.items())]
        lines.append(f"{self.total()} of {self.capacity} places are taken")
        return lines
"""
TEXT = (
    "The ferry leaves the north pier at a quarter past seven, unless the harbour master has raised "
    "the red flag. Passengers with bicycles board first and leave them on the low deck. In winter "
    "the crossing takes nearly an hour, because the captain keeps well east of the sandbanks, and "
    "the kiosk sells only tea and ginger biscuits. Return tickets stay valid for three days."
)
THINGS = "tides", "seasons", "volcanoes", "rainbows", "earthquakes", "glaciers", "comets", "deserts"
ONLY_CODE = "Reply with the whole code only.\n\n"
# The most tokens in an answer, and the requests that run together.
TASKS = {
    "Edit a function": (128, [f"Rename the function to merge_sorted. {ONLY_CODE}{CODE}"]),
    "Edit a class": (512, [f"Rename the attribute history to changes. {ONLY_CODE}{CLASS}"]),
    "Quote text": (128, [f"Repeat this text word for word.\n\n{TEXT}"]),
    "Tell a story": (128, ["Write a short story about a lighthouse keeper who finds a map."]),
    "16 streams of prose": (
        128,
        [f"{ask} {each}." for each in THINGS for ask in ("Explain", "Write a story about")],
    ),
}


def draft_counts(baton: InProcess) -> Tensor:
    metrics = baton.engine.metrics
    counters = metrics.accepted_tokens, metrics.draft_tokens
    return torch.tensor([next(iter(each.collect())).samples[0].value for each in counters])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=["w8a8", "w4a8"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    flags = [DEFAULT_MODEL, *(["-q", arguments.quantization] if arguments.quantization else [])]
    plain, drafting = InProcess(*flags), InProcess(*flags, "--speculative-config.method=auto")
    print("| Task | Without | With | Ratio | Drafts accepted |\n" + "| --- " * 5 + "|")
    for name, (most, tasks) in TASKS.items():
        chats = (Conversation(messages=[Message("user", task)]) for task in tasks)
        prompts = [plain.tokenizer.encode(plain.core.text.template.render(each)) for each in chats]
        earlier = draft_counts(drafting)
        rounds = [
            [engine.measure(prompts, most, may_end=True).decode for engine in (plain, drafting)]
            for _ in range(arguments.rounds)
        ]
        before, after = map(statistics.median, zip(*rounds, strict=True))
        ratio = spread([fast / slow for slow, fast in rounds], 2)
        accepted, drafted = (draft_counts(drafting) - earlier) // arguments.rounds
        print(f"| {name} | {before:.1f} | {after:.1f} | {ratio} | {accepted:g} of {drafted:g} |")


if __name__ == "__main__":
    main()
