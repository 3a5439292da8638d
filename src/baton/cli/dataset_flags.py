"""The benches' flags for their prompts, under the names of `vllm bench serve`."""

import argparse
from pathlib import Path
from typing import Any

from baton.bench.dataset import Dataset, RandomDataset
from baton.bench.files import CustomDataset, RecordOrder, ShareGptDataset
from baton.flags import parsing
from baton.shared.errors import SetupError

# Each dataset's own flags, with their defaults.
_FLAGS: dict[str, dict[str, Any]] = {
    "random": {"input_len": 1024, "output_len": 128, "range_ratio": 0.0, "prefix_len": 0},
    "prefix_repetition": {
        "suffix_len": 256,
        "output_len": 128,
        "prefix_len": 256,
        "num_prefixes": 10,
    },
    "sharegpt": {"output_len": None},
    "custom": {"output_len": None},
}
_TYPES = {"range_ratio": parsing.bounded(float, 0, 1), "prefix_len": parsing.bounded(int, 0)}


def _flag(dataset: str, name: str) -> str:
    return f"--{dataset}-{name}".replace("_", "-")


def define(parser: argparse.ArgumentParser, conversations: bool = True) -> None:
    """Without `conversations`, each prompt stands alone and there is no --num-turns."""
    add = parser.add_argument_group("prompts").add_argument
    add("--dataset-name", choices=_FLAGS, default="random")
    add("--dataset-path", type=Path, help="a JSON or JSONL file, for sharegpt and custom")
    add("--num-prompts", type=parsing.count, default=1000, help="(default: 1000)")
    add("--input-len", type=parsing.count, help="the same as --random-input-len")
    add("--output-len", type=parsing.count, help="tokens in each answer, for any dataset")
    add("--disable-shuffle", action="store_true", help="take a file's records in their order")
    add("--no-oversample", action="store_true", help="never repeat a file's records")
    if conversations:
        add(
            "--num-turns",
            type=parsing.count,
            help="for each prompt, as a conversation (default: 1)",
        )
    parser.set_defaults(num_turns=1)
    for dataset, flags in _FLAGS.items():
        for name, default in flags.items():
            shown = "the file's" if default is None else default
            kind = _TYPES.get(name, parsing.count_or_auto if default is None else parsing.count)
            add(_flag(dataset, name), type=kind, metavar="N", help=f"(default: {shown})")


def dataset(given: argparse.Namespace) -> Dataset:
    chosen, path, turns = given.dataset_name, given.dataset_path, given.num_turns
    if given.input_len and chosen != "random":
        raise SetupError("--input-len needs --dataset-name random.")
    # As in vLLM, the dataset's own flag goes before these.
    general = {"input_len": given.input_len, "output_len": given.output_len}
    values = _FLAGS[chosen] | {name: value for name, value in general.items() if value}
    for owner, flags in _FLAGS.items():
        for name in flags:
            if (value := getattr(given, f"{owner}_{name}")) is None:
                continue
            if owner != chosen:
                raise SetupError(f"{_flag(owner, name)} needs --dataset-name {owner}.")
            values[name] = value
    if (chosen in ("sharegpt", "custom")) != bool(path):
        raise SetupError("--dataset-path and --dataset-name sharegpt or custom go together.")
    output = values["output_len"]
    order = RecordOrder(not given.disable_shuffle, not given.no_oversample)
    if chosen == "sharegpt":
        return ShareGptDataset(path, output, turns, order)
    if chosen == "custom":
        if turns > 1:
            raise SetupError("A custom file has single prompts. For --num-turns, use sharegpt.")
        return CustomDataset(path, output, order)
    return RandomDataset(
        values.get("input_len") or values["suffix_len"],
        output,
        values.get("range_ratio", 0.0),
        values["prefix_len"],
        values.get("num_prefixes", 1),
        turns,
    )
