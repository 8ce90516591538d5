"""The primitives that only attention needs: pairs of float32, a broadcast, and 8-bit codes widened in 16 bits."""

from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.core.errors import RequireLiteralValue

from trunkline_kernels.cuda.jit.emit import _F32, _FRAGMENT, _I32, _global, _pack, _primitive, _ptx, _slots, _unpack

_SIGN_EXTENSIONS = 0x9180, 0xB3A2  # `prmt` selectors that extend a word's low two bytes, or its high two, to 16 bits.
_NEGATIVE_ZERO = 0x8000  # Adding it changes nothing, and sm_80 can multiply bfloat16 pairs only in an fma.


@_primitive
def load_float_pair(source: Any, index: Any) -> Any:
    def emit(builder: Any, pointer: Any, at: Any) -> Any:
        pair = _ptx(builder, "ld.global.v2.b32 {$0, $1}, [$2];", [_F32] * 2, [_global(builder, pointer, at)])
        return cgutils.pack_array(builder, pair)

    return types.UniTuple(types.float32, 2)(source, types.int64), emit


@_primitive
def store_float_pair(target: Any, index: Any, low: Any, high: Any) -> Any:
    def emit(builder: Any, pointer: Any, at: Any, *pair: Any) -> None:
        _ptx(builder, "st.global.v2.b32 [$0], {$1, $2};", [], [_global(builder, pointer, at), *pair])

    return types.void(target, types.int64, types.float32, types.float32), emit


@_primitive
def from_first_lane(value: Any) -> Any:
    """Return lane 0's value. The assembler then knows that a branch on it keeps the warp together, and spills less."""

    def emit(builder: Any, own: Any) -> Any:
        return _ptx(builder, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [_I32], [own])[0]

    return types.int32(types.int32), emit


def _twice(bits: int) -> Any:
    return _I32(bits << 16 | bits)


def _fma(builder: Any, half: str, *operands: Any) -> Any:
    return _ptx(builder, f"fma.rn.{half}x2 $0, $1, $2, $3;", [_I32], operands, pure=True)[0]


def _exact_values(builder: Any, half: str, is_fp8: bool, codes: Any) -> Any:
    """Convert two sign-extended codes without rounding. In float16 they come out divided by `_unit`."""
    if is_fp8 and half == "f16":
        return builder.and_(builder.shl(codes, _I32(7)), _twice(0xBF80))
    if is_fp8:  # The exponent biases differ by 120, and 0x7B80 is 2**120.
        bits = builder.and_(builder.shl(codes, _I32(4)), _twice(0x87F0))
        return _fma(builder, half, bits, _twice(0x7B80), _twice(_NEGATIVE_ZERO))
    if half == "f16":  # (1024 + 128 + code) / 64 - 18
        biased = builder.xor(builder.and_(codes, _twice(0xFF)), _twice(0x6480))
        return _fma(builder, half, biased, _twice(0x2400), _twice(0xCC80))
    # bfloat16 has room for only seven bits: (128 + the low seven) - (256 if the code is negative, or else 128).
    low = builder.or_(builder.and_(codes, _twice(0x7F)), _twice(0x4300))
    return _fma(builder, half, low, _twice(0x3F80), builder.or_(builder.and_(codes, _twice(0x80)), _twice(0xC300)))


def _unit(half: str, is_fp8: bool) -> float:
    """Scales are multiplied by this, which keeps a small one out of float16's subnormal range."""
    return 1.0 if half == "bf16" else 256.0 if is_fp8 else 64.0


@_primitive
def widen_codes(like: Any, words: Any, scale: Any, is_fp8: Any) -> Any:
    """Return the 16 codes in words[:4] times `scale`, as two fragments.

    The scale is split into two 16-bit parts. Rounded to one, its error would be the same in all of a key's elements,
    and would add up in the key's scores.
    """
    if not isinstance(is_fp8, types.BooleanLiteral):
        raise RequireLiteralValue("the kind of code must be a literal")
    half = like.dtype.name
    kind = half, is_fp8.literal_value

    def emit(builder: Any, _like: Any, source: Any, factor: Any, _is_fp8: Any) -> Any:
        factor = builder.fmul(factor, _F32(_unit(*kind)))
        high = _pack(builder, like, factor, factor)
        rest = builder.fsub(factor, _unpack(builder, half, high)[0])
        low, pairs = _pack(builder, like, rest, rest), []
        for slot in _slots(builder, source, 4):
            word = builder.bitcast(builder.load(slot), _I32)
            for selector in _SIGN_EXTENSIONS:
                (codes,) = _ptx(builder, f"prmt.b32 $0, $1, 0, {selector};", [_I32], [word], pure=True)
                values = _exact_values(builder, *kind, codes)
                pairs.append(
                    _fma(builder, half, values, high, _fma(builder, half, values, low, _twice(_NEGATIVE_ZERO)))
                )
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, pairs[i : i + 4]) for i in (0, 4)])

    return types.UniTuple(_FRAGMENT, 2)(like, words, types.float32, is_fp8), emit
