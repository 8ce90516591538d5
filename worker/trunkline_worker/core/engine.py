"""A step: schedule, run, update."""

from dataclasses import dataclass, replace

from trunkline_worker.core.scheduler import Scheduler, Totals
from trunkline_worker.core.sequence import Output
from trunkline_worker.core.step import Runner


@dataclass(frozen=True, slots=True)
class Load:
    running_sequences: int = 0
    waiting_sequences: int = 0
    paused_sequences: int = 0
    used_pages: int = 0
    evictable_pages: int = 0


@dataclass(frozen=True, slots=True)
class Report:
    """What a step changed, and the state after it."""

    outputs: list[Output]
    stored_hashes: list[bytes]
    evicted_hashes: list[bytes]
    load: Load
    totals: Totals


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._num_in_flight = 0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._num_in_flight)

    def step(self) -> Report:
        """Fill the runner's queue and take its oldest result. With nothing to run, only report."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        while self._num_in_flight < self._runner.depth and (plan := scheduler.schedule()):
            self._runner.launch(plan)
            self._num_in_flight += 1
        outputs = []
        if self._num_in_flight:
            outputs = scheduler.update(self._runner.wait())
            self._num_in_flight -= 1
        sequences = len(scheduler.running), len(scheduler.waiting), len(scheduler.paused)
        load = Load(*sequences, cache.num_pages - cache.num_available, cache.tree.num_evictable)
        return Report(outputs, *cache.tree.take_changes(), load, replace(scheduler.totals))
