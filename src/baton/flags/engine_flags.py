"""The flags of a worker, under vLLM's names."""

import argparse
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.flags import parallel_flags, parsing, prompt_flags
from baton.flags.vllm_table import SERVE
from baton.shared.errors import SetupError
from baton.shared.options import (
    CHECKPOINT_FORMATS,
    QUANTIZATIONS_AT_LOAD,
    CacheOptions,
    DiskOptions,
    ModelOptions,
    ParallelOptions,
    PromptOptions,
    Speculation,
    StepLimits,
    TransferOptions,
)
from baton.shared.protocol.limits import MAX_LOGPROBS

log = logging.getLogger(__name__)

KERNELS = (
    "auto",
    "avx512",
    "avx512vnni",
    "avxvnni",
    "avx2",
    "i8mm",
    "dotprod",
    "portable",
    "triton",
    "torch",
)

_DTYPES = {None: "bfloat16", "float": "float32"}  # `SERVE.sift` turns half and float16 into None.
Seconds = Annotated[float, Meta(gt=0, le=86400)]


class _ConnectorSettings(Struct, frozen=True, forbid_unknown_fields=True):
    lease_seconds: Seconds = TransferOptions.lease_seconds
    timeout_seconds: Seconds = TransferOptions.timeout_seconds
    public_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    curve_key_file: str | None = None
    kv_lease_duration: Seconds | None = None  # vLLM's name for lease_seconds


class _TransferConfig(Struct, forbid_unknown_fields=True):
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    kv_connector: Literal["ZmqConnector"] = "ZmqConnector"
    kv_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    kv_connector_extra_config: _ConnectorSettings = _ConnectorSettings()


class _SpeculativeConfig(Struct, forbid_unknown_fields=True):
    method: Literal[
        "mtp", "deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "qwen3_next_mtp",
        "qwen3_5_mtp", "gemma4_mtp", "ngram", "ngram_gpu", "auto", "none",
    ]  # fmt: skip
    model: Annotated[str, Meta(min_length=1)] | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=64)] = 1
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=128)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=128)] | None = None


@dataclass(frozen=True)
class WorkerOptions:
    """Everything that the flags say about one worker."""

    names: tuple[str, ...]
    model: ModelOptions
    cache: CacheOptions
    limits: StepLimits
    prompts: PromptOptions
    transfer: TransferOptions | None
    speculation: Speculation | None
    parallel: ParallelOptions
    max_queued: int


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model_tag",
        nargs="?",
        metavar="MODEL",
        help="a hub id, a folder, a GGUF file, or ID:VARIANT for one on the hub",
    )
    _define_model(parser)
    prompt_flags.define(parser)
    _define_scheduling(parser)
    parallel_flags.define(parser)
    SERVE.define(parser)


def _define_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", help="the same as MODEL")
    add(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="its names in the API (default: MODEL)",
    )
    add("--revision", help="a branch, a tag or a commit of the model on the hub (default: main)")
    add("--download-dir", metavar="FOLDER", help="in place of the hub's cache")
    add("--hf-token", nargs="?", metavar="TOKEN", help="for the hub (default: $HF_TOKEN)")
    add("--tokenizer", help="another model, whose tokenizer and chat template are used")
    add("--tokenizer-revision", help="the same as --revision, for the tokenizer")
    add("--hf-overrides", action=parsing.JsonFlag, help="JSON that changes config.json")
    add("--dtype", choices=["auto", "bfloat16", "float32", "float"], default="auto")
    add(
        "--kv-cache-dtype",
        choices=["auto", "bfloat16", "int8"],
        default="auto",
        help="int8 halves the cache and, with quantised weights, gives the same bits on every "
        "processor (default: the type of --dtype)",
    )
    add(
        "--quantization",
        "-q",
        choices=[*QUANTIZATIONS_AT_LOAD, *CHECKPOINT_FORMATS],
        metavar="METHOD",
        help="quantise at load: w8a8 to int8, or w4a8 the experts to 4 bits and the rest to int8. "
        "A name such as awq or gguf only checks that the checkpoint has that format",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--kernels", choices=KERNELS, default="auto")
    add(
        "--threads",
        type=parsing.bounded(int, 1, 4096),
        help="for each rank (default: its share of the cores)",
    )


def _define_scheduling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cache and scheduling").add_argument
    add(
        "--max-model-len",
        type=parsing.count_or_auto,
        help="the most tokens in a prompt and its answer, such as 32k (default: auto)",
    )
    add(
        "--block-size", type=parsing.count, help="tokens in a KV block; multiples of 16 are fastest"
    )
    add("--num-gpu-blocks-override", type=parsing.count, help="blocks in the KV pool")
    add("--kv-cache-memory-bytes", type=parsing.suffixed_count, help="each rank's pool, such as 4G")
    add(
        "--gpu-memory-utilization",
        "--device-memory-utilization",
        type=parsing.bounded(float, 0, 1, open_below=True),
        help=f"the share of memory for weights and KV (default: {CacheOptions.memory_fraction})",
    )
    add(
        "--workers-on-host",
        type=parsing.count,
        metavar="N",
        help="the workers that divide this machine's default prefix cache (default: 1)",
    )
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    add("--prefix-cache-dir", type=Path, metavar="DIR", help="keep computed prompts in this folder")
    add(
        "--prefix-cache-disk-size",
        type=parsing.byte_size,
        metavar="SIZE",
        help=f"that folder's limit, such as 500M or 100G (default: {DiskOptions.size >> 30}G)",
    )
    add(
        "--max-num-batched-tokens",
        type=parsing.suffixed_count,
        default=StepLimits.tokens,
        help="the most tokens in a step",
    )
    add(
        "--max-num-seqs",
        type=parsing.count,
        default=StepLimits.sequences,
        help="the most sequences that run at once",
    )
    add(
        "--max-prefill-batch",
        type=parsing.count,
        default=os.environ.get("MAX_PREFILL_NUM"),
        help="the most prompts in a step (default: $MAX_PREFILL_NUM, or no limit)",
    )
    add(
        "--num-scheduler-steps",
        type=parsing.count,
        default=StepLimits.passes,
        help="the most tokens that a quick model generates in a row, and then sends together "
        "(default: %(default)s)",
    )
    add(
        "--max-queued-requests",
        type=parsing.bounded(int, 0),
        default=1024,
        help="beyond --max-num-seqs; more get 429 (default: %(default)s)",
    )
    add(
        "--max-num-queued-reqs",
        type=parsing.suffixed_count,
        help="the same as --max-queued-requests, but counting running requests too",
    )
    add("--speculative-config", "-sc", action=parsing.JsonFlag, help="JSON for speculation")
    add("--spec-method", help="the same as --speculative-config.method")
    add("--spec-model", help="the same as its model, which names the checkpoint that drafts")
    add("--spec-tokens", type=parsing.count, help="the same as its num_speculative_tokens")
    add("--kv-transfer-config", action=parsing.JsonFlag, help="JSON that gives the worker a role")


def model_name(arguments: argparse.Namespace, default: str | None = None) -> str:
    name: str | None = arguments.model or arguments.model_tag or default
    if name is None:
        raise SetupError("Name a model: a hub id, a folder or a GGUF file.")
    if arguments.model_tag not in (None, name):
        raise SetupError(f"Two models were named: {arguments.model_tag} and {name}. Drop one.")
    return name


def worker_options(given: argparse.Namespace) -> WorkerOptions:
    given = SERVE.sift(given)
    name, drafts = model_name(given), _speculative_config(given)
    speculation = _speculation(given, drafts)
    parallel, max_queued = parallel_flags.parallel_options(given), given.max_queued_requests
    if given.max_num_queued_reqs:
        max_queued = given.max_num_queued_reqs - given.max_num_seqs * parallel.layout.dp
    return WorkerOptions(
        names=tuple(given.served_model_name or [name]),
        model=ModelOptions(
            name,
            _DTYPES.get(given.dtype, given.dtype),
            given.quantization,
            given.device,
            given.kernels,
            given.threads,
            mtp=bool(speculation and speculation.method == "mtp"),
            cache_dtype=given.kv_cache_dtype,
            revision=given.revision or None,
            download_dir=given.download_dir and os.path.abspath(_expanded(given.download_dir)),
            tokenizer=given.tokenizer and _expanded(given.tokenizer),
            tokenizer_revision=given.tokenizer_revision or None,
            overrides=given.hf_overrides or {},
            hub_token=_hub_token(given.hf_token),
            draft_model=_expanded(drafts.model) if drafts and drafts.model else None,
            draft_revision=(drafts.revision or None) if drafts else None,
        ),
        cache=CacheOptions(
            block_size=given.block_size,
            num_blocks=given.num_gpu_blocks_override,
            pool_bytes=given.kv_cache_memory_bytes,
            max_model_len=given.max_model_len,
            memory_fraction=given.gpu_memory_utilization or CacheOptions.memory_fraction,
            prefix_caching=given.enable_prefix_caching,
            workers_on_host=given.workers_on_host or 1,
            disk=_disk_options(given),
        ),
        limits=StepLimits(
            given.max_num_batched_tokens,
            given.max_num_seqs,
            given.max_prefill_batch,
            given.num_scheduler_steps,
        ),
        prompts=prompt_flags.prompt_options(given),
        transfer=_transfer_options(given.kv_transfer_config),
        speculation=speculation,
        parallel=parallel,
        max_queued=max_queued,
    )


def _hub_token(given: str | None) -> str | bool | None:
    """As in vLLM, true stands for the stored token, and false for none."""
    return {"": None, "true": None, "false": False}.get((given or "").lower(), given)


def _expanded(name: str) -> str:
    """Makes a path absolute, since a Ray actor has another working directory. A hub id stays."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else path


def standalone_options(given: argparse.Namespace) -> WorkerOptions:
    """Returns the options for `LLM` or an offline command, and refuses those of servers."""
    options = worker_options(given)
    if options.transfer:
        raise SetupError("--kv-transfer-config is for servers. Use it with baton serve.")
    if options.parallel.launcher == "external_launcher":
        raise SetupError("external_launcher starts a server's ranks. Use it with baton serve.")
    return options


def as_keywords(given: argparse.Namespace) -> dict[str, Any]:
    """The engine's flags among `given`, as keyword arguments for `LLM`."""
    define(parser := parsing.Parser())
    names = vars(parser.parse_args([])).keys() - {"model", "model_tag"}
    return {
        name: value
        for name, value in vars(given).items()
        if name in names or SERVE.is_foreign(name)
    }


def _speculative_config(given: argparse.Namespace) -> _SpeculativeConfig | None:
    short = {"method": given.spec_method, "num_speculative_tokens": given.spec_tokens}
    short = {key: value for key, value in (short | {"model": given.spec_model}).items() if value}
    if given.speculative_config is None and not short:
        return None
    whole = (given.speculative_config or {}) | short
    if whole.get("model") in ("ngram", "[ngram]"):  # vLLM's older way to name that method
        whole = {"method": "ngram"} | whole | {"model": None}
    implied = {"method": "mtp"} if whole.get("model") else {}
    config = parsing.typed(implied | whole, _SpeculativeConfig, "--speculative-config")
    if config.method in ("auto", "none") and len(whole) > 1:
        raise SetupError(f"--speculative-config: the method {config.method} takes no other key.")
    if config.model and not config.method.endswith("mtp"):
        raise SetupError("--speculative-config: model belongs to mtp.")
    if config.revision and not config.model:
        raise SetupError("--speculative-config: revision needs a model.")
    return config


def _speculation(
    given: argparse.Namespace, config: _SpeculativeConfig | None
) -> Speculation | None:
    if config is None:
        is_native = given.device == "cpu" and given.kernels not in ("torch", "triton")
        return Speculation("auto") if is_native else None
    if config.method in ("auto", "none"):
        return Speculation("auto") if config.method == "auto" else None
    method = "mtp" if config.method.endswith("mtp") else "ngram"
    low, high = config.prompt_lookup_min, config.prompt_lookup_max
    if (low or high) and method != "ngram":
        raise SetupError("--speculative-config: prompt_lookup_min and _max belong to ngram.")
    if low and high and low > high:
        raise SetupError("--speculative-config: prompt_lookup_min is above prompt_lookup_max.")
    return Speculation(method, config.num_speculative_tokens, low, high)


def _disk_options(given: argparse.Namespace) -> DiskOptions | None:
    if given.prefix_cache_dir is None:
        if given.prefix_cache_disk_size:
            raise SetupError("--prefix-cache-disk-size needs --prefix-cache-dir.")
        return None
    if not given.enable_prefix_caching:
        raise SetupError("--prefix-cache-dir cannot go with --no-enable-prefix-caching.")
    folder = given.prefix_cache_dir.expanduser().absolute()
    return DiskOptions(folder, given.prefix_cache_disk_size or DiskOptions.size)


def _transfer_options(given: object) -> TransferOptions | None:
    if given is None:
        return None
    config = parsing.typed(given, _TransferConfig, "--kv-transfer-config")
    extra = config.kv_connector_extra_config
    key = None if extra.curve_key_file is None else _read_key(Path(extra.curve_key_file))
    return TransferOptions(
        config.kv_role,
        config.kv_port,
        extra.kv_lease_duration or extra.lease_seconds,
        extra.timeout_seconds,
        extra.public_port,
        key,
    )


def _read_key(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            key = file.read(4096).strip()
    except OSError as error:
        raise SetupError(f"Cannot read the curve_key_file {path}: {error.strerror}.") from None
    if len(key) < 16:
        raise SetupError(f"The curve_key_file {path} must hold at least 16 random characters.")
    return key


def log_mappings(given: argparse.Namespace) -> None:
    """Logs a line for each of vLLM's flags that means something else, or nothing, in Baton."""
    SERVE.log_unused(given)
    given = SERVE.sift(given)
    parallel_flags.log_mappings(given)
    if given.gpu_memory_utilization and given.device == "cpu":
        share = given.gpu_memory_utilization
        log.info("--gpu-memory-utilization caps weights and KV cache at %.2f of main memory", share)
    if not 0 <= given.max_logprobs <= MAX_LOGPROBS:
        log.info("--max-logprobs is taken as %d, which is the most that Baton gives", MAX_LOGPROBS)
    if given.revision and os.path.exists(_expanded(given.model or given.model_tag or "")):
        log.info("Without effect: --revision. The model is not taken from the hub.")
