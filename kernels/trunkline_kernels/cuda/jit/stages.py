"""Primitives for a pipeline of asynchronous copies, in which several stages of shared memory are filled at once."""

from collections.abc import Callable
from typing import Any

from numba.cuda import types

from trunkline_kernels.cuda.jit.emit import _I32, _I64, _primitive, _ptx, _slots

MAX_STAGES = 8


@_primitive
def commit_copies() -> Any:
    """Make one group of this thread's copies since the last call. The group may be empty."""

    def emit(builder: Any) -> None:
        _ptx(builder, "cp.async.commit_group;", [], [])

    return types.void(), emit


@_primitive
def wait_for_groups(num_left: Any) -> Any:
    """Wait for all of this thread's groups but the last `num_left`, which must be a constant once it is inlined."""

    def emit(builder: Any, count: Any) -> None:
        for each in range(MAX_STAGES - 1):
            with builder.if_then(builder.icmp_signed("==", count, _I32(each))):
                _ptx(builder, f"cp.async.wait_group {each};", [], [])

    return types.void(types.int32), emit


@_primitive
def address_of(pointer: Any) -> Any:
    return types.int64(pointer), lambda builder, value: builder.ptrtoint(value, _I64)


@_primitive
def add_product(address: Any, count: Any, size: Any) -> Any:
    """address + count * size, for unsigned words. This becomes one instruction, where `mad.wide` becomes three."""

    def emit(builder: Any, *operands: Any) -> Any:
        text = "{ .reg .b32 lower, upper; mov.b64 {lower, upper}, $1; mad.lo.cc.u32 lower, $2, $3, lower; "
        text += "madc.hi.u32 upper, $2, $3, upper; mov.b64 $0, {lower, upper}; }"
        return _ptx(builder, text, [_I64], operands, pure=True)[0]

    return types.int64(types.int64, types.int32, types.int32), emit


@_primitive
def keep(value: Any) -> Any:
    """Return `value` through a shuffle. The assembler then cannot recompute it in every trip of a loop."""

    def emit(builder: Any, word: Any) -> Any:
        return _ptx(builder, "shfl.sync.bfly.b32 $0, $1, 0, 31, -1;", [_I32], [word])[0]

    return types.int32(types.int32), emit


@_primitive
def store_address(target: Any, address: Any) -> Any:
    def emit(builder: Any, *inputs: Any) -> None:
        _ptx(builder, "st.shared.b64 [$0], $1;", [], inputs)

    return types.void(types.int32, types.int64), emit


@_primitive
def load_address(source: Any) -> Any:
    def emit(builder: Any, at: Any) -> Any:
        return _ptx(builder, "ld.volatile.shared.b64 $0, [$1];", [_I64], [at])[0]

    return types.int64(types.int32), emit


def _shared_load(count: int) -> Callable[..., Any]:
    targets = ", ".join(f"${i}" for i in range(count))
    # Volatile loads keep their order. Otherwise the assembler starts so many early that it runs out of registers.
    text = "ld.volatile.shared" + (f".v{count}.b32 {{{targets}}}, [${count}];" if count > 1 else ".b32 $0, [$1];")

    def emit(builder: Any, address: Any, into: Any) -> None:
        for word, slot in zip(
            _ptx(builder, text, [_I32] * count, [address]), _slots(builder, into, count), strict=True
        ):
            builder.store(word, slot)

    return _primitive(lambda address, into: (types.void(types.int32, into), emit))


# These load from shared memory to the start of an array of `words`.
load_word, load_two_words, load_four_words = map(_shared_load, (1, 2, 4))
