"""The most that a device can read and multiply in a second."""

import logging
import re
import time
from collections.abc import Callable

import torch

from trunkline_kernels.operations import Kernels
from trunkline_worker.loaded import Peaks

logger = logging.getLogger(__name__)

STREAMED_SHAPE = (4096, 1024)
PRODUCT_SHAPE = (256, 512, 4096)  # Rows, inputs and outputs.
# From NVIDIA's data sheets: TB/s, and dense 16-bit TFLOP/s. The first pattern that matches a card's name counts.
_CARDS = (
    (r"\bH200 NVL", 4.8, 835),
    (r"\bH200", 4.8, 989),
    (r"\bH100 NVL", 3.9, 835),
    (r"\bH100 PCIe", 2.0, 756),
    (r"\bH100", 3.35, 989),
    (r"\bA100.*SXM.*80GB", 2.039, 312),
    (r"\bA100.*80GB", 1.935, 312),
    (r"\bA100", 1.555, 312),
    (r"\bL40S\b", 0.864, 362),
    (r"\bL40\b", 0.864, 181),
    (r"\bL4\b", 0.3, 121),
    (r"\bA10\b", 0.6, 125),
)


def published_peaks(card_name: str) -> Peaks:
    for pattern, terabytes, teraflops in _CARDS:
        if re.search(pattern, card_name) and "MIG" not in card_name:
            return Peaks(terabytes * 1e12, teraflops * 1e12)
    logger.warning("The peaks of %s are not known, so its metrics give bytes and FLOPs but not their shares", card_name)
    return Peaks()


def measure_peaks(kernels: Kernels, dtype: torch.dtype, streamed_bytes: int, trial_seconds: float) -> Peaks:
    """On a CPU. `streamed_bytes` must be more than its caches hold."""
    weight = torch.ones(STREAMED_SHAPE, dtype=dtype)
    matrices = [kernels.matrix(weight.clone()) for _ in range(streamed_bytes // weight.nbytes)]
    row = torch.ones(1, weight.shape[1], dtype=kernels.activation_dtype)
    result = row.new_empty(1, len(weight))

    def stream() -> None:
        for matrix in matrices:
            kernels.linear(row, matrix, result)

    rows, inputs, outputs = PRODUCT_SHAPE
    x, out = row.new_ones(rows, inputs), row.new_empty(rows, outputs)
    square = kernels.matrix(weight.new_ones(outputs, inputs))
    read_seconds = fastest(kernels.record(stream), trial_seconds)
    product_seconds = fastest(kernels.record(lambda: kernels.linear(x, square, out)), trial_seconds)
    return Peaks(streamed_bytes / read_seconds, 2 * rows * inputs * outputs / product_seconds)


def fastest(trial: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        started = time.perf_counter()
        trial()
        times.append(time.perf_counter() - started)
    return min(times)
