"""Reads the keyword arguments of `LLM` as a worker's flags, so that both have one definition."""

import json
from collections.abc import Mapping
from typing import Any

from baton.flags import engine_flags, parsing
from baton.flags.engine_flags import WorkerOptions
from baton.shared.errors import SetupError
from baton.shared.protocol.limits import MAX_LOGPROBS

# vLLM's arguments that change no answer, whatever their value.
_WITHOUT_EFFECT = {
    "compilation_config",
    "disable_log_stats",
    "enable_chunked_prefill",
    "swap_space",
    "use_tqdm_on_load",
}
# vLLM's arguments that Baton lacks, each with the values that ask for nothing.
_ONLY: dict[str, Any] = {
    "cpu_offload_gb": [0],
    "download_dir": [],
    "enable_lora": [False],
    "hf_overrides": [{}],
    "hf_token": [True],
    "kv_cache_memory_bytes": [],
    "load_format": ["auto", "safetensors", "gguf"],
    "max_logprobs": range(MAX_LOGPROBS + 1),
    "pipeline_parallel_size": [1],
    "revision": ["main"],
    "runner": ["auto", "generate"],
    "skip_tokenizer_init": [False],
    "task": ["auto", "generate"],
    "tokenizer_revision": ["main"],
}
_INSTEAD = {
    "download_dir": "Set HF_HUB_CACHE.",
    "hf_token": "Set HF_TOKEN.",
    "kv_cache_memory_bytes": "Use num_gpu_blocks_override.",
    "tokenizer": "Baton uses the model's own, also in a GGUF file.",
}


def options_of(model: str, arguments: Mapping[str, Any]) -> WorkerOptions:
    """`None` leaves an argument at its default. So does a `max_model_len` of -1, with which vLLM
    takes the longest context that fits."""
    parser = parsing.Parser(add_help=False)
    engine_flags.define(parser)
    defaults, words = vars(parser.parse_args([])), [f"--model={model}"]
    only = _ONLY | {"tokenizer": [model]}
    for name, value in arguments.items():
        if value is None or name in _WITHOUT_EFFECT or (name, value) == ("max_model_len", -1):
            continue
        if name in only and value not in only[name]:
            if name in _INSTEAD:  # The message leaves out the value, which may be a secret.
                raise SetupError(f"{name} is not supported. {_INSTEAD[name]}")
            raise SetupError(f"{name}={value!r} is not supported.")
        if name in defaults:
            words += _words(name, value, defaults[name])
        elif name not in only:
            raise TypeError(f"LLM() got an unexpected keyword argument {name!r}")
    given = parser.parse_args(words)
    options = engine_flags.standalone_options(given)
    engine_flags.log_mappings(given)
    return options


def _words(name: str, value: Any, default: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(default, bool):
        return [] if bool(value) == default else [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(str, value)]
    if isinstance(value, Mapping):
        return [f"--{flag}={json.dumps(value)}"]
    return [f"--{flag}={str(value).removeprefix('torch.') if name == 'dtype' else value}"]
