"""`baton bench serve`, with the flags of `vllm bench serve`."""

import argparse
import asyncio
import contextlib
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

from baton import client
from baton.bench import report
from baton.bench.client import Endpoint, Timing
from baton.bench.dataset import RandomDataset
from baton.bench.load import Load, Ramp
from baton.cli import dataset_flags, report_flags
from baton.flags import parsing
from baton.flags.vllm_table import BENCH_SERVE
from baton.shared.errors import SetupError
from baton.shared.http.server import http_url
from baton.shared.models.hub import locate
from baton.shared.text.tokenizer import Tokenizer

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float} | {
    f"{kind}_penalty": float for kind in ("frequency", "presence", "repetition")
}


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--backend", choices=["openai", "vllm", "openai-chat"], default="openai")
    add("--base-url", help="in place of --host and --port")
    add("--host", default="127.0.0.1")
    add("--port", type=parsing.port, default=8000)
    add("--endpoint", help="(default: /v1/completions, or the chat route for openai-chat)")
    add("--model", help="(default: the first that the server lists)")
    add("--served-model-name", help="the name in requests (default: --model)")
    add("--tokenizer", help="a hub id, a folder or a GGUF file (default: --model)")
    add("--header", nargs="*", type=_pair, default=[], metavar="NAME=VALUE", help="to send")
    add("--request-id-prefix", help="send an X-Request-Id of this and a number")
    add("--insecure", action="store_true", help="take any TLS certificate")
    add(
        "--ready-check-timeout-sec",
        type=parsing.bounded(float, 0),
        default=0,
        help="wait this long for the server to come up",
    )

    dataset_flags.define(parser)

    add = parser.add_argument_group("load").add_argument
    add("--request-rate", type=parsing.positive, default=math.inf, help="a second (default: inf)")
    add("--burstiness", type=parsing.positive, default=1.0, help="below 1 is burstier than Poisson")
    add("--ramp-up-strategy", choices=["linear", "exponential"], help="in place of --request-rate")
    add("--ramp-up-start-rps", type=parsing.positive)
    add("--ramp-up-end-rps", type=parsing.positive)
    add("--max-concurrency", type=parsing.count)
    add("--num-warmups", type=parsing.bounded(int, 0), default=0, help="requests that do not count")
    add("--seed", type=int, default=0)
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True)
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=0 if name == "temperature" else None)
    add("--logprobs", type=parsing.bounded(int, 0), help="alternatives for each token")
    add("--extra-body", action=parsing.JsonFlag, help="JSON with further fields of each request")

    add = parser.add_argument_group("report").add_argument
    add("--goodput", nargs="+", type=report_flags.target, default=[], metavar="METRIC:MS")
    add("--percentile-metrics", type=_metric_names, default="ttft,tpot,itl,e2el")
    add("--metric-percentiles", type=_percentiles, default="99")
    add("--disable-tqdm", action="store_true", help="no progress bar")
    add("--save-result", action="store_true")
    add("--save-detailed", action="store_true", help="with each request's figures and text")
    add("--append-result", action="store_true", help="add a line to the file of results")
    add("--metadata", nargs="*", type=_pair, default=[], metavar="KEY=VALUE", help="to save")
    add("--label", help="to save, and to begin the file's name")
    add("--result-dir", type=Path, default=Path())
    add("--result-filename", help="implies --save-result")
    add(
        "--plot",
        nargs="?",
        const="bench.png",
        type=report_flags.picture,
        metavar="FILE",
        help="draw the latencies' distributions (default: bench.png)",
    )
    BENCH_SERVE.define(parser)
    parser.set_defaults(run=run)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and text.isprintable()):
        raise argparse.ArgumentTypeError("each must be NAME=VALUE")  # It may hold a secret.
    return name.strip(), value.strip()


def _metric_names(text: str) -> list[str]:
    if not set(names := text.split(",")) <= report.LATENCIES.keys():
        raise argparse.ArgumentTypeError(f"choose from {','.join(report.LATENCIES)}")
    return names


def _percentiles(text: str) -> list[float]:
    return [parsing.bounded(float, 0, 100)(part) for part in text.split(",")]


def _endpoint(given: argparse.Namespace, base: str, model: str) -> Endpoint:
    chat = given.backend == "openai-chat"
    path = given.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    settings = {field: getattr(given, field) for field in _SAMPLING}
    settings = {field: value for field, value in settings.items() if value is not None}
    settings |= {"model": model} | ({"ignore_eos": True} if given.ignore_eos else {})
    if given.logprobs is not None:
        for_chat = {"logprobs": True, "top_logprobs": given.logprobs}
        settings |= for_chat if path.endswith("/chat/completions") else {"logprobs": given.logprobs}
    return Endpoint(base + path, settings | (given.extra_body or {}), given.request_id_prefix)


def _load(given: argparse.Namespace) -> Load:
    ends, ramp = (given.ramp_up_start_rps, given.ramp_up_end_rps), None
    if given.ramp_up_strategy or any(ends):
        if not (given.ramp_up_strategy and all(ends)) or given.request_rate < math.inf:
            raise SetupError(
                "--ramp-up-strategy, --ramp-up-start-rps and --ramp-up-end-rps go together, "
                "and in place of --request-rate."
            )
        ramp = Ramp(*ends, exponential=given.ramp_up_strategy == "exponential")
    elif given.burstiness != 1 and given.request_rate == math.inf:
        raise SetupError("--burstiness needs a --request-rate.")
    bar = not given.disable_tqdm
    return Load(given.request_rate, given.max_concurrency, bar, given.burstiness, ramp)


async def _first_model(
    session: aiohttp.ClientSession, base: str, patience: float
) -> dict[str, Any]:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with contextlib.suppress(SetupError):
            return await client.first_model(session, base)
        await asyncio.sleep(0.5)
    return await client.first_model(session, base)


async def _measure(given: argparse.Namespace) -> tuple[str, list[Timing], float]:
    dataset, rng = dataset_flags.dataset(given), random.Random(given.seed)
    load, key = _load(given), os.environ.get("OPENAI_API_KEY")
    base = (given.base_url or http_url(given.host, given.port)).rstrip("/")
    async with client.new_session(key, dict(given.header), not given.insecure) as session:
        card = await _first_model(session, base, given.ready_check_timeout_sec)
        name = given.served_model_name or given.model or card["id"]
        source = given.tokenizer or given.model or card.get("root") or name
        tokenizer, endpoint = Tokenizer(locate(source, weights=False)), _endpoint(given, base, name)
        conversations = dataset.draw(tokenizer, given.num_prompts, rng)
        if given.num_warmups:  # They use other prompts, so that none of the run's is cached.
            first, other = conversations[0][0], random.Random(f"warm-up {given.seed}")
            alike = RandomDataset(first.prompt_tokens, first.output_tokens)
            warmups = alike.draw(tokenizer, given.num_warmups, other)
            at_once = Load(concurrency=given.max_concurrency, progress_bar=False)
            for timing in (await at_once.run(session, endpoint, warmups, other))[0]:
                if timing.error:
                    raise SetupError(f"A warm-up request failed: {timing.error!r}")
        return name, *await load.run(session, endpoint, conversations, rng)


def _result_file(given: argparse.Namespace) -> Path | None:
    if not (given.save_result or given.append_result or given.result_filename):
        return None
    name = (
        given.result_filename or f"{given.label or 'bench'}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    )
    return report_flags.writable(given.result_dir / name)


def run(given: argparse.Namespace) -> None:
    BENCH_SERVE.sift(given)
    BENCH_SERVE.log_unused(given)
    path = _result_file(given)
    picture = given.plot and report_flags.writable(given.result_dir / given.plot)
    model, timings, duration = asyncio.run(_measure(given))
    result = report.summarize(timings, duration, dict(given.goodput), given.metric_percentiles)
    result |= {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "backend": given.backend,
        "label": given.label,
        "model_id": model,
        "num_prompts": given.num_prompts,
        "request_rate": given.request_rate if given.request_rate < math.inf else "inf",
        "burstiness": given.burstiness if given.burstiness < math.inf else "inf",
        "max_concurrency": given.max_concurrency,
    }
    print(report.table(result, given.percentile_metrics, given.metric_percentiles))
    if given.ramp_up_strategy:
        result |= {name: value for name, value in vars(given).items() if name.startswith("ramp_up")}
    result = (
        dict(given.metadata) | result | (report.details(timings) if given.save_detailed else {})
    )
    if path:
        with path.open("a" if given.append_result else "w") as file:
            print(json.dumps(result, indent=None if given.append_result else 2), file=file)
    if picture:
        from baton.bench.plots import plot_latencies

        plot_latencies(timings, model, picture)
    if errors := Counter(timing.error for timing in timings if timing.error):
        sys.exit("\n".join(f"{count} failed: {error!r}" for error, count in errors.most_common(5)))
