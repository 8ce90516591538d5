"""Measures this machine's CPU: how fast it reads weights, and how fast it multiplies."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_loadtest.roofline import Ceilings

_STREAMED_SHAPE = (4096, 1024)
_STREAMED_BYTES = 1 << 30  # More than any cache holds.
_PRODUCT_SHAPE = (256, 512, 4096)
_TRIAL_SECONDS = 0.7


def measure_ceilings(threads: int, cache_dir: Path) -> Ceilings:
    """Each ceiling is the best trial of either the Numba kernels or torch."""
    kernels = CpuKernels(threads, cache_dir / "kernels")
    weight = torch.ones(_STREAMED_SHAPE, dtype=torch.bfloat16)
    matrices = [kernels.matrix(weight) for _ in range(_STREAMED_BYTES // weight.nbytes)]
    row, result = torch.ones(1, weight.shape[1]), torch.empty(1, weight.shape[0])

    def stream() -> None:
        for matrix in matrices:
            kernels.linear(row, matrix, result)

    rows, inputs, outputs = _PRODUCT_SHAPE
    x, dense, out = torch.ones(rows, inputs), torch.ones(outputs, inputs), torch.empty(rows, outputs)
    packed = kernels.matrix(dense.bfloat16())
    read_times = [_fastest(kernels.record(stream))]
    product_times = [_fastest(kernels.record(lambda: kernels.linear(x, packed, out)))]
    torch.set_num_threads(threads)
    read_times.append(_fastest(lambda: [matrix.data.view(torch.float32).sum() for matrix in matrices]))
    product_times.append(_fastest(lambda: torch.mm(x, dense.T, out=out)))
    return Ceilings(threads, _STREAMED_BYTES / min(read_times), 2 * rows * inputs * outputs / min(product_times))


def _fastest(trial: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < _TRIAL_SECONDS or len(times) < 3:
        started = time.perf_counter()
        trial()
        times.append(time.perf_counter() - started)
    return min(times)
