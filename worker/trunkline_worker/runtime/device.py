"""Chooses the device, the kernels and the types, with the defaults that suit them."""

from dataclasses import dataclass

import torch

from trunkline_kernels.operations import Kernels
from trunkline_kernels.reference import TorchKernels
from trunkline_worker import resources
from trunkline_worker.config import EngineConfig, StartupError


@dataclass(frozen=True)
class Placement:
    kernels: Kernels
    dtype: torch.dtype
    kv_dtype: torch.dtype
    threads: int
    memory_bytes: int
    pool_share: float  # Of the memory that the weights leave.
    max_num_seqs: int
    max_num_batched_tokens: int


def find_device(config: EngineConfig) -> torch.device:
    if config.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and config.kernels != "numba" else "cpu")
    device = torch.device(config.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise StartupError(f"--device {config.device}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    if device.type != "cpu" and config.kernels == "numba":
        raise StartupError(f"--kernels numba runs on the CPU, not on {config.device}")
    return device


def place(config: EngineConfig, device: torch.device, checkpoint_dtype: torch.dtype) -> Placement:
    threads = config.threads or resources.count_threads()
    on_cpu = device.type == "cpu"
    kernels: Kernels
    if on_cpu and config.kernels != "torch":
        dtype = _dtype(config.dtype, checkpoint_dtype)
        # float16 holds keys and values eight times more finely than bfloat16.
        kv_dtype = _dtype(config.kv_cache_dtype, torch.float32 if dtype is torch.float32 else torch.float16)
        kernels = _numba_kernels(config, threads)
        torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own.
    else:
        dtype = _dtype(config.dtype, torch.float32 if on_cpu else checkpoint_dtype)
        kv_dtype = _dtype(config.kv_cache_dtype, dtype)
        kernels = TorchKernels(device, dtype)
        torch.set_num_threads(threads)
    if on_cpu:
        memory = config.memory_bytes or resources.available_memory()
        return Placement(kernels, dtype, kv_dtype, threads, memory, 0.5, 64, 512)
    return Placement(kernels, dtype, kv_dtype, threads, torch.cuda.mem_get_info(device)[0], 0.8, 256, 2048)


def _dtype(name: str, default: torch.dtype) -> torch.dtype:
    return {"auto": default, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[name]


def _numba_kernels(config: EngineConfig, threads: int) -> Kernels:
    from trunkline_kernels.cpu.backend import CpuKernels, UnsupportedCpuError  # Numba is slow to import.

    try:
        return CpuKernels(threads, config.cache_dir / "kernels")
    except UnsupportedCpuError as error:
        raise StartupError(f"{error}; use --kernels torch") from error
    except OSError as error:
        raise StartupError(f"compiled kernels cannot be stored: {error}; set TRUNKLINE_CACHE_DIR") from error
