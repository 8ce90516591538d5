"""Kernels that take one token per task: norms, activations, RoPE and the write to the KV cache."""

import math

from trunkline_kernels.cpu import attention_spec as word
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import round_to_pairs, store_in_pairs, values_per_element
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import (
    float_from_bits,
    floats_at,
    fma,
    is_null,
    null_floats,
    splat,
    store,
    sum_lanes,
    where_less,
)
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Stored, Vector
from trunkline_kernels.cpu.jit.vectors import euclidean_norm, exp, largest_magnitude, load_two, load_up_to, store_up_to
from trunkline_kernels.operands import OWN_ANGLES, PAGE_SIZE, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

CAP_CHUNK = 8192  # The values in one task of `soft_cap`.
_SILU, _SIGMOID, _CLAMPED = int(Activation.SILU), int(Activation.SIGMOID), int(Activation.CLAMPED_SWIGLU)
_SQUARED_RELU = int(Activation.SQUARED_RELU)
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@helper
def normalize(x: Floats, weight: Floats, bias: Floats, eps: float, out: Floats, width: int) -> None:
    mean = 0.0
    if not is_null(bias):
        total = splat(0.0)
        for i in range(0, width, LANES):
            total = total + load_up_to(x + i, width - i, 0.0)
        mean = sum_lanes(total) / width
    squares = splat(0.0)
    for i in range(0, width, LANES):
        centred = load_up_to(x + i, width - i, mean) - mean
        squares = fma(centred, centred, squares)
    scale = 1.0 if eps < 0 else 1 / math.sqrt(sum_lanes(squares) / width + eps)
    for i in range(0, width, LANES):
        value = (load_up_to(x + i, width - i, 0.0) - mean) * scale * load_up_to(weight + i, width - i, 0.0)
        if not is_null(bias):
            value = value + load_up_to(bias + i, width - i, 0.0)
        store_up_to(out + i, width - i, value)


def norm(
    task: int,
    scratch: Floats,
    residual: Floats,
    delta: Floats,
    weight: Floats,
    bias: Floats,
    eps_bits: int,
    out: Floats,
    width: int,
    stride: int,
) -> None:
    """residual, delta, out: [tokens, stride], of which `width` columns are used. delta and bias may be null."""
    start = task * stride
    x = residual + start
    if not is_null(delta):
        for i in range(0, width, LANES):
            total = load_up_to(x + i, width - i, 0.0) + load_up_to(delta + (start + i), width - i, 0.0)
            store_up_to(x + i, width - i, total)
    normalize(x, weight, bias, float_from_bits(eps_bits), out + start, width)


@helper
def sigmoid_times(factor: Vector, x: Vector) -> Vector:
    return factor / (1.0 + exp(0.0 - x))


@helper
def _at_most(x: Vector, limit: float) -> Vector:
    return where_less(splat(limit), x, splat(limit), x)


@helper
def _activation_of(value: Vector, activation: int) -> Vector:
    if activation == _SILU:
        return sigmoid_times(value, value)
    if activation == _SIGMOID:
        return sigmoid_times(splat(1.0), value)
    if activation == _SQUARED_RELU:
        return where_less(value, splat(0.0), splat(0.0), value * value)  # NaN stays NaN.
    if activation == _CLAMPED:
        return sigmoid_times(_at_most(value, SWIGLU_LIMIT), _at_most(value, SWIGLU_LIMIT) * SWIGLU_ALPHA)
    return sigmoid_times(value, value * (value * value * _GELU_CUBIC + _GELU_LINEAR))


@helper
def gated_value(gate: Vector, up: Vector, activation: int) -> Vector:
    if activation == _CLAMPED:
        up = 1.0 - _at_most(0.0 - _at_most(up, SWIGLU_LIMIT), SWIGLU_LIMIT)
    return _activation_of(gate, activation) * up


def activate(
    task: int, scratch: Floats, x: Floats, up: Floats, activation: int, out: Floats, stride: int, width: int
) -> None:
    """x, up: [tokens, stride], of which `width` columns are used. `up` may be null. out: [tokens, width]."""
    for i in range(0, width, LANES):
        value = load_up_to(x + (task * stride + i), width - i, 0.0)
        if is_null(up):
            value = _activation_of(value, activation)
        else:
            value = gated_value(value, load_up_to(up + (task * stride + i), width - i, 0.0), activation)
        store_up_to(out + (task * width + i), width - i, value)


def soft_cap(task: int, scratch: Floats, x: Floats, count: int, cap_bits: int) -> None:
    """tanh(u) is 2 * sigmoid(2u) - 1."""
    cap = float_from_bits(cap_bits)
    for i in range(task * CAP_CHUNK, min(count, (task + 1) * CAP_CHUNK), LANES):
        value = load_up_to(x + i, count - i, 0.0)
        store_up_to(x + i, count - i, sigmoid_times(splat(2 * cap), value * (2 / cap)) - cap + value * 0.0)


def gather(task: int, scratch: Floats, x: Floats, indices: Ints, out: Floats, width: int) -> None:
    for i in range(width):
        out[task * width + i] = x[indices[task] * width + i]


@helper
def rotate(head: Floats, angles: Floats, out: Floats, half: int) -> None:
    for i in range(0, half, LANES):
        low = load_up_to(head + i, half - i, 0.0)
        high = load_up_to(head + (half + i), half - i, 0.0)
        cos = load_up_to(angles + i, half - i, 0.0)
        sin = load_up_to(angles + (half + i), half - i, 0.0)
        store_up_to(out + i, half - i, low * cos - high * sin)
        store_up_to(out + (half + i), half - i, high * cos + low * sin)


@helper
def _multiply(x: Floats, count: int, factor: float) -> None:
    for i in range(0, count, LANES):
        store_up_to(x + i, count - i, load_up_to(x + i, count - i, 0.0) * factor)


@helper
def divide(head: Floats, head_dim: int, scale: float) -> float:
    """Divide a head by `scale` in place, and return the scale."""
    _multiply(head, head_dim, 1 / scale if scale > 1e-30 else 0.0)
    return scale


@helper
def store_key(key: Floats, head_dim: int, column: Stored, scratch: Floats) -> None:
    if values_per_element(column) == 1:
        for d in range(head_dim):
            column[d * PAGE_SIZE] = key[d]
        return
    for d in range(0, head_dim, 2 * LANES):
        first, second = load_two(key + d, head_dim - d)
        store(scratch, round_to_pairs(column, first, second))
        for i in range(min(LANES, (head_dim - d + 1) // 2)):
            column[(d // 2 + i) * PAGE_SIZE] = scratch[i]


@helper
def _store_paired_value(value: Floats, head_dim: int, row: Stored, place: int) -> None:
    for d in range(0, head_dim, LANES):
        vector = load_up_to(value + d, head_dim - d, 0.0)
        store_in_pairs(row + d, place, round_to_pairs(row, vector, vector))


def store_kv(
    task: int,
    scratch: Floats,
    qkv: Floats,
    positions: Ints,
    rows: Ints,
    page_table: Ints,
    table_width: int,
    keys: Stored,
    values: Stored,
    scales: Floats,
    spec: Longs,
    limit_bits: int,
    rope_shifts: Ints,
    rope_angles: Floats,
) -> None:
    """qkv: [tokens, input heads, head_dim]. scratch: [LANES]. attention/paged.py has the pages' layout."""
    num_heads, num_kv_heads = spec[word.NUM_HEADS], spec[word.NUM_KV_HEADS]
    head_dim, padded_dim, rotary_dim = spec[word.HEAD_DIM], spec[word.PADDED_DIM], spec[word.ROTARY_DIM]
    position = positions[task]
    shift = 0 if is_null(rope_shifts) else rope_shifts[task]
    angles = floats_at(spec[word.ROPE_TABLE]) + (position + shift) * rotary_dim
    if shift == OWN_ANGLES:
        angles = rope_angles + task * rotary_dim
    num_inputs = spec[word.NUM_INPUT_HEADS]
    heads = qkv + task * num_inputs * head_dim
    for index in range(num_inputs):
        head, is_query, is_value = heads + index * head_dim, index < num_heads, index >= num_heads + num_kv_heads
        head_norm = spec + (word.QUERY_NORM if is_query else word.VALUE_NORM if is_value else word.KEY_NORM)
        if head_norm[0] != 0:
            normalize(head, floats_at(head_norm[0]), null_floats(), float_from_bits(head_norm[1]), head, head_dim)
        if rotary_dim > 0 and not is_value:
            rotate(head, angles, head, rotary_dim // 2)
    if spec[word.QUERY_SCALES] != 0:
        _multiply(heads, num_heads * head_dim, floats_at(spec[word.QUERY_SCALES])[position])
    if num_inputs == num_heads:
        return
    page = page_table[rows[task] * table_width + position // PAGE_SIZE]
    slot = position % PAGE_SIZE
    for index in range(num_kv_heads):
        key = heads + (num_heads + index) * head_dim
        value = key + num_kv_heads * head_dim
        own_page = page * num_kv_heads + index
        if not is_null(scales):
            # An int16 key's norm bounds its dot product with a query.
            size = euclidean_norm(key, head_dim) if values_per_element(keys) == 2 else largest_magnitude(key, head_dim)
            own_scales, limit = scales + (2 * own_page * PAGE_SIZE + slot), float_from_bits(limit_bits)
            own_scales[0] = divide(key, head_dim, size / limit)
            own_scales[PAGE_SIZE] = divide(value, head_dim, largest_magnitude(value, head_dim) / limit)
        start = own_page * PAGE_SIZE * padded_dim
        store_key(key, head_dim, keys + (start // values_per_element(keys) + slot), scratch)
        if values_per_element(keys) == 2:
            _store_paired_value(value, head_dim, values + (start // 2 + slot // 2 * padded_dim), slot % 2)
        else:
            for d in range(head_dim):
                values[start + slot * padded_dim + d] = value[d]
