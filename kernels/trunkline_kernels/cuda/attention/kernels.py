"""Paged attention: `decode` and `prefill` run the tasks that plan.py lists.

qkv: [tokens, qkv_heads, head_dim], queries first
keys, values: [pages, PAGE_SIZE, kv_heads, head_dim]

`group` is the number of query heads per KV head. value_dim is head_dim except in latent attention, which does not read
`values`. results.py describes the outputs.
"""

from collections.abc import Callable
from types import FunctionType

from trunkline_kernels.cuda.attention import flash, plan, results
from trunkline_kernels.cuda.attention.flash import MAX_LANE_ROWS, MAX_SCORES, MAX_SUMS
from trunkline_kernels.cuda.attention.tiles import fetch_queries, fetch_tile, row_pitch, tile_bytes, widen_tile
from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.kv_words import from_first_lane
from trunkline_kernels.cuda.jit.primitives import Constant, Floats, Halves, Ints, advance, divide, i32


def _run_task(
    qkv: Halves,
    qkv_heads: int,
    page_table: Ints,
    table_width: int,
    keys: Halves,
    values: Halves,
    scales: Floats,
    is_fp8: int,
    num_kv_heads: int,
    group: int,
    scale: float,
    window: int,
    lookahead: Ints,
    tasks: Ints,
    slots: Ints,
    partials: Floats,
    statistics: Floats,
    sinks: Floats,
    out: Halves,
    head_dim: Constant,
    value_dim: Constant,
    is_quantized: Constant,
    is_invariant: Constant,
    warps: Constant,
    block_rows: Constant,
    warp_rows: Constant,
    tile_keys: Constant,
) -> None:
    """Compute one task for one KV head. The grid is tasks * kv_heads. `scale` is positive and includes log2(e).

    Shared memory holds the block's queries, and then two tiles of keys and values: one is multiplied while the next
    is fetched. With 8-bit pages, the second tile's space holds two tiles of codes, which are widened into the first.
    """
    task_index = divide(ptx.block_x(), num_kv_heads)
    task, kv_head = advance(tasks, task_index * plan.TASK_SIZE), i32(ptx.block_x() - task_index * num_kv_heads)
    num_rows, first_row, position = task[plan.NUM_ROWS], task[plan.FIRST_ROW], task[plan.POSITION]
    begin, end = task[plan.BEGIN], task[plan.END]
    if not num_rows:
        return
    shape, layout = (head_dim, value_dim, warps, tile_keys), (head_dim, value_dim, warp_rows, tile_keys)
    cache = (
        advance(keys, kv_head * head_dim >> is_quantized),
        advance(values, kv_head * head_dim >> is_quantized),
        advance(scales, 2 * kv_head),
        advance(page_table, task[plan.TABLE_ROW] * table_width),
        num_kv_heads,
    )
    # Batch-invariant tiles start at multiples of their size, so the first may reach back before the window's pages.
    start = i32(begin & -tile_keys) if is_invariant and begin < end else begin
    bounds = begin if is_invariant else i32(-(1 << 31)), end
    earliest = i32(position + divide(first_row, group))
    latest = i32(position + divide(first_row + block_rows - 1, group))
    has_rows = (
        block_rows == warp_rows or from_first_lane(flash.first_warp_row(value_dim, warp_rows)) < num_rows - first_row
    )

    size = tile_bytes(head_dim, value_dim, tile_keys)
    first_tile = i32(ptx.shared_memory() + block_rows * row_pitch(head_dim))
    arriving = i32(first_tile + size * is_quantized)
    spare = i32(first_tile + size + size // 2 * is_quantized)
    if start < end:
        queries = advance(qkv, (task[plan.FIRST_TOKEN] * qkv_heads + kv_head * group) * head_dim)
        fetch_queries(queries, qkv_heads * head_dim, group, first_row, num_rows, head_dim, warps, block_rows)
        fetch_tile(arriving, cache, start, bounds, shape, is_quantized)

    sums, scores = ptx.registers(MAX_SUMS), ptx.registers(MAX_SCORES)
    highest, totals = ptx.registers(MAX_LANE_ROWS), ptx.registers(MAX_LANE_ROWS)
    saved = ptx.registers(MAX_LANE_ROWS), ptx.registers(MAX_LANE_ROWS)
    owner, has_saved = (task, slots, kv_head, num_kv_heads, group), False
    flash.reset_statistics(saved[0], saved[1])
    flash.reset_statistics(highest, totals)
    flash.reset_sums(sums, layout)
    while start < end:
        next_start = i32(start + tile_keys)
        ptx.wait_for_copies()
        ptx.barrier()  # This tile has arrived, and every warp has finished with the one before.
        if next_start < end:
            fetch_tile(spare, cache, next_start, bounds, shape, is_quantized)
        if is_quantized:
            widen_tile(keys, arriving, first_tile, is_fp8, shape)
            ptx.barrier()
        if has_rows:
            tile = first_tile if is_quantized else arriving
            flash.score(keys, tile, scores, layout)
            if (next_start > earliest) | (i32(latest - start) >= window):
                flash.mask(scores, i32(position - start), first_row, group, (window, lookahead, task), layout)
            flash.online_softmax(scores, sums, highest, totals, scale, layout)
            flash.accumulate(keys, tile, scores, sums, layout)
        start, arriving, spare = next_start, spare, arriving
        if is_invariant and start & plan.SEGMENT - 1 == 0 and start < end:
            results.gather_totals(totals, layout)
            results.fold_segment(owner, partials, sums, (highest, totals), saved, has_saved, layout)
            results.save_sums(owner, partials, sums, layout)
            flash.reset_statistics(highest, totals)
            flash.reset_sums(sums, layout)
            has_saved = True
            ptx.barrier()  # The lanes diverged to save. If they did not meet here, the whole loop would spill on sm_80.

    results.gather_totals(totals, layout)
    if is_invariant:
        results.fold_segment(owner, partials, sums, (highest, totals), saved, has_saved, layout)
    results.finish_task(owner, (partials, statistics, sinks, out), sums, (highest, totals), layout)


def _named(name: str) -> Callable[..., None]:
    """Copy `_run_task` under another name, so that profiles and errors tell its two block shapes apart."""
    kernel = FunctionType(_run_task.__code__, globals(), name)
    kernel.__qualname__, kernel.__annotations__ = name, _run_task.__annotations__
    return kernel


decode, prefill = _named("decode"), _named("prefill")
