"""The encoder operations on an NVIDIA GPU."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.encoder import attention, rowwise
from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.jit.primitives import VECTOR
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.driver import Argument, Gpu
from trunkline_kernels.encoder.operations import BidirectionalSpec, TextBounds
from trunkline_kernels.operands import Matrix

HEAD_DIMS = range(16, attention.MAX_HEAD_DIM + 1, 16)


class EncoderVariants(NamedTuple):
    attention: Variant
    rotate: Variant
    gelu: Variant


def encoder_variants(dtype: torch.dtype, head_dim: int) -> EncoderVariants:
    return EncoderVariants(
        attention=Variant(
            kernel=attention.attend_bidirectional,
            half=HALVES[dtype],
            constants=(head_dim,),
            threads=attention.THREADS,
            shared_bytes=attention.shared_bytes(head_dim),
            label=str(head_dim),
        ),
        rotate=Variant(kernel=rowwise.rotate_heads, half=HALVES[dtype], threads=128),
        gelu=Variant(kernel=rowwise.gelu, half=HALVES[dtype], threads=128),
    )


class CudaEncoderKernels(CudaKernels):
    """For one head size, which must be in HEAD_DIMS. Widths must be multiples of VECTOR."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, cache_dir: Path, head_dim: int) -> None:
        super().__init__(gpu, dtype, cache_dir)
        self._encoder_launcher = Launcher(gpu, dtype, cache_dir)
        self._encoder_variants = encoder_variants(dtype, head_dim)
        self._encoder_launcher.load(self._encoder_variants)

    def attend_bidirectional(self, qkv: Tensor, spec: BidirectionalSpec, texts: TextBounds, out: Tensor) -> None:
        launcher, variants, count = self._encoder_launcher, self._encoder_variants, len(qkv)
        if variants.attention.constants != (spec.head_dim,):
            raise ValueError(f"these kernels were not loaded for a head size of {spec.head_dim}")
        qkv, out = launcher.vectors(qkv, count, 3 * spec.width), launcher.vectors(out, count, spec.width)
        starts, ends = (launcher.checked(each, torch.int32, count) for each in (texts.starts, texts.ends))
        if spec.rope_table is not None:
            table = launcher.floats(spec.rope_table, len(spec.rope_table), spec.head_dim)
            self._launch_rows(variants.rotate, count, spec.width, (qkv, starts, table, spec.width, spec.head_dim))
        if (bias := spec.position_bias) is not None:
            launcher.checked(bias, torch.float32, spec.num_heads, spec.bias_columns)
        scale = spec.head_dim**-0.5 * math.log2(math.e)
        arguments = qkv, starts, ends, out, count, spec.width, scale, spec.reach, bias, spec.bias_columns
        launcher.launch(variants.attention, (ceil_div(count, attention.BLOCK_ROWS), spec.num_heads, 1), arguments)

    def gelu_linear(self, x: Tensor, matrix: Matrix, product: Tensor, out: Tensor) -> None:
        (count, width), vectors = out.shape, self._encoder_launcher.vectors
        product_width = width if matrix.num_outputs == width else 2 * width
        self.linear(x, matrix, vectors(product, count, product_width))
        arguments = product, vectors(out, count, width), product_width, width
        self._launch_rows(self._encoder_variants.gelu, count, width, arguments)

    def _launch_rows(self, variant: Variant, count: int, width: int, arguments: tuple[Argument, ...]) -> None:
        self._encoder_launcher.launch(variant, (count, ceil_div(width // VECTOR, variant.threads), 1), arguments)
