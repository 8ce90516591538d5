"""The worker's metrics, read from the engine's last report when they are scraped."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline_worker.service import WorkerService


class WorkerMetrics(Collector):
    def __init__(self, service: WorkerService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        if not self._service.engine.loaded.done():
            return
        model, load, totals = self._service.engine.loaded.result(), self._service.load, self._service.totals
        num_pages = model.engine.scheduler.cache.num_pages
        gauges = (
            ("num_requests_running", "Sequences in the batch.", load.running_sequences),
            ("num_requests_waiting", "Sequences waiting for a place in the batch.", load.waiting_sequences),
            ("num_requests_paused", "Sequences waiting for their reader.", load.paused_sequences),
            (
                "kv_cache_usage_perc",
                "Share of the KV pool that running sequences hold, 0 to 1.",
                load.used_pages / num_pages,
            ),
            (
                "kv_cache_evictable_perc",
                "Share of the KV pool that is only cached, 0 to 1.",
                load.evictable_pages / num_pages,
            ),
            ("kernel_fallback", "1 if a GPU serves on the torch path unasked.", int(bool(model.kernel_fallback))),
        )
        counters = (
            ("prompt_tokens", "Prompt tokens admitted, cached or not.", totals.prompt_tokens),
            ("generation_tokens", "Tokens generated.", totals.generated_tokens),
            ("prefix_cache_queries", "Prompt tokens looked up in the cache.", totals.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", totals.cached_tokens),
            ("recomputed_tokens", "Tokens computed again after a preemption or a pause.", totals.recomputed_tokens),
            ("num_preemptions", "Sequences put back in the queue for lack of pages.", totals.preemptions),
            ("invalid_logits", "Sequences that failed on NaN or infinite logits.", totals.invalid_logits),
        )
        for kind, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, description, value in rows:
                metric = kind(f"trunkline_{name}", description, labels=["model_name"])
                metric.add_metric([model.name], value)
                yield metric
