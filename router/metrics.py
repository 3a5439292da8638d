"""The router's /metrics: its own, and every worker's under `role` and `worker` labels."""

import asyncio
from collections.abc import Iterable
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from baton.router.fleet import Fleet

disable_created_metrics()


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _families_in(text: str) -> list[Metric]:
    """A server that is not Baton may answer with anything."""
    try:
        return list(text_string_to_metric_families(text))
    except ValueError:
        return []


class RouterMetrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.registry = CollectorRegistry()
        counter = partial(Counter, registry=self.registry)
        self.failovers = counter("baton:failovers", "Requests moved off a failed worker.")
        self.handoff_failures = counter(
            "baton:handoff_failures", "Hand-offs that a prefill worker declined or did not finish."
        )
        self.handoffs_skipped = counter(
            "baton:handoffs_skipped", "Requests for which no prefill worker was available."
        )

    async def render(self) -> bytes:
        merged = {family.name: family for family in self.registry.collect()}
        workers = [worker for worker in self._fleet.workers if worker.healthy]
        texts = await asyncio.gather(*(self._fleet.fetch(each, "/metrics") for each in workers))
        for worker, text in zip(workers, texts, strict=True):
            labels = {"role": worker.role, "worker": worker.url}
            for family in _families_in(text):
                samples, family.samples = family.samples, []
                merged.setdefault(family.name, family).samples += [
                    sample._replace(labels=sample.labels | labels) for sample in samples
                ]
        return generate_latest(_Families(merged.values()))
