"""Runs one multiplying instruction on registers alone, to check its results and to time it."""

import time
from pathlib import Path

import torch
from torch import Tensor

from trunkline_kernels.cpu.jit.compiler import shared_compiler
from trunkline_kernels.cpu.jit.dots import multiply_each, round_to_pairs
from trunkline_kernels.cpu.jit.isa import LANES, NUM_REGISTERS
from trunkline_kernels.cpu.jit.primitives import load
from trunkline_kernels.cpu.jit.thread_pool import KernelCall, Program, ThreadPool
from trunkline_kernels.cpu.jit.tiles import load_tile, store_tile, zeros
from trunkline_kernels.cpu.jit.types import Floats, PointerType, Stored

_NUM_SUMS = 16 if NUM_REGISTERS == 32 else 12  # Enough to hide the instruction's latency.
_TIMED_TASKS, _TIMED_STEPS = 16, 20_000  # For each thread. They take about a millisecond.
_SHARED_TRIAL_FACTOR = 10  # With several threads a trial is longer, since waking them takes 5% of a millisecond.


class Probe:
    """A kind of weights names an instruction: the one that the kernels multiply such weights with."""

    def __init__(self, num_threads: int, cache_dir: Path) -> None:
        self._compiler = shared_compiler(cache_dir)
        self._thread_pool = ThreadPool(self._compiler, num_threads)
        self._num_threads = num_threads
        self._operands = torch.randn(4 * LANES, generator=torch.Generator().manual_seed(0))

    def results(self, weights: PointerType) -> Tensor:
        """The sums after a few steps on fixed random operands. For integer weights they are int32."""
        program, sums = self._program(weights, num_tasks=1, num_steps=3)
        self._thread_pool.run(program)
        return sums if weights.element in ("float32", "pairs") else sums.view(torch.int32)

    def rate(self, weights: PointerType, seconds: float) -> float:
        """The most multiplications and additions a second that all threads together reach in a trial."""
        num_tasks = _TIMED_TASKS * self._num_threads
        num_steps = _TIMED_STEPS * (_SHARED_TRIAL_FACTOR if self._num_threads > 1 else 1)
        program, times = self._program(weights, num_tasks, num_steps)[0], list[float]()
        while sum(times) < seconds:
            started = time.perf_counter()
            self._thread_pool.run(program)
            times.append(time.perf_counter() - started)
        per_lane = {"float32": 1, "pairs": 2, "int16-pairs": 2}.get(weights.element, 4)
        return 2 * per_lane * LANES * _NUM_SUMS * num_steps * num_tasks / min(times)

    def _program(self, weights: PointerType, num_tasks: int, num_steps: int) -> tuple[Program, Tensor]:
        sums = torch.zeros(num_tasks, _NUM_SUMS, LANES)
        operands = self._operands * 4096 if weights.element == "int16-pairs" else self._operands
        arguments = None, operands, sums, num_steps
        call = KernelCall(address=self._compiler.address(_multiply, weights), num_tasks=num_tasks, arguments=arguments)
        return Program([call]), sums


def _multiply(task: int, scratch: Floats, weights: Stored, operands: Floats, out: Floats, num_steps: int) -> None:
    """operands: [4, LANES]. out: [tasks, _NUM_SUMS, LANES]. Only the type of `weights` is used."""
    x = round_to_pairs(weights, load(operands), load(operands + LANES))
    y = round_to_pairs(weights, load(operands + 2 * LANES), load(operands + 3 * LANES))
    own = out + task * _NUM_SUMS * LANES
    sums = load_tile(zeros(_NUM_SUMS, 1), own, LANES)
    for _ in range(num_steps):
        sums = multiply_each(weights, sums, x, y)
    store_tile(sums, own, LANES)
