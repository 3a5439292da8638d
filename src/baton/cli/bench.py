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

from baton import client
from baton.bench import report
from baton.bench.client import Endpoint, Timing
from baton.bench.dataset import RandomDataset
from baton.bench.load import Load
from baton.cli import dataset_flags, report_flags
from baton.flags import parsing
from baton.shared.errors import SetupError
from baton.shared.http.server import http_url
from baton.shared.models.hub import locate
from baton.shared.text.tokenizer import Tokenizer

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float}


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
    add("--trust-remote-code", action="store_true", help="no remote code is ever run")

    dataset_flags.define(parser)

    add = parser.add_argument_group("load").add_argument
    add("--request-rate", type=parsing.positive, default=math.inf, help="a second (default: inf)")
    add("--burstiness", type=parsing.positive, default=1.0, help="below 1 is burstier than Poisson")
    add("--max-concurrency", type=parsing.count)
    add("--num-warmups", type=parsing.bounded(int, 0), default=0, help="requests that do not count")
    add("--seed", type=int, default=0)
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True)
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=0 if name == "temperature" else None)

    add = parser.add_argument_group("report").add_argument
    add("--goodput", nargs="+", type=report_flags.target, default=[], metavar="METRIC:MS")
    add("--percentile-metrics", type=_metric_names, default="ttft,tpot,itl,e2el")
    add("--metric-percentiles", type=_percentiles, default="99")
    add("--disable-tqdm", action="store_true", help="no progress bar")
    add("--save-result", action="store_true")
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
    parser.set_defaults(run=run)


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
    return Endpoint(base + path, settings)


async def _measure(given: argparse.Namespace) -> tuple[str, list[Timing], float]:
    dataset, rng = dataset_flags.dataset(given), random.Random(given.seed)
    base = (given.base_url or http_url(given.host, given.port)).rstrip("/")
    async with client.new_session(os.environ.get("OPENAI_API_KEY")) as session:
        card = await client.first_model(session, base)
        name = given.served_model_name or given.model or card["id"]
        source = given.tokenizer or given.model or card.get("root") or name
        tokenizer, endpoint = Tokenizer(locate(source, weights=False)), _endpoint(given, base, name)
        conversations = dataset.draw(tokenizer, given.num_prompts, rng)
        if given.num_warmups:  # They use other prompts, so that none of the run's is cached.
            first, other = conversations[0][0], random.Random(f"warm-up {given.seed}")
            alike = RandomDataset(first.prompt_tokens, first.output_tokens)
            warmups = alike.draw(tokenizer, given.num_warmups, other)
            load = Load(concurrency=given.max_concurrency, progress_bar=False)
            for timing in (await load.run(session, endpoint, warmups, other))[0]:
                if timing.error:
                    raise SetupError(f"A warm-up request failed: {timing.error!r}")
        load = Load(
            given.request_rate, given.max_concurrency, not given.disable_tqdm, given.burstiness
        )
        return name, *await load.run(session, endpoint, conversations, rng)


def _result_file(given: argparse.Namespace) -> Path | None:
    if not (given.save_result or given.result_filename):
        return None
    name = given.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
    return report_flags.writable(given.result_dir / name)


def run(given: argparse.Namespace) -> None:
    if given.burstiness != 1 and given.request_rate == math.inf:
        raise SetupError("--burstiness needs a --request-rate.")
    path = _result_file(given)
    picture = given.plot and report_flags.writable(given.result_dir / given.plot)
    model, timings, duration = asyncio.run(_measure(given))
    result = report.summarize(timings, duration, dict(given.goodput), given.metric_percentiles)
    result |= {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "model_id": model,
        "num_prompts": given.num_prompts,
        "request_rate": given.request_rate if given.request_rate < math.inf else "inf",
        "burstiness": given.burstiness if given.burstiness < math.inf else "inf",
        "max_concurrency": given.max_concurrency,
    }
    print(report.table(result, given.percentile_metrics, given.metric_percentiles))
    if path:
        path.write_text(json.dumps(result, indent=2) + "\n")
    if picture:
        from baton.bench.plots import plot_latencies

        plot_latencies(timings, model, picture)
    if errors := Counter(timing.error for timing in timings if timing.error):
        sys.exit("\n".join(f"{count} failed: {error!r}" for error, count in errors.most_common(5)))
