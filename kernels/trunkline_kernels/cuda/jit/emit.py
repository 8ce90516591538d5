"""What the primitives are built from: Numba intrinsics that emit LLVM IR and inline PTX."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

_I8, _I32, _I64, _F32, _VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.VoidType()
_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f"}
_FRAGMENT = types.UniTuple(types.uint32, 4)


def _ptx(builder: Any, text: str, outputs: Sequence[Any], inputs: Sequence[Any], pure: bool = False) -> list[Any]:
    """Emit inline PTX. Outputs are numbered before inputs. Unless `pure`, it is not moved past accesses or branches."""
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in outputs]
    constraints += [_CONSTRAINTS[str(value.type)] for value in inputs] + ([] if pure else ["~{memory}"])
    result = ir.LiteralStructType(outputs) if len(outputs) > 1 else outputs[0] if outputs else _VOID
    signature = ir.FunctionType(result, [value.type for value in inputs])
    assembly = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=not pure)
    call = builder.call(assembly, inputs, attrs=() if pure else ("convergent",))
    return [builder.extract_value(call, i) for i in range(len(outputs))] if len(outputs) > 1 else [call]


def _primitive(define: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Numba intrinsic from `define`, which maps argument types to a signature and `emit(builder, *values)`."""

    def typed(_context: Any, *arguments: Any) -> Any:
        signature, emit = define(*arguments)
        return signature, lambda _context, builder, _signature, values: emit(builder, *values)

    parameters = [inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    parameters += inspect.signature(define).parameters.values()
    vars(typed)["__signature__"] = inspect.Signature(parameters)
    typed.__name__ = define.__name__
    primitive: Callable[..., Any] = intrinsic(typed)
    return primitive


def _call(builder: Any, name: str, result: Any) -> Any:
    return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, []), name), [])


def _global(builder: Any, pointer: Any, index: Any) -> Any:
    address = builder.ptrtoint(builder.gep(pointer, [index]), _I64)
    return _ptx(builder, "cvta.to.global.u64 $0, $1;", [_I64], [address], pure=True)[0]


def _slots(builder: Any, registers: Any, count: int) -> list[Any]:
    return [builder.gep(registers, [_I32(i)]) for i in range(count)]


def _pack(builder: Any, like: Any, low: Any, high: Any) -> Any:
    return _ptx(builder, f"cvt.rn.{like.dtype.name}x2.f32 $0, $1, $2;", [_I32], [high, low], pure=True)[0]


def _unpack(builder: Any, half: str, word: Any) -> list[Any]:
    if half == "bf16":  # A bfloat16 is the upper half of a float32.
        return [builder.bitcast(bits, _F32) for bits in (builder.shl(word, _I32(16)), builder.and_(word, _I32(-65536)))]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return _ptx(builder, text, [_F32, _F32], [word], pure=True)


def _special_register(name: str) -> Callable[..., Any]:
    return _primitive(lambda: (types.int32(), lambda builder: _call(builder, f"llvm.nvvm.read.ptx.sreg.{name}", _I32)))


def _unary(instruction: str) -> Callable[..., Any]:
    def emit(builder: Any, x: Any) -> Any:
        return _ptx(builder, f"{instruction}.approx.ftz.f32 $0, $1;", [_F32], [x], pure=True)[0]

    return _primitive(lambda x: (types.float32(types.float32), emit))


def _rounded_once(instruction: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        return _ptx(builder, f"{instruction}.rn.f32 $0, $1, $2;", [_F32], operands, pure=True)[0]

    return _primitive(lambda x, y: (types.float32(types.float32, types.float32), emit))


def _asynchronous_copy(level: str, size: int) -> Callable[..., Any]:
    def emit(builder: Any, to: Any, pointer: Any, at: Any, real: Any) -> None:
        inputs = [to, _global(builder, pointer, at), builder.select(real, _I32(size), _I32(0))]
        _ptx(builder, f"cp.async.{level}.shared.global [$0], [$1], {size}, $2;", [], inputs)

    return _primitive(
        lambda address, source, index, is_real: (types.void(types.int32, source, types.int64, types.boolean), emit)
    )


def _matrix_load(modifier: str) -> Callable[..., Any]:
    def emit(builder: Any, address: Any) -> Any:
        text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return cgutils.pack_array(builder, _ptx(builder, text, [_I32] * 4, [address]))

    return _primitive(lambda address: (_FRAGMENT(types.int32), emit))


def _pointer_to(element: Any, native: Any) -> Callable[..., Any]:
    def emit(builder: Any, address: Any) -> Any:
        return (builder.inttoptr if address.type == _I64 else builder.bitcast)(address, native.as_pointer())

    return _primitive(lambda address: (types.CPointer(element)(address), emit))
