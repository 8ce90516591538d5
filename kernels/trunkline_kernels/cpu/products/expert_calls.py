"""Plans the kernel calls of a mixture of experts. experts.py has the kernels, and explains the rows and blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from trunkline_kernels.cpu import rowwise
from trunkline_kernels.cpu.arguments import checked, optional
from trunkline_kernels.cpu.jit.compiler import Compiler
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.memory import SharedBuffer
from trunkline_kernels.cpu.jit.thread_pool import Argument, KernelCall, encode_call
from trunkline_kernels.cpu.products import experts as kernels
from trunkline_kernels.cpu.products import linear
from trunkline_kernels.cpu.products.gated import NO_ACTIVATION
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.cpu.products.matrices import CONVERSION_SCRATCH, Matrices
from trunkline_kernels.expert_shapes import check_experts
from trunkline_kernels.operands import ExpertBuffers, Experts, Matrix


@dataclass(frozen=True, kw_only=True)
class _EncodedProduct:
    """One of the two products, for every expert."""

    conversions: Tensor  # int64 [experts, CALL_WORDS]
    products: Tensor
    row_floats: int
    row_bytes: int


class ExpertCalls:
    def __init__(self, compiler: Compiler, matrices: Matrices) -> None:
        self._address = compiler.address
        self._matrices = matrices
        self._routes = SharedBuffer()
        self._encoded = cache(self._encode)  # It also keeps the matrices alive.

    def plan(
        self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor
    ) -> list[KernelCall]:
        routing, num_experts, (num_tokens, hidden) = experts.routing, len(experts.ups), x.shape
        num_rows, inner = num_tokens * routing.top_k, experts.downs[0].num_inputs
        up, down = self._encoded(experts)
        block_rows = linear.rows_per_block(num_tokens, max(up.row_bytes, down.row_bytes), linear.TILE_ROWS)
        max_blocks = min(num_experts, num_rows) + (0 if block_rows >= num_tokens else num_rows // block_rows)
        words = self._routes.at_least(5 * num_rows + max_blocks * kernels.BLOCK_INTS)
        chosen, weights, row_blocks, row_tokens, choice_rows, blocks = words.tensor_split(
            [i * num_rows for i in range(1, 6)]
        )
        calls = []

        def add(kernel: Callable[..., None], num_tasks: int, *arguments: Argument, scratch: int = 0) -> None:
            address = self._address(kernel)
            calls.append(KernelCall(address=address, num_tasks=num_tasks, arguments=arguments, scratch_floats=scratch))

        def multiply(product: _EncodedProduct, x: Tensor, sources: Tensor | None, activation: int, out: Tensor) -> None:
            size = (num_rows + max_blocks * kernels.BLOCK_PADDING) * product.row_floats
            layout, width = (blocks, self._matrices.converted.at_least(size), product.row_floats), out.shape[1]
            arguments = product.conversions, *layout, row_blocks, x, x.shape[1], sources
            add(kernels.convert, num_rows, *arguments, scratch=kernels.CALL_FLOATS + CONVERSION_SCRATCH)
            num_tasks, scratch = max_blocks * -(-width // PANEL), kernels.CALL_FLOATS + 2 * block_rows * PANEL
            add(kernels.multiply, num_tasks, product.products, *layout, activation, out, width, scratch=scratch)

        rule = routing.top_k, routing.num_groups, routing.top_groups, routing.is_sigmoid, routing.renormalizes
        vectors = optional(routing.choice_bias, num_experts), optional(routing.scales, num_experts)
        scored = checked(logits, num_tokens, num_experts), num_experts
        add(kernels.choose, num_tokens, *scored, *rule, *vectors, chosen, weights, scratch=4 * num_experts + LANES)
        sizes = num_rows, routing.top_k, num_experts, block_rows, max_blocks
        add(
            kernels.sort_by_expert,
            1,
            chosen,
            *sizes,
            blocks,
            row_blocks,
            row_tokens,
            choice_rows,
            scratch=2 * num_experts,
        )

        x, activation = checked(x, num_tokens, experts.ups[0].num_inputs), int(experts.activation)
        activated, outputs = checked(buffers.activated, num_rows, inner), checked(buffers.outputs, num_rows, hidden)
        width = experts.ups[0].num_outputs
        if width == 2 * inner and inner % PANEL == 0:
            multiply(up, x, row_tokens, activation, activated)
        else:
            multiply(up, x, row_tokens, NO_ACTIVATION, product := checked(buffers.product, num_rows, width))
            gated = None if width == inner else product[:, inner:]
            add(rowwise.activate, num_rows, product, gated, activation, activated, width, inner)
        multiply(down, activated, None, NO_ACTIVATION, outputs)
        add(kernels.combine, num_tokens, outputs, choice_rows, weights, routing.top_k, checked(out, *x.shape), hidden)
        return calls

    def _encode(self, experts: Experts) -> tuple[_EncodedProduct, _EncodedProduct]:
        check_experts(experts)
        return self._encode_product(experts.ups), self._encode_product(experts.downs)

    def _encode_product(self, matrices: Sequence[Matrix]) -> _EncodedProduct:
        plans = [self._matrices.plan(matrix, must_copy=True) for matrix in matrices]
        conversions = [encode_call(each.conversion, (None, None, *each.conversion_arguments)) for each in plans]
        products = [
            encode_call(self._address(*each.product), (None, None, 0, 0, *each.product_arguments)) for each in plans
        ]
        return _EncodedProduct(
            conversions=torch.tensor(conversions),
            products=torch.tensor(products),
            row_floats=max(each.row_floats for each in plans),
            row_bytes=max(each.row_bytes for each in plans),
        )
