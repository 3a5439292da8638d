"""`baton bench serve`, with the flags of `vllm bench serve`."""

import argparse
import asyncio
import json
import math
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp

from baton.bench import report
from baton.bench.client import Endpoint, Timing
from baton.bench.dataset import RandomDataset
from baton.bench.load import Load
from baton.cli import parsing
from baton.shared.errors import SetupError
from baton.shared.models.hub import locate
from baton.shared.server.http import http_url
from baton.shared.text.tokenizer import Tokenizer

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float}
_SILENCE_SECONDS = 6 * 3600  # An overloaded server may queue a request for very long.


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--backend", choices=["openai", "vllm", "openai-chat"], default="openai")
    add("--base-url", help="in place of --host and --port")
    add("--host", default="127.0.0.1")
    add("--port", type=parsing.port, default=8000)
    add("--endpoint", help="(default: /v1/completions, or the chat route for openai-chat)")
    add("--model", help="(default: the first that the server lists)")
    add("--served-model-name", help="the name in requests (default: --model)")
    add("--tokenizer", help="a hub id or a folder (default: --model)")
    add("--trust-remote-code", action="store_true", help="no remote code is ever run")

    add = parser.add_argument_group("load").add_argument
    add("--dataset-name", choices=["random"], default="random")
    add("--num-prompts", type=parsing.count, default=1000)
    add("--random-input-len", type=parsing.count, default=1024)
    add("--random-output-len", type=parsing.count, default=128)
    add("--random-range-ratio", type=parsing.bounded(float, 0, 1), default=0.0)
    add("--random-prefix-len", type=parsing.bounded(int, 0), default=0)
    add("--request-rate", type=parsing.positive, default=math.inf, help="a second (default: inf)")
    add("--max-concurrency", type=parsing.count)
    add("--seed", type=int, default=0)
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True)
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=0 if name == "temperature" else None)

    add = parser.add_argument_group("report").add_argument
    add("--goodput", nargs="+", type=_target, default=[], metavar="METRIC:MS")
    add("--percentile-metrics", type=_metric_names, default="ttft,tpot,itl,e2el")
    add("--metric-percentiles", type=_percentiles, default="99")
    add("--disable-tqdm", action="store_true", help="no progress bar")
    add("--save-result", action="store_true")
    add("--result-dir", type=Path, default=Path())
    add("--result-filename", help="implies --save-result")
    parser.set_defaults(run=run)


def _target(text: str) -> tuple[str, float]:
    name, _, limit = text.partition(":")
    if name not in ("ttft", "tpot", "e2el") or not limit.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not ttft:MS, tpot:MS or e2el:MS")
    return name, float(limit)


def _metric_names(text: str) -> list[str]:
    if not set(names := text.split(",")) <= report.LATENCIES.keys():
        raise argparse.ArgumentTypeError(f"choose from {','.join(report.LATENCIES)}")
    return names


def _percentiles(text: str) -> list[float]:
    return [parsing.bounded(float, 0, 100)(part) for part in text.split(",")]


async def _first_model(session: aiohttp.ClientSession, base: str) -> dict[str, Any]:
    try:
        timeout = aiohttp.ClientTimeout(total=600)  # A worker answers once it has loaded.
        async with session.get(f"{base}/v1/models", timeout=timeout) as reply:
            reply.raise_for_status()
            return dict((await reply.json())["data"][0])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"No OpenAI server answers at {base}: {error}") from None


async def _measure(given: argparse.Namespace) -> tuple[str, list[Timing], float]:
    base = (given.base_url or http_url(given.host, given.port)).rstrip("/")
    chat = given.backend == "openai-chat"
    path = given.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=60, sock_read=_SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        card = await _first_model(session, base)
        name = given.served_model_name or given.model or card["id"]
        source = given.tokenizer or given.model or card.get("root") or name
        tokenizer = Tokenizer(locate(source, weights=False))
        rng = random.Random(given.seed)
        samples = RandomDataset(
            given.random_input_len,
            given.random_output_len,
            given.random_range_ratio,
            given.random_prefix_len,
        ).draw(tokenizer, given.num_prompts, rng)
        settings = {field: getattr(given, field) for field in _SAMPLING}
        settings = {field: value for field, value in settings.items() if value is not None}
        settings |= {"model": name} | ({"ignore_eos": True} if given.ignore_eos else {})
        load = Load(given.request_rate, given.max_concurrency, not given.disable_tqdm)
        return name, *await load.run(session, Endpoint(base + path, settings), samples, rng)


def _result_file(given: argparse.Namespace) -> Path | None:
    """Checked before the run, which may be long."""
    if not (given.save_result or given.result_filename):
        return None
    path: Path = given.result_dir / (
        given.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(f"Cannot write {path}.")
    return path


def run(given: argparse.Namespace) -> None:
    path = _result_file(given)
    model, timings, duration = asyncio.run(_measure(given))
    result = report.summarize(timings, duration, dict(given.goodput), given.metric_percentiles)
    result |= {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "model_id": model,
        "num_prompts": given.num_prompts,
        "request_rate": given.request_rate if given.request_rate < math.inf else "inf",
        "max_concurrency": given.max_concurrency,
    }
    print(report.table(result, given.percentile_metrics, given.metric_percentiles))
    if path:
        path.write_text(json.dumps(result, indent=2) + "\n")
    if errors := Counter(timing.error for timing in timings if timing.error):
        sys.exit("\n".join(f"{count} failed: {error!r}" for error, count in errors.most_common(5)))
