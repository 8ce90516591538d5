"""The rules that turn measurements into findings. Each finding has a bottleneck, its evidence and a change to make."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from trunkline.commands.doctor.measures import ModelMeasures, WorkerMeasures

_IDLE = 0.5  # A worker that is busy for less than this fraction of the time is underused.
_TARGET_BUSY = 0.7
_SMALL_BATCH = 0.05  # A fraction of --max-num-seqs.
_LOW_FLOPS = 0.1  # A fraction of the device's peak FLOP/s.
_COMPUTE_BOUND = 0.6  # Likewise.
_OFTEN = 0.5  # A fraction of the scrapes.
_NEARLY_ALWAYS = 0.8
_PREEMPTIONS_PER_REQUEST = 0.1
_STALLED = 0.25  # The fraction of decode time that is spent in steps with prefill.
_STALL_FACTOR = 6  # P99 inter-token latency over P50.
_STALL_SECONDS = 0.15
_RECOMPUTED = 0.25  # A fraction of the prefill tokens.
_UNEVEN = 0.4  # The difference in busy time between the most and the least loaded worker.
_ROUTER_BOUND = 0.85
_MORE_KV_CACHE = (
    "Enlarge the KV cache with --kv-cache-dtype int8, --kv-cache-tokens or --gpu-memory-utilization, or add workers."
)


@dataclass(frozen=True, kw_only=True)
class Finding:
    bottleneck: str  # Scripts read this name from the JSON output, so it must not change.
    model: str
    evidence: str
    change: str


def diagnose(models: list[ModelMeasures], router_load: float) -> list[Finding]:
    router = _cpu_bound_router(router_load)
    findings = [router]
    for model in models:
        interactive = replace(model, workers=[each for each in model.workers if not each.batch_pool])
        batch = replace(model, workers=[each for each in model.workers if each.batch_pool])
        # A batch pool is meant to be either full or idle, so beside interactive workers only its balance is checked.
        judged = interactive if interactive.workers else batch
        found = [_uneven_fleet(interactive), _uneven_fleet(batch), *_worker_limits(judged)]
        # Workers that are idle behind an overloaded router are not short of traffic.
        findings += found if router or any(found) else [_too_little_traffic(judged)]
    return [finding for finding in findings if finding]


def _cpu_bound_router(load: float) -> Finding | None:
    if load < _ROUTER_BOUND:
        return None
    return Finding(
        bottleneck="CPU-bound router",
        model="",
        evidence=f"The router's event loop was running, or waiting for a core, {load:.0%} of the time.",
        change="Add routers (--api-server-count), each with a whole core. Non-streaming requests also cost less.",
    )


def _worker_limits(model: ModelMeasures) -> list[Finding | None]:
    if not model.workers:
        evidence = "No worker served this model for the whole time."
        change = "Check the logs of the workers and the router."
        return [Finding(bottleneck="no worker", model=model.model, evidence=evidence, change=change)]
    kv_pressure, batch_cap = _kv_pressure(model), _batch_cap(model)
    capacity = None if kv_pressure or batch_cap else _out_of_capacity(model)
    return [kv_pressure, batch_cap, _cache_misses(model), _prefill_stalls(model), capacity]


def _kv_pressure(model: ModelMeasures) -> Finding | None:
    worker = max(model.workers, key=lambda each: each.pool_full_share)
    preemptions = sum(each.preemptions for each in model.workers)
    if worker.pool_full_share < _OFTEN and preemptions <= max(1, _PREEMPTIONS_PER_REQUEST * model.requests):
        return None
    return Finding(
        bottleneck="KV pressure",
        model=model.model,
        evidence=f"{worker.address} used {worker.kv_usage:.0%} of its KV cache of {worker.kv_cache_tokens:,} tokens. "
        f"Requests waited for cache space {worker.pool_full_share:.0%} of the time, "
        f"and there were {preemptions:.0f} preemptions.",
        change=_MORE_KV_CACHE,
    )


def _batch_cap(model: ModelMeasures) -> Finding | None:
    worker = max(model.workers, key=lambda each: each.batch_full_share)
    if worker.batch_full_share < _OFTEN or (worker.flops_share or 0) >= _COMPUTE_BOUND:
        return None
    flops = "" if worker.flops_share is None else f", using only {worker.flops_share:.0%} of its peak FLOP/s"
    return Finding(
        bottleneck="batch cap",
        model=model.model,
        evidence=f"Requests waited {worker.batch_full_share:.0%} of the time while {worker.address} "
        f"ran its maximum of {worker.max_num_seqs} sequences{flops}.",
        change=f"Raise --max-num-seqs to {2 * worker.max_num_seqs}, or let `trunkline tune` choose it.",
    )


def _cache_misses(model: ModelMeasures) -> Finding | None:
    recomputed = sum(each.evicted_miss_tokens for each in model.workers)
    computed = sum(each.computed_prompt_tokens for each in model.workers)
    if not recomputed > _RECOMPUTED * computed > 0:
        return None
    return Finding(
        bottleneck="cache misses",
        model=model.model,
        evidence=f"{recomputed / computed:.0%} of the {computed:,.0f} prefill tokens were computed again "
        "because they had been evicted from the prefix cache.",
        change=_MORE_KV_CACHE,
    )


def _prefill_stalls(model: ModelMeasures) -> Finding | None:
    latency, worker = model.inter_token_seconds, max(model.workers, key=lambda each: each.stalled_share)
    if not latency or worker.stalled_share <= _STALLED:
        return None
    if latency.p99 <= max(_STALL_FACTOR * latency.p50, _STALL_SECONDS):
        return None
    target_ms = math.ceil(3 * latency.p50 * 100) * 10  # Three times the median, rounded up to 10 ms.
    return Finding(
        bottleneck="prefill stalls",
        model=model.model,
        evidence=f"Decoding requests spent {worker.stalled_share:.0%} of their time in steps that also ran prefill. "
        f"Inter-token latency was {1000 * latency.p50:.0f} ms at P50 and {1000 * latency.p99:.0f} ms at P99.",
        change=f"Set --itl-p95 {target_ms}ms, or lower --max-num-batched-tokens from {worker.max_num_batched_tokens}.",
    )


def _out_of_capacity(model: ModelMeasures) -> Finding | None:
    all_busy = min(each.busy for each in model.workers) > _NEARLY_ALWAYS
    if not (all_busy and (model.queue_share >= _NEARLY_ALWAYS or model.refusals)):
        return None
    other = "--quantization (check it with `trunkline bench quality`)" if model.generates else "`trunkline tune`"
    return Finding(
        bottleneck="out of capacity",
        model=model.model,
        evidence=f"Every worker was busy, requests were queued {model.queue_share:.0%} of the time, "
        f"and {model.refusals:.0f} were refused.",
        change=f"Add workers, or try {other}.",
    )


def _num_requests(worker: WorkerMeasures) -> float:
    return worker.running + worker.waiting


def _uneven_fleet(model: ModelMeasures) -> Finding | None:
    if len(model.workers) < 2:
        return None
    least, *_, most = sorted(model.workers, key=lambda each: (_num_requests(each), each.busy))
    if _num_requests(most) < 2 * _num_requests(least) + 2:
        return None
    if not (most.busy - least.busy > _UNEVEN or most.waiting >= 1 > least.waiting):
        return None
    loads = [
        f"{each.address} held {_num_requests(each):.1f} requests and was {each.busy:.0%} busy" for each in (most, least)
    ]
    return Finding(
        bottleneck="uneven fleet",
        model=model.model,
        evidence=f"On average, {loads[0]}, while {loads[1]}.",
        change="Use the default --routing-policy, and connect every router to every worker. "
        "If you already do, look for a throttled GPU.",
    )


def _too_little_traffic(model: ModelMeasures) -> Finding | None:
    workers = model.workers
    busy = fmean(each.busy for each in workers)
    running, max_running = sum(each.running for each in workers), sum(each.max_num_seqs for each in workers)
    low_flops = all(each.flops_share is not None and each.flops_share < _LOW_FLOPS for each in workers)
    is_underused = busy < _IDLE or (running < _SMALL_BATCH * max_running and low_flops)
    if model.refusals or model.queue_share >= _OFTEN or not is_underused:
        return None
    batch_size = f", and ran {running:.1f} of a possible {max_running} sequences on average" if max_running else ""
    needed = max(1, math.ceil(len(workers) * (0.5 if busy >= _IDLE else busy / _TARGET_BUSY)))
    if needed < len(workers):
        scale_down = f"Scale down from {len(workers)} workers to {needed}."
    else:
        scale_down = "Use a smaller GPU, or serve more models on this one."
    return Finding(
        bottleneck="too little traffic",
        model=model.model,
        evidence=f"Workers were busy {busy:.0%} of the time{batch_size}.",
        change=f"{scale_down} `trunkline batch` can fill idle time without delaying other requests.",
    )
