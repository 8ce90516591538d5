"""Merges the metrics of a server's router processes, so that one scrape reads as if there were a single router."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline_protos.telemetry.vllm import WORKER_COUNTERS, vllm_families, worker_counter_rows
from trunkline_router.telemetry.vllm_metrics import WorkerCounts, counts_by_model

# Every process reports these of the same workers. Each other gauge is about a process's own requests or connections.
_WORKER_GAUGE_PREFIXES = (
    "trunkline_router_ready",
    "trunkline_router_worker",
    "vllm:kv_cache_usage_perc",
    "vllm:cache_config_info",
    "vllm:lora_requests_info",
)
_WORKER_COUNTER_FAMILIES = {f"vllm:{name.removesuffix('_total')}" for name in WORKER_COUNTERS}
_LOOP_SECONDS = "trunkline_router_loop_seconds"


@dataclass(frozen=True)
class Snapshot:
    """One process's metrics."""

    families: list[Metric]
    worker_counts: Mapping[str, WorkerCounts]  # By the worker's boot id.


class MergedMetrics(Collector):
    """Keeps each process's latest snapshot, and the counters of those that have exited, so none ever decreases."""

    def __init__(self) -> None:
        self.num_restarts = 0
        self._loop_seconds = 0.0
        self._scraped_loop_seconds: dict[int, float] = {}  # Each process's own, at the last scrape.
        self._latest: dict[int, list[Metric]] = {}
        self._exited: list[Metric] = []
        self._worker_counts = defaultdict[str, WorkerCounts](Counter)

    def update(self, number: int, snapshot: Snapshot) -> None:
        self._latest[number] = [each for each in snapshot.families if each.name not in _WORKER_COUNTER_FAMILIES]
        for boot_id, counts in snapshot.worker_counts.items():
            known = self._worker_counts[boot_id]
            for key, count in counts.items():
                known[key] = max(known[key], count)

    def retire(self, number: int) -> None:
        """Note that a process has exited. What it counted after its last snapshot is lost."""
        counters = [family for family in self._latest.pop(number, []) if family.type != "gauge"]
        self._exited = _merge([self._exited, counters])
        self._scraped_loop_seconds.pop(number, None)

    def collect(self) -> Iterator[Metric]:
        self._add_busiest_loop()
        for family in _merge([*self._latest.values(), self._exited]):
            if family.name == _LOOP_SECONDS:
                family.samples = [each._replace(value=self._loop_seconds) for each in family.samples]
            yield family
        text = "Router processes that exited and were replaced."
        yield CounterMetricFamily("trunkline_router_restarts_total", text, self.num_restarts)
        totals = counts_by_model(self._worker_counts.values())
        yield from vllm_families({model: worker_counter_rows(counts) for model, counts in totals.items()})

    def _add_busiest_loop(self) -> None:
        """Count the process that was busiest since the last scrape. A mean would hide one that has no time to spare."""
        before = self._scraped_loop_seconds
        now = self._scraped_loop_seconds = {
            number: family.samples[0].value
            for number, families in self._latest.items()
            for family in families
            if family.name == _LOOP_SECONDS
        }
        self._loop_seconds += max((seconds - before.get(number, 0.0) for number, seconds in now.items()), default=0.0)


def _merge(processes: Iterable[list[Metric]]) -> list[Metric]:
    merged: dict[str, tuple[Metric, dict[object, int]]] = {}  # Each family, and the position of each of its series.
    for family in (family for families in processes for family in families):
        total, positions = merged.setdefault(family.name, (Metric(family.name, family.documentation, family.type), {}))
        combine = max if family.name.startswith(_WORKER_GAUGE_PREFIXES) else sum
        for sample in family.samples:
            position = positions.setdefault((sample.name, *sample.labels.items()), len(total.samples))
            if position == len(total.samples):
                total.samples.append(sample)
            else:
                total.samples[position] = sample._replace(value=combine((total.samples[position].value, sample.value)))
    return [family for family, _ in merged.values()]
