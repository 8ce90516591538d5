"""Sums and maxima across threads. Every thread gets the result, and the order of the sum is fixed."""

import math

from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import (
    WARP,
    barrier,
    f32,
    i32,
    load_shared,
    num_threads,
    shared_memory,
    shuffle_xor,
    store_shared,
    thread_index,
)

SHARED_BYTES = 4 * WARP  # The shared memory that the `block_` functions need.


@helper
def _combine(value: float, lanes: int, is_sum: bool) -> float:
    for step in range(5):
        if 1 << step < lanes:
            other = shuffle_xor(value, 1 << step)
            value = value + other if is_sum else max(value, other)
    return value


@helper
def lanes_sum(value: float, lanes: int) -> float:
    """Sum within each group of `lanes` adjacent lanes. `lanes` must be a power of two."""
    return _combine(value, lanes, True)


@helper
def lanes_max(value: float, lanes: int) -> float:
    return _combine(value, lanes, False)


@helper
def _across_warps(value: float, identity: float, is_sum: bool) -> float:
    lane = thread_index() & (WARP - 1)
    value = _combine(value, WARP, is_sum)
    if lane == 0:
        store_shared(shared_memory() + 4 * (thread_index() >> 5), value)
    barrier()
    value = load_shared(shared_memory() + 4 * lane) if lane * WARP < num_threads() else identity
    barrier()
    return _combine(value, WARP, is_sum)


@helper
def block_sum(value: float) -> float:
    return _across_warps(value, f32(0), True)


@helper
def block_max(value: float) -> float:
    return _across_warps(value, f32(-math.inf), False)


@helper
def _lanes_prefix_sum(value: float) -> tuple[float, float]:
    before = f32(0)
    for step in range(5):
        other = shuffle_xor(value, 1 << step)
        before += other if thread_index() & 1 << step else f32(0)
        value += other
    return before, value


@helper
def block_prefix_sum(count: int) -> tuple[int, int]:
    """Return the sum over the threads before this one, and the sum over all, which must be under 2**24."""
    lane, warp = thread_index() & (WARP - 1), thread_index() >> 5
    before, total = _lanes_prefix_sum(f32(count))
    if lane == 0:
        store_shared(shared_memory() + 4 * warp, total)
    barrier()
    total = load_shared(shared_memory() + 4 * lane) if lane * WARP < num_threads() else f32(0)
    barrier()
    return i32(before + lanes_sum(total if lane < warp else f32(0), WARP)), i32(lanes_sum(total, WARP))
