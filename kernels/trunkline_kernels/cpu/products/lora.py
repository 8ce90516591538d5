"""LoRA: group the tokens by slot, shrink each tile of them through A, and expand the result through B.

A is stored as blocks [rank / LANES, inputs, LANES], and B as linear.py's panels [outputs / PANEL, rank, PANEL]. Each
sum has one fixed order, so a token's bits do not depend on its tile, its slot or its neighbors.
"""

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import call_kernel, float_from_bits, is_null, load, prefetch, store
from trunkline_kernels.cpu.jit.tiles import add_outer, load_panel_row, load_row, load_tile, store_tile, tile_height
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import load_up_to, over_rows, store_up_to
from trunkline_kernels.cpu.products.linear import PANEL, TILE_ROWS
from trunkline_kernels.lora import ALIGNMENT, ENTRY_INTS, LORA_TILE, PART_INTS, TILE_INTS

TASK_COLUMNS = 768
_PREFETCH_DISTANCE = 1024


def group(
    task: int,
    scratch: Floats,
    table: Ints,
    keys: Ints,
    count: int,
    num_slots: int,
    slots: Ints,
    order: Ints,
    places: Ints,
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
                order[end], places[token] = token, end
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
    row, first, count, column = tile[0] - 1, tile[1], tile[2], task % num_blocks * TASK_COLUMNS
    entry, part = headers + (row * header_stride + index * ENTRY_INTS), parts + index * PART_INTS
    width = min(TASK_COLUMNS, part[3] - column)
    if count == 0 or width <= 0 or entry[0] == 0:
        return
    panels, tokens = factors + (row * slot_size + entry[3] * ALIGNMENT + column * entry[0]), order + first
    for i in range(0, _PREFETCH_DISTANCE, PANEL):
        prefetch(panels + i)
    columns, inputs = out + (part[2] + column), shrunk + (first * num_parts + index) * max_rank
    # Scattered tokens and a partial last panel go through scratch.
    is_direct = tokens[count - 1] - tokens[0] < count and width % PANEL == 0
    target, stride = (columns + tokens[0] * out_width, out_width) if is_direct else (scratch, TASK_COLUMNS)
    for i in range(0 if is_direct else count):
        _copy(columns + tokens[i] * out_width, scratch + i * stride, width)
    _expand_rows(0, count, (inputs, num_parts * max_rank, panels, entry[0], target, stride, width))
    for i in range(0 if is_direct else count):
        _copy(scratch + i * stride, columns + tokens[i] * out_width, width)


def multiply_and_expand(
    task: int,
    scratch: Floats,
    paired: Longs,
    num_rows: int,
    block_rows: int,
    num_panels: int,
    slots: Ints,
    places: Ints,
    headers: Ints,
    header_stride: int,
    factors: Stored,
    slot_size: int,
    shrunk: Floats,
    max_rank: int,
) -> None:
    """Run a task of a paired product (gated.py), and add the adapters' terms to its results while they are in cache.

    `gate` and `up` are each one LoRA part of `num_panels` whole panels. Adjacent tokens that use the same adapter are
    multiplied together.
    """
    call_kernel(paired, task, scratch)
    first, panel = task // num_panels * block_rows, task % num_panels
    start, last = first, min(first + block_rows, num_rows)
    while start < last:
        row, end = slots[start] - 1, start + 1
        while end < last and slots[end] == slots[start]:
            end += 1
        for index in range(2 if row >= 0 else 0):
            entry = headers + (row * header_stride + index * ENTRY_INTS)
            if entry[0] > 0:
                own = factors + (row * slot_size + entry[3] * ALIGNMENT + panel * PANEL * entry[0])
                inputs = shrunk + (2 * places[start] + index) * max_rank
                target = scratch + (index * (last - first) + start - first) * PANEL
                _expand_rows(0, end - start, (inputs, 2 * max_rank, own, entry[0], target, PANEL, PANEL))
        start = end
