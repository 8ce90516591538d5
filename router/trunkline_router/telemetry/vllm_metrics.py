"""The router's metrics under vLLM's names, for `--vllm-metrics`.

A router appears as one vLLM engine for each language model, because a gateway reads only one series of each metric.
It counts only its own requests, so that a sum over routers counts each request once.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.telemetry.vllm import ENGINE, WORKER_COUNTERS, vllm_families, worker_counter_rows
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView
from trunkline_router.telemetry.vllm_lora import lora_requests_info
from trunkline_router.telemetry.vllm_totals import VllmTotals
from trunkline_router.workers.models import GENERATE, ServedModel
from trunkline_router.workers.registry import WorkerRegistry

_POLL_SECONDS = 2.0
_WORKER_COUNTER_NAMES = tuple(f"trunkline_{name}" for name in WORKER_COUNTERS)

WorkerCounts = Counter[tuple[str, str]]  # By model and metric name.


class VllmMetrics(Collector):
    def __init__(self, registry: WorkerRegistry, count_open_choices: Callable[[], Mapping[Ticket, int]]) -> None:
        self._registry = registry
        self._count_open_choices = count_open_choices
        self._totals: dict[str, VllmTotals] = {}
        # By boot id, as a restarted worker counts from zero. Only `poll_workers` fills it.
        self.worker_counts: dict[str, WorkerCounts] = {}

    def totals_of(self, model: ServedModel) -> VllmTotals:
        """The totals outlast the model's workers, and keep the buckets of its first context length."""
        if model.name not in self._totals:
            self._totals[model.name] = VllmTotals(model.max_model_len)
        return self._totals[model.name]

    async def poll_workers(self) -> None:
        """Add up the counters that only workers keep, until cancelled. It is for workers that have no other router."""
        while True:
            calls = {connection.hello.boot_id: connection.read_metrics() for connection in self._registry.connections}
            replies = await asyncio.gather(*calls.values(), return_exceptions=True)
            for boot_id, reply in zip(calls, replies, strict=True):
                if not isinstance(reply, BaseException):  # The call to a lost worker fails, or is cancelled.
                    self.worker_counts[boot_id] = _parse_worker_counters(reply.text)
            await asyncio.sleep(_POLL_SECONDS)

    def collect(self) -> Iterator[Metric]:
        for model in self._registry.models.values():
            if model.task == GENERATE:
                self.totals_of(model)
        open_choices, rows = Counter(self._count_open_choices()), {}
        worker_counters = counts_by_model(self.worker_counts.values())
        labels = ["model_name", "engine", "block_size", "num_gpu_blocks"]
        cache_info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache of all workers.", labels=labels)
        for name, totals in sorted(self._totals.items()):
            revisions = [model for model in self._registry.revisions if model.name == name]
            views = [view for model in revisions for view in model.connections]
            queued = sum(open_choices[t] for model in revisions for q in model.balancer.queues.values() for t in q)
            rows[name] = [*_load_rows(views, queued, open_choices), *_total_rows(totals)]
            if name in worker_counters:
                rows[name] += worker_counter_rows(worker_counters[name])
            if views:
                num_pages = sum(view.capacity.num_pages for view in views)
                cache_info.add_metric([name, ENGINE, str(views[0].capacity.page_size), str(num_pages)], 1)
        yield from vllm_families(rows)
        if cache_info.samples:
            yield cache_info
        yield from lora_requests_info(self._registry.adapter_links)


def counts_by_model(workers: Iterable[WorkerCounts]) -> dict[str, Counter[str]]:
    totals = defaultdict[str, Counter[str]](Counter)
    for counts in workers:
        for (model, name), count in counts.items():
            totals[model][name] += count
    return totals


def _parse_worker_counters(text: str) -> WorkerCounts:
    counts: WorkerCounts = Counter()
    wanted = "\n".join(line for line in text.split("\n") if line.startswith(_WORKER_COUNTER_NAMES))  # Parsing is slow.
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            counts[sample.labels["model_name"], sample.name.removeprefix("trunkline_")] += round(sample.value)
    return counts


def _load_rows(views: list[WorkerView], num_queued: int, open_choices: Mapping[Ticket, int]) -> Iterator[MetricRow]:
    running, waiting = 0.0, float(num_queued)
    for view in views:
        # A worker reports how many sequences run and wait, but not whose. Each router takes its share of both.
        load, own = view.load, sum(open_choices[ticket] for ticket in view.tickets.values())
        unreported = min(own, view.sequences - load.running_sequences - load.waiting_sequences)
        reported = own - unreported
        total = max(1, reported, load.running_sequences + load.waiting_sequences + load.paused_sequences)
        running += load.running_sequences * reported / total
        waiting += load.waiting_sequences * reported / total + unreported
    num_pages = sum(view.capacity.num_pages for view in views)
    usage = sum(view.load.used_pages for view in views) / num_pages if num_pages else None
    yield "num_requests_running", "This router's sequences in the workers' batches.", running
    yield "num_requests_waiting", "This router's sequences in its own queue or a worker's.", waiting
    yield "kv_cache_usage_perc", "Fraction of all workers' KV cache that running sequences use.", usage


def _total_rows(totals: VllmTotals) -> Iterator[MetricRow]:
    yield "request_success_total", "Finished sequences.", ("finished_reason", totals.finish_reasons)
    yield "prompt_tokens_total", "Prompt tokens, including cached ones.", totals.prompt_tokens
    yield "prompt_tokens_cached_total", "Prompt tokens that came from the prefix cache.", totals.cached_tokens
    yield "generation_tokens_total", "Tokens generated.", totals.generated_tokens
    yield "prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.", totals.prompt_tokens
    yield "prefix_cache_hits_total", "Prompt tokens found in the prefix cache.", totals.cached_tokens
    yield "time_to_first_token_seconds", "Time from arrival to the first token.", totals.first_token_seconds
    yield "inter_token_latency_seconds", "Time between two tokens of a sequence.", totals.inter_token_seconds
    yield "request_time_per_output_token_seconds", "A sequence's mean time between tokens.", totals.mean_token_seconds
    yield "e2e_request_latency_seconds", "Time from arrival to the last token.", totals.total_seconds
    yield "request_queue_time_seconds", "Time in the router's queue.", totals.queue_seconds
    yield "request_prefill_time_seconds", "Time from leaving the queue to the first token.", totals.prefill_seconds
    yield "request_decode_time_seconds", "Time from the first token to the last.", totals.decode_seconds
    yield "request_inference_time_seconds", "Time from leaving the queue to the last token.", totals.inference_seconds
    yield "request_prompt_tokens", "A sequence's prompt tokens.", totals.prompt_lengths
    yield "request_prefill_kv_computed_tokens", "A sequence's uncached prompt tokens.", totals.uncached_lengths
    yield "request_generation_tokens", "A sequence's generated tokens.", totals.output_lengths
    yield "request_max_num_generation_tokens", "Tokens in a request's longest choice.", totals.longest_outputs
    yield "request_params_max_tokens", "A sequence's max_tokens.", totals.max_tokens
    yield "request_params_n", "A request's number of choices.", totals.num_choices
