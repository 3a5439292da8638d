"""`baton bench split`: whether splitting pays on this machine, for one load and its targets."""

import argparse
import asyncio
import json
import logging
import math
import random
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from baton import client
from baton.bench import report, sweep
from baton.bench.client import Endpoint
from baton.bench.dataset import RandomDataset
from baton.bench.load import Load
from baton.cli import report_flags, up
from baton.flags import engine_flags, parsing
from baton.shared.errors import SetupError
from baton.shared.machine import usable_cores
from baton.shared.models.hub import locate_tokenizer
from baton.shared.options import StepLimits
from baton.shared.text.tokenizer import Tokenizer
from baton.supervisor import temporary

log = logging.getLogger(__name__)

_SHARES_OF_CAPACITY = 0.4, 0.6, 0.8, 1.0


def _define_own(parser: argparse.ArgumentParser) -> None:
    """Defines the flags that are not passed on to the servers."""
    add = parser.add_argument_group("load").add_argument
    for name, default in (("input", 1024), ("output", 128)):
        flags = f"--{name}-len", f"--random-{name}-len"
        add(*flags, type=parsing.count, default=default, help="tokens (default: %(default)s)")
    add("--num-prompts", type=parsing.count, default=32, help="at each rate (default: %(default)s)")
    add(
        "--request-rates",
        nargs="+",
        type=parsing.bounded(float, 1e-4, 1e6),
        metavar="RATE",
        help="a second (default: four, up to what a colocated server can take)",
    )
    add(
        "--goodput",
        nargs="+",
        type=report_flags.target,
        required=True,
        metavar="METRIC:MS",
        help="the targets, such as ttft:5000 tpot:200. itl bounds every gap between tokens",
    )
    add = parser.add_argument_group("setups").add_argument
    add("--chunk-sizes", nargs="+", type=parsing.count, default=[64, 128, 512, 2048], metavar="N")
    add(
        "--decode-shares",
        nargs="+",
        type=up.share,
        metavar="SHARE",
        help="(default: none given, and each division into whole cores)",
    )
    add = parser.add_argument_group("report").add_argument
    add("--plot", type=report_flags.picture, default="bench-split.png", metavar="FILE")
    add("--result-filename", type=Path, metavar="FILE", help="write every figure as JSON")


def define(parser: argparse.ArgumentParser) -> None:
    _define_own(parser)
    engine_flags.define(parser)
    parser.set_defaults(run=run)


@dataclass(frozen=True)
class _Sweep:
    given: argparse.Namespace
    words: list[str]  # the model and the flags for every server
    session: aiohttp.ClientSession
    tokenizer: Tokenizer

    async def trials(self) -> AsyncIterator[sweep.Trial]:
        given, cores = self.given, usable_cores()
        rates = sorted(set(given.request_rates or await self._rates()))
        shares = given.decode_shares or [None, *sweep.decode_shares(cores)]
        setups = [
            *map(sweep.colocated, given.chunk_sizes),
            *(sweep.split(s, cores) for s in shares),
        ]
        least = len(setups) * sum(given.num_prompts / rate for rate in rates) / 60
        log.info(
            "%d setups at %d rates take about %d min", len(setups), len(rates), math.ceil(least)
        )
        for setup in setups:
            async with temporary.running(self.session, self.command(setup)) as url:
                await self._warm_up(url)
                for rate in rates:
                    yield sweep.Trial(
                        setup, rate, await self._measure(url, rate, given.num_prompts)
                    )

    def command(self, setup: sweep.Setup) -> list[str]:
        return [setup.command, *self.words, *setup.flags]

    async def _rates(self) -> list[float]:
        log.info("Measuring what a colocated server can take")
        command = self.command(sweep.colocated(StepLimits.tokens))
        async with temporary.running(self.session, command) as url:
            await self._warm_up(url)
            result = await self._measure(url, math.inf, self.given.num_prompts)
        return [
            float(f"{share * result['request_throughput']:.3g}") for share in _SHARES_OF_CAPACITY
        ]

    async def _warm_up(self, url: str) -> None:
        if error := (await self._measure(url, 1e9, 1))["error"]:
            raise SetupError(f"A request failed: {error}")

    async def _measure(self, url: str, rate: float, count: int) -> dict[str, Any]:
        """At one rate, every setup gets the same prompts at the same times."""
        dataset = RandomDataset(self.given.input_len, self.given.output_len)
        prompts = dataset.draw(self.tokenizer, count, random.Random(f"prompts {rate}"))
        endpoint = Endpoint(f"{url}/v1/completions", {"temperature": 0, "ignore_eos": True})
        load = Load(rate, progress_bar=False)
        timings, duration = await load.run(self.session, endpoint, prompts, random.Random(0))
        error = next((timing.error for timing in timings if timing.error), None)
        return report.summarize(timings, duration, dict(self.given.goodput), []) | {"error": error}


def _server_words(given: argparse.Namespace) -> list[str]:
    own = parsing.Parser(add_help=False)
    _define_own(own)
    words = own.parse_known_args(given.words[1:])[1]
    if given.hf_token:
        raise SetupError("The result would show --hf-token in its command. Set HF_TOKEN instead.")
    if not (given.model or given.model_tag):
        words, given.model = [up.DEFAULT_MODEL, *words], up.DEFAULT_MODEL
    options = engine_flags.worker_options(given)
    if options.transfer or options.limits.tokens != StepLimits.tokens:
        raise SetupError(
            "This bench sets --kv-transfer-config and --max-num-batched-tokens itself."
        )
    if obstacle := up.obstacle_to_sharing(options):
        raise SetupError(f"This bench divides the cores, which {obstacle} rules out.")
    return words


async def _compare(given: argparse.Namespace, words: list[str]) -> list[sweep.Trial]:
    tokenizer = Tokenizer(locate_tokenizer(engine_flags.worker_options(given).model))
    trials: list[sweep.Trial] = []
    async with client.new_session(None) as session:
        async for each in _Sweep(given, words, session, tokenizer).trials():
            print(each.row() if trials else f"{sweep.header()}\n{each.row()}", flush=True)
            trials.append(each)
    return trials


def run(given: argparse.Namespace) -> None:
    words = _server_words(given)
    for path in filter(None, (given.plot, given.result_filename)):
        report_flags.writable(path)
    trials = asyncio.run(_compare(given, words))
    conclusion, best = sweep.verdict(trials)
    command = best and shlex.join(["baton", best.command, *words, *best.flags])
    if given.result_filename:
        rows = [{"setup": t.setup.name, "request_rate": t.rate, **t.result} for t in trials]
        saved = {"format_version": sweep.FORMAT_VERSION, "command": command, "trials": rows}
        given.result_filename.write_text(json.dumps(saved, indent=2) + "\n")
    from baton.bench.plots import plot_sweep

    targets = ", ".join(f"{name} {limit:g} ms" for name, limit in given.goodput)
    plot_sweep(
        trials, f"{given.input_len} tokens in, {given.output_len} out; {targets}", given.plot
    )
    print(f"\nThe plot is in {given.plot}.\n{conclusion}" + (f"\n\n  {command}" if command else ""))
