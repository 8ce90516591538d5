"""The compiled variants of the matrix products."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product

import torch

from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.jit.primitives import WARP
from trunkline_kernels.cuda.matmul import experts, quantized_linear
from trunkline_kernels.cuda.matmul.variants import assembled_variants
from trunkline_kernels.quantized import Code

SORT_CHOICES = Variant(kernel=experts.sort_choices, threads=WARP)
ORDER_INPUTS = Variant(kernel=experts.order_inputs, threads=128)


def _for_format(kernel: Callable[..., None], dtype: torch.dtype, code: Code | None) -> Variant:
    """A kernel whose blocks call `multiply_tile`. No `code` means 16-bit weights."""
    code = Code.UINT8 if code is Code.INT8 else code
    return Variant(
        kernel=kernel,
        half=HALVES[dtype],
        constants=(quantized_linear.UNQUANTIZED if code is None else int(code),),
        threads=quantized_linear.WARPS * WARP,
        shared_bytes=quantized_linear.SHARED_BYTES,
        min_blocks=2,
        label="" if code is None else code.name.lower().removeprefix("u"),
    )


@cache
def quantized_variants(dtype: torch.dtype, code: Code) -> tuple[Variant, Variant]:
    """The product, and the kernel that only dequantizes."""
    multiply = _for_format(quantized_linear.quantized_linear, dtype, code)
    return multiply, replace(multiply, kernel=quantized_linear.dequantize, threads=128, shared_bytes=0, min_blocks=1)


def expert_linear_variant(dtype: torch.dtype, code: Code | None) -> Variant:
    return _for_format(experts.expert_linear, dtype, code)


def routing_variants(dtype: torch.dtype) -> tuple[Variant, Variant]:
    """The kernel that chooses each token's experts, and the one that combines their outputs."""
    half = HALVES[dtype]
    route = Variant(kernel=experts.route, half=half, threads=WARP)
    return route, Variant(kernel=experts.combine, half=half, threads=128)


def every_product_variant() -> list[Variant]:
    return [
        *(variant for each in product(HALVES, Code) for variant in quantized_variants(*each)),
        *(expert_linear_variant(*each) for each in product(HALVES, (None, *Code))),
        *(variant for dtype in HALVES for variant in routing_variants(dtype)),
        *assembled_variants(),
        SORT_CHOICES,
        ORDER_INPUTS,
    ]
