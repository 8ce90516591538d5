"""Launches the kernels of a mixture of experts. matmul/experts.py explains the choices and tables."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from trunkline_kernels.cuda.jit.primitives import VECTOR
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.matmul.calls import factor_of
from trunkline_kernels.cuda.matmul.experts import MAX_GROUPS, TILE_INTS, count_tiles
from trunkline_kernels.cuda.matmul.kernels import grouped_linear
from trunkline_kernels.cuda.matmul.layout import coding_of, count_columns
from trunkline_kernels.cuda.matmul.quantized_linear import TILE
from trunkline_kernels.cuda.matmul.tiles import Size
from trunkline_kernels.cuda.matmul.variants import size_for, tile_of, tile_variant
from trunkline_kernels.cuda.products.variants import ORDER_INPUTS, SORT_CHOICES, expert_linear_variant, routing_variants
from trunkline_kernels.cuda.support import width_refusal
from trunkline_kernels.expert_shapes import check_experts
from trunkline_kernels.operands import Activation, ExpertBuffers, Experts, Matrix
from trunkline_kernels.quantized import Code

Activate = Callable[[Tensor, Activation, Tensor], None]
_Stack = tuple[Tensor, Tensor | None]
_STACKS: WeakKeyDictionary[Experts, tuple[_Stack, _Stack]] = WeakKeyDictionary()  # It lives and dies with the weights.


@dataclass(frozen=True, kw_only=True)
class _Tables:
    """One of the two products, for every expert."""

    code: Code | None
    first_address: int
    addresses: Tensor
    units: Tensor
    factors: Tensor  # The pipelined product takes these in place of the units.
    sizes: Tensor
    num_inputs: int
    num_outputs: int
    ordered_size: int | None  # The most columns of any matrix, if some matrix's columns are not just its inputs.


@dataclass(frozen=True, kw_only=True)
class _Choices:
    chosen: Tensor
    weights: Tensor
    sorted: Tensor
    tiles: Tensor


class ExpertCalls:
    """A layer's first call uploads its tables. That is in the warm-up, before any capture."""

    def __init__(self, launcher: Launcher, activate: Activate) -> None:
        self._launcher, self._activate = launcher, activate
        self._route, self._combine = routing_variants(launcher.dtype)
        self._tables: WeakKeyDictionary[Experts, tuple[_Tables, _Tables]] = WeakKeyDictionary()

    def refusal(self, experts: Experts) -> str | None:
        """The reason that these experts have no kernels, if they have none."""
        if experts in self._tables:
            return None
        for matrices in (experts.ups, experts.downs):
            formats = {matrix.coding.code.name if matrix.coding else "16-bit" for matrix in matrices}
            if len(formats) > 1:
                return f"the CUDA kernel needs a layer's experts in one format, not {' and '.join(sorted(formats))}"
        if (num_groups := experts.routing.num_groups) > MAX_GROUPS:
            return f"the CUDA kernel needs at most {MAX_GROUPS} groups of experts, not {num_groups}"
        return width_refusal(experts.ups[0].num_inputs, experts.downs[0].num_inputs)

    def mix(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Experts,
        buffers: ExpertBuffers,
        out: Tensor,
        is_pipelined: bool = False,
    ) -> None:
        (up, down), top_k = self._tables_of(experts), experts.routing.top_k
        size = None
        if is_pipelined:  # Both products take the same tiles of choices.
            size = size_for(2 * len(x) * top_k // len(experts.ups), math.gcd(up.num_outputs, down.num_outputs))
            if up.code is not None or down.code is not None:  # With the tables, a large tile would spill registers.
                size = min(size, Size.MEDIUM)
        tile = TILE if size is None else min(tile_of(each.code, size).inputs.rows for each in (up, down))
        choices = self._choose(logits, len(x), experts, tile)
        self._multiply(x, top_k, choices, up, size, buffers.product)
        self._activate(buffers.product, experts.activation, buffers.activated)
        self._multiply(buffers.activated, 1, choices, down, size, buffers.outputs)
        self._add_up(buffers.outputs, choices, top_k, out)

    def mix_grouped(self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor) -> None:
        """With torch's grouped product, which takes the choices in the order of their experts."""
        choices, top_k = self._choose(logits, len(x), experts, TILE), experts.routing.top_k
        order = choices.sorted.long()
        chosen, numbers = choices.chosen[order], torch.arange(len(experts.ups), dtype=torch.int32, device=x.device)
        ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)

        def multiply(rows: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
            sums = torch._grouped_mm(rows, weights.mT, offs=ends)
            return sums if biases is None else sums.add_(biases[chosen])

        up, down = stack_experts(experts)
        self._activate(multiply(x[order // top_k], *up), experts.activation, buffers.activated)
        buffers.outputs.index_copy_(0, order, multiply(buffers.activated, *down))
        self._add_up(buffers.outputs, choices, top_k, out)

    def _add_up(self, outputs: Tensor, choices: _Choices, top_k: int, out: Tensor) -> None:
        launcher, num_tokens, hidden = self._launcher, len(outputs) // top_k, outputs.shape[1]
        arguments = outputs, choices.weights, top_k, launcher.vectors(out, num_tokens, hidden), hidden
        grid = num_tokens, ceil_div(hidden // VECTOR, self._combine.threads), 1
        launcher.launch(self._combine, grid, arguments, threads=hidden // VECTOR)

    def _choose(self, logits: Tensor, num_tokens: int, experts: Experts, tile: int) -> _Choices:
        launcher, num_experts, routing = self._launcher, len(experts.ups), experts.routing
        logits = launcher.checked(logits, launcher.dtype, num_tokens, num_experts)
        num_choices, bits = num_tokens * routing.top_k, tile.bit_length() - 1
        choices = _Choices(
            chosen=logits.new_empty(num_choices, dtype=torch.int32),
            weights=logits.new_empty(num_choices, dtype=torch.float32),
            sorted=logits.new_empty(num_choices, dtype=torch.int32),
            tiles=logits.new_empty(count_tiles(num_choices, num_experts, bits), TILE_INTS, dtype=torch.int32),
        )
        rule = routing.top_k, routing.num_groups, routing.top_groups, int(routing.is_sigmoid), int(routing.renormalizes)
        vectors = (
            None if vector is None else launcher.checked(vector, torch.float32, num_experts)
            for vector in (routing.choice_bias, routing.scales)
        )
        arguments = logits, num_experts, *rule, *vectors, choices.chosen, choices.weights
        launcher.launch(self._route, (num_tokens, 1, 1), arguments)
        launcher.launch(
            SORT_CHOICES, (num_experts, 1, 1), (choices.chosen, num_choices, bits, choices.sorted, choices.tiles)
        )
        return choices

    def _multiply(
        self, x: Tensor, choices_per_row: int, choices: _Choices, tables: _Tables, size: Size | None, out: Tensor
    ) -> None:
        launcher, num_choices = self._launcher, len(choices.chosen)
        x = launcher.vectors(x, num_choices // choices_per_row, tables.num_inputs)
        if row_size := tables.ordered_size:
            ordered = x.new_empty(num_choices, row_size)
            grid = num_choices, ceil_div(row_size // 2, ORDER_INPUTS.threads), 1
            source = x, tables.num_inputs, choices_per_row, choices.chosen
            launcher.launch(ORDER_INPUTS, grid, (*source, tables.addresses, tables.sizes, ordered, row_size))
            x, choices_per_row = ordered, 1
        inputs = x, x.shape[1], choices_per_row, choices.sorted, choices.tiles
        weights = tables.addresses, tables.units if size is None else tables.factors, tables.sizes
        target = launcher.vectors(out, num_choices, tables.num_outputs), tables.num_outputs
        if size is None:
            variant, tile_outputs = expert_linear_variant(launcher.dtype, tables.code), TILE
        else:
            variant = tile_variant(grouped_linear, launcher.dtype, tables.code, size)
            tile_outputs = tile_of(tables.code, size).weights.rows
        grid = len(choices.tiles), ceil_div(tables.num_outputs, tile_outputs), 1
        launcher.launch(variant, grid, (*inputs, *weights, *target))

    def _tables_of(self, experts: Experts) -> tuple[_Tables, _Tables]:
        tables = self._tables.get(experts)
        if tables is None or tables[0].first_address != experts.ups[0].data.data_ptr():  # `stack_experts` moves them.
            check_experts(experts)
            tables = self._tables[experts] = self._make_tables(experts.ups), self._make_tables(experts.downs)
        return tables

    def _make_tables(self, matrices: Sequence[Matrix]) -> _Tables:
        launcher, first = self._launcher, matrices[0]
        parts: list[Tensor | None] = []
        units, factors, sizes, is_ordered = [], [], [], False
        for matrix in matrices:
            if coding := coding_of(matrix):
                parts += [*coding.buffers, coding.global_scales, matrix.bias, coding.order]
                is_ordered |= coding.order is not None
            else:
                parts += [matrix.data, None, None, None, matrix.bias, None]
            units.append(coding.unit if coding else 1.0)
            factors.append(factor_of(matrix, launcher.dtype))
            sizes.append((coding.group if coding else 0, count_columns(matrix)))
        return _Tables(
            code=first.coding.code if first.coding else None,
            first_address=first.data.data_ptr(),
            addresses=launcher.gpu.addresses(parts),
            units=torch.tensor(units, dtype=torch.float32, device=launcher.gpu.device),
            factors=torch.tensor(factors, dtype=torch.float32, device=launcher.gpu.device),
            sizes=torch.tensor(sizes, dtype=torch.int32, device=launcher.gpu.device),
            num_inputs=first.num_inputs,
            num_outputs=first.num_outputs,
            ordered_size=max(map(count_columns, matrices)) if is_ordered else None,
        )


def stack_experts(experts: Experts) -> tuple[_Stack, _Stack]:
    """Each product's weights as one tensor, and its biases. The matrices move into it, so it is no second copy."""
    if experts not in _STACKS:
        _STACKS[experts] = _stack(experts.ups), _stack(experts.downs)
    return _STACKS[experts]


def _stack(matrices: Sequence[Matrix]) -> _Stack:
    weights = torch.stack([matrix.data for matrix in matrices])
    for matrix, own in zip(matrices, weights, strict=True):
        matrix.data.data = own
    if all(matrix.bias is None for matrix in matrices):
        return weights, None
    zeros = weights.new_zeros(weights.shape[1])
    return weights, torch.stack([zeros if matrix.bias is None else matrix.bias for matrix in matrices])
