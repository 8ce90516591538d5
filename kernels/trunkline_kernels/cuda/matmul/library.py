"""torch's own products for quantized weights. They take inputs that are in the order of the matrix's columns."""

import torch
from torch import Tensor

from trunkline_kernels.cuda.jit.primitives import VECTOR
from trunkline_kernels.cuda.launcher import Launcher
from trunkline_kernels.cuda.matmul.layout import coding_of
from trunkline_kernels.cuda.matmul.variants import quantize_variant
from trunkline_kernels.operands import Matrix
from trunkline_kernels.packing import unpack_codes
from trunkline_kernels.quantized import FLOAT8, scale_values

INT4PACK_COLUMNS = 128  # torch packs eight tiles of 16 columns together.


def multiply_in_fp8(launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """One kernel quantizes the inputs, and the product applies both kinds of scale and the bias."""
    assert matrix.coding is not None
    assert matrix.coding.global_scales is not None
    count, width = x.shape
    codes, scales = x.new_empty(count, width, dtype=torch.uint8), x.new_empty(count, 1, dtype=torch.float32)
    arguments = launcher.vectors(x, count, width), codes, scales, width
    launcher.launch(quantize_variant(launcher.dtype), (count, 1, 1), arguments, width // VECTOR)
    operands = codes.view(FLOAT8), matrix.data.view(FLOAT8).T, scales, matrix.coding.global_scales[None]
    if out.dtype is torch.bfloat16:
        torch._scaled_mm(*operands, bias=matrix.bias, out_dtype=out.dtype, out=out)
    else:  # Some torch releases give only bfloat16 with scales by row.
        _add_bias(torch._scaled_mm(*operands, out_dtype=torch.bfloat16), matrix, out)


def multiply_int4pack(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    assert matrix.coding is not None
    packed, scales_and_zeros = make_int4pack(matrix)
    _add_bias(torch._weight_int4pack_mm(x, packed, matrix.coding.group, scales_and_zeros), matrix, out)


def make_int4pack(matrix: Matrix) -> list[Tensor]:
    """torch's weight is (code - 8) * scale + zero, and a byte has its even column in the upper nibble."""
    coding = coding_of(matrix)
    assert coding is not None
    assert coding.zeros is not None
    if not coding.int4pack:
        codes = unpack_codes(matrix.data, coding.code)
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], INT4PACK_COLUMNS // 16)
        scales = scale_values(coding.scales, coding.global_scales) * coding.unit
        both = torch.stack([16 * scales.T, ((128 - coding.zeros.float()) * scales).T], dim=2)
        coding.int4pack.extend([packed, both.bfloat16().contiguous()])
    return coding.int4pack


def _add_bias(sums: Tensor, matrix: Matrix, out: Tensor) -> None:
    if matrix.bias is None:
        out.copy_(sums)
    else:
        torch.add(sums, matrix.bias, out=out)
