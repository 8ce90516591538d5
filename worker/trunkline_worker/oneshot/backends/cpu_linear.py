"""Runs the linear layers of a model that stays on transformers on the Numba kernels, on a CPU with few cores.

torch's threads meet at a barrier after every operation, so all of them stall whenever the router or this process's
event loop takes a core. The kernels' thread pool does not. The encoder's other operations are left with one torch
thread, which would be the bottleneck on a larger machine.
"""

import threading
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET
from trunkline_kernels.operands import Matrix
from trunkline_worker.config import StartupError

_MAX_THREADS = 4


def should_use_kernels(threads: int) -> bool:
    return INSTRUCTION_SET is not None and threads <= _MAX_THREADS


def use_kernels(module: nn.Module, threads: int, cache_dir: Path) -> None:
    """Replace the `forward` of every `nn.Linear` in a module with the kernels' matrix product."""
    lock = threading.Lock()
    try:
        kernels = CpuKernels(threads, cache_dir / "kernels")
    except OSError as error:
        raise StartupError(f"compiled kernels cannot be stored: {error}; set TRUNKLINE_CACHE_DIR") from error

    def forward(matrix: Matrix, width: int, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = torch.empty(len(rows), width)
        with lock:  # The kernels have one thread pool, and a model may have several instances.
            kernels.linear(rows, matrix, out)
        return out.view(*x.shape[:-1], width)

    for layer in module.modules():
        if type(layer) is nn.Linear:
            bias = None if layer.bias is None else layer.bias.detach()
            layer.forward = partial(forward, kernels.matrix(layer.weight.detach(), bias), layer.out_features)  # type: ignore[method-assign]
