"""Chooses between the CUDA kernels and the torch reference for a whole GPU. It never falls back without saying why."""

import logging
from dataclasses import replace

import torch

from trunkline_kernels.driver import Driver, DriverError, Gpu
from trunkline_kernels.operations import Kernels
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.blocks.latent_attention import LatentAttentionSpec
from trunkline_worker.startup.plan import ModelPlan

logger = logging.getLogger(__name__)


class _UnusableError(Exception):
    pass


def choose_kernels(
    config: EngineConfig, plan: ModelPlan, driver: Driver, gpu: Gpu, *, dtype: torch.dtype, kv_dtype: torch.dtype
) -> tuple[Kernels, str]:
    """The kernels, and the reason if they are torch's although the user did not ask for that."""
    if config.kernels == "torch":
        if config.batch_invariant:
            raise StartupError(
                "--batch-invariant needs the CUDA kernels on a GPU, so it cannot go with --kernels torch"
            )
        return TorchKernels(gpu.device, dtype), ""
    try:
        return _checked_kernels(config, plan, driver, gpu, dtype=dtype, kv_dtype=kv_dtype), ""
    except _UnusableError as error:
        if config.kernels == "numba":
            raise StartupError(f"--kernels numba: {error}") from error
        if config.batch_invariant:
            raise StartupError(f"--batch-invariant: {error}") from error
        logger.error("Every operation runs on the slower torch reference: %s", error)
        return TorchKernels(gpu.device, dtype), str(error)


def _checked_kernels(
    config: EngineConfig, plan: ModelPlan, driver: Driver, gpu: Gpu, *, dtype: torch.dtype, kv_dtype: torch.dtype
) -> Kernels:
    if gpu.card.architecture is None or gpu.card.architecture < 80:
        raise _UnusableError(f"the CUDA kernels need an NVIDIA GPU of sm_80 or later, not {gpu.card.name}")
    try:
        from trunkline_kernels.cuda.backend import CudaKernels
        from trunkline_kernels.cuda.choosing.blame import EVERYTHING
        from trunkline_kernels.cuda.support import dtype_refusal
        from trunkline_worker.startup.device.self_check import CheckedShape, find_fault
    except Exception as error:  # A toolchain that is missing or does not match fails in many ways.
        raise _UnusableError(f"the CUDA toolchain cannot be loaded ({error}); install the `cuda` extra") from error
    if reason := dtype_refusal(dtype):
        raise _UnusableError(reason)

    costs = [block.costs(plan.shard) for block in plan.model.blocks]
    without_attention = CheckedShape(
        dtype=dtype,
        kv_dtype=kv_dtype,
        vocab_size=plan.model.vocab_size,
        is_quantized=bool(plan.quantization),
        has_experts=any(each.active_weights < each.stored_weights for each in costs),
        recurrent=tuple(dict.fromkeys(each.state for each in costs if each.state)),
        batch_invariant=config.batch_invariant,
        has_lora=bool(config.num_lora_slots) and not config.is_draft,
    )
    attention_shapes = dict.fromkeys(
        replace(
            without_attention,
            num_heads=block.queries(plan.shard).size // block.head_dim,
            num_kv_heads=block.keys(plan.shard).size // block.head_dim,
            head_dim=block.head_dim,
        )
        for block in plan.model.blocks
        if isinstance(block, SelfAttentionSpec)
    )
    attention_shapes |= dict.fromkeys(
        replace(
            without_attention,
            num_heads=block.heads(plan.shard).size,
            num_kv_heads=1,
            head_dim=block.latent_size,
            latent_rank=block.kv_rank,
        )
        for block in plan.model.blocks
        if isinstance(block, LatentAttentionSpec)
    )
    cache_dir = config.cache_dir / "kernels"
    faults: dict[str, str] = {}
    try:
        for shape in attention_shapes or [without_attention]:
            faults |= find_fault(driver, gpu, shape, cache_dir) or {}
            if EVERYTHING in faults:
                raise _UnusableError(faults[EVERYTHING])
        for name, fault in faults.items():
            if config.batch_invariant or config.kernels == "numba":
                raise _UnusableError(f"{name}: {fault}")
            logger.error("The CUDA kernel for %s is not used: %s", name, fault)
        kernels = CudaKernels(gpu, dtype, cache_dir, batch_invariant=config.batch_invariant)
        kernels.disable(faults)
        for shape in attention_shapes:  # This loads attention's kernels, while a failure can still fall back.
            kernels.kv_layer(1, shape.num_kv_heads, shape.head_dim, kv_dtype, shape.latent_rank)
    except (DriverError, OSError, RuntimeError) as error:
        raise _UnusableError(f"the CUDA kernels cannot be loaded ({error})") from error
    return kernels
