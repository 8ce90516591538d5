"""Per-token kernels: norms, activations and soft caps. Threads load 128 bits at a time and compute in float32."""

import math

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import VECTOR, Floats, Halves, Registers, advance, f32
from trunkline_kernels.cuda.jit.reductions import block_sum
from trunkline_kernels.operands import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_SILU, _GELU_TANH, _SIGMOID = int(Activation.SILU), int(Activation.GELU_TANH), int(Activation.SIGMOID)
_CLAMPED_SWIGLU, _SQUARED_RELU = int(Activation.CLAMPED_SWIGLU), int(Activation.SQUARED_RELU)
_NUM_ACTIVATIONS = len(Activation)
_LOG2_E = math.log2(math.e)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).


@helper
def sum_of_squares(values: Registers, mean: float) -> float:
    total = f32(0)
    for i in range(VECTOR):
        total += (values[i] - mean) * (values[i] - mean)
    return total


@helper
def normalize(values: Registers, mean: float, inverse: float, weight: Floats, column: int) -> None:
    weights = ptx.registers(VECTOR)
    ptx.load_vector(weight, column, weights)
    for i in range(VECTOR):
        values[i] = (values[i] - mean) * inverse * weights[i]


@helper
def _add(values: Registers, source: Halves | Floats, index: int) -> None:
    addends = ptx.registers(VECTOR)
    ptx.load_vector(source, index, addends)
    for i in range(VECTOR):
        values[i] += addends[i]


def norm(
    residual: Halves,
    delta: Halves,
    weight: Floats,
    bias: Floats,
    eps: float,
    out: Halves,
    row_size: int,
    start: int,
    width: int,
) -> None:
    """residual += delta; out = RMSNorm(residual), or LayerNorm when `bias` is given.

    residual, delta, out: [tokens, row_size], of which `width` columns from `start` are used. Each block is one token. A
    thread reads back only the elements that it wrote itself, so the update of `residual` needs no barrier.
    """
    row, first, stride = ptx.block_x() * row_size + start, ptx.thread_index() * VECTOR, ptx.num_threads() * VECTOR
    values, inverse_width = ptx.registers(VECTOR), ptx.reciprocal(f32(width))
    total, squares, mean = f32(0), f32(0), f32(0)
    column = first
    while column < width:
        ptx.load_vector(residual, row + column, values)
        if ptx.is_given(delta):
            _add(values, delta, row + column)
            ptx.store_vector(residual, row + column, values)
        for i in range(VECTOR):
            total += values[i]
        squares += sum_of_squares(values, f32(0))
        column += stride

    if ptx.is_given(bias):  # The variance takes a second pass, because E[x**2] - mean**2 loses precision.
        mean = block_sum(total) * inverse_width
        squares = f32(0)
        column = first
        while column < width:
            ptx.load_vector(residual, row + column, values)
            squares += sum_of_squares(values, mean)
            column += stride

    inverse = ptx.reciprocal_sqrt(block_sum(squares) * inverse_width + eps)
    if eps < f32(0):
        inverse = f32(1)
    column = first
    while column < width:
        ptx.load_vector(residual, row + column, values)
        normalize(values, mean, inverse, weight, column)
        if ptx.is_given(bias):
            _add(values, bias, column)
        ptx.store_vector(out, row + column, values)
        column += stride


@helper
def _sigmoid(x: float) -> float:
    return ptx.reciprocal(f32(1) + ptx.exp2(x * f32(-_LOG2_E)))  # type: ignore[no-any-return]


@helper
def _at_most(x: float, limit: float) -> float:
    """Unlike min(), this keeps NaN."""
    return limit if x > limit else x


@helper
def _activation(x: float, activation: int) -> float:
    if activation == _SILU:
        return x * _sigmoid(x)
    if activation == _GELU_TANH:
        return x * _sigmoid(f32(_GELU_SLOPE) * (x + f32(0.044715) * x * x * x))
    if activation == _SIGMOID:
        return _sigmoid(x)
    if activation == _SQUARED_RELU:
        return f32(0) if x < f32(0) else x * x  # Unlike max(), this keeps NaN.
    clamped = _at_most(x, f32(SWIGLU_LIMIT))
    return clamped * _sigmoid(f32(SWIGLU_ALPHA) * clamped)


def activate(x: Halves, activation: int, up: Halves, out: Halves, x_width: int, width: int) -> None:
    """out = f(x), times `up` when that is given. The grid is (tokens, chunks of a row).

    x, up: [tokens, x_width]. out: [tokens, width]. It reads the first `width` columns of x and the last of `up`, so one
    [gate, up] tensor can be passed as both.
    """
    token, column = ptx.block_x(), (ptx.block_y() * ptx.num_threads() + ptx.thread_index()) * VECTOR
    if column >= width:
        return
    values, ups = ptx.registers(VECTOR), ptx.registers(VECTOR)
    ptx.load_vector(x, token * x_width + column, values)
    for each in range(_NUM_ACTIVATIONS):  # This unrolls into one branch for the vector, not one for each element.
        if each == activation:
            for i in range(VECTOR):
                values[i] = _activation(values[i], each)
    if ptx.is_given(up):
        ptx.load_vector(up, (token + 1) * x_width - width + column, ups)
        if activation == _CLAMPED_SWIGLU:
            for i in range(VECTOR):
                ups[i] = f32(1) - _at_most(-_at_most(ups[i], f32(SWIGLU_LIMIT)), f32(SWIGLU_LIMIT))
        for i in range(VECTOR):
            values[i] *= ups[i]
    ptx.store_vector(out, token * width + column, values)


@helper
def _capped(x: float, cap: float) -> float:
    u = x * ptx.reciprocal(cap)
    if abs(u) < f32(0.125):  # Near zero, the subtraction below would cancel. Here the series is exact to float32.
        return x * (f32(1) + u * u * (f32(-1 / 3) + u * u * f32(2 / 15)))  # type: ignore[no-any-return]
    return cap * (f32(2) * _sigmoid(f32(2) * u) - f32(1)) + x * f32(0)  # An infinity times zero is NaN.


def soft_cap(x: Halves, cap: float, width: int) -> None:
    """x = cap * tanh(x / cap), where x is [tokens, width]. The grid is (tokens, chunks of a row)."""
    column = (ptx.block_y() * ptx.num_threads() + ptx.thread_index()) * VECTOR
    if column >= width:
        return
    own, values = advance(x, ptx.block_x() * width + column), ptx.registers(VECTOR)
    ptx.load_vector(own, 0, values)
    for i in range(VECTOR):
        values[i] = _capped(values[i], cap)
    ptx.store_vector(own, 0, values)
