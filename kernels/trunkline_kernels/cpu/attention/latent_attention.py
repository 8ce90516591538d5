"""block.py for latent pages, whose keys are also the values, and the kernel that writes those pages.

The pages have the layout of keys. For the sum of the values, a narrow strip of a block's dimensions is transposed at a
time. It stays in the L1 cache while all the queries pass over it, and every head of a token is a query.
"""

from trunkline_kernels.cpu import attention_spec as word
from trunkline_kernels.cpu.attention.block import (
    BLOCK,
    TILE_ROWS,
    TILE_VECTORS,
    TILE_WIDTH,
    Cache,
    Tokens,
    Work,
    locate_keys,
    rescale,
    score_rows,
    visible_range,
    weigh_block,
)
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import drop_seconds, values_per_element
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import float_from_bits, floats_at, is_null, load, null_floats, store
from trunkline_kernels.cpu.jit.tiles import add_outer, load_row, load_tile, store_tile
from trunkline_kernels.cpu.jit.transposes import as_transposed, transpose_square
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import largest_magnitude, over_rows
from trunkline_kernels.cpu.rowwise import divide, normalize, rotate, store_key
from trunkline_kernels.operands import PAGE_SIZE

_MIN_TASK_HEADS = 4  # Every task transposes the pages again, so it needs a few heads to be worth it.
_PREFETCH_DISTANCE = 32 * PAGE_SIZE  # There are no values to fetch during the scores, so later keys are fetched.


def padded_dim(head_dim: int) -> int:
    return -(-head_dim // TILE_WIDTH) * TILE_WIDTH


def spare_floats(num_queries: int) -> int:
    """Room for a strip, or for a second set of scores."""
    return BLOCK * max(TILE_WIDTH, num_queries)


def count_head_groups(num_heads: int, num_tokens: int, num_threads: int) -> int:
    """How many tasks share a token's heads. It is the fewest that give every thread work."""
    counts = [count for count in range(1, max(1, num_heads // _MIN_TASK_HEADS) + 1) if num_heads % count == 0]
    return next((count for count in counts if count * num_tokens >= num_threads), counts[-1])


@helper
def _transpose_strip(keys: Stored, pages: Ints, page_stride: int, end: int, strip: Floats) -> None:
    """strip: [positions, TILE_WIDTH], or [positions / 2, TILE_WIDTH] pairs."""
    per_element = values_per_element(keys)
    for i in range(0, end, LANES):
        source = keys + (pages[i // PAGE_SIZE] * page_stride + i % PAGE_SIZE)
        for d in range(0, TILE_WIDTH, LANES * per_element):
            target = strip + (i // per_element * TILE_WIDTH + d)
            transpose_square(source + d // per_element * PAGE_SIZE, PAGE_SIZE, target, TILE_WIDTH)
    if end % per_element:  # The last value's partner may be a NaN, which a weight of 0 would not hide.
        for d in range(end // 2 * TILE_WIDTH, (end // 2 + 1) * TILE_WIDTH, LANES):
            store(strip + d, drop_seconds(load(strip + d)))


@helper
def _add_values(like: Tile, query: int, outputs: Floats, stride: int, weights: Floats, strip: Stored, end: int) -> None:
    sums = load_tile(like, outputs + query * stride, stride)
    for i in range(end):
        sums = add_outer(sums, weights + (query * BLOCK + i), BLOCK, load_row(sums, strip + i * TILE_WIDTH))
    store_tile(sums, outputs + query * stride, stride)


_add_values_rows = over_rows(_add_values, TILE_ROWS, TILE_VECTORS)


@helper
def _add_scores(scores: Floats, others: Floats, num_queries: int, end: int) -> None:
    for query in range(num_queries):
        for i in range(query * BLOCK, query * BLOCK + end, LANES):
            store(scores + i, load(scores + i) + load(others + i))


@helper
def attend_block(
    tokens: Tokens,
    count: int,
    group: int,
    block: int,
    window: int,
    pages: Ints,
    next_pages: Longs,
    work: Work,
    cache: Cache,
) -> None:
    queries, outputs, states, scores, offsets, spare = work
    keys, _, scales, _, head_dim, padded_dim, rank = cache
    per_element = values_per_element(keys)
    num_queries, page_stride = count * group, PAGE_SIZE * padded_dim // per_element
    first, end = visible_range(tokens, count, block, window)
    if first >= end:
        return

    width, is_scaled = (end + TILE_WIDTH - 1) // TILE_WIDTH * TILE_WIDTH, not is_null(scales)
    for part in range(2 if is_scaled else 1):  # In 8 bits, the latent and the RoPE key have a scale each.
        start, stop = part * rank, rank if is_scaled and part == 0 else (head_dim + per_element - 1) // per_element
        target, own_keys = spare if part else scores, keys + start * PAGE_SIZE
        for column in range(0, width, TILE_WIDTH):
            locate_keys(pages, page_stride, column, end, offsets)
            factors = (queries + start, own_keys, own_keys + _PREFETCH_DISTANCE, offsets, stop - start, padded_dim)
            score_rows(0, num_queries, (target + column, factors))
        if is_scaled:
            rescale(target, num_queries, scales + part * PAGE_SIZE, pages, 2 * PAGE_SIZE, end)
    if is_scaled:
        _add_scores(scores, spare, num_queries, end)
    weigh_block(keys, tokens, count, group, block, window, width, scores, states, outputs, padded_dim)
    if is_scaled:
        rescale(scores, num_queries, scales, pages, 2 * PAGE_SIZE, end)

    strip, depth = as_transposed(keys, spare), (end + per_element - 1) // per_element
    for d in range(0, rank, TILE_WIDTH):
        _transpose_strip(keys + d // per_element * PAGE_SIZE, pages, page_stride, end, spare)
        _add_values_rows(0, num_queries, (outputs + d, padded_dim, scores, strip, depth))


def store_latent(
    task: int,
    scratch: Floats,
    absorbed: Floats,
    positions: Ints,
    rows: Ints,
    page_table: Ints,
    table_width: int,
    keys: Stored,
    values: Stored,
    scales: Floats,
    spec: Longs,
    limit_bits: int,
    latents: Floats,
    queries: Floats,
    query_dim: int,
) -> None:
    """absorbed: [tokens, heads, head_dim]. latents: [tokens, head_dim]. queries: [tokens, heads, query_dim].

    scratch: [LANES + head_dim].
    """
    num_heads, head_dim, rank = spec[word.NUM_HEADS], spec[word.HEAD_DIM], spec[word.VALUE_DIM]
    position, rope_dim = positions[task], head_dim - rank
    angles = floats_at(spec[word.ROPE_TABLE]) + position * rope_dim
    for head in range(task * num_heads, (task + 1) * num_heads):
        rotate(
            queries + ((head + 1) * query_dim - rope_dim), angles, absorbed + (head * head_dim + rank), rope_dim // 2
        )

    latent, key = latents + task * head_dim, scratch + LANES
    weight, eps = floats_at(spec[word.KEY_NORM]), float_from_bits(spec[word.KEY_NORM + 1])
    normalize(latent, weight, null_floats(), eps, key, rank)
    rotate(latent + rank, angles, key + rank, rope_dim // 2)
    page, slot = page_table[rows[task] * table_width + position // PAGE_SIZE], position % PAGE_SIZE
    if not is_null(scales):
        own_scales, limit = scales + (2 * page * PAGE_SIZE + slot), float_from_bits(limit_bits)
        own_scales[0] = divide(key, rank, largest_magnitude(key, rank) / limit)
        own_scales[PAGE_SIZE] = divide(key + rank, rope_dim, largest_magnitude(key + rank, rope_dim) / limit)
    start = page * PAGE_SIZE * spec[word.PADDED_DIM] // values_per_element(keys)
    store_key(key, head_dim, keys + (start + slot), scratch)
