"""Finds the peaks that a worker's utilization is measured against."""

import time
from dataclasses import replace

from trunkline_worker.config import EngineConfig
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.startup.device.placement import Placement, dtype_name
from trunkline_worker.telemetry.hardware import Peaks
from trunkline_worker.telemetry.kept_peaks import counting_cores, kept_peaks
from trunkline_worker.telemetry.peaks import data_sheet_peaks, prepare_trials

_TRIAL_SECONDS = 0.3


def find_peaks(config: EngineConfig, placement: Placement, precision: Precision) -> Peaks:
    """A GPU's are in its data sheet. A CPU's FLOP/s are those of its fastest instruction for the precision."""
    if placement.gpu is not None:
        return data_sheet_peaks(placement.gpu.card.name)
    if not config.measures_peaks:
        return Peaks()
    streamed_bytes = 256 << 20 if placement.memory_bytes > 1 << 30 else 32 << 20
    if placement.dots is None:
        return prepare_trials(placement.kernels, placement.dtype, streamed_bytes)(_TRIAL_SECONDS)

    from trunkline_kernels.cpu.jit.compiler import shared_compiler  # Numba is slow to import.
    from trunkline_kernels.cpu.probe import Probe

    cache_dir, instruction = config.cache_dir / "kernels", placement.dots.instruction(precision.has_integer_layers)

    def measure() -> tuple[Peaks, float]:
        trials = prepare_trials(placement.kernels, placement.dtype, streamed_bytes)
        flops_per_second = Probe(placement.threads, cache_dir).rate(instruction, _TRIAL_SECONDS)
        peaks, cores = counting_cores(lambda: trials(_TRIAL_SECONDS))
        return replace(peaks, flops_per_second=max(flops_per_second, peaks.flops_per_second or 0)), cores

    name = f"{dtype_name(placement.dtype)}-{instruction.label}-{streamed_bytes >> 20}"
    return kept_peaks(shared_compiler(cache_dir).cache, name, placement.threads, measure, time.time())
