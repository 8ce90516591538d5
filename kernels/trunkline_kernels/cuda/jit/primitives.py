"""The PTX instructions that the CUDA kernels are written in.

Shared memory is addressed in bytes and global memory in elements. The type of a pointer to 16-bit floats says whether
they are bf16 or f16, so a primitive that needs the format takes such a pointer as `like`.
"""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import RequireLiteralValue

from trunkline_kernels.cuda.jit.emit import (
    _F32,
    _FRAGMENT,
    _I8,
    _I32,
    _VOID,
    _asynchronous_copy,
    _call,
    _global,
    _matrix_load,
    _pack,
    _pointer_to,
    _primitive,
    _ptx,
    _rounded_once,
    _slots,
    _special_register,
    _unary,
    _unpack,
)

# A kernel's annotations are its native signature. `int` and `float` are 32 bits wide.
Halves = Annotated[Any, "half"]
Floats = Annotated[Any, "float32"]
Bytes = Annotated[Any, "uint8"]
Shorts = Annotated[Any, "uint16"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Constant = Annotated[int, "constant"]  # Fixed at compile time, so that loops over it unroll.
Registers = Any

# Python's own literals would make the arithmetic 64 bits wide.
f32: Callable[[float], float] = np.float32  # type: ignore[assignment]
i32: Callable[[float], int] = np.int32  # type: ignore[assignment]

WARP = 32
VECTOR = 8  # 16-bit floats in one 128-bit access.

# These make a pointer from a 64-bit address, or from a pointer of another type.
as_bytes, as_shorts = _pointer_to(types.uint8, _I8), _pointer_to(types.uint16, ir.IntType(16))
as_ints, as_floats = _pointer_to(types.int32, _I32), _pointer_to(types.float32, _F32)
thread_index, num_threads = _special_register("tid.x"), _special_register("ntid.x")
block_x, block_y, block_z = (_special_register(f"ctaid.{axis}") for axis in "xyz")
exp2, log2, reciprocal, reciprocal_sqrt = map(_unary, ("ex2", "lg2", "rcp", "rsqrt"))
multiply_exactly, divide_exactly = map(_rounded_once, ("mul", "div"))  # Never fused or approximated.
# These start copying 16 or 8 bytes to shared memory. They write zeros instead when `is_real` is false.
copy_async, copy_pair_async = _asynchronous_copy("cg", 16), _asynchronous_copy("ca", 8)
# These load four 8x8 matrices from shared memory. Lanes 8m to 8m + 7 give the addresses of matrix m's rows.
load_matrices, load_matrices_transposed = _matrix_load(""), _matrix_load(".trans")


@_primitive
def registers(count: Any) -> Any:
    """Allocate float32 values that stay in registers, provided that every index is a constant after unrolling."""
    if not isinstance(count, types.IntegerLiteral):
        raise RequireLiteralValue("the count must be a literal")

    def emit(builder: Any, _count: Any) -> Any:
        return builder.gep(cgutils.alloca_once(builder, ir.ArrayType(_F32, count.literal_value)), [_I32(0), _I32(0)])

    return types.CPointer(types.float32)(count), emit


@_primitive
def advance(pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda builder, base, index: builder.gep(base, [index])


@_primitive
def is_given(pointer: Any) -> Any:
    return types.boolean(pointer), cgutils.is_not_null


@_primitive
def divide(numerator: Any, denominator: Any) -> Any:
    """Divide unsigned 32-bit integers. Python's `//` is slower, because it is 64 bits wide and handles signs."""
    return types.int32(types.int32, types.int32), lambda builder, a, b: builder.udiv(a, b)


@_primitive
def float_from_bits(bits: Any) -> Any:
    return types.float32(types.int32), lambda builder, value: builder.bitcast(value, _F32)


@_primitive
def bits_of(value: Any) -> Any:
    return types.int32(types.float32), lambda builder, x: builder.bitcast(x, _I32)


@_primitive
def half_from_bits(bits: Any) -> Any:
    return types.float32(types.uint32), lambda builder, word: _unpack(builder, "f16", word)[0]


@_primitive
def fragment_of(first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Make a tensor core operand from four words that `load_words` loaded."""

    def emit(builder: Any, *words: Any) -> Any:
        return cgutils.pack_array(builder, [builder.bitcast(word, _I32) for word in words])

    return _FRAGMENT(*[types.float32] * 4), emit


@_primitive
def shuffle_xor(value: Any, mask: Any) -> Any:
    """Return the value held by lane `this lane ^ mask`. The whole warp must call it."""

    def emit(builder: Any, *inputs: Any) -> Any:
        return _ptx(builder, "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", [_F32], inputs)[0]

    return types.float32(types.float32, types.int32), emit


@_primitive
def barrier() -> Any:
    def emit(builder: Any) -> None:
        _call(builder, "llvm.nvvm.barrier0", _VOID)

    return types.void(), emit


@_primitive
def shared_memory() -> Any:
    """Return the address of the block's dynamic shared memory."""

    def emit(builder: Any) -> Any:
        if (memory := builder.module.globals.get("shared_memory")) is None:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(_I8, 0), "shared_memory", addrspace=3)
            memory.linkage, memory.align = "external", 16
        return builder.ptrtoint(memory, _I32)

    return types.int32(), emit


@_primitive
def load_shared(address: Any) -> Any:
    return types.float32(types.int32), lambda builder, at: _ptx(builder, "ld.shared.f32 $0, [$1];", [_F32], [at])[0]


@_primitive
def store_shared(address: Any, value: Any) -> Any:
    def emit(builder: Any, *inputs: Any) -> None:
        _ptx(builder, "st.shared.f32 [$0], $1;", [], inputs)

    return types.void(types.int32, types.float32), emit


@_primitive
def wait_for_copies() -> Any:
    """Wait for this thread's asynchronous copies. Other threads see the data only after a barrier."""

    def emit(builder: Any) -> None:
        _ptx(builder, "cp.async.wait_all;", [], [])

    return types.void(), emit


@_primitive
def load_half(like: Any, source: Any, index: Any) -> Any:
    def emit(builder: Any, _like: Any, pointer: Any, at: Any) -> Any:
        return _unpack(builder, like.dtype.name, builder.zext(builder.load(builder.gep(pointer, [at])), _I32))[0]

    return types.float32(like, source, types.int64), emit


@_primitive
def load_vector(source: Any, index: Any, into: Any) -> Any:
    """into[:8] = source[index : index + 8], using 128-bit loads. The source may hold 16-bit or 32-bit floats."""

    def emit(builder: Any, pointer: Any, at: Any, target: Any) -> None:
        address = _global(builder, pointer, at)

        def load(kind: Any, offset: int) -> list[Any]:
            return _ptx(builder, f"ld.global.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];", [kind] * 4, [address])

        if source.dtype == types.float32:
            values = load(_F32, 0) + load(_F32, 16)
        else:
            values = [value for word in load(_I32, 0) for value in _unpack(builder, source.dtype.name, word)]
        for value, slot in zip(values, _slots(builder, target, VECTOR), strict=True):
            builder.store(value, slot)

    return types.void(source, types.int64, into), emit


def _load_words(builder: Any, space: str, address: Any, target: Any) -> None:
    words = _ptx(builder, f"ld.{space}.v4.b32 {{$0, $1, $2, $3}}, [$4];", [_F32] * 4, [address])
    for word, slot in zip(words, _slots(builder, target, 4), strict=True):
        builder.store(word, slot)


@_primitive
def load_words(source: Any, index: Any, into: Any) -> Any:
    """into[:4] = the 128 bits at source[index], unconverted."""
    return types.void(source, types.int64, into), lambda b, p, at, to: _load_words(b, "global", _global(b, p, at), to)


@_primitive
def load_shared_words(address: Any, into: Any) -> Any:
    return types.void(types.int32, into), lambda builder, at, to: _load_words(builder, "shared", at, to)


@_primitive
def store_shared_fragment(address: Any, fragment: Any) -> Any:
    def emit(builder: Any, at: Any, words: Any) -> None:
        _ptx(builder, "st.shared.v4.b32 [$0], {$1, $2, $3, $4};", [], [at, *cgutils.unpack_tuple(builder, words)])

    return types.void(types.int32, _FRAGMENT), emit


@_primitive
def store_words(target: Any, index: Any, low: Any, high: Any) -> Any:
    def emit(builder: Any, pointer: Any, at: Any, *words: Any) -> None:
        _ptx(builder, "st.global.v2.b32 [$0], {$1, $2};", [], [_global(builder, pointer, at), *words])

    return types.void(target, types.int64, types.int32, types.int32), emit


@_primitive
def store_vector(target: Any, index: Any, values: Any) -> Any:
    """target[index : index + 8] = values[:8], rounded, by one 128-bit store."""

    def emit(builder: Any, pointer: Any, at: Any, source: Any) -> None:
        floats = [builder.load(slot) for slot in _slots(builder, source, VECTOR)]
        words = [_pack(builder, target, *floats[i : i + 2]) for i in range(0, VECTOR, 2)]
        _ptx(builder, "st.global.v4.b32 [$0], {$1, $2, $3, $4};", [], [_global(builder, pointer, at), *words])

    return types.void(target, types.int64, values), emit


@_primitive
def store_pair(target: Any, index: Any, low: Any, high: Any) -> Any:
    def emit(builder: Any, pointer: Any, at: Any, *pair: Any) -> None:
        _ptx(builder, "st.global.b32 [$0], $1;", [], [_global(builder, pointer, at), _pack(builder, target, *pair)])

    return types.void(target, types.int64, types.float32, types.float32), emit


@_primitive
def pack_fragment(like: Any, values: Any) -> Any:
    """Round two adjacent 16x8 results of `multiply` into one 16x16 left operand."""

    def emit(builder: Any, _like: Any, source: Any) -> Any:
        floats = [builder.load(slot) for slot in _slots(builder, source, 8)]
        return cgutils.pack_array(builder, [_pack(builder, like, *floats[i : i + 2]) for i in range(0, 8, 2)])

    return _FRAGMENT(like, values), emit


@_primitive
def multiply(like: Any, left: Any, right: Any, sums: Any) -> Any:
    """sums[16, 16] += left[16, 16] @ right[16, 16] on tensor cores, as two products of eight columns.

    A lane's sums[i] is row `lane // 4 + 8 * (i // 2 % 2)` and column `2 * (lane % 4) + i % 2 + 8 * (i // 4)`.
    """

    def emit(builder: Any, _like: Any, a: Any, b: Any, c: Any) -> None:
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{like.dtype.name}.{like.dtype.name}.f32 "
        text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        a_words, b_words = cgutils.unpack_tuple(builder, a), cgutils.unpack_tuple(builder, b)
        for half in range(2):
            slots = _slots(builder, c, 8)[4 * half : 4 * half + 4]
            inputs = [*a_words, *b_words[2 * half : 2 * half + 2], *map(builder.load, slots)]
            for value, slot in zip(_ptx(builder, text, [_F32] * 4, inputs), slots, strict=True):
                builder.store(value, slot)

    return types.void(like, _FRAGMENT, _FRAGMENT, sums), emit
