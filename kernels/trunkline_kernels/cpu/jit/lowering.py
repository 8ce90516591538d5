"""What the primitives are built from: element types, conversions, and the binding of LLVM IR to Numba.

No instruction carries fast-math flags, so LLVM never reorders or fuses a sum.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.datamodel import models

from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.types import PointerType, TileType

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
_ELEMENTS = {"float32": F32, "pairs": F32, "float16": ir.HalfType(), "bfloat16": I16, "int32": I32, "int64": I64}
_ELEMENTS |= {"int16": I16, "int16-pairs": F32, "int8-quads": F32}
_ELEMENTS |= dict.fromkeys(("int8", "rotated", "uint8", "uint4", "nibbles", "float8"), I8)
_ELEMENTS |= dict.fromkeys(("mxfp4", "mxfp4-nibbles", "nvfp4", "nvfp4-nibbles"), I8)
SUFFIX = f"v{LANES}f32"

_numba: Any = extending
Lowering = tuple[Any, Callable[..., Any]]


def _pointer_model(manager: Any, kind: PointerType) -> Any:
    return models.PrimitiveModel(manager, kind, _ELEMENTS[kind.element].as_pointer())


def _tile_model(manager: Any, kind: TileType) -> Any:
    return models.PrimitiveModel(manager, kind, ir.ArrayType(FLOATS, kind.rows * kind.vectors))


_numba.register_model(PointerType)(_pointer_model)
_numba.register_model(TileType)(_tile_model)


def primitive(typer: Callable[..., Lowering]) -> Callable[..., Any]:
    """Turn `typer`, which takes Numba types and returns `lower(...)`, into a function that kernels can call."""
    function: Callable[..., Any] = _numba.intrinsic(prefer_literal=True)(typer)
    return function


def lower(result: Any, parameters: tuple[Any, ...], emit: Callable[..., Any]) -> Lowering:
    """Bind `emit(builder, *arguments)` to a signature. `emit` gets each tile as a row-major list of vectors."""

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


def call_function(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def to_float32(builder: Any, value: Any, element: str) -> Any:
    """Convert a scalar or vector from the storage type `element` to float32. Indices are returned unchanged."""
    if element == "bfloat16":
        bits = builder.zext(value, _like(value, I32))
        return builder.bitcast(builder.shl(bits, bits.type(16)), _like(value, F32))
    if element in ("int8", "rotated", "int16"):
        return builder.sitofp(value, _like(value, F32))
    if element == "float8":  # Shifted into a float16, the bits read as the value / 256, even for subnormals.
        bits = builder.sext(value, _like(value, I16))
        bits = builder.and_(builder.shl(bits, bits.type(7)), bits.type(~0x4000))
        small = builder.fpext(builder.bitcast(bits, _like(value, ir.HalfType())), _like(value, F32))
        return builder.fmul(small, small.type(256.0))
    return builder.fpext(value, _like(value, F32)) if element == "float16" else value


def round_off_bits(builder: Any, bits: Any, count: int) -> Any:
    """Shift `bits` right by `count`, rounding to nearest even."""
    constant = bits.type
    is_odd = builder.and_(builder.lshr(bits, constant(count)), constant(1))
    return builder.lshr(builder.add(bits, builder.add(is_odd, constant((1 << count - 1) - 1))), constant(count))


def round_to_integer(builder: Any, value: Any, kind: Any) -> Any:
    """Round floats to the integer type `kind`, whose range they must fit.

    Adding 1.5 * 2**23 leaves the rounded value in the low bits. Unlike a conversion, that is defined for NaN.
    """
    bits = builder.bitcast(builder.fadd(value, value.type(1.5 * 2**23)), _like(value, I32))
    return builder.trunc(bits, _like(value, kind))


def from_float32(builder: Any, value: Any, element: str) -> Any:
    """Round a float32 scalar to the storage type `element`. Indices are returned unchanged."""
    if element == "bfloat16":
        return builder.trunc(round_off_bits(builder, builder.bitcast(value, I32), 16), I16)
    if element == "int8":
        return round_to_integer(builder, value, I8)
    if element == "float8":  # Scaling by 2**-120 aligns float32's exponent and subnormals with float8's.
        bits = builder.bitcast(builder.fmul(value, F32(2.0**-120)), I32)
        sign = builder.and_(builder.lshr(bits, I32(24)), I32(0x80))
        return builder.trunc(builder.or_(round_off_bits(builder, bits, 20), sign), I8)
    return builder.fptrunc(value, ir.HalfType()) if element == "float16" else value


def vector_at(builder: Any, pointer: Any, offset: Any, element: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(element, LANES).as_pointer())


def load_floats(builder: Any, pointer: Any, offset: Any, element: str) -> Any:
    return to_float32(builder, builder.load(vector_at(builder, pointer, offset, _ELEMENTS[element]), align=1), element)
