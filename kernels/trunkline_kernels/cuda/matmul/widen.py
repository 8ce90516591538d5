"""Turns codes into pairs of 16-bit weights for the tensor cores, without passing through float32.

In both 16-bit formats, the bits of an integer n below 256 are the float n * TINY, where TINY is the smallest subnormal.
So one mask or permutation makes two codes into floats, and one multiply-add applies the scale and the zero point to
both. The weights come out multiplied by a power of two, which `output_factor` undoes in the float32 sums.
"""

import torch

from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.pairs import by_format, fma_pairs, permute, repeat_half
from trunkline_kernels.cuda.jit.primitives import Halves, Registers, i32
from trunkline_kernels.quantized import Code

INT8, UINT8, UINT4, FP8 = int(Code.INT8), int(Code.UINT8), int(Code.UINT4), int(Code.FP8)
FACTORS = 3  # The words that `make_factors` writes.
_SIGNS = -0x7FFF8000  # Both halves' sign bits, which alone are two negative zeros.


def output_factor(code: Code, dtype: torch.dtype) -> float:
    if code is Code.FP8:  # The difference between the exponents' biases.
        return 2.0**120 if dtype is torch.bfloat16 else 2.0**8
    tiny = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    return (16 if code is Code.UINT4 else 1) / tiny


@helper
def make_factors(like: Halves, scales: int, zeros: int, first_zero: int, into: Registers, code: int) -> None:
    """For two outputs at once: their scales, the scales of a byte's upper 4-bit code, and what the zero points add.

    Their zero points are the bytes `first_zero` and `first_zero + 1` of `zeros`.
    """
    into[0] = into[1] = scales
    if code == UINT4:
        into[1] = fma_pairs(like, scales, by_format(like, 0x3D803D80, 0x2C002C00), _SIGNS)  # Times 1/16.
    negated = i32(_SIGNS | 0x00800080) if code == INT8 else permute(zeros, 0x80, 0x4140 + 0x0101 * first_zero)
    into[2] = i32(_SIGNS) if code == FP8 else fma_pairs(like, negated, into[1], _SIGNS)


@helper
def widen(like: Halves, codes: Registers, pair: int, factors: Registers, is_second: bool, code: int) -> int:
    """The weights of columns 2 * pair and 2 * pair + 1 in a chunk of codes, for one of the two outputs of `factors`."""
    scale = factors[0]
    if code == UINT4:
        word = codes[pair >> 2]
        bits = i32((word >> 8 if pair & 2 else word) & (0x00F000F0 if pair & 1 else 0x000F000F))
        scale = factors[pair & 1]
    elif code == FP8:
        top = permute(codes[pair >> 1], 0, 0x3424 if pair & 1 else 0x1404)
        bits = i32(top & _SIGNS | top >> by_format(like, 4, 1) & by_format(like, 0x07F007F0, 0x3F803F80))
    else:
        bits = permute(codes[pair >> 1], 0, 0x4342 if pair & 1 else 0x4140)
    return fma_pairs(like, bits, repeat_half(scale, is_second), repeat_half(factors[2], is_second))  # type: ignore[no-any-return]


@helper
def copy_pair(like: Halves, word: int) -> int:
    """Multiply by one. An operand needs adjacent registers, and the assembler repeats a plain copy for each product."""
    return i32(fma_pairs(like, word, by_format(like, 0x3F803F80, 0x3C003C00), _SIGNS))
