"""Judges each worker as a whole, because its models share one device."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from trunkline.commands.doctor.measures import ModelMeasures, WorkerMeasures
from trunkline.commands.doctor.verdicts import IDLE, LOW_FLOPS, Finding, listed

_TARGET_BUSY = 0.7
_SMALL_BATCH = 0.05  # A fraction of --max-num-seqs.
_NEGLIGIBLE = 0.1  # A fraction of the time.


@dataclass(frozen=True)
class SharedWorker:
    address: str
    models: dict[str, WorkerMeasures]

    @property
    def busy(self) -> float:
        return min(1.0, sum(each.busy for each in self.models.values()))


@dataclass(frozen=True, kw_only=True)
class Verdict:
    address: str
    models: list[str]
    busy: float
    verdict: str  # The name of its main bottleneck, or "no bottleneck".


def shared_workers(models: list[ModelMeasures]) -> dict[str, SharedWorker]:
    workers: dict[str, SharedWorker] = {}
    for model in models:
        for each in model.workers:
            workers.setdefault(each.address, SharedWorker(each.address, {})).models[model.model] = each
    return workers


def verdicts(models: list[ModelMeasures], findings: list[Finding]) -> list[Verdict]:
    first = {address: finding.bottleneck for finding in reversed(findings) for address in finding.workers}
    return [
        Verdict(address=address, models=list(each.models), busy=each.busy, verdict=first.get(address, "no bottleneck"))
        for address, each in shared_workers(models).items()
    ]


@dataclass(frozen=True)
class _Group:
    """Workers that serve the same models, and so can take each other's traffic."""

    names: tuple[str, ...]
    workers: list[SharedWorker]

    @property
    def busy(self) -> float:
        return fmean(each.busy for each in self.workers)

    @property
    def parts(self) -> list[WorkerMeasures]:
        return [part for each in self.workers for part in each.models.values()]

    def is_underused(self) -> bool:
        if self.busy < IDLE:
            return True
        # A worker is always busy with even one sequence, so small batches count too, unless other models keep it busy.
        active = [part for part in self.parts if part.busy >= _NEGLIGIBLE]
        if not all(
            part.max_num_seqs and part.flops_share is not None and part.flops_share < LOW_FLOPS for part in active
        ):
            return False
        return sum(part.running for part in active) < _SMALL_BATCH * sum(part.max_num_seqs for part in active)


def too_little_traffic(workers: list[SharedWorker]) -> list[Finding]:
    by_models = defaultdict(list)
    for worker in workers:
        by_models[tuple(worker.models)].append(worker)
    groups = [group for names, own in by_models.items() if (group := _Group(names, own)).is_underused()]
    sharers = _could_share(groups)
    return [_underused(group, sharers if group in sharers else []) for group in groups]


def _could_share(groups: list[_Group]) -> list[_Group]:
    """The least busy groups whose whole traffic fits on one device, unless they are on one already."""
    chosen, total = [], 0.0
    for group in sorted(groups, key=lambda each: each.busy * len(each.workers)):
        if (total := total + group.busy * len(group.workers)) <= _TARGET_BUSY:
            chosen.append(group)
    devices = {part.gpu_uuid or part.address for group in chosen for part in group.parts}
    return chosen if len(chosen) > 1 and len(devices) > 1 else []


def _underused(group: _Group, sharers: list[_Group]) -> Finding:
    busy, count = group.busy, len(group.workers)
    running = sum(part.running for part in group.parts)
    max_running = sum(max(part.max_num_seqs for part in each.models.values()) for each in group.workers)
    batch_size = f", and ran {running:.1f} of a possible {max_running} sequences on average" if max_running else ""
    together = f" with {listed(group.names)} together" * (len(group.names) > 1)
    needed = max(1, math.ceil(count * (0.5 if busy >= IDLE else busy / _TARGET_BUSY)))
    if sharers:
        change = _share_a_gpu(sharers)
    elif needed < count:
        change = f"Scale down from {count} workers to {needed}."
    else:
        change = "Use a smaller GPU, or serve more models or adapters on this one."
    return Finding(
        bottleneck="too little traffic",
        model=max(group.names, key=lambda name: group.workers[0].models[name].max_num_seqs),
        evidence=f"Workers were busy {busy:.0%} of the time{together}{batch_size}.",
        change=f"{change} `trunkline batch` can fill idle time without delaying other requests.",
        workers=tuple(each.address for each in group.workers),
    )


def _share_a_gpu(groups: list[_Group]) -> str:
    workers = [worker for group in groups for worker in group.workers]
    parts = {name: part for worker in workers for name, part in worker.models.items()}
    language = {name: part for name, part in sorted(parts.items()) if part.max_num_seqs}
    busy = sum(worker.busy for worker in workers)
    advice = f"Serve {listed(sorted(parts))} from one worker instead of {len(workers)}, which would be {busy:.0%} busy"
    if len(language) < 2:
        return f"{advice}."
    advice += f", with --max-loaded-models {len(language)}, or fewer if they do not all fit."
    by_size = defaultdict(list)
    for name, part in language.items():
        by_size[part.weight_bytes or name].append(name)
    if len(alike := max(by_size.values(), key=len)) > 1:
        advice += (
            f" {listed(alike)} are the same size: if they are LoRA fine-tunes of one model, serve that with "
            "--enable-lora --lora-modules, so that they also share batches."
        )
    return advice
