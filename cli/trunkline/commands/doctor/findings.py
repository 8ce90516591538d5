"""The rules that turn measurements into findings. Each finding has a bottleneck, its evidence and a change to make."""

import math
from dataclasses import replace

from trunkline.commands.doctor import features
from trunkline.commands.doctor.measures import ModelMeasures, WorkerMeasures
from trunkline.commands.doctor.verdicts import COMPUTE_BOUND, NEARLY_ALWAYS, OFTEN, Finding, has_kv_pressure, has_stalls
from trunkline.commands.doctor.workers import SharedWorker, shared_workers, too_little_traffic

_UNEVEN = 0.4  # The difference in busy time between the most and the least loaded worker.
_ROUTER_BOUND = 0.85
_MORE_KV_CACHE = (
    "Enlarge the KV cache with --kv-cache-dtype int8, --kv-cache-tokens or --gpu-memory-utilization, or add workers."
)


def diagnose(models: list[ModelMeasures], router_load: float) -> list[Finding]:
    workers = shared_workers(models)
    swapping = features.model_swapping(workers.values())
    found = [_cpu_bound_router(router_load), *swapping]
    swapped = {address for finding in swapping for address in finding.workers}
    judged: set[str] = set()
    for model in models:
        interactive = replace(model, workers=[each for each in model.workers if not each.batch_pool])
        batch = replace(model, workers=[each for each in model.workers if each.batch_pool])
        # A batch pool is meant to be either full or idle, so beside interactive workers only its balance is checked.
        own = interactive if interactive.workers else batch
        judged.update(each.address for each in own.workers)
        # Swaps cause queues, cold caches and uneven loads, which would only be listed as further bottlenecks.
        if not any(each.address in swapped for each in own.workers):
            found += [_uneven_fleet(interactive), _uneven_fleet(batch), *_worker_limits(own, workers)]
    findings = [finding for finding in found if finding]
    if router_load >= _ROUTER_BOUND:
        return findings  # Workers that are idle behind an overloaded router are not short of traffic.
    in_demand = {finding.model for finding in findings}
    in_demand.update(name for address in swapped for name in workers[address].models)
    in_demand.update(model.model for model in models if model.refusals or model.queue_share >= OFTEN)
    spare = [each for each in workers.values() if each.address in judged and in_demand.isdisjoint(each.models)]
    return findings + too_little_traffic(spare)


def _cpu_bound_router(load: float) -> Finding | None:
    if load < _ROUTER_BOUND:
        return None
    return Finding(
        bottleneck="CPU-bound router",
        model="",
        evidence=f"The router's event loop was running, or waiting for a core, {load:.0%} of the time.",
        change="Add routers (--api-server-count), each with a whole core. Non-streaming requests also cost less.",
    )


def _worker_limits(model: ModelMeasures, workers: dict[str, SharedWorker]) -> list[Finding | None]:
    if not model.workers:
        evidence = "No worker served this model for the whole time."
        change = "Check the logs of the workers and the router."
        return [Finding(bottleneck="no worker", model=model.model, evidence=evidence, change=change)]
    limits = [_kv_pressure(model), _batch_cap(model), features.adapter_slots(model)]
    capacity = None if any(limits) else _out_of_capacity(model, workers)
    return [*limits, features.cache_misses(model), _prefill_stalls(model), capacity]


def _kv_pressure(model: ModelMeasures) -> Finding | None:
    worker = max(model.workers, key=lambda each: (each.pool_full_share, each.preemptions))
    preemptions = sum(each.preemptions for each in model.workers)
    if not has_kv_pressure(worker.pool_full_share, preemptions, model.requests):
        return None
    return Finding(
        bottleneck="KV pressure",
        model=model.model,
        evidence=f"{worker.address} used {worker.kv_usage:.0%} of its KV cache of {worker.kv_cache_tokens:,} tokens. "
        f"Requests waited for cache space {worker.pool_full_share:.0%} of the time, "
        f"and there were {preemptions:.0f} preemptions.",
        change=_MORE_KV_CACHE,
        workers=tuple(
            each.address
            for each in model.workers
            if each is worker or each.pool_full_share >= OFTEN or each.preemptions
        ),
    )


def _batch_cap(model: ModelMeasures) -> Finding | None:
    worker = max(model.workers, key=lambda each: each.batch_full_share)
    if worker.batch_full_share < OFTEN or (worker.flops_share or 0) >= COMPUTE_BOUND:
        return None
    flops = "" if worker.flops_share is None else f", using only {worker.flops_share:.0%} of its peak FLOP/s"
    return Finding(
        bottleneck="batch cap",
        model=model.model,
        evidence=f"Requests waited {worker.batch_full_share:.0%} of the time while {worker.address} "
        f"ran its maximum of {worker.max_num_seqs} sequences{flops}.",
        change=f"Raise --max-num-seqs to {2 * worker.max_num_seqs}, or let `trunkline tune` choose it.",
        workers=tuple(each.address for each in model.workers if each.batch_full_share >= OFTEN),
    )


def _prefill_stalls(model: ModelMeasures) -> Finding | None:
    latency, worker = model.inter_token_seconds, max(model.workers, key=lambda each: each.stalled_share)
    if not latency or not has_stalls(latency, worker.stalled_share):
        return None
    target_ms = math.ceil(3 * latency.p50 * 100) * 10  # Three times the median, rounded up to 10 ms.
    return Finding(
        bottleneck="prefill stalls",
        model=model.model,
        evidence=f"Decoding requests spent {worker.stalled_share:.0%} of their time in steps that also ran prefill. "
        f"Inter-token latency was {1000 * latency.p50:.0f} ms at P50 and {1000 * latency.p99:.0f} ms at P99.",
        change=f"Set --itl-p95 {target_ms}ms, or lower --max-num-batched-tokens from {worker.max_num_batched_tokens}.",
        workers=tuple(each.address for each in model.workers if has_stalls(latency, each.stalled_share)),
    )


def _out_of_capacity(model: ModelMeasures, workers: dict[str, SharedWorker]) -> Finding | None:
    all_busy = min(workers[each.address].busy for each in model.workers) > NEARLY_ALWAYS
    if not (all_busy and (model.queue_share >= NEARLY_ALWAYS or model.refusals)):
        return None
    other = "--quantization (check it with `trunkline bench quality`)" if model.generates else "`trunkline tune`"
    return Finding(
        bottleneck="out of capacity",
        model=model.model,
        evidence=f"Every worker was busy, requests were queued {model.queue_share:.0%} of the time, "
        f"and {model.refusals:.0f} were refused.",
        change=f"Add workers, or try {other}.",
        workers=tuple(each.address for each in model.workers),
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
        workers=(most.address, least.address),
    )
