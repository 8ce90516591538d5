"""All the LLVM IR of the CPU kernels: pointers, vectors, register tiles and atomics.

No instruction carries fast-math flags, so LLVM never reorders or fuses a sum.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.datamodel import models

from trunkline_kernels.cpu.host import INSTRUCTION_SET, LANES
from trunkline_kernels.cpu.types import VECTOR, PointerType, TileType

NUM_KERNEL_ARGUMENTS = 18

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32 = ir.FloatType()
_FLOATS = ir.VectorType(_F32, LANES)
_INTS = ir.VectorType(_I32, LANES)
_ELEMENTS = {"float32": _F32, "float16": ir.HalfType(), "bfloat16": _I16, "int32": _I32, "int64": _I64}
_SCALARS = {"int32": types.int32, "int64": types.int64}
_SUFFIX = f"v{LANES}f32"

_numba: Any = extending
_Lowering = tuple[Any, Callable[..., Any]]


def _pointer_model(manager: Any, kind: PointerType) -> Any:
    return models.PrimitiveModel(manager, kind, _ELEMENTS[kind.element].as_pointer())


def _tile_model(manager: Any, kind: TileType) -> Any:
    return models.PrimitiveModel(manager, kind, ir.ArrayType(_FLOATS, kind.rows * kind.vectors))


_numba.register_model(PointerType)(_pointer_model)
_numba.register_model(TileType)(_tile_model)


def _primitive(typer: Callable[..., _Lowering]) -> Callable[..., Any]:
    """Make a function for kernels from one that takes Numba types and returns `_lower(...)`."""
    primitive: Callable[..., Any] = _numba.intrinsic(prefer_literal=True)(typer)
    return primitive


def _lower(result: Any, parameters: tuple[Any, ...], emit: Callable[..., Any]) -> _Lowering:
    """Bind `emit(builder, *arguments)` to a signature. It sees tiles as flat lists of vectors, row by row."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        arguments = [
            cgutils.unpack_tuple(builder, value) if isinstance(kind, TileType) else value
            for kind, value in zip(parameters, values, strict=True)
        ]
        value = emit(builder, *arguments)
        if result is types.void:
            return context.get_dummy_value()
        return cgutils.pack_array(builder, value) if isinstance(result, TileType) else value

    return result(*parameters), generate


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _widen(builder: Any, value: Any, element: str) -> Any:
    if element == "bfloat16":
        bits = builder.zext(value, _like(value, _I32))
        return builder.bitcast(builder.shl(bits, bits.type(16)), _like(value, _F32))
    return builder.fpext(value, _like(value, _F32)) if element == "float16" else value


def _narrow(builder: Any, value: Any, element: str) -> Any:
    if element == "bfloat16":
        bits = builder.bitcast(value, _I32)
        to_even = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, to_even), _I32(16)), _I16)
    return builder.fptrunc(value, ir.HalfType()) if element == "float16" else value


def _vector_at(builder: Any, pointer: Any, offset: Any, element: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(element, LANES).as_pointer())


def _load(builder: Any, pointer: Any, offset: Any, element: str) -> Any:
    return _widen(builder, builder.load(_vector_at(builder, pointer, offset, _ELEMENTS[element]), align=2), element)


def _tile_offsets(builder: Any, tile: TileType, stride: Any) -> list[Any]:
    rows = [builder.mul(stride, _I64(row)) for row in range(tile.rows)]
    return [builder.add(row, _I64(column * LANES)) for row in rows for column in range(tile.vectors)]


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), _splat(builder, builder.trunc(count, _I32)))


@_primitive
def _advance(_: Any, pointer: Any, offset: Any) -> _Lowering:
    return _lower(pointer, (pointer, types.int64), lambda b, p, i: b.gep(p, [i]))


@_primitive
def _read(_: Any, pointer: Any, index: Any) -> _Lowering:
    scalar = _SCALARS.get(pointer.element, types.float32)
    return _lower(scalar, (pointer, types.int64), lambda b, p, i: _widen(b, b.load(b.gep(p, [i])), pointer.element))


@_primitive
def _write(_: Any, pointer: Any, index: Any, value: Any) -> _Lowering:
    parameters = (pointer, types.int64, _SCALARS.get(pointer.element, types.float32))
    return _lower(types.void, parameters, lambda b, p, i, x: b.store(_narrow(b, x, pointer.element), b.gep(p, [i])))


@_primitive
def is_null(_: Any, pointer: Any) -> _Lowering:
    return _lower(types.boolean, (pointer,), cgutils.is_null)


@_primitive
def as_longs(_: Any, pointer: Any) -> _Lowering:
    return _lower(PointerType("int64"), (pointer,), lambda b, p: b.bitcast(p, _I64.as_pointer()))


@_primitive
def float_from_bits(_: Any, bits: Any) -> _Lowering:
    return _lower(types.float32, (types.int32,), lambda b, x: b.bitcast(x, _F32))


@_primitive
def prefetch(_: Any, pointer: Any) -> _Lowering:
    def emit(b: Any, address: Any) -> None:
        _call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(address, _I8.as_pointer()), _I32(0), _I32(3), _I32(1))

    return _lower(types.void, (pointer,), emit)


@_primitive
def splat(_: Any, value: Any) -> _Lowering:
    if value == VECTOR:
        return _lower(VECTOR, (VECTOR,), lambda b, x: x)
    return _lower(VECTOR, (types.float32,), lambda b, x: [_splat(b, x)])


@_primitive
def lane_numbers(_: Any) -> _Lowering:
    return _lower(VECTOR, (), lambda b: [_FLOATS([float(lane) for lane in range(LANES)])])


@_primitive
def load(_: Any, pointer: Any) -> _Lowering:
    return _lower(VECTOR, (pointer,), lambda b, p: [_load(b, p, _I64(0), pointer.element)])


@_primitive
def store(_: Any, pointer: Any, vector: Any) -> _Lowering:
    return _lower(types.void, (pointer, VECTOR), lambda b, p, x: b.store(x[0], _vector_at(b, p, _I64(0), _F32), 4))


@_primitive
def load_masked(_: Any, pointer: Any, count: Any, fill: Any) -> _Lowering:
    """The first `count` floats, then `fill`. Memory past them is not touched."""

    def emit(b: Any, p: Any, n: Any, x: Any) -> Any:
        source = _vector_at(b, p, _I64(0), _F32)
        return [_call(b, f"llvm.masked.load.{_SUFFIX}.p0", _FLOATS, source, _I32(4), _first_lanes(b, n), _splat(b, x))]

    return _lower(VECTOR, (pointer, types.int64, types.float32), emit)


@_primitive
def store_masked(_: Any, pointer: Any, count: Any, vector: Any) -> _Lowering:
    def emit(b: Any, p: Any, n: Any, x: Any) -> None:
        target = _vector_at(b, p, _I64(0), _F32)
        _call(b, f"llvm.masked.store.{_SUFFIX}.p0", ir.VoidType(), x[0], target, _I32(4), _first_lanes(b, n))

    return _lower(types.void, (pointer, types.int64, VECTOR), emit)


@_primitive
def fma(_: Any, x: Any, y: Any, z: Any) -> _Lowering:
    return _lower(VECTOR, (VECTOR,) * 3, lambda b, x, y, z: [_call(b, f"llvm.fma.{_SUFFIX}", _FLOATS, *x, *y, *z)])


@_primitive
def where_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> _Lowering:
    """`then` in the lanes where x < y; `otherwise` in the rest, and where either is NaN."""
    return _lower(VECTOR, (VECTOR,) * 4, lambda b, x, y, t, o: [b.select(b.fcmp_ordered("<", *x, *y), *t, *o)])


@_primitive
def low_bits_as_exponent(_: Any, vector: Any) -> _Lowering:
    """The float whose biased exponent is the low bits of each lane."""
    return _lower(VECTOR, (VECTOR,), lambda b, x: [b.bitcast(b.shl(b.bitcast(x[0], _INTS), _INTS(23)), _FLOATS)])


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def emit(b: Any, vectors: Any) -> Any:
        value, distance = vectors[0], LANES // 2
        while distance:
            value = combine(b, value, b.shuffle_vector(value, value, _INTS([i ^ distance for i in range(LANES)])))
            distance //= 2
        return b.extract_element(value, _I32(0))

    return _primitive(lambda _, vector: _lower(types.float32, (VECTOR,), emit))


sum_lanes = _reduction(lambda b, x, y: b.fadd(x, y))
max_lanes = _reduction(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x))


@_primitive
def zeros(_: Any, rows: Any, vectors: Any) -> _Lowering:
    """A tile. Its shape must be known at compile time."""
    tile = TileType(rows.literal_value, vectors.literal_value)
    return _lower(tile, (rows, vectors), lambda b, *_: [_FLOATS(None)] * (tile.rows * tile.vectors))


@_primitive
def load_tile(_: Any, like: Any, pointer: Any, stride: Any) -> _Lowering:
    def emit(b: Any, _: Any, p: Any, step: Any) -> Any:
        return [_load(b, p, offset, pointer.element) for offset in _tile_offsets(b, like, step)]

    return _lower(like, (like, pointer, types.int64), emit)


@_primitive
def store_tile(_: Any, tile: Any, pointer: Any, stride: Any) -> _Lowering:
    def emit(b: Any, vectors: Any, p: Any, step: Any) -> None:
        for vector, offset in zip(vectors, _tile_offsets(b, tile, step), strict=True):
            b.store(vector, _vector_at(b, p, offset, _F32), 4)

    return _lower(types.void, (tile, pointer, types.int64), emit)


@_primitive
def load_row(_: Any, like: Any, pointer: Any) -> _Lowering:
    """One row as wide as `like`, from adjacent memory."""

    def emit(b: Any, _: Any, p: Any) -> Any:
        return [_load(b, p, _I64(column * LANES), pointer.element) for column in range(like.vectors)]

    return _lower(TileType(1, like.vectors), (like, pointer), emit)


@_primitive
def load_scattered_row(_: Any, like: Any, pointer: Any, offsets: Any) -> _Lowering:
    """One row as wide as `like`, whose vector i is at pointer + offsets[i]."""

    def emit(b: Any, _: Any, p: Any, table: Any) -> Any:
        return [_load(b, p, b.load(b.gep(table, [_I64(i)])), pointer.element) for i in range(like.vectors)]

    return _lower(TileType(1, like.vectors), (like, pointer, offsets), emit)


@_primitive
def load_panel_row(_: Any, pointer: Any) -> _Lowering:
    """Two vectors of packed weights. In bfloat16 they share each 32-bit lane."""

    def emit(b: Any, p: Any) -> Any:
        if pointer.element != "bfloat16":
            return [_load(b, p, _I64(start), pointer.element) for start in (0, LANES)]
        pairs = b.load(_vector_at(b, p, _I64(0), _I32), align=2)
        return [b.bitcast(bits, _FLOATS) for bits in (b.shl(pairs, _INTS(16)), b.and_(pairs, _INTS(-1 << 16)))]

    return _lower(TileType(1, 2), (pointer,), emit)


@_primitive
def add_outer(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> _Lowering:
    """tile[i, j] + column[i * stride] * row[j], rounded once."""

    def emit(b: Any, sums: Any, p: Any, step: Any, vectors: Any) -> Any:
        result = []
        for i in range(tile.rows):
            factor = _splat(b, b.load(b.gep(p, [b.mul(step, _I64(i))])))
            for j, vector in enumerate(vectors):
                result.append(_call(b, f"llvm.fma.{_SUFFIX}", _FLOATS, factor, vector, sums[i * tile.vectors + j]))
        return result

    return _lower(tile, (tile, column, types.int64, row), emit)


@_primitive
def atomic_add(_: Any, pointer: Any, amount: Any) -> _Lowering:
    """Returns the value before the addition."""
    return _lower(types.int64, (pointer, types.int64), lambda b, p, n: b.atomic_rmw("add", p, n, "acq_rel"))


@_primitive
def atomic_load(_: Any, pointer: Any) -> _Lowering:
    return _lower(types.int64, (pointer,), lambda b, p: b.load_atomic(p, "acquire", 8, typ=_I64))


@_primitive
def spin_hint(_: Any) -> _Lowering:
    name, *operands = ("llvm.aarch64.hint", _I32(1)) if INSTRUCTION_SET == "NEON" else ("llvm.x86.sse2.pause",)
    return _lower(types.void, (), lambda b: _call(b, name, ir.VoidType(), *operands))


@_primitive
def yield_core(_: Any) -> _Lowering:
    return _lower(types.void, (), lambda b: _call(b, "sched_yield", _I32))


@_primitive
def call_kernel(_: Any, words: Any, task: Any, scratch: Any) -> _Lowering:
    """Call the kernel at words[0] with the words after it. The C ABI lets a kernel declare fewer."""

    def emit(b: Any, p: Any, *leading: Any) -> None:
        address, *rest = (b.load(b.gep(p, [_I64(i)])) for i in range(1 + NUM_KERNEL_ARGUMENTS))
        arguments = [*leading, *rest]
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        b.call(b.inttoptr(address, signature.as_pointer()), arguments)

    return _lower(types.void, (words, types.int64, scratch), emit)


def _overload_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    def emit(b: Any, x: Any, y: Any) -> Any:
        return [getattr(b, instruction)(*x, *y)]

    apply = _primitive(lambda _, x, y: _lower(VECTOR, (VECTOR, VECTOR), emit))
    _numba.overload(function)(lambda x, y: (lambda x, y: apply(splat(x), splat(y))) if VECTOR in (x, y) else None)


def _overload_operators() -> None:
    """Vectors take + - * / with vectors and scalars. Pointers take + and []."""
    for name, instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
        _overload_arithmetic(getattr(operator, name), instruction)
    overload = _numba.overload
    overload(operator.add)(lambda p, i: (lambda p, i: _advance(p, i)) if isinstance(p, PointerType) else None)
    overload(operator.getitem)(lambda p, i: (lambda p, i: _read(p, i)) if isinstance(p, PointerType) else None)
    overload(operator.setitem)(
        lambda p, i, x: (lambda p, i, x: _write(p, i, x)) if isinstance(p, PointerType) else None
    )


_overload_operators()
