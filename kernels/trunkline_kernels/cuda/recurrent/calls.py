"""Launches the kernels of a recurrent layer."""

import math
from functools import cache

import torch
from torch import Tensor

from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.jit.primitives import VECTOR, WARP
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.recurrent import inputs as recurrent_inputs
from trunkline_kernels.cuda.recurrent import scan as recurrent
from trunkline_kernels.operands import ForwardBatch
from trunkline_kernels.recurrent import Recurrence, RecurrentShape, StateLayer

_KEY_DIMS = (32, 64, 128, 256)


def recurrent_refusal(shape: RecurrentShape) -> str | None:
    if shape.key_dim not in _KEY_DIMS:
        return f"the CUDA kernel needs a key or state size that is one of {_KEY_DIMS}, not {shape.key_dim}"
    if shape.value_dim % VECTOR:
        return f"the CUDA kernel needs a value head size that is a multiple of {VECTOR}, not {shape.value_dim}"
    if shape.input_size % 2:  # Inputs are saved in pairs.
        return f"the CUDA kernel needs an even number of Mamba-2 heads on each rank, not {shape.num_value_heads}"
    return None


@cache
def _variants(dtype: torch.dtype, key_dim: int) -> tuple[Variant, Variant, Variant]:
    half, label, lanes = HALVES[dtype], str(key_dim), recurrent.lanes_per_pair(key_dim)
    prepare = Variant(
        kernel=recurrent_inputs.prepare_recurrence,
        half=half,
        constants=(key_dim, key_dim // WARP),
        threads=WARP,
        min_blocks=32 if key_dim <= 128 else 16,
        label=label,
    )
    scan = Variant(
        kernel=recurrent.scan,
        half=half,
        constants=(key_dim, lanes, key_dim // lanes),
        threads=recurrent.MAX_THREADS,
        shared_bytes=recurrent.shared_bytes(key_dim),
        min_blocks=3,
        label=label,
    )
    return prepare, scan, Variant(kernel=recurrent_inputs.save_inputs, half=half, threads=128)


def every_recurrent_variant() -> list[Variant]:
    """The key size changes the code in the same way for both 16-bit types."""
    kinds = [*((torch.bfloat16, key_dim) for key_dim in _KEY_DIMS), (torch.float16, _KEY_DIMS[0])]
    return list(dict.fromkeys(variant for kind in kinds for variant in _variants(*kind)))


class RecurrentCalls:
    """The first call loads the kernels. That is in the warm-up, before any capture.

    Launches depend only on the tensors' sizes, so one graph serves any sequences that fit. A sequence may be empty.
    Padding tokens after the last one get zeros, because later layers route them to experts and store their keys.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def recur(self, x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor) -> None:
        launcher, shape, num_tokens, (num_rows, capacity) = self._launcher, spec.shape, len(x), cache.pending.shape[:2]
        heads, channels = (shape.num_key_heads, shape.num_value_heads), shape.conv_channels
        if shape.num_value_heads % shape.num_key_heads:
            raise ValueError(f"expected a multiple of {shape.num_key_heads} value heads, got {shape.num_value_heads}")
        if x.data_ptr() % 4 or cache.pending.data_ptr() % 4:
            raise ValueError("expected inputs that start on 4-byte boundaries")
        launcher.load(variants := _variants(launcher.dtype, shape.key_dim))
        prepare, scan, save = variants
        places, (state, stride) = self._places(batch, num_tokens), self._flat_state(cache, shape)
        num_sequences, row_size = len(places[2]) - 1, ceil_div(channels + 2 * shape.num_value_heads, WARP) * WARP
        prepared = x.new_empty(num_tokens + num_sequences * capacity, row_size, dtype=torch.float32)
        inputs = (
            launcher.checked(x, launcher.dtype, num_tokens, shape.input_size),
            *places,
            state[shape.matrix_size :],
            stride,
            launcher.checked(cache.pending, launcher.dtype, num_rows, capacity, shape.input_size),
            capacity,
            shape.input_size,
            channels,
            shape.conv_size,
        )
        rates, step_bias, skip = (
            None if each is None else launcher.checked(each, torch.float32, shape.num_value_heads)
            for each in (spec.rates, spec.step_bias, spec.skip)
        )
        rule = int(shape.delta_rule), num_tokens

        conv = launcher.floats(spec.conv_weight, shape.conv_size, channels), launcher.floats(spec.conv_bias, channels)
        parameters = *conv, rates, step_bias, *map(float, spec.step_limits)
        num_parts = ceil_div(channels, shape.key_dim) + ceil_div(shape.num_value_heads, WARP)
        grid = num_tokens + num_sequences, num_parts, 1
        launcher.launch(prepare, grid, (*inputs, *parameters, *heads, *rule, prepared, row_size))

        num_threads = shape.value_size // 2 * recurrent.lanes_per_pair(shape.key_dim)
        threads = math.gcd(num_threads // shape.num_key_heads, scan.threads)  # A block has one key head.
        target = launcher.vectors(out, num_tokens, shape.value_size)
        arguments = prepared, row_size, *places, state, stride, capacity, skip, *heads, shape.value_dim, *rule
        grid = num_threads // threads, num_sequences + 1, 1
        launcher.launch(scan, grid, (*arguments, num_sequences, target), threads)

        launcher.launch(save, (num_sequences, ceil_div(shape.input_size // 2, save.threads), 1), inputs)

    def _places(self, batch: ForwardBatch, num_tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        checked, spans = self._launcher.checked, batch.spans
        if spans is None or batch.state_positions is None:
            raise ValueError("a recurrent layer on a GPU needs spans and state positions")
        return (
            checked(batch.positions, torch.int32, num_tokens),
            checked(batch.rows, torch.int32, num_tokens),
            checked(spans.starts, torch.int32, len(spans.starts)),
            checked(batch.state_positions, torch.int32, len(batch.state_positions), 2),
        )

    def _flat_state(self, cache: StateLayer, shape: RecurrentShape) -> tuple[Tensor, int]:
        """The memory from the first row to the last, and the distance between rows."""
        last, stride = len(cache.pending) - 1, cache.state.stride(0)
        self._launcher.floats(cache.state[last], shape.state_size)
        if stride % 4:
            raise ValueError("expected state rows that start on 16-byte boundaries")
        return cache.state.as_strided((last * stride + shape.state_size,), (1,)), stride
