"""Paged attention for decode and for prefill.

qkv is [tokens, heads + 2 * kv_heads, head_dim]; keys and values are [pages, PAGE_SIZE, kv_heads, head_dim]; out is
[tokens, heads, head_dim]. Lengths are read from `positions`, so a launch depends on no sequence's length.
"""

import math

from trunkline_kernels.cuda import primitives as ptx
from trunkline_kernels.cuda.flash import MAX_SUMS, WARP_ROWS, attend_rows, own_row, store_row
from trunkline_kernels.cuda.primitives import WARP, Constant, Floats, Halves, Ints, advance, divide, f32, i32
from trunkline_kernels.cuda.reductions import lanes_max
from trunkline_kernels.operations import PAGE_SIZE

MAX_SPLITS = 2 * WARP


def decode(
    qkv: Halves,
    positions: Ints,
    rows: Ints,
    page_table: Ints,
    table_width: int,
    keys: Halves,
    values: Halves,
    num_kv_heads: int,
    group: int,
    scale: float,
    window: int,
    out: Halves,
    num_splits: int,
    partials: Floats,
    partial_logs: Floats,
    head_dim: Constant,
) -> None:
    """A block is one warp: (16 query heads of a KV head, a share of the visible pages, a token).

    With several splits it writes partials [tokens, heads, splits, head_dim] and partial_logs [tokens, heads, splits]
    for `merge`, and not `out`.
    """
    split, token = ptx.block_y(), ptx.block_z()
    tile = divide(ptx.block_x(), num_kv_heads)
    kv_head = ptx.block_x() - tile * num_kv_heads
    position = positions[token]
    first_page = divide(max(position + 1 - window, 0), PAGE_SIZE)
    pages_each = divide(divide(position, PAGE_SIZE) - first_page + num_splits, num_splits)
    begin = i32((first_page + split * pages_each) * PAGE_SIZE)
    end = i32(min(begin + pages_each * PAGE_SIZE, position + 1))

    sums, log_totals = ptx.registers(MAX_SUMS), ptx.registers(2)
    attend_rows(
        advance(qkv, (token * num_kv_heads * (group + 2) + kv_head * group) * head_dim),
        advance(keys, kv_head * head_dim),
        advance(values, kv_head * head_dim),
        advance(page_table, rows[token] * table_width),
        num_kv_heads,
        group,
        position,
        i32(tile * WARP_ROWS),
        group,
        begin,
        end,
        scale,
        window,
        sums,
        log_totals,
        head_dim,
        1,
        PAGE_SIZE,
    )

    column = 2 * (ptx.thread_index() & 3)
    for half in range(2):
        row = tile * WARP_ROWS + own_row(half)
        head = (token * num_kv_heads + kv_head) * group + row
        if row < group and num_splits == 1:
            store_row(advance(out, head * head_dim), sums, half, head_dim)
        elif row < group:
            partial = advance(partials, (head * num_splits + split) * head_dim + column)
            for i in range(head_dim // 8):
                partial[8 * i] = sums[4 * i + 2 * half]
                partial[8 * i + 1] = sums[4 * i + 2 * half + 1]
            if column == 0:
                partial_logs[head * num_splits + split] = log_totals[half]


def merge(partials: Floats, partial_logs: Floats, num_splits: int, out: Halves, head_dim: int) -> None:
    """Weigh the splits of `decode` by their denominators. A block is one head of one token, a thread two outputs."""
    head, lane, column = ptx.block_x(), ptx.thread_index() & (WARP - 1), 2 * ptx.thread_index()
    logs = advance(partial_logs, head * num_splits)
    peak = f32(-math.inf)
    for turn in range(MAX_SPLITS // WARP):
        if turn * WARP + lane < num_splits:
            peak = max(peak, logs[turn * WARP + lane])
    peak = lanes_max(peak, WARP)

    total, low, high = f32(0), f32(0), f32(0)
    for split in range(num_splits):
        weight = ptx.exp2(logs[split] - peak)
        partial = advance(partials, (head * num_splits + split) * head_dim + column)
        total += weight
        low += weight * partial[0]
        high += weight * partial[1]
    ptx.store_pair(out, head * head_dim + column, low * ptx.reciprocal(total), high * ptx.reciprocal(total))


def prefill(
    qkv: Halves,
    positions: Ints,
    rows: Ints,
    page_table: Ints,
    table_width: int,
    keys: Halves,
    values: Halves,
    num_kv_heads: int,
    group: int,
    scale: float,
    window: int,
    out: Halves,
    starts: Ints,
    head_dim: Constant,
    warps: Constant,
    tile_keys: Constant,
) -> None:
    """A block is (a tile of rows of a KV head, a sequence). Sequence s has tokens starts[s]..starts[s + 1]."""
    block_rows = warps * WARP_ROWS
    first_token = starts[ptx.block_y()]
    num_rows = i32((starts[ptx.block_y() + 1] - first_token) * group)
    turn = divide(ptx.block_x(), num_kv_heads)
    kv_head = ptx.block_x() - turn * num_kv_heads
    first_row = i32((divide(num_rows - 1, block_rows) - turn) * block_rows)  # The longest tiles start first.
    if first_row < 0:
        return
    first_position = positions[first_token]
    oldest = max(first_position + divide(first_row, group) + 1 - window, 0)
    newest = first_position + divide(min(first_row + block_rows, num_rows) - 1, group)

    sums, log_totals = ptx.registers(MAX_SUMS), ptx.registers(2)
    attend_rows(
        advance(qkv, (first_token * num_kv_heads * (group + 2) + kv_head * group) * head_dim),
        advance(keys, kv_head * head_dim),
        advance(values, kv_head * head_dim),
        advance(page_table, rows[first_token] * table_width),
        num_kv_heads,
        group,
        first_position,
        first_row,
        num_rows,
        i32(oldest & -PAGE_SIZE),
        i32(newest + 1),
        scale,
        window,
        sums,
        log_totals,
        head_dim,
        warps,
        tile_keys,
    )

    for half in range(2):
        row = first_row + own_row(half)
        if row < num_rows:
            token = divide(row, group)
            head = ((first_token + token) * num_kv_heads + kv_head - token) * group + row
            store_row(advance(out, head * head_dim), sums, half, head_dim)
