"""Computes what each model and worker did between the first and the last scrape. Field names are JSON keys."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from trunkline.commands.doctor.verdicts import NEARLY_FULL, is_pool_full, percentiles, ratio
from trunkline_loadtest.client.scrape import Samples, Scrape, WorkerScrape
from trunkline_loadtest.reporting.percentiles import Percentiles


@dataclass(frozen=True, kw_only=True)
class AdapterMeasures:
    slots: int
    full_share: float  # The share of scrapes at which an adapter waited while running sequences held every slot.
    evictions: float  # Adapters that lost their slot to another.
    disk_loads: float


@dataclass(frozen=True, kw_only=True)
class SwapMeasures:
    max_loaded_models: int
    wakes: float
    wake_share: float  # The share of the time that was spent waking this model.


@dataclass(frozen=True, kw_only=True)
class TierMeasures:
    capacity_bytes: dict[str, float]  # By tier, "host" or "disk".
    used_bytes: dict[str, float]
    hit_tokens: float
    slow_misses: float  # Prefixes that a tier held, but that were quicker to compute or whose load timed out.
    disk_lags: bool  # Whether the disk stalled, failed, or fell behind its writes.


@dataclass(frozen=True, kw_only=True)
class WorkerMeasures:
    """Shares are fractions from 0 to 1. The numbers of running and waiting sequences are means over the scrapes."""

    address: str
    batch_pool: bool
    busy: float
    gpu_utilization: float | None
    bytes_per_second: float
    bandwidth_share: float | None
    flops_share: float | None
    limit_share: float | None  # The time that its steps would take at the device's roofline, over the time watched.
    running: float
    waiting: float
    max_num_seqs: int  # 0 for a one-shot model.
    max_num_batched_tokens: int
    kv_cache_tokens: int
    kv_usage: float
    batch_full_share: float  # The share of scrapes at which requests waited because the batch was full.
    pool_full_share: float  # The share of scrapes at which requests waited because the KV cache was full.
    preemptions: float
    stalled_share: float  # The share of decode time that was spent in steps that also ran prefill.
    computed_prompt_tokens: float
    evicted_miss_tokens: float
    gpu_uuid: str
    weight_bytes: int
    kv_cache_bytes: int
    # Each of these is None unless its feature is on.
    adapters: AdapterMeasures | None
    swaps: SwapMeasures | None
    tiers: TierMeasures | None


@dataclass(frozen=True, kw_only=True)
class ModelMeasures:
    model: str
    generates: bool
    requests: float
    refusals: float
    tokens_per_second: float
    hit_rate: float | None
    queue_share: float  # The share of scrapes at which any request was waiting.
    first_token_seconds: Percentiles | None
    inter_token_seconds: Percentiles | None
    total_seconds: Percentiles | None
    workers: list[WorkerMeasures]


@dataclass(frozen=True)
class _Series:
    """One model's metrics from one process, over time."""

    model: str
    times: list[float]
    scrapes: list[Samples]

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.times[0]

    def each(self, name: str, label: str = "") -> list[float]:
        return [samples.get((name, self.model, label), 0.0) for samples in self.scrapes]

    def labels(self, name: str) -> list[str]:
        return [label for key, model, label in self.scrapes[-1] if (key, model) == (name, self.model)]

    def setting(self, name: str) -> int:
        return int(self.each(name)[-1])

    def increase(self, name: str, labels: Iterable[str] = ("",)) -> float:
        """How much a counter grew. A drop means that its process restarted, and is ignored."""
        return sum(max(0, new - old) for label in labels for old, new in pairwise(self.each(name, label)))

    def share_of(self, name: str, peak: str) -> float | None:
        return ratio(self.increase(name) / self.seconds, self.setting(peak))

    def percentiles(self, name: str) -> Percentiles | None:
        buckets = f"{name}_bucket"
        return percentiles({float(label): self.increase(buckets, [label]) for label in self.labels(buckets)})


def router_load(scrapes: list[Scrape]) -> float:
    """The share of the time in which the router's event loop was running or waiting for a core."""
    series = _Series("", [each.at for each in scrapes], [each.router for each in scrapes])
    return min(1.0, series.increase("router_loop_seconds_total") / series.seconds)


def measure(scrapes: list[Scrape]) -> list[ModelMeasures]:
    models = sorted({model for name, model, _ in scrapes[-1].router if name == "router_workers"})
    return [_measure_model(model, scrapes) for model in models]


def _measure_model(model: str, scrapes: list[Scrape]) -> ModelMeasures:
    router = _Series(model, [each.at for each in scrapes], [each.router for each in scrapes])
    queued = dict(zip(router.times, router.each("router_requests_waiting"), strict=True))
    workers = []
    waiting_times: set[float] = set()  # The times at which some worker had waiting requests.
    for last in scrapes[-1].workers:
        own = {
            each.at: one.samples
            for each in scrapes
            for one in each.workers
            if one.boot_id == last.boot_id and one.samples
        }
        if len(own) > 1 and any(name == model for _, name, _ in last.samples):
            series = _Series(model, list(own), list(own.values()))
            loads = zip(own, *map(series.each, ("num_requests_running", "num_requests_waiting")), strict=True)
            # A lone request is reported as waiting until its first step ends, but it is not in a queue.
            waiting_times |= {at for at, running, waiting in loads if waiting and running + waiting > 1}
            waiting_times |= {at for at, count in zip(own, series.each("batcher_waiting"), strict=True) if count}
            workers.append(_measure_worker(last, series, queued.__getitem__))
    return ModelMeasures(
        model=model,
        generates=any(("max_num_seqs", model, "") in one.samples for each in scrapes for one in each.workers),
        requests=router.increase("requests_total", ["OK"]),
        refusals=router.increase("refusals_total", set(router.labels("refusals_total")) - {"rate_limit"}),
        tokens_per_second=router.increase("inter_token_latency_seconds_count") / router.seconds
        + router.increase("time_to_first_token_seconds_count") / router.seconds,
        hit_rate=ratio(router.increase("router_cached_tokens_total"), router.increase("router_prompt_tokens_total")),
        queue_share=fmean(count > 0 or at in waiting_times for at, count in queued.items()),
        first_token_seconds=router.percentiles("time_to_first_token_seconds"),
        inter_token_seconds=router.percentiles("inter_token_latency_seconds"),
        total_seconds=router.percentiles("e2e_request_latency_seconds"),
        workers=workers,
    )


def _measure_worker(worker: WorkerScrape, series: _Series, queued: Callable[[float], float]) -> WorkerMeasures:
    running, waiting, usage = map(series.each, ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"))
    slots, seconds = series.setting("max_num_seqs"), series.seconds
    states = [
        (count, used, own + queued(at) > 0)
        for at, count, own, used in zip(series.times, running, waiting, usage, strict=True)
    ]
    # A request that waits while nothing runs has only just arrived, so such scrapes say nothing about limits.
    states = [state for state in states if state[0] or not state[2]] or states
    busy = series.increase("engine_busy_seconds_total") + series.increase("batcher_busy_seconds_total")
    return WorkerMeasures(
        address=worker.address,
        batch_pool=worker.batch_pool,
        busy=min(1.0, busy / seconds),
        gpu_utilization=fmean(series.each("gpu_utilization_ratio")) if series.labels("gpu_utilization_ratio") else None,
        bytes_per_second=series.increase("model_bytes_total") / seconds,
        bandwidth_share=series.share_of("model_bytes_total", "device_peak_bytes_per_second"),
        flops_share=series.share_of("model_flops_total", "device_peak_flops_per_second"),
        limit_share=series.increase("limit_seconds_total") / seconds if series.labels("limit_seconds_total") else None,
        running=fmean(running),
        waiting=fmean(waiting) + fmean(series.each("batcher_waiting")),
        max_num_seqs=slots,
        max_num_batched_tokens=series.setting("max_num_batched_tokens"),
        kv_cache_tokens=series.setting("kv_cache_tokens"),
        kv_usage=fmean(usage),
        batch_full_share=fmean(waits and count >= NEARLY_FULL * slots > 0 for count, _, waits in states),
        pool_full_share=fmean(waits and count < slots and is_pool_full(count, used) for count, used, waits in states),
        preemptions=series.increase("num_preemptions_total", ["pages"]),
        stalled_share=ratio(series.increase("prefill_stall_seconds_total"), series.increase("decode_seconds_total"))
        or 0,
        computed_prompt_tokens=series.increase("prefix_cache_queries_total")
        - series.increase("prefix_cache_hits_total"),
        evicted_miss_tokens=series.increase("prefix_cache_evicted_misses_total"),
        gpu_uuid=worker.gpu_uuid,
        weight_bytes=series.setting("weight_bytes"),
        kv_cache_bytes=series.setting("kv_cache_bytes"),
        adapters=_measure_adapters(series),
        swaps=_measure_swaps(series),
        tiers=_measure_tiers(series),
    )


def _measure_adapters(series: _Series) -> AdapterMeasures | None:
    if not (slots := series.setting("lora_slots")):
        return None
    states = zip(series.each("lora_waiting_adapters"), series.each("lora_slots_used"), strict=True)
    return AdapterMeasures(
        slots=slots,
        full_share=fmean(waiting > 0 and used >= slots for waiting, used in states),
        evictions=series.increase("lora_slot_evictions_total"),
        disk_loads=series.increase("lora_loads_total"),
    )


def _measure_swaps(series: _Series) -> SwapMeasures | None:
    if not (limit := series.setting("max_loaded_models")):
        return None
    wakes, seconds = series.increase("model_wakes_total"), series.increase("model_wake_seconds_sum")
    return SwapMeasures(max_loaded_models=limit, wakes=wakes, wake_share=seconds / series.seconds)


def _measure_tiers(series: _Series) -> TierMeasures | None:
    if not (tiers := series.labels("kv_offload_capacity_bytes")):
        return None
    dropped, stored = (series.increase(f"kv_offload_{kind}_bytes_total", ["disk"]) for kind in ("dropped", "stored"))
    return TierMeasures(
        capacity_bytes={tier: max(series.each("kv_offload_capacity_bytes", tier)) for tier in tiers},
        used_bytes={tier: max(series.each("kv_offload_used_bytes", tier)) for tier in tiers},
        hit_tokens=series.increase("kv_offload_hit_tokens_total"),
        slow_misses=series.increase("kv_offload_misses_total", ["slower", "timeout"]),
        disk_lags=any(series.each("kv_offload_disk_stalled")) or dropped > stored,
    )
