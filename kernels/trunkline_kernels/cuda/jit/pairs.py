"""Primitives for 32-bit words that hold two 16-bit floats. `like` is a pointer whose type gives their format."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import RequireLiteralValue

from trunkline_kernels.cuda.jit.emit import _F32, _I32, _I64, _global, _pack, _primitive, _ptx, _slots

_WORD = types.int32


def _registers_of(element: Any, native: Any) -> Callable[..., Any]:
    def define(count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            raise RequireLiteralValue("the count must be a literal")
        array = ir.ArrayType(native, count.literal_value)
        return types.CPointer(element)(count), lambda b, _: b.gep(cgutils.alloca_once(b, array), [_I32(0), _I32(0)])

    return _primitive(define)


# Like `registers`, for words and for 64-bit addresses.
words, addresses = _registers_of(_WORD, _I32), _registers_of(types.int64, _I64)


def _of_three_words(builder: Any, instruction: str, *operands: Any) -> Any:
    return _ptx(builder, f"{instruction} $0, $1, $2, $3;", [_I32], operands, pure=True)[0]


@_primitive
def permute(low: Any, high: Any, selector: Any) -> Any:
    """Byte i of the result is the byte of (low, high) that nibble i of `selector` numbers, from 0 to 7."""
    return _WORD(_WORD, _WORD, _WORD), lambda builder, *operands: _of_three_words(builder, "prmt.b32", *operands)


@_primitive
def fma_pairs(like: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z in each half, rounded once. Subnormal inputs and results are kept."""

    def emit(builder: Any, _like: Any, *operands: Any) -> Any:
        return _of_three_words(builder, f"fma.rn.{like.dtype.name}x2", *operands)

    return _WORD(like, _WORD, _WORD, _WORD), emit


@_primitive
def repeat_half(word: Any, is_high: Any) -> Any:
    """One half of `word`, in both halves. The assembler folds this into the instruction that uses it."""

    def emit(builder: Any, source: Any, high: Any) -> Any:
        text = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; mov.b32 $0, {{{0}, {0}}}; }}"
        both = [_ptx(builder, text.format(half), [_I32], [source], pure=True)[0] for half in ("high", "low")]
        return builder.select(high, *both)

    return _WORD(_WORD, types.boolean), emit


@_primitive
def by_format(like: Any, for_bf16: Any, for_f16: Any) -> Any:
    return _WORD(like, _WORD, _WORD), lambda _builder, _like, bf16, f16: bf16 if like.dtype.name == "bf16" else f16


@_primitive
def multiply_words(like: Any, left: Any, right: Any, sums: Any) -> Any:
    """sums[16, 8] += left[16, 16] @ right[8, 16].T on tensor cores. A lane holds four, two and four registers of them.

    With g = lane // 4: left[0] and left[2] are in row g, and left[1] and left[3] in row g + 8. The first two have the
    same columns as right[0], and the others as right[1], which are in row g. sums[i] is row g + 8 * (i // 2) and column
    2 * (lane % 4) + i % 2.
    """

    def emit(builder: Any, _like: Any, a: Any, b: Any, c: Any) -> None:
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{like.dtype.name}.{like.dtype.name}.f32 "
        text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        slots = _slots(builder, c, 4)
        inputs = [builder.load(slot) for slot in (*_slots(builder, a, 4), *_slots(builder, b, 2), *slots)]
        for value, slot in zip(_ptx(builder, text, [_F32] * 4, inputs), slots, strict=True):
            builder.store(value, slot)

    return types.void(like, left, right, sums), emit


@_primitive
def store_half(target: Any, index: Any, value: Any) -> Any:
    def emit(builder: Any, pointer: Any, at: Any, x: Any) -> None:
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; st.global.b16 [$0], low; }"
        _ptx(builder, text, [], [_global(builder, pointer, at), _pack(builder, target, x, x)])

    return types.void(target, types.int64, types.float32), emit
