"""Checks one candidate against the reference at each of a problem's sizes, and times it there."""

from collections.abc import Callable
from functools import partial

import torch

from trunkline_kernels.cases.common import MismatchError
from trunkline_kernels.cuda.choices import Candidate, Problem, Result
from trunkline_kernels.cuda.launcher import Launcher

_RUNS, _ROUNDS = 8, 3  # A round is one CUDA graph of this many runs, and the fastest round counts.
_EVICTED_BYTES = 1 << 20  # For each multiprocessor. No card has that much L2 cache.


class Timer:
    """A step finds none of its weights in the L2 cache, so other data is read before each run."""

    def __init__(self, launcher: Launcher, clock: Callable[[], float]) -> None:
        self._launcher, self._gpu, self._clock = launcher, launcher.gpu, clock
        count = self._gpu.card.num_multiprocessors * _EVICTED_BYTES // 4
        self._other_data = torch.zeros(count, device=self._gpu.device)

    def measure(self, problem: Problem[Launcher], candidate: Candidate) -> Result:
        """Every candidate's seconds include the same time for emptying the cache."""
        seconds = []
        for size in problem.sizes:
            trial = problem.trial(self._launcher, size)
            run = partial(candidate.run, *trial.arguments)
            run()
            try:
                trial.check(candidate)
            except MismatchError as error:
                return Result(fault=f"at size {size}, {error}")
            if not self._launcher.batch_invariant:
                seconds.append(self._time(run, candidate.can_capture))
        return Result(seconds=seconds)

    def _time(self, run: Callable[[], None], can_capture: bool) -> float:
        def repeat() -> None:
            for _ in range(_RUNS):
                self._other_data.sum()
                run()

        one_round, rounds = self._gpu.capture(repeat) if can_capture else repeat, []
        for _ in range(_ROUNDS):
            self._gpu.mark()()
            start = self._clock()
            one_round()
            self._gpu.mark()()
            rounds.append(self._clock() - start)
        return min(rounds) / _RUNS
