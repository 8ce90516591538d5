"""The kernels that can be compiled, each with its block size and shared memory."""

from itertools import product

import torch

from trunkline_kernels.cuda import rowwise, sampling
from trunkline_kernels.cuda.attention.variants import attention_variants
from trunkline_kernels.cuda.attention.varlen import GATHER_PAGES
from trunkline_kernels.cuda.jit import reductions
from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.lora.calls import lora_variants
from trunkline_kernels.cuda.products.variants import every_product_variant
from trunkline_kernels.cuda.recurrent.calls import every_recurrent_variant
from trunkline_kernels.cuda.step.calls import STEP_VARIANTS

SAMPLE = Variant(kernel=sampling.sample, shared_bytes=reductions.SHARED_BYTES)


def norm_variant(dtype: torch.dtype) -> Variant:
    return Variant(kernel=rowwise.norm, half=HALVES[dtype], threads=512, shared_bytes=reductions.SHARED_BYTES)


def activate_variant(dtype: torch.dtype) -> Variant:
    return Variant(kernel=rowwise.activate, half=HALVES[dtype], threads=128)


def soft_cap_variant(dtype: torch.dtype) -> Variant:
    return Variant(kernel=rowwise.soft_cap, half=HALVES[dtype], threads=128)


def model_variants(dtype: torch.dtype, head_dim: int, quantized_kv: bool = False) -> list[Variant]:
    """What every model with one head size launches, whatever its weights."""
    return [
        *attention_variants(dtype, head_dim, quantized_kv).all(),
        norm_variant(dtype),
        activate_variant(dtype),
        SAMPLE,
    ]


def every_variant() -> list[Variant]:
    """The kernels that the tests assemble. The head size changes the code in the same way for both 16-bit types."""
    sets = [model_variants(dtype, 64, quantized_kv) for dtype, quantized_kv in product(HALVES, (False, True))]
    sets += [attention_variants(torch.bfloat16, size).all() for size in (32, 80, 96, 128, 256, 512)]
    sets += [attention_variants(torch.bfloat16, size, quantized_kv=True).all() for size in (80, 128, 256, 512)]
    sets += [attention_variants(torch.bfloat16, 576, quantized_kv, 512).all() for quantized_kv in (False, True)]
    invariant = ((64, False, 0), (128, False, 0), (128, True, 0), (256, False, 0), (576, False, 512))
    sets += [attention_variants(torch.bfloat16, *kind, is_invariant=True).all() for kind in invariant]
    sets += [list(lora_variants(dtype)) for dtype in HALVES]
    sets.append([soft_cap_variant(dtype) for dtype in HALVES])
    sets += [every_product_variant(), every_recurrent_variant(), [*STEP_VARIANTS, GATHER_PAGES]]
    return list(dict.fromkeys(variant for each in sets for variant in each))
