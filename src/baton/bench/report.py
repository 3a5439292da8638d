"""Summarises a bench's timings, with the result keys and the table of `vllm bench serve`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from baton.bench.client import Timing

FORMAT_VERSION = 1
LATENCIES = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_WIDTH = 50


def latencies(timing: Timing) -> dict[str, list[float]]:
    """Returns one request's latencies in milliseconds. An answer of one token has no TPOT."""
    times = [1000 * arrival for arrival in timing.arrivals]
    later_tokens = timing.output_tokens - 1
    return {
        "ttft": times[:1],
        "tpot": [(times[-1] - times[0]) / later_tokens] if later_tokens > 0 else [],
        "itl": [after - before for before, after in itertools.pairwise(times)],
        "e2el": times[-1:],
    }


def summarize(
    timings: Sequence[Timing],
    duration: float,
    goodput: Mapping[str, float],
    percentiles: Sequence[float],
) -> dict[str, Any]:
    done = [timing for timing in timings if timing.error is None]
    measured = [latencies(timing) for timing in done]
    inputs = sum(timing.prompt_tokens for timing in done)
    outputs = sum(timing.output_tokens for timing in done)
    good = sum(
        all(value <= limit for name, limit in goodput.items() for value in request[name])
        for request in measured
    )
    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "duration": duration,
        "completed": len(done),
        "failed": len(timings) - len(done),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(done) / duration,
        "request_goodput": good / duration if goodput else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    for name in LATENCIES:
        values = [value for request in measured for value in request[name]] or [0.0]
        statistics = {"mean": np.mean(values), "median": np.median(values), "std": np.std(values)}
        statistics |= {f"p{p:g}": np.percentile(values, p) for p in sorted({*percentiles, 99})}
        result |= {f"{kind}_{name}_ms": float(value) for kind, value in statistics.items()}
    return result


def details(timings: Sequence[Timing]) -> dict[str, list[Any]]:
    """Returns a list of each figure, with an entry for each request. Times are in seconds."""
    timings = sorted(timings, key=lambda timing: timing.sent)
    return {
        "input_lens": [each.prompt_tokens for each in timings],
        "output_lens": [each.output_tokens for each in timings],
        "start_times": [each.sent for each in timings],
        "ttfts": [min(each.arrivals, default=0.0) for each in timings],
        "itls": [[b - a for a, b in itertools.pairwise(each.arrivals)] for each in timings],
        "latencies": [max(each.arrivals, default=0.0) for each in timings],
        "generated_texts": [each.text for each in timings],
        "errors": [each.error or "" for each in timings],
    }


def table(result: Mapping[str, Any], shown: Sequence[str], percentiles: Sequence[float]) -> str:
    def row(label: str, value: float) -> str:
        return f"{label + ':':<41}{value:.{0 if isinstance(value, int) else 2}f}"

    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    lines += [row(label, result[key]) for key, label in _TOTALS.items() if result[key] is not None]
    for name in shown:
        lines.append(LATENCIES[name].center(_WIDTH, "-"))
        for kind in ("mean", "median", *(f"p{p:g}" for p in percentiles)):
            lines.append(
                row(f"{kind.capitalize()} {name.upper()} (ms)", result[f"{kind}_{name}_ms"])
            )
    return "\n".join([*lines, "=" * _WIDTH])
