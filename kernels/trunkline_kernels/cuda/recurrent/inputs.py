"""Convolves and saves the inputs of a recurrent layer. No token waits for another here.

A sequence's inputs are in three places: this pass's in x, those to replay in `pending`, and the few before those in its
state's history. The history is a ring, with position p at index p % (conv_size - 1).

`prepared` is float32 [tokens + sequences * capacity, row_size]: a row for each token, and then for each sequence's
replays. A row has the queries, keys and values as the recurrence takes them, and then each head's decay and gain.
"""

import math

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.floats import fma
from trunkline_kernels.cuda.jit.primitives import WARP, Constant, Floats, Halves, Ints, Registers, advance, f32
from trunkline_kernels.cuda.jit.reductions import lanes_sum
from trunkline_kernels.recurrent import L2_EPS

_LOG2_E = math.log2(math.e)


@helper
def _remainder(value: int, size: int) -> int:
    return value - ptx.divide(value, size) * size  # type: ignore[no-any-return]


@helper
def _sigmoid(x: float) -> float:
    return ptx.reciprocal(f32(1) + ptx.exp2(x * f32(-_LOG2_E)))  # type: ignore[no-any-return]


@helper
def _softplus(x: float) -> float:
    power: float = ptx.exp2(x * f32(_LOG2_E))
    if power < f32(1 / 32):  # Near 1, the logarithm below has too few digits, and real steps are often this small.
        return power * fma(power, fma(power, f32(1 / 3), f32(-1 / 2)), f32(1))  # type: ignore[no-any-return]
    return x if x > f32(20) else ptx.log2(f32(1) + power) * f32(1 / _LOG2_E)


@helper
def _normalize(values: Registers, count: int, divisor: int) -> None:
    """Divide the warp's values by sqrt((their sum of squares + L2_EPS) * divisor)."""
    squares = f32(0)
    for i in range(count):
        squares = fma(values[i], values[i], squares)
    scale = ptx.reciprocal_sqrt((lanes_sum(squares, WARP) + f32(L2_EPS)) * f32(divisor))
    for i in range(count):
        values[i] *= scale


def prepare_recurrence(
    x: Halves,
    positions: Ints,
    rows: Ints,
    starts: Ints,
    state_positions: Ints,
    history: Floats,
    state_stride: int,
    pending: Halves,
    capacity: int,
    input_size: int,
    channels: int,
    conv_size: int,
    conv_weight: Floats,
    conv_bias: Floats,
    rates: Floats,
    step_bias: Floats,
    min_step: float,
    max_step: float,
    num_key_heads: int,
    num_heads: int,
    delta_rule: int,
    num_tokens: int,
    prepared: Floats,
    row_size: int,
    key_dim: Constant,
    per_lane: Constant,
) -> None:
    """Fill `prepared`. `history` points at that of row 0. A block is one warp.

    The grid's x is each token, and then each sequence's replays. Its y is each run of key_dim channels, so that a warp
    has a whole query or key to normalize, and then each run of WARP heads' gates.
    """
    index, part, lane = ptx.block_x(), ptx.block_y(), ptx.thread_index()
    is_replay = index >= num_tokens
    token = starts[index - num_tokens] if is_replay else index
    if is_replay and token == starts[index - num_tokens + 1]:  # An empty sequence.
        return
    row, own_position = rows[token], positions[token]
    stored = state_positions[2 * row]
    position, end = (stored, own_position) if is_replay else (own_position, own_position + 1)
    target = advance(prepared, (num_tokens + (index - num_tokens) * capacity if is_replay else index) * row_size)
    ring = advance(pending, row * capacity * input_size)
    channel, head = part * key_dim + lane, (part - ptx.divide(channels + key_dim - 1, key_dim)) * WARP + lane
    sums = ptx.registers(per_lane)

    while position < end:
        if part * key_dim < channels:
            for i in range(per_lane):
                is_real = ptx.is_given(conv_bias) and channel + i * WARP < channels
                sums[i] = conv_bias[channel + i * WARP] if is_real else f32(0)
            seen = max(0, position + 1 - conv_size)
            while seen <= position:
                weight = advance(conv_weight, (seen - position + conv_size - 1) * channels + channel)
                if seen < stored:
                    old = advance(history, row * state_stride + _remainder(seen, conv_size - 1) * channels + channel)
                    for i in range(per_lane):
                        if channel + i * WARP < channels:
                            sums[i] = fma(weight[i * WARP], old[i * WARP], sums[i])
                else:
                    earlier = token - (own_position - seen)
                    source = advance(ring, _remainder(seen, capacity) * input_size)
                    if earlier >= 0 and rows[earlier] == row:
                        source = advance(x, earlier * input_size)
                    for i in range(per_lane):
                        if channel + i * WARP < channels:
                            sums[i] = fma(weight[i * WARP], ptx.load_half(x, source, channel + i * WARP), sums[i])
                seen += 1
            for i in range(per_lane):
                sums[i] *= _sigmoid(sums[i])
            if delta_rule and part < 2 * num_key_heads:
                _normalize(sums, per_lane, key_dim if part < num_key_heads else 1)
            for i in range(per_lane):
                if channel + i * WARP < channels:
                    target[channel + i * WARP] = sums[i]
        elif head < num_heads:
            source = advance(x, token * input_size)
            if is_replay:
                source = advance(ring, _remainder(position, capacity) * input_size)
            step = _softplus(ptx.load_half(x, source, channels + head) + step_bias[head])
            step = min_step if step < min_step else max_step if step > max_step else step  # This keeps NaN.
            target[channels + 2 * head] = ptx.exp2(rates[head] * step * f32(-_LOG2_E))
            gain = _sigmoid(ptx.load_half(x, source, channels + num_heads + head)) if delta_rule else step
            target[channels + 2 * head + 1] = gain
        position += 1
        target = advance(target, row_size)


def save_inputs(
    x: Halves,
    positions: Ints,
    rows: Ints,
    starts: Ints,
    state_positions: Ints,
    history: Floats,
    state_stride: int,
    pending: Halves,
    capacity: int,
    input_size: int,
    channels: int,
    conv_size: int,
) -> None:
    """Bring the history up to `commit`, and leave the later inputs pending. The grid is (sequences, chunks of a row).

    A thread has the same two columns at every position, so it alone reads the pending inputs that it overwrites.
    """
    sequence, column = ptx.block_x(), 2 * (ptx.block_y() * ptx.num_threads() + ptx.thread_index())
    if column >= input_size or starts[sequence] == starts[sequence + 1]:
        return
    token, history_size = starts[sequence], conv_size - 1
    row, start = rows[token], positions[token]
    stored, commit = state_positions[2 * row], state_positions[2 * row + 1]
    own = advance(x, (token - start) * input_size + column)
    ring = advance(pending, row * capacity * input_size + column)

    position = max(stored, commit - history_size) if stored else commit - history_size
    while position < commit and column < channels:
        slot = row * state_stride + _remainder(position + history_size, history_size) * channels + column
        source = advance(own, position * input_size)
        if 0 <= position < start:
            source = advance(ring, _remainder(position, capacity) * input_size)
        for i in range(2):
            history[slot + i] = ptx.load_half(x, source, i) if position >= 0 else f32(0)
        position += 1

    position, end = max(start, commit), start + starts[sequence + 1] - token
    while position < end:
        pair = ptx.as_ints(advance(own, position * input_size))[0]
        ptx.as_ints(advance(ring, _remainder(position, capacity) * input_size))[0] = pair
        position += 1
