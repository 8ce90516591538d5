"""Chooses the kernels, the types and the batch limits for a device, wherever the flags leave them open."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch

from trunkline_kernels.driver import Driver, Gpu
from trunkline_kernels.operations import Kernels
from trunkline_kernels.quantized import FLOAT8
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_kernels.step import StepKernels
from trunkline_worker import resources
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.models.blocks.latent_attention import LatentAttentionSpec
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.runtime.devices import GpuShare
from trunkline_worker.startup.device.gpu_kernels import choose_kernels
from trunkline_worker.startup.plan import ModelPlan

if TYPE_CHECKING:
    from trunkline_kernels.cpu.backend import CpuKernels
    from trunkline_kernels.cpu.dot_check import Dots
    from trunkline_kernels.cuda.backend import CudaKernels

DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int16": torch.int16,  # Only `auto` chooses it.
    "int8": torch.int8,
    "fp8": FLOAT8,
}
CPU_LIMITS = SchedulerConfig(max_num_seqs=64, max_num_batched_tokens=512)
GPU_LIMITS = SchedulerConfig(max_num_seqs=256, max_num_batched_tokens=2048)


@dataclass(frozen=True, kw_only=True)
class Placement:
    kernels: Kernels
    dtype: torch.dtype
    kv_dtype: torch.dtype
    threads: int
    memory_bytes: int  # For the weights and the KV cache together.
    limits: SchedulerConfig
    dots: "Dots | None" = None  # Given with the Numba CPU kernels.
    gpu: Gpu | None = None
    step_kernels: StepKernels | None = None  # Given with the CUDA kernels.
    is_invariant: bool = False  # A GPU runs with --batch-invariant. A CPU needs no such mode.
    kernel_fallback: str = ""  # Why a GPU runs every operation on the torch reference, when that was not asked for.


def place(config: EngineConfig, plan: ModelPlan, driver: Driver, checkpoint_dtype: torch.dtype) -> Placement:
    if plan.gpu_share is None:
        return _place_on_cpu(config, plan, checkpoint_dtype)
    return _place_on_gpu(config, plan, plan.gpu_share, driver, checkpoint_dtype)


def dtype_name(dtype: torch.dtype) -> str:
    """As the flags spell it."""
    return next(name for name, each in DTYPES.items() if each is dtype)


def _place_on_cpu(config: EngineConfig, plan: ModelPlan, checkpoint_dtype: torch.dtype) -> Placement:
    threads = config.threads or resources.count_threads()
    kernels: Kernels
    dots = None
    if config.kernels != "torch":
        dtype = _dtype(config.dtype, checkpoint_dtype)
        kernels = _numba_kernels(config, Precision(dtype, plan.quantization, plan.scheme), threads)
        kv_dtype = _dtype(config.kv_cache_dtype, cpu_kv_dtype(dtype, kernels.dots, plan.model))
        dots = kernels.dots
        torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own.
    else:
        dtype = _dtype(config.dtype, torch.float32)
        kv_dtype = _dtype(config.kv_cache_dtype, dtype)
        kernels = TorchKernels(torch.device("cpu"), dtype)
        torch.set_num_threads(threads)
    return Placement(
        kernels=kernels,
        dtype=dtype,
        kv_dtype=kv_dtype,
        threads=threads,
        memory_bytes=config.slot.memory_bytes or resources.available_memory(),
        limits=_limits(config, CPU_LIMITS),
        dots=dots,
    )


def cpu_kv_dtype(dtype: torch.dtype, dots: "Dots", model: ModelConfig) -> torch.dtype:
    """The type that the fastest instruction reads. With none, float16, which is eight times finer than bfloat16."""
    if dtype is torch.float32 or dots.bf16:
        return dtype
    has_latents = any(isinstance(block, LatentAttentionSpec) for block in model.blocks)  # They have no int16 kernel.
    return torch.int16 if dots.int16 and not has_latents else torch.float16


def _place_on_gpu(
    config: EngineConfig, plan: ModelPlan, share: GpuShare, driver: Driver, checkpoint_dtype: torch.dtype
) -> Placement:
    threads = config.threads or resources.count_threads()
    torch.set_num_threads(threads)
    dtype = _dtype(config.dtype, checkpoint_dtype)
    if dtype is torch.float16 and plan.model.overflows_float16:  # A GPU's activations have the weights' type.
        if config.dtype != "auto":
            raise StartupError(f"--dtype {config.dtype}: this model's activations overflow it; use bfloat16")
        dtype = torch.bfloat16
    kv_dtype = _dtype(config.kv_cache_dtype, dtype)
    gpu = driver.open(share.index)
    kernels, kernel_fallback = choose_kernels(config, plan, driver, gpu, dtype=dtype, kv_dtype=kv_dtype)
    memory = gpu.memory()
    return Placement(
        kernels=kernels,
        dtype=dtype,
        kv_dtype=kv_dtype,
        threads=threads,
        memory_bytes=min(memory.free, int(memory.total * share.fraction)),
        limits=_limits(config, GPU_LIMITS),
        gpu=gpu,
        step_kernels=cast("CudaKernels | TorchKernels", kernels).step_kernels(),
        is_invariant=config.batch_invariant,
        kernel_fallback=kernel_fallback,
    )


def _dtype(name: str, default: torch.dtype) -> torch.dtype:
    return default if name == "auto" else DTYPES[name]


def _limits(config: EngineConfig, defaults: SchedulerConfig) -> SchedulerConfig:
    return SchedulerConfig(
        max_num_seqs=config.max_num_seqs or defaults.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or defaults.max_num_batched_tokens,
        num_stages=config.pipeline_parallel_size,
    )


def _numba_kernels(config: EngineConfig, precision: Precision, threads: int) -> "CpuKernels":
    from trunkline_kernels.cpu.backend import CpuKernels, UnsupportedCpuError  # Numba is slow to import.
    from trunkline_kernels.cpu.dot_check import choose_dots

    # Dot-product instructions round the activations, so float32 weights or a float32 KV cache turn them off.
    may_round = "float32" not in (dtype_name(precision.dtype), config.kv_cache_dtype)
    cache_dir = config.cache_dir / "kernels"
    dots = choose_dots(cache_dir, precision.suitable_dots if may_round else ())
    try:
        return CpuKernels(threads, cache_dir, dots)
    except UnsupportedCpuError as error:
        raise StartupError(f"{error}; use --kernels torch") from error
