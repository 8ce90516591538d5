"""Measures this CPU's roofline ceilings: its memory bandwidth and its FLOP/s."""

from pathlib import Path

import torch

from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.dot_check import choose_dots
from trunkline_kernels.cpu.jit.isa import NATIVE_DOTS
from trunkline_kernels.cpu.probe import Probe
from trunkline_loadtest.bench.baselines.roofline import Ceilings
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.telemetry.peaks import PRODUCT_SHAPE, fastest, prepare_trials

_STREAMED_BYTES = 1 << 30
_TRIAL_SECONDS = 0.7


def measure_ceilings(threads: int, cache_dir: Path) -> Ceilings:
    """Take each ceiling from the fastest trial of the Numba kernels, of torch, or of the bare instruction."""
    folder = cache_dir / "kernels"
    dots = choose_dots(folder, Precision(torch.bfloat16).suitable_dots)
    ours = prepare_trials(CpuKernels(threads, folder, dots), torch.bfloat16, _STREAMED_BYTES)(_TRIAL_SECONDS)
    bare = Probe(threads, folder).rate(dots.instruction(for_integers=False), _TRIAL_SECONDS)

    torch.set_num_threads(threads)
    reads = _STREAMED_BYTES / fastest(torch.ones(_STREAMED_BYTES // 4).sum, _TRIAL_SECONDS)
    # torch has instructions that the kernels lack, such as AMX.
    dtypes = (torch.float32, torch.bfloat16) if "bf16" in NATIVE_DOTS else (torch.float32,)
    flops = max(bare, *map(_torch_flops_per_second, dtypes))
    return Ceilings(threads, max(reads, ours.bytes_per_second or 0), flops)


def measure_integer_rate(threads: int, cache_dir: Path, precision: Precision) -> float:
    """The operations a second of the instruction that multiplies such integer weights."""
    folder = cache_dir / "kernels"
    instruction = choose_dots(folder, precision.suitable_dots).instruction(for_integers=True)
    return Probe(threads, folder).rate(instruction, _TRIAL_SECONDS)


def _torch_flops_per_second(dtype: torch.dtype) -> float:
    rows, inputs, outputs = PRODUCT_SHAPE
    x, dense = torch.ones(rows, inputs, dtype=dtype), torch.ones(outputs, inputs, dtype=dtype)
    out = x.new_empty(rows, outputs)
    return 2 * rows * inputs * outputs / fastest(lambda: torch.mm(x, dense.T, out=out), _TRIAL_SECONDS)
