"""Launches matrix products and lookups. Each shape has several candidates, among which the card chooses."""

from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from trunkline_kernels.cuda.choices import Candidate, Trial
from trunkline_kernels.cuda.jit.primitives import VECTOR
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.matmul import calls, library, quantized_linear, trials
from trunkline_kernels.cuda.matmul.layout import count_columns, lay_out
from trunkline_kernels.cuda.matmul.trials import Draws, MatrixShape
from trunkline_kernels.cuda.products.expert_calls import Activate, ExpertCalls
from trunkline_kernels.cuda.products.expert_candidates import ExpertsProblem
from trunkline_kernels.cuda.products.variants import quantized_variants
from trunkline_kernels.cuda.support import width_refusal
from trunkline_kernels.fallback import Fallback
from trunkline_kernels.operands import ExpertBuffers, Experts, Matrix
from trunkline_kernels.quantized import GROUP, Code, Quantized
from trunkline_kernels.reference.backend import TorchKernels, in_column_order

FEW_ROWS = 64  # Where nothing was timed, our kernels multiply quantized weights up to here, and torch's beyond.
_DEQUANTIZED_WEIGHTS = 1 << 27  # The most weights of a matrix that are dequantized at a time.
_SECOND_COPY_SHARE = 0.1  # The most of a card's memory that a second copy of the int4 weights may take.
_ROUNDINGS = 4


@dataclass(frozen=True)
class LinearProblem:
    """Its candidates take (x, matrix, out), with x in the order of the matrix's columns."""

    matrix: MatrixShape
    operation = "linear"
    sizes = trials.SIZES

    @property
    def shape(self) -> str:
        return str(self.matrix)

    def candidates(self, launcher: Launcher) -> list[Candidate]:
        code, group, num_outputs, num_columns, _ = self.matrix
        few, never, found = range(FEW_ROWS + 1 if code is not None else 0), range(0), []
        if code is not Code.FP4 and num_columns % VECTOR == 0:
            whole = partial(calls.multiply, launcher)
            found.append(Candidate(name="numba", run=whole, is_invariant=True, expected=never))
            found.append(Candidate(name="numba-split", run=partial(whole, may_split=True), expected=few))
        if code is None:
            return [*found, Candidate(name="cublas", run=TorchKernels(launcher.gpu.device, launcher.dtype).linear)]
        if num_outputs % 2 == 0:
            found.append(
                Candidate(name="numba-narrow", run=partial(_narrow, launcher), is_invariant=True, expected=few)
            )
        if code is Code.FP8 and not group and launcher.architecture >= 89 and num_outputs % 16 == 0:
            found.append(Candidate(name="scaled_mm", run=partial(library.multiply_in_fp8, launcher)))
        found.append(Candidate(name="cublas", run=partial(_dequantize_and_multiply, launcher)))
        is_packable = group and num_outputs % 8 == 0 and num_columns % library.INT4PACK_COLUMNS == 0
        if code is Code.UINT4 and is_packable and launcher.dtype is torch.bfloat16:
            found.append(Candidate(name="int4pack", run=library.multiply_int4pack, prepare=library.make_int4pack))
        return found

    def trial(self, launcher: Launcher, size: int) -> Trial:
        matrix, x = _random_matrix(launcher, self.matrix), Draws(launcher).normal(size, self.matrix.num_columns)
        out = x.new_full((size, matrix.num_outputs), torch.nan)

        def check(candidate: Candidate) -> None:
            rows = trials.checked_rows(out)
            TorchKernels(x.device, x.dtype).linear(x[rows], matrix, expected := out[rows])
            is_fp8 = candidate.name == "scaled_mm"
            trials.check_rows(
                out, expected, trials.FP8_INPUT_ERROR if is_fp8 else _ROUNDINGS * torch.finfo(x.dtype).eps
            )

        return Trial((x, matrix, out), check)


class Products:
    def __init__(self, launcher: Launcher, reference: TorchKernels, fallback: Fallback, activate: Activate) -> None:
        self._launcher, self._torch, self._fallback = launcher, reference, fallback
        self._experts = ExpertCalls(launcher, activate)
        self._spare_copy_bytes: float | None = None

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None) -> Matrix:
        matrix = lay_out(self._torch.matrix(weight, bias), self._launcher.dtype)
        if matrix.coding and matrix.coding.code is Code.UINT4:
            if self._spare_copy_bytes is None:
                self._spare_copy_bytes = _SECOND_COPY_SHARE * self._launcher.gpu.memory().total
            self._spare_copy_bytes -= matrix.num_bytes
            if self._spare_copy_bytes < 0:
                self._launcher.choices.disable("linear/int4pack")
        return matrix

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        if table.coding is None or table.coding.order is not None:
            self._torch.embed(ids, table, out)
        else:
            _dequantize(self._launcher, table, self._launcher.checked(ids, torch.int32, len(out)), 0, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        candidate = self._launcher.choices.pick(LinearProblem(MatrixShape.of(matrix)), len(x), matrix)
        candidate.run(in_column_order(x, matrix.coding) if matrix.coding else x, matrix, out)

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        num_heads = len(matrix.data)
        if not self._launcher.batch_invariant:
            self._torch.head_linear(x, matrix, out)
        elif reason := width_refusal(matrix.num_inputs, x.shape[1] // num_heads, out.shape[1] // num_heads):
            self._fallback.run(reason, self._torch.head_linear, x, matrix, out)
        else:
            calls.multiply_heads(self._launcher, x, matrix, out)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor) -> None:
        if reason := self._experts.refusal(experts):
            self._fallback.run(reason, self._torch.mix_experts, x, logits, experts, buffers, out)
        else:
            candidate = self._launcher.choices.pick(ExpertsProblem.of(experts), len(x), experts)
            candidate.run(self._experts, x, logits, experts, buffers, out)


@lru_cache(maxsize=1)
def _random_matrix(launcher: Launcher, shape: MatrixShape) -> Matrix:
    return Draws(launcher).matrix(shape)


def _narrow(launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    assert matrix.coding is not None
    count, num_outputs = len(out), matrix.num_outputs
    source = launcher.vectors(x, count, count_columns(matrix))
    target = launcher.checked(out, launcher.dtype, count, num_outputs)
    variant, _ = quantized_variants(launcher.dtype, matrix.coding.code)
    grid = ceil_div(num_outputs, quantized_linear.TILE), ceil_div(count, quantized_linear.TILE), 1
    launcher.launch(
        variant, grid, (source, *calls.weight_arguments(matrix, matrix.coding.unit), matrix.bias, target, count)
    )


def _dequantize_and_multiply(launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    num_outputs = matrix.num_outputs
    weights = x.new_empty(min(num_outputs, _DEQUANTIZED_WEIGHTS // x.shape[1] // 64 * 64), x.shape[1])
    for first in range(0, num_outputs, len(weights)):
        _dequantize(launcher, matrix, None, first, part := weights[: num_outputs - first])
        torch.mm(x, part.T, out=out[:, first : first + len(part)])
    if matrix.bias is not None:
        torch.add(out, matrix.bias, out=out)


def _dequantize(launcher: Launcher, matrix: Matrix, ids: Tensor | None, first: int, out: Tensor) -> None:
    """Write the rows `ids`, or else the rows from `first`, to `out` in 16 bits."""
    assert matrix.coding is not None
    num_runs, (_, variant) = count_columns(matrix) // GROUP, quantized_variants(launcher.dtype, matrix.coding.code)
    weight, target = (
        calls.weight_arguments(matrix, matrix.coding.unit),
        launcher.vectors(out, len(out), num_runs * GROUP),
    )
    launcher.launch(
        variant, (len(out), ceil_div(num_runs, variant.threads), 1), (*weight, ids, first, target), num_runs
    )
