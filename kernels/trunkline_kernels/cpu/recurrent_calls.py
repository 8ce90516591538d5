"""Plans the kernel calls of a recurrent layer."""

from functools import cache

import torch
from torch import Tensor

from trunkline_kernels.cpu import recurrent, recurrent_inputs
from trunkline_kernels.cpu.arguments import checked, ints, optional
from trunkline_kernels.cpu.jit.compiler import Compiler
from trunkline_kernels.cpu.jit.thread_pool import KernelCall, to_word
from trunkline_kernels.operands import ForwardBatch
from trunkline_kernels.recurrent import Recurrence, RecurrentShape, StateLayer

_TASKS_PER_THREAD = 4


class RecurrentCalls:
    def __init__(self, compiler: Compiler, num_threads: int) -> None:
        self._address = compiler.address
        self._min_tasks = _TASKS_PER_THREAD * num_threads
        self._packed = cache(_pack)  # It also keeps the parameters alive.

    def plan(
        self, x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor
    ) -> list[KernelCall]:
        if batch.state_positions is None:
            raise ValueError("expected a batch with state positions")
        shape, num_tokens, (num_rows, capacity) = spec.shape, len(x), cache.pending.shape[:2]
        checked(cache.state[num_rows - 1], shape.state_size)
        tokens_per_task, heads_per_task = -(-num_tokens // self._min_tasks), self._heads_per_task(shape)
        num_ranges = -(-num_tokens // tokens_per_task)
        arguments = (
            checked(x, num_tokens, shape.input_size),
            ints(batch.positions, num_tokens),
            ints(batch.rows, num_tokens),
            ints(batch.state_positions, len(batch.state_positions), 2),
            cache.state,
            cache.state.stride(0),
            checked(cache.pending, num_rows, capacity, shape.input_size),
            capacity,
            self._packed(spec)[0],
            num_tokens,
            tokens_per_task,
        )
        scan = KernelCall(
            address=self._address(recurrent.scan),
            num_tasks=num_ranges * shape.num_value_heads // heads_per_task,
            arguments=(*arguments, heads_per_task, checked(out, num_tokens, shape.value_size)),
            scratch_floats=recurrent.scratch_floats(shape, num_tokens + capacity),
        )
        save = KernelCall(
            address=self._address(recurrent_inputs.save_inputs), num_tasks=num_ranges, arguments=arguments
        )
        return [scan, save]

    def _heads_per_task(self, shape: RecurrentShape) -> int:
        """A task prepares its key head once, so it takes as many value heads as leave work for every thread."""
        group = shape.num_value_heads // shape.num_key_heads
        most = max(1, shape.num_value_heads // self._min_tasks)
        return max(count for count in range(1, most + 1) if group % count == 0)


def _pack(spec: Recurrence) -> tuple[Tensor, Tensor]:
    """Return the words that recurrent_inputs.py lists, and the bias that they point at."""
    shape, heads = spec.shape, spec.shape.num_value_heads
    if heads % shape.num_key_heads:
        raise ValueError(f"expected a multiple of {shape.num_key_heads} value heads, got {heads}")
    bias = torch.zeros(shape.conv_channels) if spec.conv_bias is None else spec.conv_bias
    words = (
        shape.num_key_heads,
        heads,
        shape.key_dim,
        shape.value_dim,
        shape.conv_size,
        int(shape.delta_rule),
        shape.conv_channels,
        shape.input_size,
        shape.matrix_size,
        checked(spec.conv_weight, shape.conv_size, shape.conv_channels),
        checked(bias, shape.conv_channels),
        checked(spec.rates, heads),
        checked(spec.step_bias, heads),
        optional(spec.skip, heads),
        *map(float, spec.step_limits),
    )
    return torch.tensor([to_word(each) for each in words]), bias
