"""The rules for what lets one device hold more: adapter slots, models on demand, and KV cache tiers."""

import math
from collections.abc import Iterable

from trunkline.commands.doctor.measures import ModelMeasures, WorkerMeasures
from trunkline.commands.doctor.verdicts import NEARLY_FULL, OFTEN, Finding, counted, listed
from trunkline.commands.doctor.workers import SharedWorker

_CHURN = 0.25  # Evictions or loads for each request.
_FEW = 4  # This many may be no more than a cold start.
_SWAPPING = 0.1  # The fraction of the time that is spent waking models.
_RECOMPUTED = 0.25  # A fraction of the prefill tokens.
_TIER_FACTOR = 4  # The host tier to suggest, as a multiple of the KV cache.
_GIB = 1 << 30
_LARGER_POOL = "enlarge the KV cache with --kv-cache-dtype int8, --kv-cache-tokens or --gpu-memory-utilization"


def _often(model: ModelMeasures) -> float:
    """How many events on one worker are too many."""
    return max(_FEW, _CHURN * model.requests / len(model.workers))


def adapter_slots(model: ModelMeasures) -> Finding | None:
    measured = {each.address: each.adapters for each in model.workers if each.adapters}
    often = _often(model)
    short = {address: each for address, each in measured.items() if each.full_share >= OFTEN or each.evictions > often}
    if not short:
        return None
    address, worst = max(short.items(), key=lambda item: (item[1].full_share, item[1].evictions))
    host = " Raise --max-cpu-loras to the number of adapters in use, which keeps them in memory."
    return Finding(
        bottleneck="adapter slots",
        model=model.model,
        evidence=f"Adapters waited for one of the {counted(worst.slots, 'slot')} of {address} {worst.full_share:.0%} "
        f"of the time. There were {worst.evictions:.0f} evictions from a slot, "
        f"and {worst.disk_loads:.0f} reads from disk.",
        change=f"Raise --max-loras to {2 * worst.slots}." + host * (worst.disk_loads > often),
        workers=tuple(short),
    )


def model_swapping(workers: Iterable[SharedWorker]) -> list[Finding]:
    findings = []
    for worker in workers:
        woken = {name: each.swaps for name, each in worker.models.items() if each.swaps and each.swaps.wakes}
        wakes, share = sum(each.wakes for each in woken.values()), sum(each.wake_share for each in woken.values())
        # A model's first wake is only a change in demand. One that is woken again was put to sleep too soon.
        if wakes <= len(woken) or share < _SWAPPING:
            continue
        name = max(woken, key=lambda each: woken[each].wakes)
        limit = woken[name].max_loaded_models
        finding = Finding(
            bottleneck="model swapping",
            model=name,
            evidence=f"{worker.address} spent {min(1, share):.0%} of the time on {wakes:.0f} wakes of {listed(woken)}.",
            change=f"Raise --max-loaded-models from {limit} to {max(limit + 1, len(woken))}, with --quantization if "
            "they do not fit, or add a worker.",
            workers=(worker.address,),
        )
        findings.append(finding)
    return findings


def cache_misses(model: ModelMeasures) -> Finding | None:
    recomputed = sum(each.evicted_miss_tokens for each in model.workers)
    computed = sum(each.computed_prompt_tokens for each in model.workers)
    if not recomputed > _RECOMPUTED * computed > 0:
        # A worker that has restarted has evicted nothing, but may still find its disk too slow to use.
        return _slow_tier(model, has_misses=False)
    if slow := _slow_tier(model, has_misses=True):
        return slow
    bottleneck, cause, change = _explain_misses(max(model.workers, key=lambda each: each.evicted_miss_tokens))
    return Finding(
        bottleneck=bottleneck,
        model=model.model,
        evidence=f"{recomputed / computed:.0%} of the {computed:,.0f} prefill tokens were computed again "
        f"because they had been evicted from the prefix cache.{cause}",
        change=change,
        workers=tuple(each.address for each in model.workers if each.evicted_miss_tokens),
    )


def _slow_tier(model: ModelMeasures, *, has_misses: bool) -> Finding | None:
    slow = {
        each.address: each.tiers
        for each in model.workers
        if each.tiers and (each.tiers.slow_misses > _often(model) or (has_misses and each.tiers.disk_lags))
    }
    if not slow:
        return None
    address, tiers = max(slow.items(), key=lambda item: item[1].slow_misses)
    misses = f"{address} computed {tiers.slow_misses:.0f} prefixes that a tier held, because loading them was slower."
    lag = f"The disk of {address} stalled or fell behind its writes, and evicted prefixes were computed again."
    faster = "Put --kv-offloading-dir on a faster disk, raise --kv-offloading-size"
    return Finding(
        bottleneck="slow cache tier",
        model=model.model,
        evidence=" ".join([misses] * (tiers.slow_misses > 0) + [lag] * tiers.disk_lags),
        change=f"{faster if 'disk' in tiers.capacity_bytes else 'Remove --kv-offloading-size'}, or {_LARGER_POOL}.",
        workers=tuple(slow),
    )


def _explain_misses(worker: WorkerMeasures) -> tuple[str, str, str]:
    """Returns the bottleneck, further evidence and the change."""
    if not (tiers := worker.tiers):
        size = _gibibytes(_TIER_FACTOR * worker.kv_cache_bytes)
        change = f"Keep evicted pages in host memory with --kv-offloading-size {size}, or {_LARGER_POOL}."
        return "cache misses", "", change
    tier = "disk" if "disk" in tiers.capacity_bytes else "host"
    capacity = tiers.capacity_bytes[tier]
    if tiers.used_bytes[tier] < NEARLY_FULL * capacity:
        cause = f" This model's pages filled only {tiers.used_bytes[tier] / capacity:.0%} of the {tier} tier."
        shared = "Raise --kv-offloading-disk-size if other models fill the folder. " * (tier == "disk")
        return "cache misses", cause, f"{shared}Look for errors of the tier in the worker's log, or {_LARGER_POOL}."
    flag = "--kv-offloading-disk-size" if tier == "disk" else "--kv-offloading-size"
    size = _gibibytes(max(2 * capacity, _TIER_FACTOR * worker.kv_cache_bytes))
    change = f"Raise {flag} to {size}{', or add --kv-offloading-dir' * (tier == 'host')}."
    return "small cache tier", f" The {tier} tier of {capacity / _GIB:,.2f} GiB was full.", change


def _gibibytes(num_bytes: float) -> int:
    return max(1, math.ceil(num_bytes / _GIB))
