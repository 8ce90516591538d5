"""Lays out a quantized matrix for the CUDA kernels. Its tensors keep their shapes, so the reference can read them.

Only their strides change: adjacent outputs have their scales, their zero points and their chunks of integer codes side
by side, so a block reads them in long runs.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trunkline_kernels.cuda.matmul.tiles import CHUNK, INTEGERS, TILES
from trunkline_kernels.operands import Matrix
from trunkline_kernels.quantized import GROUP, Code, Coding

_SPARE_OUTPUTS = max(tile.weights.rows for tile in TILES)  # The last block reads on past the last output.
_WHOLE_SCALE = 2.0**14
# In bfloat16, the product takes a code for a multiple of 2**-133. Larger scales bring the weights back into range.
_SCALE_BOOSTS = {torch.bfloat16: 2.0**64, torch.float16: 1.0}


@dataclass(frozen=True, kw_only=True)
class CudaCoding(Coding):
    """16-bit scales have the activations' type. With one group, the scales are `global_scales`, which stay exact."""

    num_columns: int
    buffers: tuple[Tensor, Tensor, Tensor | None]  # The memory of the codes, the scales and the zero points.
    int4pack: list[Tensor] = field(default_factory=list)  # A second copy in torch's layout, if its product has won.


def lay_out(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """From the reference's layout."""
    if (coding := matrix.coding) is None:
        return matrix
    data, num_outputs, num_columns = matrix.data, matrix.num_outputs, matrix.data.shape[1] * 8 // coding.code.bits
    codes = data
    if coding.code in INTEGERS:
        codes = data.new_zeros(data.numel() + _SPARE_OUTPUTS * CHUNK)
        by_chunk = codes[: data.numel()].view(-1, num_outputs, CHUNK).transpose(0, 1)
        data = by_chunk.copy_(data.view(num_outputs, -1, CHUNK))
    if coding.code is not Code.FP4:
        coding = _with_kernel_scales(coding, num_columns, dtype)
    scales = _by_group(coding.scales)
    zeros = None if coding.zeros is None else _by_group(coding.zeros)
    views: dict[str, Any] = {
        "scales": scales.T[:num_outputs],
        "zeros": None if zeros is None else zeros.T[:num_outputs],
    }
    own = CudaCoding(**vars(coding) | views, num_columns=num_columns, buffers=(codes, scales, zeros))
    return replace(matrix, data=data, coding=own)


def coding_of(matrix: Matrix) -> CudaCoding | None:
    assert matrix.coding is None or isinstance(matrix.coding, CudaCoding)
    return matrix.coding


def count_columns(matrix: Matrix) -> int:
    """The matrix's inputs, and the padding of its groups."""
    return coding.num_columns if (coding := coding_of(matrix)) else matrix.num_inputs


def _with_kernel_scales(coding: Coding, num_columns: int, dtype: torch.dtype) -> Coding:
    scales = coding.scales.float()
    if scales.shape[1] == 1:
        coding = replace(coding, global_scales=scales[:, 0] * coding.unit, unit=1 / _WHOLE_SCALE)
        scales = torch.full_like(scales, _WHOLE_SCALE)
    elif (group := math.gcd(coding.group, 4 * GROUP)) != coding.group:  # A step must have whole groups.
        sources = torch.arange(0, num_columns, group, device=scales.device) // coding.group
        coding = replace(coding, group=group, zeros=None if coding.zeros is None else coding.zeros[:, sources])
        scales = scales[:, sources]
    return replace(coding, scales=(scales * _SCALE_BOOSTS[dtype]).to(dtype), unit=coding.unit / _SCALE_BOOSTS[dtype])


def _by_group(values: Tensor) -> Tensor:
    """[groups, outputs rounded up to 8]"""
    num_outputs, num_groups = values.shape
    bits = values.view(torch.uint8 if values.itemsize == 1 else torch.int16)  # torch cannot fill every 8-bit float.
    padded = bits.new_zeros(num_groups, num_outputs + -num_outputs % 8)
    padded[:, :num_outputs] = bits.T
    return padded.view(values.dtype)
