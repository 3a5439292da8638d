"""What the flags say about an engine, as frozen values. Loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.shared.parallel.layout import ParallelLayout

# The values of --quantization. The first kind changes the weights at load. The second is vLLM's
# names for a checkpoint's own format, which are only checked against the checkpoint.
QUANTIZATIONS_AT_LOAD = "w8a8", "w4a8"
CHECKPOINT_FORMATS = (
    *("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16"),
    *("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "gpt_oss_mxfp4"),
    *("quark", "ascend", "gguf"),
    *("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
)


@dataclass(frozen=True)
class ModelOptions:
    model: str
    dtype: str = "auto"
    quantization: str | None = None
    device: str = "cpu"
    kernels: str = "auto"
    threads: int | None = None
    mtp: bool = False  # whether to load the multi-token prediction layer
    cache_dtype: str = "auto"
    revision: str | None = None
    download_dir: str | None = None
    tokenizer: str | None = None  # None is the model's own
    tokenizer_revision: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # of config.json
    hub_token: str | bool | None = field(default=None, repr=False)
    draft_model: str | None = None  # the checkpoint that `mtp` reads, if it is not the model's own
    draft_revision: str | None = None


@dataclass(frozen=True)
class Speculation:
    method: str
    tokens: int = 1
    lookup_min: int | None = None
    lookup_max: int | None = None


@dataclass(frozen=True)
class DiskOptions:
    """The prefix cache on disk."""

    folder: Path
    size: int = 16 << 30  # in bytes


@dataclass(frozen=True)
class CacheOptions:
    block_size: int | None = None
    num_blocks: int | None = None
    max_model_len: int | None = None
    memory_fraction: float = 0.9
    prefix_caching: bool = True
    workers_on_host: int = 1  # They divide the default prefix cache.
    pool_bytes: int | None = None  # for each rank, unless `num_blocks` is given
    disk: DiskOptions | None = None


@dataclass(frozen=True)
class StepLimits:
    """The most that one step may hold."""

    tokens: int = 512
    sequences: int = 128
    prompts: int | None = None
    passes: int = 8  # in a row, if they are quick and only decode


@dataclass(frozen=True)
class Balancing:
    window: int = 1000  # steps whose loads count
    interval: int = 3000  # steps from one look at them to the next
    background: bool = False
    logged: bool = False


@dataclass(frozen=True)
class ParallelOptions:
    layout: ParallelLayout
    exchange: str | None = None  # None lets each step choose
    balancing: Balancing | None = None
    launcher: str = "mp"
    shared_memory: bool = True
    numa_bind: bool = True
    numa_nodes: tuple[int, ...] = ()  # one for each rank of a host; without any, they are chosen


@dataclass(frozen=True)
class PromptOptions:
    chat_template: str | None = None
    seed: int | None = None  # of the seeds that requests without one are given
    tokenizer_mode: str = "auto"
    tool_format: str | None = None  # None takes it from the model
    reasoning_parser: str | None = None  # None takes it from the model
    scheduling_policy: str = "fcfs"  # Only with "priority" may a request go before the usual ones.
    generation_config: str = "auto"
    generation_overrides: Mapping[str, object] = field(default_factory=dict)
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    returns_experts: bool = False  # unless a request says otherwise
    joins_parts: bool = False  # whether a template gets each message as one text
    max_logprobs: int | None = None  # if it is to be less than the API's own limit


@dataclass(frozen=True)
class TransferOptions:
    role: str
    port: int = 0
    lease_seconds: float = 30.0
    timeout_seconds: float = 10.0
    public_port: int | None = None  # for tickets, where something forwards it to `port`
    curve_key: bytes | None = field(default=None, repr=False)

    @property
    def produces(self) -> bool:
        return self.role != "kv_consumer"

    @property
    def consumes(self) -> bool:
        return self.role != "kv_producer"
