"""Loads a text model onto our kernels if they obey all of its settings, and chooses its types."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from trunkline_kernels.encoder.operations import EncoderKernels
from trunkline_worker.config import StartupError
from trunkline_worker.models.encoder.config import EncoderConfig, Task, UnsupportedEncoderError
from trunkline_worker.models.encoder.families import read_config
from trunkline_worker.models.encoder.network import Encoder
from trunkline_worker.models.encoder.weights import EncoderWeights, open_checkpoint
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.encoder.cpu import CpuEncoder
from trunkline_worker.oneshot.encoder.gpu import GpuEncoder
from trunkline_worker.oneshot.encoder.passes import PackedEncoder

logger = logging.getLogger(__name__)

_TASKS = {
    "AutoModel": Task.STATES,
    "AutoModelForSequenceClassification": Task.SEQUENCE,
    "AutoModelForTokenClassification": Task.TOKENS,
}


def load_encoder(folder: Path, loader: Any, context: DeviceContext) -> PackedEncoder | None:
    """Return what stands in for the model that `loader` would load.

    Returns None if the model must run on transformers, which then also reports any fault in its files.
    """
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    try:
        return _load(folder, config, loader.__name__, context)
    except (UnsupportedEncoderError, StartupError) as error:
        if context.quantization:
            problem = f"{folder} cannot run on Trunkline's encoder kernels: {error}"
            raise StartupError(f"--quantization {context.quantization}: {problem}") from error
        logger.info("%s runs on transformers, not on Trunkline's encoder kernels: %s", folder, error)
        return None


def _load(folder: Path, hub_config: Any, loader: str, context: DeviceContext) -> PackedEncoder:
    config, checkpoint = read_config(hub_config), open_checkpoint(folder)
    if (task := _TASKS.get(loader)) is None:
        raise UnsupportedEncoderError(f"it is loaded as {loader}")
    # float16 is eight times finer than bfloat16, and an encoder's norms keep its activations in range.
    precision = Precision(context.dtype or torch.float16, context.quantization)

    def load(kernels: EncoderKernels, precision: Precision) -> Encoder:
        encoder = Encoder(config, EncoderWeights(checkpoint, config, kernels, precision), task, hub_config.num_labels)
        weights = precision.quantization or str(precision.dtype).removeprefix("torch.")
        logger.info("%s runs packed, on the kernels %s, with %s weights", folder, kernels.name, weights)
        return encoder

    if context.device.type == "cpu":
        make_kernels, precision = _cpu_kernels(precision, context.cache_dir / "kernels")
        return CpuEncoder(load(make_kernels(1), precision), make_kernels, context.threads)
    kernels = _gpu_kernels(config, precision, context)
    return GpuEncoder(load(kernels, precision), kernels)


def _cpu_kernels(precision: Precision, cache_dir: Path) -> tuple[Callable[[int], EncoderKernels], Precision]:
    """Return a maker of kernels for a number of threads, and the precision as those kernels can hold it."""
    from trunkline_kernels.cpu.dot_check import choose_dots  # Numba is slow to import.
    from trunkline_kernels.cpu.encoder.backend import CpuEncoderKernels
    from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET

    if INSTRUCTION_SET is None:
        raise UnsupportedEncoderError("they need AVX2 with FMA and F16C, AVX-512 or NEON")
    dots = choose_dots(cache_dir, () if precision.dtype is torch.float32 else precision.suitable_dots)
    make_kernels = partial(CpuEncoderKernels, cache_dir=cache_dir, dots=dots)
    return make_kernels, replace(precision, may_rotate=dots.int8 is not None)


def _gpu_kernels(config: EncoderConfig, precision: Precision, context: DeviceContext) -> EncoderKernels:
    if context.open_gpu_kernels is None:
        raise UnsupportedEncoderError(f"none were given for {context.device}")
    return context.open_gpu_kernels(config, precision)
