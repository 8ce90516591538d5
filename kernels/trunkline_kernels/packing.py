"""How the torch reference and the CUDA kernels store quantized codes. It lets a GPU widen two columns at once.

INT8 codes have 128 added. Eight 4-bit codes share a 32-bit word: its low half has the even columns, lowest nibble
first, and its high half has the odd ones.
"""

import torch
from torch import Tensor

from trunkline_kernels.quantized import Code


def pack_codes(codes: Tensor, code: Code) -> Tensor:
    """From uint8 [outputs, columns], with one code in each byte."""
    if code.bits == 8:
        return codes ^ 128 if code is Code.INT8 else codes
    halves = codes.reshape(len(codes), -1, 4, 2).mT
    return (halves[..., ::2] | halves[..., 1::2] << 4).reshape(len(codes), -1)


def unpack_codes(data: Tensor, code: Code) -> Tensor:
    """A row of `data` may be cut into chunks."""
    data = data.flatten(1)
    if code.bits == 8:
        return data ^ 128 if code is Code.INT8 else data
    return torch.stack([data & 15, data >> 4], dim=2).reshape(len(data), -1, 2, 4).mT.reshape(len(data), -1)
