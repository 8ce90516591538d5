"""The LLVM primitives for register tiles: a few rows of vectors, which sum outer products."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from trunkline_kernels.cpu.jit.dots import accumulate
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.lowering import (
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    Lowering,
    broadcast,
    load_floats,
    lower,
    primitive,
    vector_at,
)
from trunkline_kernels.cpu.jit.types import TileType


def _tile_offsets(builder: Any, tile: TileType, stride: Any) -> list[Any]:
    rows = [builder.mul(stride, I64(row)) for row in range(tile.rows)]
    return [builder.add(row, I64(column * LANES)) for row in rows for column in range(tile.vectors)]


def _row_offsets(builder: Any, tile: TileType, table: Any = None) -> list[Any]:
    """Where each vector of one row starts: as `table` lists, or else side by side."""
    if table is None:
        return [I64(i * LANES) for i in range(tile.vectors)]
    return [builder.load(builder.gep(table, [I64(i)])) for i in range(tile.vectors)]


@primitive
def zeros(_: Any, rows: Any, vectors: Any) -> Lowering:
    """Return a tile of zeros. Its shape must be known at compile time."""
    tile = TileType(rows.literal_value, vectors.literal_value)
    return lower(tile, (rows, vectors), lambda b, *_: [FLOATS(None)] * (tile.rows * tile.vectors))


@primitive
def zeros_of_each_height(_: Any, max_rows: Any, vectors: Any) -> Lowering:
    """Return a tuple of tiles of zeros, from the tallest down to one row."""
    tiles = types.Tuple([TileType(rows, vectors.literal_value) for rows in range(max_rows.literal_value, 0, -1)])
    layout = ir.LiteralStructType([ir.ArrayType(FLOATS, tile.rows * tile.vectors) for tile in tiles])
    return lower(tiles, (max_rows, vectors), lambda b, *_: layout(None))


@primitive
def tile_height(_: Any, tile: Any) -> Lowering:
    return lower(types.int64, (tile,), lambda b, _: I64(tile.rows))


@primitive
def broadcast_column(_: Any, like: Any, column: Any, stride: Any) -> Lowering:
    """Return a tile whose row i is filled with column[i * stride]."""

    def emit(b: Any, _: Any, p: Any, step: Any) -> Any:
        rows = [broadcast(b, b.load(b.gep(p, [b.mul(step, I64(i))]))) for i in range(like.rows)]
        return [row for row in rows for _ in range(like.vectors)]

    return lower(like, (like, column, types.int64), emit)


@primitive
def load_tile(_: Any, like: Any, pointer: Any, stride: Any) -> Lowering:
    def emit(b: Any, _: Any, p: Any, step: Any) -> Any:
        return [load_floats(b, p, offset, pointer.element) for offset in _tile_offsets(b, like, step)]

    return lower(like, (like, pointer, types.int64), emit)


@primitive
def store_tile(_: Any, tile: Any, pointer: Any, stride: Any) -> Lowering:
    def emit(b: Any, vectors: Any, p: Any, step: Any) -> None:
        for vector, offset in zip(vectors, _tile_offsets(b, tile, step), strict=True):
            b.store(vector, vector_at(b, p, offset, F32), 4)

    return lower(types.void, (tile, pointer, types.int64), emit)


@primitive
def load_row(_: Any, like: Any, pointer: Any) -> Lowering:
    """Load one row as wide as the tile `like` from contiguous memory."""

    def emit(b: Any, _: Any, p: Any) -> Any:
        return [load_floats(b, p, offset, pointer.element) for offset in _row_offsets(b, like)]

    return lower(TileType(1, like.vectors, pointer), (like, pointer), emit)


@primitive
def load_scattered_row(_: Any, like: Any, pointer: Any, offsets: Any) -> Lowering:
    """Gather one row as wide as the tile `like`. Its vector i is read from pointer + offsets[i]."""

    def emit(b: Any, _: Any, p: Any, table: Any) -> Any:
        return [load_floats(b, p, offset, pointer.element) for offset in _row_offsets(b, like, table)]

    return lower(TileType(1, like.vectors, pointer), (like, pointer, offsets), emit)


@primitive
def load_panel_row(_: Any, pointer: Any) -> Lowering:
    """Load a panel's weights for one input, as two vectors. In bfloat16, each 32-bit lane holds one of each."""

    def emit(b: Any, p: Any) -> Any:
        if pointer.element != "bfloat16":
            return [load_floats(b, p, I64(start), pointer.element) for start in (0, LANES)]
        pairs = b.load(vector_at(b, p, I64(0), I32), align=2)
        return [b.bitcast(bits, FLOATS) for bits in (b.shl(pairs, INTS(16)), b.and_(pairs, INTS(-1 << 16)))]

    return lower(TileType(1, 2, pointer), (pointer,), emit)


@primitive
def add_outer(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Lowering:
    """Return tile[i, j] + column[i * stride] * row[j], with fused multiply-adds, or dot products of pairs."""

    def emit(b: Any, sums: Any, p: Any, step: Any, vectors: Any) -> Any:
        result = []
        for i in range(tile.rows):
            factor = broadcast(b, b.load(b.gep(p, [b.mul(step, I64(i))])))
            for j, vector in enumerate(vectors):
                result.append(accumulate(b, row.source, sums[i * tile.vectors + j], factor, vector))
        return result

    return lower(tile, (tile, column, types.int64, row), emit)


@primitive
def scale_tile(_: Any, tile: Any, factor: Any) -> Lowering:
    return lower(tile, (tile, types.float32), lambda b, vectors, x: [b.fmul(each, broadcast(b, x)) for each in vectors])


@primitive
def add_outers(_: Any, tile: Any, columns: Any, stride: Any, rows: Any, first: Any, step: Any, count: Any) -> Lowering:
    """`add_outer` for `count` adjacent columns, unrolled so that computing addresses takes few of a core's slots.

    `rows` has a pointer for each vector of row 0. Rows are `step` apart, and the columns meet those from `first` on.
    """

    def emit(b: Any, sums: Any, p: Any, pitch: Any, pointers: Any, index: Any, distance: Any, _: Any) -> Any:
        starts = [b.gep(p, [b.mul(pitch, I64(i))]) for i in range(tile.rows)]
        sources = [b.gep(each, [b.mul(index, distance)]) for each in cgutils.unpack_tuple(b, pointers)]
        for k in range(count.literal_value):
            vectors = [load_floats(b, each, b.mul(distance, I64(k)), rows.dtype.element) for each in sources]
            for i, start in enumerate(starts):
                factor = broadcast(b, b.load(b.gep(start, [I64(k)])))
                for j, vector in enumerate(vectors, i * tile.vectors):
                    sums[j] = accumulate(b, rows.dtype, sums[j], factor, vector)
        return sums

    return lower(tile, (tile, columns, types.int64, rows, types.int64, types.int64, count), emit)


@primitive
def locate_row(_: Any, like: Any, pointer: Any, offsets: Any) -> Lowering:
    """Return a pointer for each vector of a row of the tile `like`. Without `offsets`, the vectors are adjacent."""

    def emit(b: Any, _: Any, p: Any, table: Any) -> Any:
        places = _row_offsets(b, like, None if offsets == types.none else table)
        return cgutils.pack_array(b, [b.gep(p, [place]) for place in places])

    return lower(types.UniTuple(pointer, like.vectors), (like, pointer, offsets), emit)


@primitive
def split_columns(_: Any, tile: Any) -> Lowering:
    """Return the left half of a tile and its right half."""
    half = TileType(tile.rows, tile.vectors // 2)

    def emit(b: Any, vectors: Any) -> Any:
        sides = ([each for i, each in enumerate(vectors) if i // half.vectors % 2 == side] for side in (0, 1))
        return cgutils.pack_array(b, [cgutils.pack_array(b, side) for side in sides])

    return lower(types.UniTuple(half, 2), (tile,), emit)
