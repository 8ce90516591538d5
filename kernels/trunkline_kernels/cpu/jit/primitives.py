"""The LLVM primitives of the CPU kernels: pointers, vectors and atomics."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET, LANES
from trunkline_kernels.cpu.jit.lowering import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    SUFFIX,
    Lowering,
    broadcast,
    call_function,
    from_float32,
    load_floats,
    lower,
    primitive,
    to_float32,
    vector_at,
)
from trunkline_kernels.cpu.jit.types import VECTOR, PointerType

NUM_KERNEL_ARGUMENTS = 19

_SCALARS = {"int32": types.int32, "int64": types.int64}
_numba: Any = extending


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


@primitive
def _advance(_: Any, pointer: Any, offset: Any) -> Lowering:
    return lower(pointer, (pointer, types.int64), lambda b, p, i: b.gep(p, [i]))


@primitive
def _read(_: Any, pointer: Any, index: Any) -> Lowering:
    scalar = _SCALARS.get(pointer.element, types.float32)
    return lower(scalar, (pointer, types.int64), lambda b, p, i: to_float32(b, b.load(b.gep(p, [i])), pointer.element))


@primitive
def _write(_: Any, pointer: Any, index: Any, value: Any) -> Lowering:
    parameters = (pointer, types.int64, _SCALARS.get(pointer.element, types.float32))
    return lower(types.void, parameters, lambda b, p, i, x: b.store(from_float32(b, x, pointer.element), b.gep(p, [i])))


@primitive
def is_null(_: Any, pointer: Any) -> Lowering:
    return lower(types.boolean, (pointer,), cgutils.is_null)


@primitive
def null_floats(_: Any) -> Lowering:
    return lower(PointerType("float32"), (), lambda b: F32.as_pointer()(None))


@primitive
def floats_at(_: Any, address: Any) -> Lowering:
    """Turn an address that was read from memory into a pointer."""
    return lower(PointerType("float32"), (types.int64,), lambda b, x: b.inttoptr(x, F32.as_pointer()))


@primitive
def as_longs(_: Any, pointer: Any) -> Lowering:
    return lower(PointerType("int64"), (pointer,), lambda b, p: b.bitcast(p, I64.as_pointer()))


@primitive
def float_from_bits(_: Any, bits: Any) -> Lowering:
    return lower(types.float32, (types.int32,), lambda b, x: b.bitcast(x, F32))


def _prefetch(locality: int) -> Callable[..., Any]:
    def emit(b: Any, p: Any) -> None:
        address = b.bitcast(p, I8.as_pointer())
        call_function(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))

    return primitive(lambda _, pointer: lower(types.void, (pointer,), emit))


prefetch, prefetch_to_l2 = _prefetch(3), _prefetch(2)


@primitive
def splat(_: Any, value: Any) -> Lowering:
    if value == VECTOR:
        return lower(VECTOR, (VECTOR,), lambda b, x: x)
    return lower(VECTOR, (types.float32,), lambda b, x: [broadcast(b, x)])


@primitive
def lane_numbers(_: Any) -> Lowering:
    return lower(VECTOR, (), lambda b: [FLOATS([float(lane) for lane in range(LANES)])])


@primitive
def load(_: Any, pointer: Any) -> Lowering:
    return lower(VECTOR, (pointer,), lambda b, p: [load_floats(b, p, I64(0), pointer.element)])


@primitive
def store(_: Any, pointer: Any, vector: Any) -> Lowering:
    return lower(types.void, (pointer, VECTOR), lambda b, p, x: b.store(x[0], vector_at(b, p, I64(0), F32), 4))


@primitive
def load_masked(_: Any, pointer: Any, count: Any, fill: Any) -> Lowering:
    """Load `count` floats and set the remaining lanes to `fill`. Memory past those floats is not read."""

    def emit(b: Any, p: Any, n: Any, x: Any) -> Any:
        source = vector_at(b, p, I64(0), F32)
        return [
            call_function(
                b, f"llvm.masked.load.{SUFFIX}.p0", FLOATS, source, I32(4), _first_lanes(b, n), broadcast(b, x)
            )
        ]

    return lower(VECTOR, (pointer, types.int64, types.float32), emit)


@primitive
def store_masked(_: Any, pointer: Any, count: Any, vector: Any) -> Lowering:
    def emit(b: Any, p: Any, n: Any, x: Any) -> None:
        target = vector_at(b, p, I64(0), F32)
        call_function(b, f"llvm.masked.store.{SUFFIX}.p0", ir.VoidType(), x[0], target, I32(4), _first_lanes(b, n))

    return lower(types.void, (pointer, types.int64, VECTOR), emit)


@primitive
def fma(_: Any, x: Any, y: Any, z: Any) -> Lowering:
    return lower(VECTOR, (VECTOR,) * 3, lambda b, x, y, z: [call_function(b, f"llvm.fma.{SUFFIX}", FLOATS, *x, *y, *z)])


@primitive
def where_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Lowering:
    """Select `then` in the lanes where x < y, and `otherwise` in the rest, including those with a NaN."""
    return lower(VECTOR, (VECTOR,) * 4, lambda b, x, y, t, o: [b.select(b.fcmp_ordered("<", *x, *y), *t, *o)])


@primitive
def any_above(_: Any, vector: Any, limit: Any) -> Lowering:
    def emit(b: Any, x: Any, y: Any) -> Any:
        lanes = b.bitcast(b.fcmp_ordered(">", *x, broadcast(b, y)), ir.IntType(LANES))
        return b.icmp_unsigned("!=", lanes, lanes.type(0))

    return lower(types.boolean, (VECTOR, types.float32), emit)


@primitive
def low_bits_as_exponent(_: Any, vector: Any) -> Lowering:
    """Return 2**(n - 127) in each lane, where n is the integer in the lane's low bits."""
    return lower(VECTOR, (VECTOR,), lambda b, x: [b.bitcast(b.shl(b.bitcast(x[0], INTS), INTS(23)), FLOATS)])


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def emit(b: Any, vectors: Any) -> Any:
        value, distance = vectors[0], LANES // 2
        while distance:
            value = combine(b, value, b.shuffle_vector(value, value, INTS([i ^ distance for i in range(LANES)])))
            distance //= 2
        return b.extract_element(value, I32(0))

    return primitive(lambda _, vector: lower(types.float32, (VECTOR,), emit))


sum_lanes = _reduction(lambda b, x, y: b.fadd(x, y))
max_lanes = _reduction(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x))


@primitive
def atomic_add(_: Any, pointer: Any, amount: Any) -> Lowering:
    """Add atomically, and return the value from before the addition."""
    return lower(types.int64, (pointer, types.int64), lambda b, p, n: b.atomic_rmw("add", p, n, "acq_rel"))


@primitive
def atomic_load(_: Any, pointer: Any) -> Lowering:
    return lower(types.int64, (pointer,), lambda b, p: b.load_atomic(p, "acquire", 8, typ=I64))


@primitive
def spin_hint(_: Any) -> Lowering:
    name, *operands = ("llvm.aarch64.hint", I32(1)) if INSTRUCTION_SET == "NEON" else ("llvm.x86.sse2.pause",)
    return lower(types.void, (), lambda b: call_function(b, name, ir.VoidType(), *operands))


@primitive
def yield_core(_: Any) -> Lowering:
    return lower(types.void, (), lambda b: call_function(b, "sched_yield", I32))


@primitive
def call_kernel(_: Any, words: Any, task: Any, scratch: Any) -> Lowering:
    """Call the kernel at address words[0] with the following words. The C ABI lets it ignore the extra ones."""

    def emit(b: Any, p: Any, *leading: Any) -> None:
        address, *rest = (b.load(b.gep(p, [I64(i)])) for i in range(1 + NUM_KERNEL_ARGUMENTS))
        arguments = [*leading, *rest]
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        b.call(b.inttoptr(address, signature.as_pointer()), arguments)

    return lower(types.void, (words, types.int64, scratch), emit)


def _overload_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    def emit(b: Any, x: Any, y: Any) -> Any:
        return [getattr(b, instruction)(*x, *y)]

    apply = primitive(lambda _, x, y: lower(VECTOR, (VECTOR, VECTOR), emit))
    _numba.overload(function)(lambda x, y: (lambda x, y: apply(splat(x), splat(y))) if VECTOR in (x, y) else None)


def _overload_operators() -> None:
    """Give vectors + - * / with vectors and scalars, and give pointers + and []."""
    for name, instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
        _overload_arithmetic(getattr(operator, name), instruction)
    overload = _numba.overload
    overload(operator.add)(lambda p, i: (lambda p, i: _advance(p, i)) if isinstance(p, PointerType) else None)
    overload(operator.getitem)(lambda p, i: (lambda p, i: _read(p, i)) if isinstance(p, PointerType) else None)
    overload(operator.setitem)(
        lambda p, i, x: (lambda p, i, x: _write(p, i, x)) if isinstance(p, PointerType) else None
    )


_overload_operators()
