"""Prepares a step's queries, keys and values for attention, and writes the keys and values to the KV cache."""

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.dequantize import quantize_word
from trunkline_kernels.cuda.jit.primitives import (
    VECTOR,
    WARP,
    Floats,
    Halves,
    Ints,
    Registers,
    advance,
    divide,
    f32,
    i32,
)
from trunkline_kernels.cuda.jit.reductions import lanes_max, lanes_sum
from trunkline_kernels.cuda.rowwise import normalize, sum_of_squares
from trunkline_kernels.operands import OWN_ANGLES, PAGE_SIZE
from trunkline_kernels.quantized import KV_LIMITS

_INT8_LIMIT, _FP8_LIMIT = KV_LIMITS.values()


@helper
def _rotate(low: Registers, high: Registers, angles: Floats, half_dim: int) -> None:
    cosines, sines = ptx.registers(VECTOR), ptx.registers(VECTOR)
    ptx.load_vector(angles, 0, cosines)
    ptx.load_vector(angles, half_dim, sines)
    for i in range(VECTOR):
        low[i], high[i] = low[i] * cosines[i] - high[i] * sines[i], high[i] * cosines[i] + low[i] * sines[i]


@helper
def _store_quantized(target: Halves, values: Registers, scale: float, is_fp8: int) -> None:
    inverse = ptx.divide_exactly(f32(1), scale) if scale > f32(0) else f32(0)
    ptx.store_words(
        target, 0, quantize_word(values, inverse, is_fp8), quantize_word(advance(values, 4), inverse, is_fp8)
    )


@helper
def _store_halves(
    pages: Halves, index: int, gap: int, low: Registers, high: Registers, largest: float, is_fp8: int
) -> float:
    """Quantize a thread's two vectors to the codes at `index` and `index + gap`, and return their scale."""
    scale: float = ptx.divide_exactly(largest, f32(_FP8_LIMIT) if is_fp8 else f32(_INT8_LIMIT))
    _store_quantized(advance(pages, index >> 1), low, scale, is_fp8)
    _store_quantized(advance(pages, (index + gap) >> 1), high, scale, is_fp8)
    return scale


@helper
def _largest(low: Registers, high: Registers, squares: float, lanes: int) -> float:
    largest = f32(0)
    for i in range(VECTOR):
        largest = max(largest, max(abs(low[i]), abs(high[i])))
    return lanes_max(largest, lanes) + squares * f32(0)  # max() drops NaN, so this adds it back.


def store_kv(
    qkv: Halves,
    qkv_heads: int,
    positions: Ints,
    rows: Ints,
    page_table: Ints,
    table_width: int,
    keys: Halves,
    values: Halves,
    scales: Floats,
    is_fp8: int,
    num_kv_heads: int,
    group: int,
    angles: Floats,
    rotary_dim: int,
    rope_shifts: Ints,
    own_angles: Floats,
    query_scales: Floats,
    query_weight: Floats,
    key_weight: Floats,
    value_weight: Floats,
    query_eps: float,
    key_eps: float,
    value_eps: float,
    head_dim: int,
    lane_bits: int,
) -> None:
    """Apply the optional norms, RoPE and query scales. Queries change in place, and keys and values go to the KV cache.

    qkv: [tokens, qkv_heads, head_dim], which has only queries in a layer with shared KV. keys, values: [pages,
    PAGE_SIZE, kv_heads, head_dim], quantized to 8 bits when `scales` is given. The grid is (tokens, chunks of heads).

    A head has 2**lane_bits threads, of which the first head_dim / 16 have work. Each takes eight elements from both
    halves of the head's rotated part, or from both halves of the rest.
    """
    token, thread = ptx.block_x(), i32(ptx.block_y() * ptx.num_threads() + ptx.thread_index())
    lanes = i32(1 << lane_bits)
    head, offset = i32(thread >> lane_bits), i32((thread & (lanes - 1)) * VECTOR)
    is_rotated = offset < rotary_dim >> 1
    column = i32(offset if is_rotated else offset + (rotary_dim >> 1))
    gap = i32(rotary_dim if is_rotated else head_dim - rotary_dim) >> 1
    first_key = i32(num_kv_heads * group)
    first_value = i32(first_key + num_kv_heads)
    has_work = (head < qkv_heads) & (offset < head_dim >> 1)
    own = advance(qkv, (token * qkv_heads + head) * head_dim + column)

    low, high = ptx.registers(VECTOR), ptx.registers(VECTOR)
    for i in range(VECTOR):
        low[i], high[i] = f32(0), f32(0)
    if has_work:
        ptx.load_vector(own, 0, low)
        ptx.load_vector(own, gap, high)
    squares = lanes_sum(sum_of_squares(low, f32(0)) + sum_of_squares(high, f32(0)), lanes)

    position = positions[token]
    if has_work:
        weight = query_weight if head < first_key else key_weight if head < first_value else value_weight
        if ptx.is_given(weight):
            eps = query_eps if head < first_key else key_eps if head < first_value else value_eps
            inverse = ptx.reciprocal_sqrt(squares * ptx.reciprocal(f32(head_dim)) + eps)
            normalize(low, f32(0), inverse, weight, column)
            normalize(high, f32(0), inverse, weight, column + gap)
        if is_rotated & (head < first_value):
            shift = rope_shifts[token] if ptx.is_given(rope_shifts) else i32(0)
            table, row = (own_angles, i32(token)) if shift == OWN_ANGLES else (angles, i32(position + shift))
            _rotate(low, high, advance(table, row * rotary_dim + column), gap)
        if ptx.is_given(query_scales) & (head < first_key):
            for i in range(VECTOR):
                low[i], high[i] = low[i] * query_scales[position], high[i] * query_scales[position]
    largest = _largest(low, high, squares, lanes) if ptx.is_given(scales) else f32(0)
    if not has_work:  # Spare threads cannot return earlier, because the shuffles above need the whole warp.
        return

    if head >= first_key:
        page = page_table[rows[token] * table_width + divide(position, PAGE_SIZE)]
        slot = page * PAGE_SIZE + (position & (PAGE_SIZE - 1))
        cache, kv_head = (keys, head - first_key) if head < first_value else (values, head - first_value)
        index = (slot * num_kv_heads + kv_head) * head_dim + column
        if ptx.is_given(scales):
            scale = _store_halves(cache, index, gap, low, high, largest, is_fp8)
            if offset == 0:
                scales[2 * (slot * num_kv_heads + kv_head) + (head >= first_value)] = scale
            return
        own = advance(cache, index)
    ptx.store_vector(own, 0, low)
    ptx.store_vector(own, gap, high)


def store_latent(
    absorbed: Halves,
    num_heads: int,
    positions: Ints,
    rows: Ints,
    page_table: Ints,
    table_width: int,
    keys: Halves,
    scales: Floats,
    is_fp8: int,
    latents: Halves,
    queries: Halves,
    query_dim: int,
    angles: Floats,
    weight: Floats,
    eps: float,
    rank: int,
    rope_dim: int,
    lane_bits: int,
) -> None:
    """Cache the normed latent and the rotated RoPE key, and rotate each query's last columns into those of `absorbed`.

    absorbed: [tokens, heads, rank + rope_dim]. latents: [tokens, rank + rope_dim]. queries: [tokens, heads, query_dim].
    The grid is (tokens, chunks of threads).

    A token's first warp takes the latent. After it, each head and then the RoPE key has 2**lane_bits threads. Each
    thread takes eight elements from both halves of its part.
    """
    token, thread = ptx.block_x(), i32(ptx.block_y() * ptx.num_threads() + ptx.thread_index())
    is_latent, head_dim = thread < WARP, i32(rank + rope_dim)
    lanes, gap = i32(WARP if is_latent else 1 << lane_bits), i32(rank if is_latent else rope_dim) >> 1
    head = i32(num_heads if is_latent else (thread - WARP) >> lane_bits)
    offset = i32((thread & (lanes - 1)) * VECTOR)
    column, has_work = i32(offset if is_latent else rank + offset), (head <= num_heads) & (offset < gap)
    source = advance(latents, token * head_dim + column)
    if head < num_heads:
        source = advance(queries, (token * num_heads + head + 1) * query_dim - rope_dim + offset)

    low, high = ptx.registers(VECTOR), ptx.registers(VECTOR)
    for i in range(VECTOR):
        low[i], high[i] = f32(0), f32(0)
    if has_work:
        ptx.load_vector(source, 0, low)
        ptx.load_vector(source, gap, high)
    squares = lanes_sum(sum_of_squares(low, f32(0)) + sum_of_squares(high, f32(0)), lanes)

    position = positions[token]
    if has_work & is_latent:
        inverse = f32(1) if eps < f32(0) else ptx.reciprocal_sqrt(squares * ptx.reciprocal(f32(rank)) + eps)
        normalize(low, f32(0), inverse, weight, offset)
        normalize(high, f32(0), inverse, weight, offset + gap)
    elif has_work:
        _rotate(low, high, advance(angles, position * rope_dim + offset), gap)
    largest = _largest(low, high, squares, lanes) if ptx.is_given(scales) else f32(0)
    if not has_work:  # Spare threads cannot return earlier, because the shuffles above need the whole warp.
        return

    target = advance(absorbed, (token * num_heads + head) * head_dim + column)
    if head == num_heads:
        page = page_table[rows[token] * table_width + divide(position, PAGE_SIZE)]
        slot = page * PAGE_SIZE + (position & (PAGE_SIZE - 1))
        index = slot * head_dim + column
        if ptx.is_given(scales):
            scale = _store_halves(keys, index, gap, low, high, largest, is_fp8)
            if offset == 0:
                scales[2 * slot + (thread >= WARP)] = scale
            return
        target = advance(keys, index)
    ptx.store_vector(target, 0, low)
    ptx.store_vector(target, gap, high)
