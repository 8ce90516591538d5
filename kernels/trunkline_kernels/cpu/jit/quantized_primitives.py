"""The LLVM primitives for matrix products with quantized weights.

Activations are packed into records. A record holds one run of one token's inputs, followed by their float32 scale.
For integer weights the inputs are quantized too, so a run's sum is exact: to int8 for a dot product, and
otherwise to int16, of which a core still multiplies twice as many as floats. For weights with zero points, the sum of
the inputs is stored before the scale, so that the zero point is subtracted once per run.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import types

from trunkline_kernels.cpu.jit.codes import (
    FP4_ZERO_POINT,
    code_bits,
    has_zeros,
    is_fp4,
    read,
    run_length,
    sums_in_int16,
    unpack_pairs,
    unpack_quads,
    unpack_scales,
)
from trunkline_kernels.cpu.jit.dots import (
    SHORTS,
    multiply_add_bytes,
    multiply_add_nibbles,
    multiply_add_shorts,
    multiply_shorts,
    optimization_barrier,
)
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.lowering import (
    F32,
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
    round_to_integer,
    vector_at,
)
from trunkline_kernels.cpu.jit.types import VECTOR, PointerType
from trunkline_kernels.quantized import GROUP, ROTATED_GROUP


def _input_type(codes: Any) -> Any:
    return F32 if codes.element == "float8" else I8 if codes.dot else I16


def _input_floats(codes: Any) -> int:
    return GROUP if codes.element == "float8" else run_length(codes) // (4 if codes.dot else 2)


def _has_total(codes: Any) -> bool:
    return has_zeros(codes) or codes.dot is not None


def count_record_floats(codes: PointerType) -> int:
    """What `record_floats` returns in a kernel."""
    return _input_floats(codes) + _has_total(codes) + 1


@primitive
def record_floats(_: Any, codes: Any) -> Lowering:
    """Return the size of one record, in float32 elements."""
    return lower(types.int64, (codes,), lambda b, _: I64(count_record_floats(codes)))


@primitive
def run_bytes(_: Any, codes: Any) -> Lowering:
    """Return the bytes that one run of codes takes in one panel."""
    return lower(types.int64, (codes,), lambda b, _: I64(run_length(codes) * 2 * LANES * code_bits(codes) // 8))


@primitive
def run_inputs(_: Any, codes: Any) -> Lowering:
    return lower(types.int64, (codes,), lambda b, _: I64(run_length(codes)))


@primitive
def scale_bytes(_: Any, codes: Any) -> Lowering:
    return lower(types.int64, (codes,), lambda b, _: I64(1 if is_fp4(codes) else 2))


@primitive
def inputs_per_lane(_: Any, codes: Any) -> Lowering:
    return lower(types.int64, (codes,), lambda b, _: I64(4 if codes.dot else 2))


@primitive
def rotate(_: Any, source: Any, target: Any) -> Lowering:
    """Apply the Hadamard transform to ROTATED_GROUP floats. It is its own inverse."""

    def emit(b: Any, p: Any, q: Any) -> None:
        vectors = [load_floats(b, p, I64(start), "float32") for start in range(0, ROTATED_GROUP, LANES)]
        for distance in (1 << bit for bit in range(ROTATED_GROUP.bit_length() - 1)):
            if distance < LANES:
                partners = [b.shuffle_vector(x, x, INTS([i ^ distance for i in range(LANES)])) for x in vectors]
            else:
                partners = [vectors[i ^ distance // LANES] for i in range(len(vectors))]
            for i, partner in enumerate(partners):
                signs = FLOATS([-1.0 if i * LANES + lane & distance else 1.0 for lane in range(LANES)])
                vectors[i] = call_function(b, f"llvm.fma.{SUFFIX}", FLOATS, vectors[i], signs, partner)
        for i, vector in enumerate(vectors):
            b.store(b.fmul(vector, FLOATS(ROTATED_GROUP**-0.5)), vector_at(b, q, I64(i * LANES), F32), 4)

    return lower(types.void, (source, target), emit)


@primitive
def largest_input(_: Any, codes: Any) -> Lowering:
    """Return the magnitude that a run's largest input is scaled to."""
    return lower(types.float32, (codes,), lambda b, _: F32(127.0 if codes.dot else 32767.0))


@primitive
def store_inputs(_: Any, codes: Any, record: Any, index: Any, vector: Any) -> Lowering:
    """Write a vector of inputs to a record at `index`. None may be above `largest_input`."""

    def emit(b: Any, _: Any, p: Any, i: Any, x: Any) -> None:
        value = x[0] if codes.element == "float8" else round_to_integer(b, x[0], _input_type(codes))
        b.store(value, vector_at(b, b.bitcast(p, value.type.element.as_pointer()), i, value.type.element), 2)

    return lower(types.void, (codes, record, types.int64, VECTOR), emit)


@primitive
def store_total(_: Any, codes: Any, record: Any) -> Lowering:
    """Store minus the sum of a record's inputs, if the weights have zero points. A fixed one is applied here."""
    count, factor = run_length(codes), -1 if has_zeros(codes) else -FP4_ZERO_POINT if is_fp4(codes) else -128
    wide = ir.VectorType(I32, count)

    def total_of(b: Any, inputs: Any) -> Any:
        return b.mul(call_function(b, f"llvm.vector.reduce.add.v{count}i32", I32, inputs), I32(factor))

    def emit(b: Any, _: Any, p: Any) -> None:
        if not _has_total(codes):
            return
        inputs = b.sext(read(b, p, 0, ir.VectorType(_input_type(codes), count)), wide)
        if is_fp4(codes) and sums_in_int16(codes):
            # These sums fit in int16 only without the zero point, so each of a lane's two starts from its own total.
            masks = (wide(each * (count // 4)) for each in ([-1, -1, 0, 0], [0, 0, -1, -1]))
            low, high = (total_of(b, b.and_(inputs, mask)) for mask in masks)
            total = b.or_(b.and_(low, I32(0xFFFF)), b.shl(high, I32(16)))
        else:
            total = total_of(b, inputs)
        b.store(b.bitcast(total, F32), b.gep(p, [I64(_input_floats(codes))]))

    return lower(types.void, (codes, record), emit)


@primitive
def add_run(_: Any, tile: Any, records: Any, codes: Any, zeros: Any, scales: Any, global_scales: Any) -> Lowering:
    """Return tile[i, j] + dot(record i's inputs, column j's weights) * record i's scale * scales[j], for one run."""
    stride = count_record_floats(codes)

    def zero_point_terms(b: Any, inputs: Any, offsets: Any) -> list[Any]:
        rows = [broadcast(b, read(b, inputs, (i + 1) * stride - 2, I32)) for i in range(tile.rows)]
        if not has_zeros(codes):
            return [row for row in rows for _ in (0, 1)]
        columns = [b.zext(read(b, offsets, j * LANES, ir.VectorType(I8, LANES)), INTS) for j in (0, 1)]
        multiply = partial(multiply_shorts, b) if codes.dot else b.mul  # A sum of int8 inputs fits in int16.
        return [multiply(row, column) for row in rows for column in columns]

    def byte_sums(b: Any, inputs: Any, weights: Any, offsets: Any) -> list[Any]:
        step = multiply_add_nibbles if sums_in_int16(codes) else multiply_add_bytes
        sums = [INTS(None)] * (2 * tile.rows) if codes.element == "nibbles" else zero_point_terms(b, inputs, offsets)
        for quad, vectors in enumerate(unpack_quads(b, codes, weights)):
            for i in range(tile.rows):
                factor = broadcast(b, read(b, inputs, i * stride + quad, I32))
                for j, vector in enumerate(vectors):
                    sums[2 * i + j] = optimization_barrier(b, step(b, codes.dot, sums[2 * i + j], vector, factor))
        if codes.element == "nibbles":
            terms = zip(sums, zero_point_terms(b, inputs, offsets), strict=True)
            sums = [b.add(multiply_shorts(b, each, SHORTS(16)), term) for each, term in terms]
        elif sums_in_int16(codes):
            sums = [multiply_shorts(b, each, SHORTS(1)) for each in sums]
        return [b.sitofp(each, FLOATS) for each in sums]

    def integer_sums(b: Any, inputs: Any, weights: Any, offsets: Any) -> list[Any]:
        sums = [INTS(None)] * (2 * tile.rows)
        for pair, vectors in enumerate(unpack_pairs(b, codes, weights)):
            for i in range(tile.rows):
                factor = broadcast(b, read(b, inputs, i * stride + pair, I32))
                for j, vector in enumerate(vectors):
                    sums[2 * i + j] = multiply_add_shorts(b, None, sums[2 * i + j], factor, vector)
        if codes.element == "uint4":
            sums[::2] = [b.shl(each, INTS(4)) for each in sums[::2]]
        if has_zeros(codes):
            sums = [b.add(*each) for each in zip(sums, zero_point_terms(b, inputs, offsets), strict=True)]
        return [b.sitofp(each, FLOATS) for each in sums]

    def float_sums(b: Any, inputs: Any, weights: Any, _: Any) -> list[Any]:
        sums = [FLOATS(None)] * (2 * tile.rows)
        for k in range(GROUP):
            vectors = [load_floats(b, weights, I64((2 * k + j) * LANES), "float8") for j in (0, 1)]
            for i in range(tile.rows):
                factor = broadcast(b, b.load(b.gep(inputs, [I64(i * stride + k)])))
                for j, vector in enumerate(vectors):
                    sums[2 * i + j] = call_function(b, f"llvm.fma.{SUFFIX}", FLOATS, factor, vector, sums[2 * i + j])
        return sums

    def emit(b: Any, totals: Any, inputs: Any, weights: Any, offsets: Any, *scale_pointers: Any) -> list[Any]:
        run_sums = float_sums if codes.element == "float8" else byte_sums if codes.dot else integer_sums
        sums = run_sums(b, inputs, weights, offsets)
        columns = unpack_scales(b, codes, *scale_pointers)
        rows = [broadcast(b, b.load(b.gep(inputs, [I64((i + 1) * stride - 1)]))) for i in range(tile.rows)]
        factors = [b.fmul(row, column) for row in rows for column in columns]
        return [
            call_function(b, f"llvm.fma.{SUFFIX}", FLOATS, *each) for each in zip(sums, factors, totals, strict=True)
        ]

    return lower(tile, (tile, records, codes, zeros, scales, global_scales), emit)
