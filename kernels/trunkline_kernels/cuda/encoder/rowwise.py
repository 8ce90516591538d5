"""RoPE and the exact GELU. The grid of both is (tokens, chunks of a row), and a thread takes 128 bits at a time."""

import math

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import VECTOR, Floats, Halves, Ints, advance, divide, f32, i32
from trunkline_kernels.encoder.operations import TAIL_SERIES, TAIL_SLOPE

_B1, _B2, _B3, _B4, _B5 = TAIL_SERIES
_GAUSSIAN = -math.log2(math.e) / 2


@helper
def _own_column() -> int:
    return i32((ptx.block_y() * ptx.num_threads() + ptx.thread_index()) * VECTOR)


def rotate_heads(qkv: Halves, starts: Ints, table: Floats, width: int, head_dim: int) -> None:
    """Rotate the queries and keys of qkv [tokens, 3, width], which are `width` pairs. table: [positions, head_dim]."""
    token, pair, half = ptx.block_x(), _own_column(), i32(head_dim >> 1)
    if pair >= width:
        return
    head = divide(pair, half)
    own = advance(qkv, 3 * token * width + head * half + pair)
    angles = advance(table, (token - starts[token]) * head_dim + pair - head * half)
    low, high, cos, sin = ptx.registers(VECTOR), ptx.registers(VECTOR), ptx.registers(VECTOR), ptx.registers(VECTOR)
    ptx.load_vector(own, 0, low)
    ptx.load_vector(own, half, high)
    ptx.load_vector(angles, 0, cos)
    ptx.load_vector(angles, half, sin)
    for i in range(VECTOR):
        low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
    ptx.store_vector(own, 0, low)
    ptx.store_vector(own, half, high)


@helper
def _gelu(x: float) -> float:
    t = ptx.reciprocal(f32(1) + f32(TAIL_SLOPE) * abs(x))
    series = t * (f32(_B1) + t * (f32(_B2) + t * (f32(_B3) + t * (f32(_B4) + t * f32(_B5)))))
    result: float = max(x, f32(0)) - abs(x) * series * ptx.exp2(x * x * f32(_GAUSSIAN))
    return result


def gelu(x: Halves, out: Halves, x_width: int, width: int) -> None:
    """out [tokens, width] = gelu(x), or gelu(gate) * up when x [tokens, x_width] is [gate, up]."""
    column = _own_column()
    if column >= width:
        return
    own, values, ups = advance(x, ptx.block_x() * x_width + column), ptx.registers(VECTOR), ptx.registers(VECTOR)
    ptx.load_vector(own, 0, values)
    for i in range(VECTOR):
        values[i] = _gelu(values[i])
    if x_width > width:
        ptx.load_vector(own, width, ups)
        for i in range(VECTOR):
            values[i] *= ups[i]
    ptx.store_vector(out, ptx.block_x() * width + column, values)
