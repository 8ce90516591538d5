"""LoRA: group the tokens by slot, shrink each tile of them through A, and expand the result through B.

A is stored as blocks [rank / LANES, inputs, LANES], and B as linear.py's panels [outputs / PANEL, rank, PANEL]. Each
sum has one fixed order, so a token's bits do not depend on its tile, its slot or its neighbors.
"""

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.cpu.arguments import checked, ints, pointer_type
from trunkline_kernels.cpu.jit.compiler import Compiler, helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import (
    add_outer,
    float_from_bits,
    is_null,
    load,
    load_panel_row,
    load_row,
    load_tile,
    prefetch,
    store,
    store_tile,
    tile_height,
)
from trunkline_kernels.cpu.jit.thread_pool import KernelCall
from trunkline_kernels.cpu.jit.types import Floats, Ints, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import load_up_to, over_rows, store_up_to
from trunkline_kernels.cpu.products.linear import PANEL, TILE_ROWS, fill_panels
from trunkline_kernels.lora import ALIGNMENT, ENTRY_INTS, LORA_TILE, PART_INTS, TILE_INTS, Lora, SlotGroups

_TASK_COLUMNS = 768
_PREFETCH_DISTANCE = 1024


def pack(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    blocks = functional.pad(a, (0, 0, 0, -len(a) % LANES)).reshape(-1, LANES, a.shape[1]).mT
    fill_panels(panels := b.new_empty(-(-len(b) // PANEL), b.shape[1], PANEL), b)
    return blocks.flatten(), panels.flatten()


def plan_grouping(compiler: Compiler, table: Tensor, keys: Tensor, groups: SlotGroups) -> KernelCall:
    count = len(keys)
    inputs = ints(table, len(table)), ints(keys, count), count, groups.num_slots
    outputs = ints(groups.slots[:count], count), groups.order, groups.tiles, _count_tiles(count, groups)
    return KernelCall(address=compiler.address(group), num_tasks=1, arguments=(*inputs, *outputs))


def plan_products(compiler: Compiler, x: Tensor, lora: Lora, out: Tensor) -> tuple[KernelCall, KernelCall]:
    lora.check(x, out)
    store, groups, count = lora.store, lora.groups, len(x)
    num_tasks, stored = _count_tiles(count, groups) * len(lora.parts), pointer_type(store)
    headers = store.view(torch.int32)
    shared = (
        *(groups.tiles, groups.order, lora.part_table, len(lora.parts)),
        *(headers[:, lora.first_entry * ENTRY_INTS :], headers.shape[1], store, store.shape[1]),
        *(lora.shrunk, lora.max_rank),
    )
    inputs = (None, 0, ints(x, count)) if x.ndim == 1 else (checked(x, *x.shape), x.shape[1], None)
    num_blocks = -(-max(part.num_outputs for part in lora.parts) // _TASK_COLUMNS)
    return (
        KernelCall(
            address=compiler.address(shrink, stored),
            num_tasks=num_tasks,
            arguments=(*shared, *inputs),
            scratch_floats=2 * TILE_ROWS * LANES + LORA_TILE * (inputs[1] or 0),
        ),
        KernelCall(
            address=compiler.address(expand, stored),
            num_tasks=num_tasks * num_blocks,
            arguments=(*shared, checked(out, count, out.shape[1]), out.shape[1], num_blocks),
            scratch_floats=LORA_TILE * _TASK_COLUMNS,
        ),
    )


def _count_tiles(num_tokens: int, groups: SlotGroups) -> int:
    """The most that any assignment of slots needs."""
    return min(num_tokens, (num_tokens + groups.num_slots * (LORA_TILE - 1)) // LORA_TILE)


def group(
    task: int,
    scratch: Floats,
    table: Ints,
    keys: Ints,
    count: int,
    num_slots: int,
    slots: Ints,
    order: Ints,
    tiles: Ints,
    num_tiles: int,
) -> None:
    """List each slot's tokens in order, and cut them into tiles. The tiles that are left over get no tokens."""
    for token in range(count):
        slots[token] = table[keys[token]]
    end = tile = 0
    for slot in range(1, num_slots + 1):
        start = end
        for token in range(count):
            if slots[token] == slot:
                order[end] = token
                end += 1
        for first in range(start, end, LORA_TILE):
            own = tiles + tile * TILE_INTS
            own[0], own[1], own[2] = slot, first, min(LORA_TILE, end - first)
            tile += 1
    for unused in range(tile, num_tiles):
        tiles[unused * TILE_INTS + 2] = 0


@helper
def _copy(source: Floats, target: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        store_up_to(target + i, width - i, load_up_to(source + i, width - i, 0.0))


@helper
def _shrink(
    even: Tile, row: int, x: Floats, stride: int, block: Stored, num_inputs: int, sums: Floats, out: Floats, pitch: int
) -> None:
    """A tile is only one vector wide, so even and odd inputs have their own sums to keep a core busy."""
    odd, inputs = even, x + row * stride
    for k in range(0, num_inputs - 1, 2):
        weights = block + k * LANES
        prefetch(weights + _PREFETCH_DISTANCE)
        even = add_outer(even, inputs + k, stride, load_row(even, weights))
        odd = add_outer(odd, inputs + (k + 1), stride, load_row(odd, weights + LANES))
    if num_inputs % 2:
        even = add_outer(even, inputs + (num_inputs - 1), stride, load_row(even, block + (num_inputs - 1) * LANES))
    store_tile(even, sums, 2 * LANES)
    store_tile(odd, sums + LANES, 2 * LANES)
    for i in range(tile_height(even)):
        store(out + (row + i) * pitch, load(sums + 2 * i * LANES) + load(sums + (2 * i + 1) * LANES))


_shrink_rows = over_rows(_shrink, TILE_ROWS, 1)


def shrink(
    task: int,
    scratch: Floats,
    tiles: Ints,
    order: Ints,
    parts: Ints,
    num_parts: int,
    headers: Ints,
    header_stride: int,
    factors: Stored,
    slot_size: int,
    shrunk: Floats,
    max_rank: int,
    x: Floats,
    x_width: int,
    ids: Ints,
) -> None:
    """shrunk [places in `order`, parts, max_rank] = scale * x @ A.T, or A's columns at `ids` if those are given.

    A task is one part of one tile. scratch: [2 * TILE_ROWS * LANES + LORA_TILE * x_width].
    """
    tile, index = tiles + task // num_parts * TILE_INTS, task % num_parts
    row, first, count = tile[0] - 1, tile[1], tile[2]
    entry, part = headers + (row * header_stride + index * ENTRY_INTS), parts + index * PART_INTS
    if count == 0 or entry[0] == 0:
        return
    a, tokens, num_inputs = factors + (row * slot_size + entry[2] * ALIGNMENT), order + first, part[1]
    out, pitch = shrunk + (first * num_parts + index) * max_rank, num_parts * max_rank
    inputs, stride = x + (tokens[0] * x_width + part[0]), x_width
    if is_null(ids):
        for i in range(0, _PREFETCH_DISTANCE, 2 * LANES):
            prefetch(a + i)
        if tokens[count - 1] - tokens[0] >= count:  # The tokens are not adjacent.
            inputs, stride = scratch + 2 * TILE_ROWS * LANES, num_inputs
            for i in range(count):
                _copy(x + (tokens[i] * x_width + part[0]), inputs + i * stride, num_inputs)
    for rank in range(0, entry[0], LANES):
        block = a + rank * num_inputs
        if is_null(ids):
            _shrink_rows(0, count, (inputs, stride, block, num_inputs, scratch, out + rank, pitch))
        for i in range(count):
            own = out + (i * pitch + rank)
            value = load(own) if is_null(ids) else load(block + ids[tokens[i]] * LANES)
            store(own, value * float_from_bits(entry[1]))


@helper
def _expand(
    like: Tile, row: int, shrunk: Floats, pitch: int, panels: Stored, rank: int, out: Floats, stride: int, width: int
) -> None:
    inputs = shrunk + row * pitch
    for column in range(0, width, PANEL):
        corner, panel = out + (row * stride + column), panels + column * rank
        sums = load_tile(like, corner, stride)
        for k in range(rank):
            prefetch(panel + (k * PANEL + _PREFETCH_DISTANCE))
            sums = add_outer(sums, inputs + k, pitch, load_panel_row(panel + k * PANEL))
        store_tile(sums, corner, stride)


_expand_rows = over_rows(_expand, TILE_ROWS, 2)


def expand(
    task: int,
    scratch: Floats,
    tiles: Ints,
    order: Ints,
    parts: Ints,
    num_parts: int,
    headers: Ints,
    header_stride: int,
    factors: Stored,
    slot_size: int,
    shrunk: Floats,
    max_rank: int,
    out: Floats,
    out_width: int,
    num_blocks: int,
) -> None:
    """out += shrunk @ B.T. A task is one block of columns of one part of one tile. scratch: [LORA_TILE, a block]."""
    tile, index = tiles + task // (num_blocks * num_parts) * TILE_INTS, task // num_blocks % num_parts
    row, first, count, column = tile[0] - 1, tile[1], tile[2], task % num_blocks * _TASK_COLUMNS
    entry, part = headers + (row * header_stride + index * ENTRY_INTS), parts + index * PART_INTS
    width = min(_TASK_COLUMNS, part[3] - column)
    if count == 0 or width <= 0 or entry[0] == 0:
        return
    panels, tokens = factors + (row * slot_size + entry[3] * ALIGNMENT + column * entry[0]), order + first
    for i in range(0, _PREFETCH_DISTANCE, PANEL):
        prefetch(panels + i)
    columns, inputs = out + (part[2] + column), shrunk + (first * num_parts + index) * max_rank
    # Scattered tokens and a partial last panel go through scratch.
    is_direct = tokens[count - 1] - tokens[0] < count and width % PANEL == 0
    target, stride = (columns + tokens[0] * out_width, out_width) if is_direct else (scratch, _TASK_COLUMNS)
    for i in range(0 if is_direct else count):
        _copy(columns + tokens[i] * out_width, scratch + i * stride, width)
    _expand_rows(0, count, (inputs, num_parts * max_rank, panels, entry[0], target, stride, width))
    for i in range(0 if is_direct else count):
        _copy(scratch + i * stride, columns + tokens[i] * out_width, width)
