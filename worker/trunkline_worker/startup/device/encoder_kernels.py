"""Loads the CUDA kernels for an encoder, once they have matched the reference on this GPU."""

import hashlib
import json
import logging
from functools import partial
from pathlib import Path

import torch

from trunkline_kernels.cases.common import QUANTIZED_CASES, MismatchError
from trunkline_kernels.driver import Driver, DriverError, Gpu
from trunkline_kernels.encoder import cases
from trunkline_kernels.encoder.operations import EncoderKernels
from trunkline_kernels.quantized import Code
from trunkline_worker.models.encoder.config import EncoderConfig, UnsupportedEncoderError
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.startup.device.isolation import IsolatedError, call_isolated

logger = logging.getLogger(__name__)


def open_encoder_kernels(
    driver: Driver, index: int, cache_dir: Path, config: EncoderConfig, precision: Precision
) -> EncoderKernels:
    """Raises UnsupportedEncoderError with the reason, if the model must run on transformers."""
    gpu = driver.open(index)
    if (gpu.card.architecture or 0) < 80:
        raise UnsupportedEncoderError(f"they need an NVIDIA GPU of sm_80 or later, not {gpu.card.name}")
    try:
        from trunkline_kernels.cuda.encoder.backend import HEAD_DIMS, CudaEncoderKernels
        from trunkline_kernels.cuda.support import dtype_refusal, width_refusal
    except Exception as error:  # A toolchain that is missing or does not match fails in many ways.
        problem = f"the CUDA toolchain cannot be loaded ({error}); install the `cuda` extra"
        raise UnsupportedEncoderError(problem) from error
    if reason := dtype_refusal(precision.dtype) or width_refusal(config.inner_size):
        raise UnsupportedEncoderError(reason)
    if config.head_dim not in HEAD_DIMS:
        raise UnsupportedEncoderError(f"its head size is {config.head_dim}, not one of {list(HEAD_DIMS)}")
    try:
        if not (mismatch := _find_mismatch(driver, gpu, cache_dir, config.head_dim, precision)):
            return CudaEncoderKernels(gpu, precision.dtype, cache_dir, config.head_dim)
        problem = f"their self-check found a mismatch in {mismatch}"
    except IsolatedError as error:
        problem = f"their self-check {error}"
    except (DriverError, OSError, RuntimeError) as error:
        problem = f"they cannot be loaded ({error})"
    logger.error("The CUDA kernels for encoders are not used: %s", problem)
    raise UnsupportedEncoderError(problem)


def _find_mismatch(driver: Driver, gpu: Gpu, cache_dir: Path, head_dim: int, precision: Precision) -> str:
    """The verdict is kept with the compiled kernels. A crash or a hang may be the machine's fault, so is not kept."""
    from trunkline_kernels.cuda.jit.compiler import Compiler
    from trunkline_worker.startup.device.self_check import TIME_LIMIT_SECONDS

    def check() -> bytes:
        logger.info("Compiling the encoder kernels and checking them on %s; later starts skip this", gpu.card.name)
        compare = partial(_compare, driver, gpu.device.index or 0, cache_dir, head_dim, precision)
        return call_isolated(compare, TIME_LIMIT_SECONDS).encode()

    key = gpu.card.name, gpu.driver_version(), torch.__version__, head_dim, str(precision.dtype), precision.quantization
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    return Compiler(cache_dir).cache.get(f"encoder-check-{digest}", check).decode()


def _compare(driver: Driver, index: int, cache_dir: Path, head_dim: int, precision: Precision) -> str:
    from trunkline_kernels.cuda import checks
    from trunkline_kernels.cuda.encoder.backend import CudaEncoderKernels

    torch.set_num_threads(1)
    kernels = CudaEncoderKernels(driver.open(index), precision.dtype, cache_dir, head_dim)
    try:
        for case in cases.cases_for(head_dim):
            cases.compare(kernels, case)
        for product in QUANTIZED_CASES if precision.quantization else ():
            if product.code is Code.INT8:
                checks.compare(kernels, product)
    except MismatchError as error:
        return str(error)
    return ""
