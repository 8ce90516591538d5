"""Instructions that each lane computes alone."""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tests.support.ptx.program import Instruction, PtxError
from tests.support.ptx.warp import TYPES, Action, Warp, reader

_INTEGER = "[us](?:16|32|64)"
_BITS = "b(?:16|32|64)"
_ANY = f"{_INTEGER}|{_BITS}|f32"
_WIDER = {np.dtype(f"{kind}{size}"): np.dtype(f"{kind}{2 * size}") for kind in "uif" for size in (2, 4)}
_FLOAT16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_SMALLEST_NORMAL = np.finfo(np.float32).tiny
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def widen(bits: NDArray, half: str) -> NDArray:
    """16-bit floats, given as bits, to float32."""
    return _FLOAT16_VALUES.take(bits) if half == "f16" else (bits.astype(np.uint32) << 16).view("f4")


def narrow(values: NDArray, half: str) -> NDArray:
    """float32 to the bits of 16-bit floats, to nearest and ties to even."""
    if half == "f16":
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), np.uint32(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _flushed(function: Callable[[NDArray], NDArray]) -> Callable[[NDArray], NDArray]:
    def flush(x: NDArray) -> NDArray:
        return np.where(np.abs(x) < _SMALLEST_NORMAL, x * 0, x)

    return lambda x: flush(function(flush(x)))


def _add_towards_zero(a: NDArray, b: NDArray) -> NDArray:
    exact, nearest = a.astype(np.float64) + b, a + b
    return np.where(np.abs(nearest) > np.abs(exact), np.nextafter(nearest, np.float32(0)), nearest)


def _shift(function: np.ufunc) -> Callable[[NDArray, NDArray], NDArray]:
    return lambda a, count: function(a, np.minimum(count, 8 * a.itemsize).astype(a.dtype))


def _insert_bits(field: NDArray, base: NDArray, position: NDArray, length: NDArray) -> NDArray:
    position, length = ((each & 255).astype(base.dtype) for each in (position, length))
    mask = ((np.ones_like(base) << length) - 1) << position
    return base & ~mask | field << position & mask


def _permute(low: NDArray, high: NDArray, selector: NDArray) -> NDArray:
    """Each nibble picks one of eight bytes, or with its top bit that byte's sign."""
    both, result = low.astype(np.uint64) | high.astype(np.uint64) << 32, np.zeros_like(low)
    for place in range(4):
        nibble = selector >> 4 * place & 15
        byte = (both >> (8 * (nibble & 7)).astype(np.uint64) & 255).astype(np.uint32)
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _wide(a: NDArray) -> NDArray:
    return a.astype(_WIDER[a.dtype])


def _fma_pairs(half: str) -> Callable[..., NDArray]:
    """float64 holds the exact result closely enough to tell which way float32 rounded it, so it is rounded once."""

    def fma(*words: NDArray) -> NDArray:
        a, b, c = (widen(np.ascontiguousarray(each).view(np.uint16), half).astype(np.float64) for each in words)
        nearest = (exact := a * b + c).astype(np.float32)
        odd = (nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))) | (nearest != exact)
        return narrow(odd.view(np.float32), half).astype(np.uint16).view(np.uint32)

    return fma


def _truncate(x: NDArray) -> NDArray:
    return np.nan_to_num(x.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int32)


# The opcode, whose group is its type T; the types of its sources; what it computes.
_OPERATIONS = (
    (rf"mov\.({_ANY}|pred)", "T", lambda a: a),
    (r"cvta\.to\.global\.(u64)", "T", lambda a: a),
    (rf"add\.({_INTEGER}|f32)", "T T", np.add),
    (rf"sub\.({_INTEGER}|f32)", "T T", np.subtract),
    (r"add\.rz\.(f32)", "T T", _add_towards_zero),
    (r"mul(?:\.rn)?\.(f32)", "T T", np.multiply),
    (r"div\.rn\.(f32)", "T T", np.divide),
    (rf"mul\.lo\.({_INTEGER})", "T T", np.multiply),
    (r"mul\.wide\.([us](?:16|32))", "T T", lambda a, b: _wide(a) * _wide(b)),
    (rf"mad\.lo\.({_INTEGER})", "T T T", lambda a, b, c: a * b + c),
    (r"fma\.rn\.(f32)", "T T T", lambda a, b, c: (_wide(a) * b + c).astype(np.float32)),
    (r"mad\.wide\.(u32)", "T T u64", lambda a, b, c: _wide(a) * b + c),
    (r"mul\.hi\.(u32)", "T T", lambda a, b: (_wide(a) * b >> 32).astype(np.uint32)),
    (r"fma\.rn\.(f16)x2", "b32 b32 b32", _fma_pairs("f16")),
    (r"fma\.rn\.(bf16)x2", "b32 b32 b32", _fma_pairs("bf16")),
    (r"div\.(u32)", "T T", np.floor_divide),
    (r"rem\.(u32)", "T T", np.remainder),
    (r"neg\.(s32|s64|f32)", "T", np.negative),
    (r"abs\.(f32)", "T", np.abs),
    (rf"min\.({_INTEGER}|f32)", "T T", np.fmin),
    (rf"max\.({_INTEGER}|f32)", "T T", np.fmax),
    (rf"and\.({_BITS}|pred)", "T T", np.bitwise_and),
    (rf"or\.({_BITS}|pred)", "T T", np.bitwise_or),
    (rf"xor\.({_BITS}|pred)", "T T", np.bitwise_xor),
    (rf"not\.({_BITS}|pred)", "T", np.invert),
    (rf"shl\.({_BITS})", "T u32", _shift(np.left_shift)),
    (rf"shr\.({_INTEGER})", "T u32", _shift(np.right_shift)),
    (r"bfi\.(b32|b64)", "T T u32 u32", _insert_bits),
    (r"prmt\.(b32)", "T T T", _permute),
    (rf"selp\.({_ANY})", "T T pred", lambda a, b, chosen: np.where(chosen, a, b)),
    (r"ex2\.approx\.ftz\.(f32)", "T", _flushed(np.exp2)),
    (r"lg2\.approx\.ftz\.(f32)", "T", _flushed(np.log2)),
    (r"rcp\.approx\.ftz\.(f32)", "T", _flushed(np.reciprocal)),
    (r"rsqrt\.approx\.ftz\.(f32)", "T", _flushed(lambda x: 1 / np.sqrt(x))),
    (rf"cvt\.rn\.f32\.({_INTEGER})", "T", lambda a: a.astype(np.float32)),
    (r"cvt\.rzi\.s32\.(f32)", "T", _truncate),
    (r"cvt\.f32\.(f16)", "b16", lambda a: widen(a, "f16")),
    (r"cvt\.rn\.f16x2\.(f32)", "T T", lambda high, low: narrow(high, "f16") << 16 | narrow(low, "f16")),
    (r"cvt\.rn\.bf16x2\.(f32)", "T T", lambda high, low: narrow(high, "bf16") << 16 | narrow(low, "bf16")),
)


def _find(opcode: str, first_source: str) -> tuple[list[str], Callable[..., NDArray]]:
    for pattern, sources, function in _OPERATIONS:
        if found := re.fullmatch(pattern, opcode):
            return sources.replace("T", found[1]).split(), function
    if found := re.fullmatch(rf"cvt\.({_INTEGER})\.({_INTEGER})", opcode):
        held = "u64" if first_source.startswith("%rd") else found[2]  # A wider register is cut to the source type.
        target, source = TYPES[found[1]], TYPES[found[2]]
        return [held], lambda a: a.astype(source, copy=False).astype(target)
    if found := re.fullmatch(rf"setp\.({'|'.join(_COMPARISONS)})(u?)\.({_ANY})", opcode):
        compare = _COMPARISONS[found[1]]
        return [found[3]] * 2, (lambda a, b: compare(a, b) | np.isnan(a) | np.isnan(b)) if found[2] else compare
    raise PtxError(f"{opcode} is not modelled")


def decode(instruction: Instruction) -> Action:
    if bits := {"mov.b32": 16, "mov.b64": 32}.get(instruction.opcode):
        if isinstance(instruction.operands[0], tuple):
            return _split(bits, *instruction.operands[0], reader(instruction.operands[1], f"b{2 * bits}"))
        if isinstance(instruction.operands[1], tuple):
            return _join(bits, instruction.operands[0], *(reader(name, f"b{bits}") for name in instruction.operands[1]))
    if instruction.opcode in ("mad.lo.cc.u32", "madc.hi.u32"):
        target, *sources = instruction.operands
        return _with_carry(instruction.opcode == "madc.hi.u32", target, [reader(name, "u32") for name in sources])
    target, *sources = instruction.operands or ("",)
    kinds, function = _find(instruction.opcode, str(sources[0]) if sources else "")
    if len(sources) != len(kinds) or not all(
        isinstance(each, str) and "|" not in each for each in instruction.operands
    ):
        raise PtxError(f"the operands of {instruction.text} are not modelled")
    match readers := list(map(reader, sources, kinds)):  # The usual counts are spelled out, for speed.
        case [a]:
            return lambda warp: warp.write(target, function(a(warp)))
        case [a, b]:
            return lambda warp: warp.write(target, function(a(warp), b(warp)))
        case [a, b, c]:
            return lambda warp: warp.write(target, function(a(warp), b(warp), c(warp)))
    return lambda warp: warp.write(target, function(*[read(warp) for read in readers]))


def _with_carry(is_high: bool, target: str, readers: list[Callable[[Warp], NDArray]]) -> Action:
    """The low half of a multiply-add sets the carry, and the high half adds it."""
    carry = reader("carry", "u32")

    def multiply_add(warp: Warp) -> None:
        a, b, c = (_wide(read(warp)) for read in readers)
        total = (a * b >> 32) + c + carry(warp) if is_high else (a * b & 0xFFFFFFFF) + c
        warp.write(target, total.astype(np.uint32))
        if not is_high:
            warp.write("carry", (total >> 32).astype(np.uint32))

    return multiply_add


def _join(bits: int, target: str, low: Callable[[Warp], NDArray], high: Callable[[Warp], NDArray]) -> Action:
    return lambda warp: warp.write(target, low(warp) | _wide(high(warp)) << bits)


def _split(bits: int, low: str, high: str, read: Callable[[Warp], NDArray]) -> Action:
    def split(warp: Warp) -> None:
        word = read(warp)
        warp.write(low, word.astype(TYPES[f"b{bits}"]))
        warp.write(high, (word >> bits).astype(TYPES[f"b{bits}"]))

    return split
