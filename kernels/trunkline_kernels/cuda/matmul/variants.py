"""The compiled variants of the pipelined product, and the rule that picks a tile."""

from collections.abc import Callable
from functools import cache

import torch

from trunkline_kernels.cuda.jit import reductions
from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.matmul import kernels
from trunkline_kernels.cuda.matmul.tiles import TILES, Size, Tile, tile_index
from trunkline_kernels.quantized import Code

_NAMES = {None: "", Code.INT8: "int8", Code.UINT8: "uint8", Code.UINT4: "int4", Code.FP8: "fp8", Code.FP4: "fp4"}


def format_name(code: Code | None) -> str:
    return _NAMES[code] or "16-bit"


def tile_of(code: Code | None, size: Size) -> Tile:
    return TILES[tile_index(code, size)]


def size_for(num_tokens: int, num_outputs: int) -> Size:
    """The largest tile that the tokens fill at least half of."""
    if num_tokens <= 16:
        return Size.SMALL
    return Size.MEDIUM if num_tokens <= 32 or num_outputs % 8 else Size.LARGE


@cache
def tile_variant(kernel: Callable[..., None], dtype: torch.dtype, code: Code | None, size: Size) -> Variant:
    tile = tile_of(code, size)
    return Variant(
        kernel=kernel,
        half=HALVES[dtype],
        constants=(tile_index(code, size),),
        threads=tile.threads,
        shared_bytes=tile.stages * tile.stage_bytes,
        label="-".join(filter(None, [_NAMES[code], size.name.lower()])),
    )


@cache
def add_splits_variant(dtype: torch.dtype) -> Variant:
    return Variant(kernel=kernels.add_splits, half=HALVES[dtype], threads=128)


@cache
def quantize_variant(dtype: torch.dtype) -> Variant:
    return Variant(
        kernel=kernels.quantize_inputs,
        half=HALVES[dtype],
        threads=kernels.QUANTIZING_THREADS,
        shared_bytes=reductions.SHARED_BYTES,
    )


def assembled_variants() -> list[Variant]:
    """Those that the tests assemble. The large tiles are the ones that could run out of registers."""
    shapes = [(code, Size.LARGE) for code in (None, Code.INT8, Code.UINT8, Code.UINT4, Code.FP8)]
    shapes += [(code, size) for code in (None, Code.UINT4) for size in (Size.SMALL, Size.MEDIUM)]
    return [
        *(tile_variant(kernels.linear, torch.bfloat16, *shape) for shape in shapes),
        tile_variant(kernels.linear, torch.float16, Code.UINT4, Size.LARGE),
        tile_variant(kernels.grouped_linear, torch.bfloat16, None, Size.LARGE),
        tile_variant(kernels.grouped_linear, torch.bfloat16, Code.UINT4, Size.MEDIUM),
        add_splits_variant(torch.bfloat16),
        quantize_variant(torch.bfloat16),
    ]
