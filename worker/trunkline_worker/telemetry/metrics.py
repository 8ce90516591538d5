"""The worker's Prometheus metrics. They are computed at scrape time, from a snapshot of the last engine step."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from trunkline_protos.load import Load
from trunkline_protos.telemetry.metrics import MetricRow, metric_families
from trunkline_protos.telemetry.vllm import vllm_families, worker_counter_rows
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.totals import Totals
from trunkline_worker.telemetry.hardware import Peaks
from trunkline_worker.telemetry.nvml import GpuReadings, open_sensors
from trunkline_worker.telemetry.tiers import tier_rows
from trunkline_worker.telemetry.utilization import UtilizationTracker


@dataclass(frozen=True, kw_only=True)
class EngineSnapshot:
    """What the metrics need to know about the language model and its engine."""

    model_name: str
    config: SchedulerConfig
    num_ranks: int
    num_pages: int
    kv_cache_tokens: int
    kv_cache_bytes: int
    state_bytes: int
    weight_bytes: int
    has_kernel_fallback: bool
    peaks: Peaks
    load: Load
    totals: Totals
    utilization: UtilizationTracker
    step_age_seconds: float
    image_rows: Sequence[MetricRow] = ()
    on_demand_rows: Sequence[MetricRow] = ()


@dataclass(frozen=True)
class WorkerSnapshot:
    engines: Sequence[EngineSnapshot]  # One for each language model.
    one_shot_rows: Mapping[str, list[MetricRow]]  # By model name.
    gpu_uuid: str
    num_routers: int  # The routers that use this worker.


class WorkerMetrics(Collector):
    def __init__(self, take_snapshot: Callable[[], WorkerSnapshot | None], vllm_metrics: bool) -> None:
        """`take_snapshot` returns None until the models have loaded."""
        self._take_snapshot = take_snapshot
        self._vllm_metrics = vllm_metrics
        self._read_sensors: Callable[[], GpuReadings] | None = None

    def collect(self) -> Iterator[Metric]:
        if (snapshot := self._take_snapshot()) is None:
            return
        if self._read_sensors is None:
            self._read_sensors = open_sensors(snapshot.gpu_uuid)
        gpu, rows = self._read_sensors(), dict(snapshot.one_shot_rows)
        for engine in snapshot.engines:
            rows[engine.model_name] = [
                *_load_rows(engine),
                *_total_rows(engine.totals),
                *tier_rows(engine.totals.tiers),
                *_utilization_rows(engine, gpu if engine is snapshot.engines[0] else GpuReadings()),
                *engine.image_rows,
                *engine.on_demand_rows,
            ]
        if rows and not snapshot.engines:
            # The GPU's sensors are labelled with only one model, so that a sum over models counts them once.
            rows[min(rows)] = [*rows[min(rows)], *_sensor_rows(gpu)]
        routers = "routers", "Routers that use this worker. At 0, it gets no requests.", snapshot.num_routers
        yield from metric_families({name: [*each, routers] for name, each in rows.items()})
        if snapshot.engines and self._vllm_metrics:
            yield from vllm_families({engine.model_name: _vllm_rows(engine.totals) for engine in snapshot.engines})


def _load_rows(engine: EngineSnapshot) -> Iterator[MetricRow]:
    load = engine.load
    used, evictable = load.used_pages / engine.num_pages, load.evictable_pages / engine.num_pages
    yield "num_requests_running", "Sequences in the running batch.", load.running_sequences
    yield "num_requests_waiting", "Sequences waiting to be scheduled.", load.waiting_sequences
    yield "num_requests_paused", "Sequences paused because their client reads slowly.", load.paused_sequences
    yield "kv_cache_usage_perc", "Fraction of the KV cache that running sequences use.", used
    yield "kv_cache_evictable_perc", "Fraction of the KV cache that holds prefixes which are not in use.", evictable
    yield "kv_cache_tokens", "Capacity of the KV cache, in tokens.", engine.kv_cache_tokens
    yield "max_num_seqs", "Maximum number of sequences in a step.", engine.config.max_num_seqs
    yield "max_num_batched_tokens", "Maximum number of tokens in a step.", engine.config.max_num_batched_tokens
    yield "num_ranks", "Processes in this worker. GPU sensors are read for the first only.", engine.num_ranks
    yield "weight_bytes", "Size of the model's weight matrices.", engine.weight_bytes
    yield "kv_cache_bytes", "Size of the KV cache.", engine.kv_cache_bytes
    yield "recurrent_state_bytes", "Size of the recurrent states of a full batch.", engine.state_bytes
    yield "kernel_fallback", "1 if any operation fell back to torch on a GPU.", int(engine.has_kernel_fallback)


def _total_rows(totals: Totals) -> Iterator[MetricRow]:
    reasons = {"interactive": totals.admission_preemptions, "tenant": totals.tenant_preemptions}
    reasons["pages"] = totals.preemptions - sum(reasons.values())
    evicted_misses, stateless = totals.evicted_miss_tokens, totals.stateless_miss_tokens
    yield "prompt_tokens_total", "Prompt tokens of admitted sequences, including cached ones.", totals.prompt_tokens
    yield "generation_tokens_total", "Tokens generated.", totals.generated_tokens
    yield "prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.", totals.prompt_tokens
    yield "prefix_cache_hits_total", "Prompt tokens found in the prefix cache.", totals.cached_tokens
    yield "prefix_cache_evicted_misses_total", "Prompt tokens that missed because of a recent eviction.", evicted_misses
    yield "prefix_cache_stateless_misses_total", "Prompt tokens that matched, but had no state or window.", stateless
    yield "recomputed_tokens_total", "Tokens computed again after a preemption or pause.", totals.recomputed_tokens
    yield "num_preemptions_total", "Running sequences that were preempted.", ("reason", reasons)
    yield "spec_decode_num_draft_tokens_total", "Draft tokens verified.", totals.draft_tokens
    yield "spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", totals.accepted_draft_tokens
    yield "late_grammar_masks_total", "Times that a step left a sequence out for a slow mask.", totals.late_masks
    yield "invalid_logits_total", "Sequences that failed because of NaN or infinite logits.", totals.invalid_logits


def _vllm_rows(totals: Totals) -> list[MetricRow]:
    counts = {
        "num_preemptions_total": totals.preemptions,
        "spec_decode_num_draft_tokens_total": totals.draft_tokens,
        "spec_decode_num_accepted_tokens_total": totals.accepted_draft_tokens,
    }
    return worker_counter_rows(counts)


def _utilization_rows(engine: EngineSnapshot, gpu: GpuReadings) -> Iterator[MetricRow]:
    total, peaks = engine.utilization, engine.peaks
    roofline_seconds = total.roofline_seconds if peaks.flops_per_second else None
    yield "step_sequences", "Sequences in each engine step.", total.step_sequences
    yield "step_tokens", "Tokens in each engine step.", total.step_tokens
    yield "engine_step_age_seconds", "How long the current step has been running.", engine.step_age_seconds
    yield "engine_busy_seconds_total", "Time spent in engine steps.", total.busy_seconds
    yield "limit_seconds_total", "Time that the steps would take at peak bandwidth and FLOPs.", roofline_seconds
    yield "decode_seconds_total", "Step time, summed over the decoding sequences.", total.decode_seconds
    yield "prefill_stall_seconds_total", "The part of the decode time in steps that ran a prefill.", total.stall_seconds
    yield "model_bytes_total", "Bytes of weights and KV cache that the steps had to read.", total.bytes
    yield "model_flops_total", "Floating-point operations that the steps had to do.", total.flops
    yield "device_peak_bytes_per_second", "Peak memory bandwidth of the device.", peaks.bytes_per_second
    yield "device_peak_flops_per_second", "Peak matrix multiplication rate of the device.", peaks.flops_per_second

    recent = total.recent(engine.totals.generated_tokens, gpu.joules or 0.0)
    # All of a step's time is counted when it ends, so the busy time can exceed the window.
    seconds = max(recent.seconds, recent.busy_seconds, 1e-9)
    bandwidth_ratio = _ratio(recent.bytes / seconds, peaks.bytes_per_second)
    flops_ratio = _ratio(recent.flops / seconds, peaks.flops_per_second)
    yield "engine_busy_ratio", "Fraction of recent time spent in engine steps.", recent.busy_seconds / seconds
    yield "memory_bandwidth_ratio", "Recent memory bandwidth utilization (MBU).", bandwidth_ratio
    yield "flops_ratio", "Recent model FLOPs utilization (MFU).", flops_ratio
    yield from _sensor_rows(gpu)
    if gpu.joules is not None and not math.isnan(recent.joules):
        yield "gpu_joules_per_token", "Recent GPU energy per generated token.", _ratio(recent.joules, recent.tokens)


def _sensor_rows(gpu: GpuReadings) -> Iterator[MetricRow]:
    yield "gpu_utilization_ratio", "Fraction of time in which a kernel was running on the GPU.", gpu.utilization
    yield "gpu_memory_used_bytes", "GPU memory in use by all processes.", gpu.used_bytes
    yield "gpu_memory_total_bytes", "Total GPU memory.", gpu.total_bytes
    yield "gpu_temperature_celsius", "Temperature of the GPU die.", gpu.celsius
    yield "gpu_power_watts", "Power draw of the GPU.", gpu.watts
    yield "gpu_energy_joules_total", "Energy that the GPU has used since its driver was loaded.", gpu.joules
    yield "gpu_pcie_replays_total", "Packets that the GPU's PCIe link had to retransmit.", gpu.pcie_replays


def _ratio(part: float, whole: float | None) -> float | None:
    return part / whole if whole else None
