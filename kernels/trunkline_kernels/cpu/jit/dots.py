"""The dot-product instructions, which multiply several narrow values in each 32-bit lane and add them to its sum.

Each has a native form, and a portable one with the same results apart from subnormals. The type of a kernel's weights
selects the form, so both can run in one process: the portable one tests the tiles on any machine, and checks the other.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import types

from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET, LANES, NATIVE_DOTS
from trunkline_kernels.cpu.jit.lowering import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    SUFFIX,
    Lowering,
    broadcast,
    call_function,
    load_floats,
    lower,
    primitive,
    round_off_bits,
    round_to_integer,
)
from trunkline_kernels.cpu.jit.types import VECTOR, Dot, PointerType

SHORTS = ir.VectorType(I16, 2 * LANES)
_SHORT_PRODUCTS = {"AVX-512": "llvm.x86.avx512.pmaddw.d.512", "AVX2": "llvm.x86.avx2.pmadd.wd"}
_BYTE_PRODUCTS = {"AVX-512": "llvm.x86.avx512.pmaddubs.w.512", "AVX2": "llvm.x86.avx2.pmadd.ub.sw"}
_BITS = 32 * LANES
_PAIR_OF_ONES = 0x3F803F80


class _BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloatType(), 2 * LANES)


def _split_pairs(b: Any, pairs: Any) -> list[Any]:
    bits = b.bitcast(pairs, INTS)
    return [b.bitcast(each, FLOATS) for each in (b.and_(bits, INTS(-1 << 16)), b.shl(bits, INTS(16)))]


def multiply_add(b: Any, dot: Dot | None, sums: Any, x: Any, y: Any) -> Any:
    """Return sums + x * y. With `dot`, each lane holds two bfloat16 values, and the second ones go first."""
    if dot is Dot.NATIVE:
        factors = b.bitcast(y, _PAIRS), b.bitcast(x, _PAIRS)
        return call_function(b, f"llvm.x86.avx512bf16.dpbf16ps.{_BITS}", FLOATS, sums, *factors)
    for factors in zip(_split_pairs(b, x), _split_pairs(b, y), strict=True) if dot else [(x, y)]:
        sums = call_function(b, f"llvm.fma.{SUFFIX}", FLOATS, *factors, sums)
    return sums


def multiply_shorts(b: Any, x: Any, y: Any, dot: Dot | None = None) -> Any:
    """Return x[2i] * y[2i] + x[2i + 1] * y[2i + 1] in lane i, for int16 vectors."""
    x, y = b.bitcast(x, SHORTS), b.bitcast(y, SHORTS)
    if INSTRUCTION_SET in _SHORT_PRODUCTS and dot is not Dot.PORTABLE:
        return call_function(b, _SHORT_PRODUCTS[INSTRUCTION_SET], INTS, x, y)
    products = b.mul(*(b.sext(each, ir.VectorType(I32, 2 * LANES)) for each in (x, y)))
    return b.add(*(b.shuffle_vector(products, products, INTS(list(range(i, 2 * LANES, 2)))) for i in (0, 1)))


def multiply_add_shorts(b: Any, dot: Dot | None, sums: Any, x: Any, y: Any) -> Any:
    """Add the products of each lane's two int16 values to its int32 sum."""
    if "int8" not in NATIVE_DOTS or dot is Dot.PORTABLE:
        return optimization_barrier(b, b.add(sums, multiply_shorts(b, x, y, dot)))
    # VNNI does both in one instruction. On Intel cores LLVM would split it again, and halve the rate.
    binding.initialize_native_asmparser()
    text, register = ("vpdpwssd", "v") if INSTRUCTION_SET == "AVX-512" else ("{vex} vpdpwssd", "x")
    constraints = f"={register},0,{register},{register}"
    instruction = ir.InlineAsm(ir.FunctionType(INTS, [INTS] * 3), f"{text} $3, $2, $0", constraints, side_effect=True)
    return b.call(instruction, [sums, b.bitcast(x, INTS), b.bitcast(y, INTS)])


def accumulate(b: Any, source: PointerType | None, sums: Any, x: Any, y: Any) -> Any:
    """Return sums + x * y for values of the type at `source`. For integers, the sums hold the bits of an int32."""
    if source and source.dot and source.element == "int8-quads":
        sums, x, y = (b.bitcast(each, INTS) for each in (sums, x, y))
        return b.bitcast(optimization_barrier(b, multiply_add_bytes(b, source.dot, sums, y, x)), FLOATS)
    if source and source.element == "int16-pairs":
        return b.bitcast(multiply_add_shorts(b, source.dot, b.bitcast(sums, INTS), x, y), FLOATS)
    return multiply_add(b, source.dot if source else None, sums, x, y)


def multiply_add_bytes(b: Any, dot: Dot, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add the products of each lane's four bytes to its int32 sum."""
    if dot is Dot.NATIVE:
        return call_function(b, f"llvm.x86.avx512.vpdpbusd.{_BITS}", INTS, sums, unsigned, signed)
    return b.add(sums, b.add(*(multiply_shorts(b, *each) for each in _split_bytes(b, unsigned, signed))))


def multiply_add_nibbles(b: Any, dot: Dot, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add the products of each two bytes to an int16 sum, which wraps. It holds eight steps of `unsigned` below 16."""
    if dot is Dot.NATIVE:
        factors = (b.bitcast(each, ir.VectorType(I8, 4 * LANES)) for each in (unsigned, signed))
        products = call_function(b, _BYTE_PRODUCTS[INSTRUCTION_SET or ""], SHORTS, *factors)
    else:
        products = b.add(*(b.mul(*each) for each in _split_bytes(b, unsigned, signed)))
    return b.bitcast(b.add(b.bitcast(sums, SHORTS), products), INTS)


def _split_bytes(b: Any, unsigned: Any, signed: Any) -> list[tuple[Any, Any]]:
    """Widen the even bytes of both vectors to int16, and then the odd ones."""
    unsigned, signed, eight = b.bitcast(unsigned, SHORTS), b.bitcast(signed, SHORTS), SHORTS(8)
    evens = b.and_(unsigned, SHORTS(0xFF)), b.ashr(b.shl(signed, eight), eight)
    return [evens, (b.lshr(unsigned, eight), b.ashr(signed, eight))]


def optimization_barrier(b: Any, vector: Any) -> Any:
    """Hide a value from LLVM, which would otherwise reorder integer sums and spill registers."""
    register = "w" if INSTRUCTION_SET == "NEON" else "v"
    return b.call(ir.InlineAsm(ir.FunctionType(INTS, [INTS]), "", f"={register},0", side_effect=True), [vector])


@primitive
def multiply_each(_: Any, weights: Any, tile: Any, x: Any, y: Any) -> Lowering:
    """Add x * y to every vector of a tile, reading their bits as the instruction for such `weights` does."""

    def emit(b: Any, _: Any, vectors: Any, first: Any, second: Any) -> Any:
        if weights.element in ("float32", "pairs"):
            return [multiply_add(b, weights.dot, each, *first, *second) for each in vectors]
        left, right, results = b.bitcast(*first, INTS), b.bitcast(*second, INTS), []
        steps = {"int16-pairs": multiply_add_shorts, "int8": multiply_add_bytes, "nibbles": multiply_add_nibbles}
        step = steps[weights.element]
        if weights.element == "nibbles":
            left = b.and_(left, INTS(0x0F0F0F0F))
        for sums in (b.bitcast(each, INTS) for each in vectors):
            left = optimization_barrier(b, left)  # Or the product would be computed once.
            results.append(step(b, weights.dot, sums, left, right))
        return [b.bitcast(optimization_barrier(b, each), FLOATS) for each in results]

    return lower(tile, (weights, tile, VECTOR, VECTOR), emit)


@primitive
def add_scaled_sums(_: Any, tile: Any, sums: Any, column: Any, stride: Any, row: Any) -> Lowering:
    """Return tile[i, j] + sums[i, j] * column[i * stride] * row[j], where `sums` is int32. `row` may be None."""

    def emit(b: Any, totals: Any, integers: Any, p: Any, step: Any, q: Any) -> Any:
        factors = [broadcast(b, b.load(b.gep(p, [b.mul(step, I64(i))]))) for i in range(tile.rows)]
        vectors = [row != types.none and load_floats(b, q, I64(j * LANES), row.element) for j in range(tile.vectors)]
        scales = (b.fmul(factor, vector) if vector else factor for factor in factors for vector in vectors)
        return [
            multiply_add(b, None, total, b.sitofp(b.bitcast(each, INTS), FLOATS), scale)
            for total, each, scale in zip(totals, integers, scales, strict=True)
        ]

    return lower(tile, (tile, sums, column, types.int64, row), emit)


@primitive
def values_per_element(_: Any, pointer: Any) -> Lowering:
    """Return 2 for a pointer to pairs, and otherwise 1. It is a constant, so a branch on it costs nothing."""
    return lower(types.int64, (pointer,), lambda b, _: I64(2 if pointer.element.endswith("pairs") else 1))


@primitive
def round_to_pairs(_: Any, like: Any, first: Any, second: Any) -> Lowering:
    """Round two vectors to the 16-bit type at `like`, and pack them in order into one. int16 does not saturate."""

    def portable(b: Any, vector: Any) -> Any:
        if like.element == "int16-pairs":
            return round_to_integer(b, vector, I16)
        rounded = round_off_bits(b, b.bitcast(vector, INTS), 16)
        is_nan = b.fcmp_unordered("uno", vector, vector)  # Rounding could carry a NaN's bits over into a zero.
        return b.trunc(b.select(is_nan, INTS(0x7FC0), rounded), ir.VectorType(I16, LANES))

    def emit(b: Any, _: Any, x: Any, y: Any) -> Any:
        if like.element == "pairs" and like.dot is Dot.NATIVE:
            both = call_function(b, f"llvm.x86.avx512bf16.cvtne2ps2bf16.{_BITS}", _PAIRS, *y, *x)
        else:
            order = ir.VectorType(I32, 2 * LANES)(list(range(2 * LANES)))
            both = b.shuffle_vector(portable(b, *x), portable(b, *y), order)
        return [b.bitcast(both, FLOATS)]

    return lower(VECTOR, (like, VECTOR, VECTOR), emit)


@primitive
def store_in_pairs(_: Any, pointer: Any, place: Any, pairs: Any) -> Lowering:
    """Write the first LANES values of `pairs`, one to each pair at `pointer`, as its first (0) or second (1) value.

    The other value of each pair is not touched, because another thread may be writing it.
    """

    def emit(b: Any, p: Any, which: Any, x: Any) -> None:
        values, order = b.bitcast(*x, SHORTS), ir.VectorType(I32, 2 * LANES)([i // 2 for i in range(2 * LANES)])
        firsts, seconds = (ir.VectorType(ir.IntType(1), 2 * LANES)([i, 1 - i] * LANES) for i in (1, 0))
        lanes = b.select(b.icmp_signed("==", which, I64(0)), firsts, seconds)
        arguments = b.shuffle_vector(values, values, order), b.bitcast(p, SHORTS.as_pointer()), I32(2), lanes
        call_function(b, f"llvm.masked.store.v{2 * LANES}i16.p0", ir.VoidType(), *arguments)

    return lower(types.void, (pointer, types.int64, VECTOR), emit)


@primitive
def add_pairs(_: Any, like: Any, sums: Any, pairs: Any) -> Lowering:
    """Add both values in each lane of `pairs` to that lane's sum."""

    def emit(b: Any, _: Any, total: Any, x: Any) -> Any:
        return [multiply_add(b, like.dot, total[0], b.bitcast(INTS(_PAIR_OF_ONES), FLOATS), x[0])]

    return lower(VECTOR, (like, VECTOR, VECTOR), emit)


@primitive
def drop_seconds(_: Any, pairs: Any) -> Lowering:
    """Zero the second value of every pair in a vector."""
    return lower(pairs, (pairs,), lambda b, x: [b.bitcast(b.and_(b.bitcast(*x, INTS), INTS(0xFFFF)), FLOATS)])
