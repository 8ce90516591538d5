"""The fastest that this machine's CPU could run a workload, from two measured ceilings."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_loadtest.workloads import Workload
from trunkline_worker.models.config import ModelConfig

_VALUE_BYTES = 2  # The limit is for 16-bit weights and KV.
_STREAMED_SHAPE = (4096, 1024)
_STREAMED_BYTES = 1 << 30  # More than any cache holds.
_PRODUCT_SHAPE = (256, 512, 4096)
_TRIAL_SECONDS = 0.7


@dataclass(frozen=True)
class Ceilings:
    threads: int
    bytes_per_second: float
    flops_per_second: float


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


def limit(workload: Workload, model: ModelConfig, ceilings: Ceilings) -> float:
    """Output tokens a second, if each step took the longer of its bytes and its arithmetic and nothing else.

    Requests run in waves of `concurrency`: one step for all their prompts, then one for each further token. A shared
    prefix is computed once, and read once a step.
    """
    weight_bytes = (model.num_layer_weights + model.num_head_weights) * _VALUE_BYTES
    kv_bytes = 2 * model.num_layers * model.num_kv_heads * model.head_dim * _VALUE_BYTES
    pair_flops = 4 * model.num_layers * model.num_heads * model.head_dim

    def layer_flops(start: int, end: int) -> float:
        return (end - start) * (2 * model.num_layer_weights + pair_flops * (start + end + 1) / 2)

    def step_seconds(flops: float, num_sampled: int, kv_tokens: int) -> float:
        flops += 2 * model.num_head_weights * num_sampled
        return max((weight_bytes + kv_tokens * kv_bytes) / ceilings.bytes_per_second, flops / ceilings.flops_per_second)

    prefix, prompt = workload.prefix_tokens, workload.prefix_tokens + workload.own_tokens
    seconds = 0.0
    for first in range(0, workload.num_requests, workload.concurrency):
        count = min(workload.concurrency, workload.num_requests - first)
        prefixes = workload.num_prefixes * layer_flops(0, prefix) if first == 0 else 0
        seconds += step_seconds(prefixes + count * layer_flops(prefix, prompt), count, 0)
        for position in range(prompt, prompt + workload.output_tokens - 1):
            kv_tokens = min(count, workload.num_prefixes) * prefix + count * (position - prefix)
            seconds += step_seconds(count * layer_flops(position, position + 1), count, kv_tokens)
    return workload.num_requests * workload.output_tokens / seconds
