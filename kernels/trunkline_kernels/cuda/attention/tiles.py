"""Copies attention's queries, keys and values into shared memory, as padded 16-bit rows for the tensor cores.

A tile of 8-bit keys and values is first copied to the buffer at `raw`, and widened from there. That buffer holds the
key codes [tile_keys, head_dim], the value codes [tile_keys, head_dim], and then each slot's key and value scales,
float32 [tile_keys, 2]. It is at most half the size of a 16-bit tile.

In latent attention, `value_dim` is less than `head_dim`, and a tile has only keys. The first scale is for their first
`value_dim` columns, which are also the values, and the second is for the rest.
"""

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.kv_words import widen_codes
from trunkline_kernels.cuda.jit.primitives import VECTOR, WARP, Floats, Halves, Ints, divide, i32
from trunkline_kernels.operands import PAGE_SIZE

PADDING = 16  # Bytes after each row, which put the eight rows of a matrix load in different banks.

Cache = tuple[Halves, Halves, Floats, Ints, int]  # One KV head's keys, values and scales; the pages; num_kv_heads.
Shape = tuple[int, int, int, int]  # head_dim, value_dim, warps, tile_keys
Bounds = tuple[int, int]  # The first position that may be read, and the end. Others may hold NaN, so they are zeroed.


@helper
def remainder(numerator: int, denominator: int) -> int:
    return i32(numerator - divide(numerator, denominator) * denominator)


@helper
def row_pitch(head_dim: int) -> int:
    return 2 * head_dim + PADDING


@helper
def tile_rows(head_dim: int, value_dim: int, tile_keys: int) -> int:
    return tile_keys if value_dim < head_dim else 2 * tile_keys


@helper
def tile_bytes(head_dim: int, value_dim: int, tile_keys: int) -> int:
    return tile_rows(head_dim, value_dim, tile_keys) * row_pitch(head_dim)


@helper
def _is_within(position: int, bounds: Bounds) -> bool:
    return (position >= bounds[0]) & (position < bounds[1])


@helper
def _copying_lanes(head_dim: int) -> int:
    """Return how many lanes copy a row together. It is a power of two, so at some head sizes the last ones are idle."""
    return 4 if head_dim <= 32 else 8 if head_dim <= 64 else 16 if head_dim <= 128 else WARP


@helper
def _copy_row(address: int, source: Halves, index: int, column: int, is_real: bool, head_dim: int) -> None:
    """Start copying this lane's part of a row. `address` and `index` are those of its first `column`."""
    if column < head_dim:
        ptx.copy_async(address, source, index, is_real)
    if column + WARP * VECTOR < head_dim:
        ptx.copy_async(address + 2 * WARP * VECTOR, source, index + WARP * VECTOR, is_real)
    if head_dim > 2 * WARP * VECTOR and column + 2 * WARP * VECTOR < head_dim:
        ptx.copy_async(address + 4 * WARP * VECTOR, source, index + 2 * WARP * VECTOR, is_real)


@helper
def fetch_queries(
    queries: Halves, token_stride: int, group: int, first_row: int, num_rows: int, head_dim: int, warps: int, rows: int
) -> None:
    """Start copying the block's query rows to the start of shared memory. Rows past `num_rows` repeat the last one."""
    lanes = _copying_lanes(head_dim)
    rows_at_once = warps * WARP // lanes
    own_row = divide(ptx.thread_index(), lanes)
    column = (ptx.thread_index() & (lanes - 1)) * VECTOR
    for step in range(rows // rows_at_once):
        row = own_row + step * rows_at_once
        source = min(first_row + row, num_rows - 1)
        token = divide(source, group)
        index = token * token_stride + (source - token * group) * head_dim + column
        _copy_row(ptx.shared_memory() + row * row_pitch(head_dim) + 2 * column, queries, index, column, True, head_dim)


@helper
def _fetch_halves(stage: int, cache: Cache, start: int, bounds: Bounds, shape: Shape) -> None:
    (keys, values, _, pages, num_kv_heads), (head_dim, value_dim, warps, tile_keys) = cache, shape
    slot_stride, end = i32(num_kv_heads * head_dim), bounds[1]
    lanes = _copying_lanes(head_dim)
    rows_at_once = warps * WARP // lanes
    rows_per_lookup = max(rows_at_once, PAGE_SIZE)
    own_row = divide(ptx.thread_index(), lanes)
    column = (ptx.thread_index() & (lanes - 1)) * VECTOR
    for lookup in range(tile_keys // rows_per_lookup):
        first = i32(start + lookup * rows_per_lookup + own_row)
        page = pages[divide(min(first, i32(end - 1)), PAGE_SIZE)]
        index = (page * PAGE_SIZE + (own_row & (PAGE_SIZE - 1))) * slot_stride + column
        for step in range(rows_per_lookup // rows_at_once):
            row = step * rows_at_once
            address = stage + (lookup * rows_per_lookup + row + own_row) * row_pitch(head_dim) + 2 * column
            is_real = _is_within(i32(first + row), bounds)
            _copy_row(address, keys, index, column, is_real, head_dim)
            if value_dim == head_dim:
                _copy_row(address + tile_keys * row_pitch(head_dim), values, index, column, is_real, head_dim)
            index += rows_at_once * slot_stride


@helper
def _slot(pages: Ints, position: int, end: int) -> int:
    return pages[divide(min(position, i32(end - 1)), PAGE_SIZE)] * PAGE_SIZE + (position & (PAGE_SIZE - 1))  # type: ignore[no-any-return]


@helper
def _fetch_codes(raw: int, cache: Cache, start: int, bounds: Bounds, shape: Shape) -> None:
    """`keys` and `values` are typed as 16-bit pointers, so each of their elements is two codes."""
    (keys, values, scales, pages, num_kv_heads), (head_dim, value_dim, warps, tile_keys) = cache, shape
    end = bounds[1]
    chunks, threads = head_dim // 16, warps * WARP
    for step in range((tile_keys * chunks + threads - 1) // threads):
        chunk = step * threads + ptx.thread_index()
        if (step + 1) * threads <= tile_keys * chunks or chunk < tile_keys * chunks:
            position = i32(start + divide(chunk, chunks))
            index = (_slot(pages, position, end) * num_kv_heads * chunks + remainder(chunk, chunks)) * VECTOR
            ptx.copy_async(raw + 16 * chunk, keys, index, _is_within(position, bounds))
            if value_dim == head_dim:
                ptx.copy_async(raw + 16 * chunk + tile_keys * head_dim, values, index, _is_within(position, bounds))
    if ptx.thread_index() < tile_keys:
        position = i32(start + ptx.thread_index())
        address = raw + tile_rows(head_dim, value_dim, tile_keys) * head_dim + 8 * ptx.thread_index()
        index = 2 * _slot(pages, position, end) * num_kv_heads
        ptx.copy_pair_async(address, scales, index, _is_within(position, bounds))


@helper
def fetch_tile(target: int, cache: Cache, start: int, bounds: Bounds, shape: Shape, is_quantized: int) -> None:
    """Start copying the tile of keys and values at position `start`, or its codes and scales, to `target`."""
    if is_quantized:
        _fetch_codes(target, cache, start, bounds, shape)
    else:
        _fetch_halves(target, cache, start, bounds, shape)


@helper
def widen_tile(like: Halves, raw: int, stage: int, is_fp8: int, shape: Shape) -> None:
    """Dequantize the tile at `raw` into `stage`, as 16-bit rows: keys, then values."""
    head_dim, value_dim, warps, tile_keys = shape
    chunks, words = head_dim // 16, ptx.registers(4)
    chunk, num_rows = ptx.thread_index(), tile_rows(head_dim, value_dim, tile_keys)
    while chunk < num_rows * chunks:
        row = divide(chunk, chunks)
        part = i32(16 * remainder(chunk, chunks) >= value_dim) if value_dim < head_dim else divide(row, tile_keys)
        scale = ptx.load_shared(raw + num_rows * head_dim + 8 * (row & (tile_keys - 1)) + 4 * part)
        ptx.load_shared_words(raw + 16 * chunk, words)
        if is_fp8:
            low, high = widen_codes(like, words, scale, True)
        else:
            low, high = widen_codes(like, words, scale, False)
        address = stage + row * row_pitch(head_dim) + 32 * remainder(chunk, chunks)
        ptx.store_shared_fragment(address, low)
        ptx.store_shared_fragment(address + 16, high)
        chunk = i32(chunk + warps * WARP)
