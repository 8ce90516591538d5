"""The router's Prometheus metrics. Labels are served models, worker addresses and fixed words, so they are bounded."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline_protos.telemetry.metrics import MetricRow, metric_families
from trunkline_router.telemetry.request_log import ModelTotals
from trunkline_router.workers.registry import WorkerRegistry


def _runnable_seconds() -> float:
    """Return the calling thread's CPU time plus, on Linux, its time waiting for a core, which reveals throttling."""
    try:
        return time.thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return time.thread_time()


class RouterMetrics(Collector):
    """Reads the router's counters and queues at scrape time."""

    def __init__(self, registry: WorkerRegistry, totals: defaultdict[str, ModelTotals]) -> None:
        self._registry = registry
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        # This one has no model label, so it exists before any worker has connected.
        yield GaugeMetricFamily(
            "trunkline_router_ready", "1 if any model has a ready worker.", int(bool(self._registry.models))
        )
        text = "Time that the event loop spent running or waiting for a CPU core."
        yield CounterMetricFamily("trunkline_router_loop_seconds_total", text, _runnable_seconds())
        yield from metric_families(
            {name: self._rows(name) for name in sorted(self._registry.tasks.keys() | self._totals.keys())}
        )

    def _rows(self, name: str) -> Iterator[MetricRow]:
        totals = self._totals[name]
        yield "requests_total", "Finished requests, by gRPC status code.", ("code", totals.codes)
        yield "refusals_total", "Requests refused by admission control or rate limits.", ("reason", totals.refusals)
        if name not in self._registry.tasks:  # Requests that named no served model.
            return
        yield "request_moves_total", "Failovers: requests requeued after losing a worker.", ("reason", totals.moves)
        yield "request_queue_time_seconds", "Time from arrival until sent to a worker.", totals.queue_seconds
        yield "time_to_first_token_seconds", "Time from arrival to the first token.", totals.first_token_seconds
        yield "inter_token_latency_seconds", "Time between two tokens of a choice.", totals.inter_token_seconds
        yield "e2e_request_latency_seconds", "Time from arrival to the last token.", totals.total_seconds
        yield "router_prompt_tokens_total", "Prompt tokens, as reported in usage.", totals.prompt_tokens
        yield "router_generation_tokens_total", "Completion tokens, as reported in usage.", totals.generated_tokens
        yield "router_cached_tokens_total", "Prompt tokens served from the prefix cache.", totals.cached_tokens
        yield "router_predicted_cached_tokens_total", "Prompt tokens predicted to be cached.", totals.predicted_tokens
        yield "thinking_budget_reached_total", "Choices that used all of their thinking budget.", totals.budgets_reached
        yield "router_images_total", "Images in valid requests.", totals.images
        yield "router_image_tokens_total", "Prompt tokens that those images became.", totals.image_tokens
        yield "router_images_sent_total", "Image files sent to workers that lacked them.", totals.images_sent
        yield "router_image_sent_bytes_total", "Bytes of those files.", totals.image_bytes_sent

        models = [model for model in self._registry.revisions if model.name == name]
        views = {connection.address: view for model in models for view, connection in model.connections.items()}
        queued = Counter({"interactive": 0, "batch": 0})
        for model in models:
            queued.update(
                interactive=round(model.balancer.queues[False].tokens), batch=round(model.balancer.queues[True].tokens)
            )
        yield "router_workers", "Workers that are ready.", sum(len(model.balancer.views) for model in models)
        yield "router_workers_loaded", "Ready workers on which the model is awake.", sum(m.num_awake for m in models)
        yield "router_requests_waiting", "Requests in the router's queue.", sum(m.balancer.num_waiting for m in models)
        yield (
            "router_requests_running",
            "This router's requests on workers.",
            sum(len(view.tickets) for view in views.values()),
        )
        yield "router_queued_tokens", "Prompt and expected output tokens in the router's queue.", ("pool", queued)
        sequences = {address: view.sequences for address, view in views.items()}
        prefill = {address: view.queued_tokens for address, view in views.items()}
        usage = {address: view.pages / view.capacity.num_pages for address, view in views.items()}
        yield "router_worker_sequences", "Sequences on a worker, from all routers.", ("worker", sequences)
        yield "router_worker_queued_tokens", "Prompt tokens that a worker has yet to prefill.", ("worker", prefill)
        yield (
            "router_worker_kv_cache_usage_perc",
            "Fraction of a worker's KV cache in use or needed.",
            ("worker", usage),
        )
