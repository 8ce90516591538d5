"""Random weights of a model's shapes, and the comparison of a few rows of a product with the reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from trunkline_kernels.cases.common import MismatchError
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.matmul.layout import count_columns, lay_out
from trunkline_kernels.cuda.matmul.variants import format_name
from trunkline_kernels.operands import Matrix
from trunkline_kernels.quantized import FLOAT8, NVFP4_GROUP, Code, Coding

SIZES = (1, 8, 16, 32, 64, 128, 256, 512, 2048)  # The tokens in a step.
FP8_INPUT_ERROR = 0.15  # Allowed when the inputs are quantized to FP8 too, as a share of a row's largest value.
_CHECKED_ROWS = 12


class MatrixShape(NamedTuple):
    code: Code | None
    group: int  # 0 for one scale an output, or none.
    num_outputs: int
    num_columns: int
    has_bias: bool

    @staticmethod
    def of(matrix: Matrix) -> "MatrixShape":
        coding, num_columns = matrix.coding, count_columns(matrix)
        group = coding.group if coding and (coding.group < num_columns or coding.code is Code.FP4) else 0
        return MatrixShape(
            coding.code if coding else None, group, matrix.num_outputs, num_columns, matrix.bias is not None
        )

    def __str__(self) -> str:
        kind = format_name(self.code) + (f"/{self.group}" if self.group else "")
        return f"{kind} {self.num_outputs}x{self.num_columns}{'+bias' * self.has_bias}"


class Draws:
    """Seeded random tensors, made on the GPU because a model's matrices are large."""

    def __init__(self, launcher: Launcher) -> None:
        self._device, self._dtype = launcher.gpu.device, launcher.dtype
        self._generator = torch.Generator(self._device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._dtype, device=self._device)

    def matrix(self, shape: MatrixShape) -> Matrix:
        """Its outputs are about as large as its inputs."""
        code, outputs, columns = shape.code, shape.num_outputs, shape.num_columns
        bias, spread = self.normal(outputs) if shape.has_bias else None, columns**-0.5
        if code is None:
            return Matrix(
                data=self.normal(outputs, columns).mul_(spread), bias=bias, num_outputs=outputs, num_inputs=columns
            )
        data, groups = self._bytes(0, 256, outputs, columns * code.bits // 8), ceil_div(columns, shape.group or columns)
        is_nvfp4 = code is Code.FP4 and shape.group == NVFP4_GROUP
        if code is Code.FP4:
            scales = (
                self._bytes(48, 64, outputs, groups).view(FLOAT8)
                if is_nvfp4
                else self._bytes(119, 122, outputs, groups)
            )
        else:
            scales = self._bytes(128, 256, outputs, groups).half() * 64
        coding = Coding(
            code=code,
            group=shape.group or columns,
            scales=scales,
            zeros=self._bytes(96, 160, outputs, groups) if code in (Code.UINT8, Code.UINT4) else None,
            unit=1.0 if code is Code.FP4 else spread * 2.0**-20,
            global_scales=self.normal(outputs).float() * spread if is_nvfp4 else None,
            order=None,
            is_per_output=groups == 1,
        )
        data = data & 0xFE if code is Code.FP8 else data  # That rules out NaN.
        return lay_out(
            Matrix(data=data, bias=bias, num_outputs=outputs, num_inputs=columns, coding=coding), self._dtype
        )

    def _bytes(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.uint8, device=self._device)


def checked_rows(out: Tensor) -> Tensor:
    return torch.linspace(0, len(out) - 1, min(len(out), _CHECKED_ROWS), device=out.device).long()


def check_rows(out: Tensor, expected: Tensor, allowed: float) -> None:
    """`expected` has the `checked_rows`. The rest must be finite. `allowed` is a share of a row's largest value."""
    difference = (out[checked_rows(out)].float() - expected.float()).abs()
    error = float((difference / (allowed * expected.float().abs().amax(dim=1, keepdim=True))).max())
    if not error <= 1:
        raise MismatchError(f"the error is {error:.3g} times what is allowed")
    if not out.isfinite().all():
        raise MismatchError("some outputs are not finite")
