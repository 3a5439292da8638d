"""A worker's Prometheus metrics. Those that vLLM has keep its names, for existing dashboards."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

_SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5))
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class _Registry(CollectorRegistry):
    """Leaves out the `_created` series. The library's own switch for that would also change the
    metrics of a program that Baton runs in."""

    def collect(self) -> Iterator[Metric]:
        for metric in super().collect():
            metric.samples = [each for each in metric.samples if not each.name.endswith("_created")]
            yield metric


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.registry = _Registry()
        self._labels = {"model_name": model_name, "engine": "0"}
        gauge, counter, seconds = self._gauge, self._counter, self._histogram

        self.running = gauge("vllm:num_requests_running", "Sequences being computed.")
        self.waiting = gauge("vllm:num_requests_waiting", "Sequences queued or in a hand-off.")
        self.kv_usage = gauge("vllm:kv_cache_usage_perc", "Share of KV blocks held, from 0 to 1.")
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of answered requests.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.prefix_cache_queries = counter("vllm:prefix_cache_queries", "Tokens looked up.")
        self.prefix_cache_hits = counter("vllm:prefix_cache_hits", "Tokens found in the cache.")
        self.preemptions = counter("vllm:num_preemptions", "Sequences that gave up their blocks.")
        self.drafts = counter("vllm:spec_decode_num_drafts", "Drafts verified.")
        self.draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted_tokens = counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens kept.")
        self.first_token = seconds("vllm:time_to_first_token_seconds", "Arrival to first token.")
        self.inter_token = seconds("vllm:inter_token_latency_seconds", "One token to the next.")
        self.request_latency = seconds("vllm:e2e_request_latency_seconds", "Arrival to last token.")
        self.queue_time = seconds("vllm:request_queue_time_seconds", "Arrival to admission.")
        self.prefill_time = seconds(
            "vllm:request_prefill_time_seconds", "Admission to first token."
        )
        self.decode_time = seconds("vllm:request_decode_time_seconds", "First token to last.")
        self.inference_time = seconds("vllm:request_inference_time_seconds", "Admission to end.")
        self.token_time = seconds(
            "vllm:request_time_per_output_token_seconds", "An answer's mean gap between tokens."
        )
        tokens = partial(self._histogram, buckets=_TOKENS)
        self.prompt_length = tokens("vllm:request_prompt_tokens", "Tokens in a prompt.")
        self.answer_length = tokens("vllm:request_generation_tokens", "Tokens in an answer.")
        labels = [*self._labels, "finished_reason"]
        ended = Counter("vllm:request_success", "Finished answers.", labels, registry=self.registry)
        self.successes = {
            why: ended.labels(*self._labels.values(), why) for why in ("stop", "length")
        }

        self.prefill_computed_tokens = counter(
            "baton:prefill_computed_tokens", "Prompt tokens that this worker computed itself."
        )
        self.kv_received_tokens = counter("baton:kv_received_tokens", "Tokens pulled from prefill.")
        self.disk_loaded_tokens = counter(
            "baton:disk_cache_loaded_tokens", "Tokens read from the prefix cache on disk."
        )
        self.disk_written_bytes = counter(
            "baton:disk_cache_written_bytes", "Bytes written to the prefix cache on disk."
        )
        self.kv_sent_bytes = counter("baton:kv_sent_bytes", "KV bytes sent to decode workers.")
        self.kv_transfer = seconds("baton:kv_transfer_seconds", "Time to pull one prompt.")
        self.kv_leases = gauge("baton:kv_leases", "Prompts held for a decode worker.")
        self.kv_transfer_failures = counter(
            "baton:kv_transfer_failures", "Hand-offs that failed or were refused."
        )
        self.expert_rebalances = counter("baton:expert_rebalances", "Layers whose experts moved.")
        self.expert_imbalance = gauge(
            "baton:expert_load_imbalance", "The busiest rank's expert load over the mean."
        )
        self.expert_imbalance.set(1)  # One rank is its own mean.

    def describe_cache(self, settings: Mapping[str, object]) -> None:
        labels = {name: str(value) for name, value in settings.items()}
        info = Gauge("vllm:cache_config_info", "The KV cache.", labels, registry=self.registry)
        info.labels(**labels).set(1)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, self._labels, registry=self.registry).labels(**self._labels)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, self._labels, registry=self.registry).labels(**self._labels)

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        histogram = Histogram(name, text, self._labels, registry=self.registry, buckets=buckets)
        return histogram.labels(**self._labels)
