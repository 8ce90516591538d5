"""Primitives for kernels whose results stay in float32."""

from typing import Any

from numba.cuda import types

from trunkline_kernels.cuda.jit.emit import _F32, _global, _primitive, _ptx, _slots


@_primitive
def fma(x: Any, y: Any, z: Any) -> Any:
    """x * y + z, rounded once. Left to itself, the compiler may fuse a sum in one copy of a loop and not in another."""

    def emit(builder: Any, *operands: Any) -> Any:
        return _ptx(builder, "fma.rn.f32 $0, $1, $2, $3;", [_F32], operands, pure=True)[0]

    return types.float32(types.float32, types.float32, types.float32), emit


@_primitive
def store_floats(target: Any, index: Any, values: Any) -> Any:
    """target[index : index + 4] = values[:4], by one 128-bit store."""

    def emit(builder: Any, pointer: Any, at: Any, source: Any) -> None:
        words = [builder.load(slot) for slot in _slots(builder, source, 4)]
        _ptx(builder, "st.global.v4.b32 [$0], {$1, $2, $3, $4};", [], [_global(builder, pointer, at), *words])

    return types.void(target, types.int64, values), emit
