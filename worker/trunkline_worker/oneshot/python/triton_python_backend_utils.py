"""The module that a Python model imports under this name, usually as `pb_utils`. It follows Triton's documented API."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline_worker.oneshot.python.config_utils import *  # noqa: F403 (they are part of this module's API)
from trunkline_worker.oneshot.python.worker_link import WorkerLink

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1
# In the order of Triton's type numbers, which start at 1.
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    "TYPE_BOOL": bool,
    **{
        f"TYPE_{kind.upper()}{bits}": getattr(np, f"{kind}{bits}")
        for kind in ("uint", "int")
        for bits in (8, 16, 32, 64)
    },
    **{f"TYPE_FP{bits}": getattr(np, f"float{bits}") for bits in (16, 32, 64)},
    "TYPE_STRING": np.object_,
}
_NUMPY_TYPES = list(TRITON_STRING_TO_NUMPY.values())


class TritonModelException(Exception):  # The name is Triton's.
    def message(self) -> str:
        return str(self)


class TritonError:
    """The error of one request. Each code is the name of its gRPC status."""

    UNKNOWN = "UNKNOWN"
    INTERNAL = "INTERNAL"
    NOT_FOUND = "NOT_FOUND"
    INVALID_ARG = "INVALID_ARGUMENT"
    UNAVAILABLE = "UNAVAILABLE"
    UNSUPPORTED = "UNIMPLEMENTED"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    CANCELLED = "CANCELLED"

    def __init__(self, message: object, code: str = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> str:
        return self._code


class PreferredMemory(NamedTuple):
    """Where a call to another model would like its outputs. They are always on the CPU."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class Tensor:
    """A named array, which is always on the CPU."""

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        if not isinstance(array, np.ndarray | np.generic):
            raise TritonModelException(f"the tensor {name} must be a NumPy array, not {type(array).__name__}")
        self._name, self._array = name, np.asarray(array)

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        if hasattr(source, "__dlpack__") and source.__dlpack_device__()[0] == 1:  # 1 is the CPU.
            return Tensor(name, np.from_dlpack(source))
        import torch  # NumPy takes neither a bare capsule nor a GPU's memory.

        from_dlpack: Any = torch.utils.dlpack.from_dlpack
        return Tensor(name, from_dlpack(source).cpu().numpy())

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        self._tensors, self._parameters = list(output_tensors or ()), _read_parameters(parameters)
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)


class InferenceResponseSender:
    """Sends a decoupled model's responses, from any thread. Any other model may send its one response through it."""

    def __init__(self, stream: int | None) -> None:
        self.response: InferenceResponse | None = None
        self._stream = stream
        self._is_closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self._is_closed or (response is not None and self.response is not None):
            raise TritonModelException("this request has had its last response")
        self._is_closed = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if self._stream is None:
            self.response = self.response or response
        else:
            plain = None if response is None else plain_response(response)
            InferenceRequest.link.respond(self._stream, plain, self._is_closed)

    def is_cancelled(self) -> bool:
        """Only a decoupled model is told. For any other, a request that is cancelled in the queue never gets here."""
        return self._stream in InferenceRequest.link.cancelled


class InferenceRequest:
    """A request to this model, or one that it makes to another model of its worker, which Triton calls BLS."""

    link: ClassVar[WorkerLink]

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        *,
        parameters: Mapping[str, Any] | str | None = None,
        stream: int | None = None,
        **__: object,
    ) -> None:
        self._id, self._correlation_id, self._flags = request_id, correlation_id, flags
        self._inputs, self._outputs = list(inputs), list(requested_output_names)
        self._parameters = _read_parameters(parameters) | ({"timeout": int(timeout)} if timeout else {})
        self._model = model_name, model_version
        self._sender = InferenceResponseSender(stream)

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def trace(self) -> None:
        """Models pass this on to the requests that they make. It is not traced."""

    def get_response_sender(self) -> InferenceResponseSender:
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()

    def exec(self, decoupled: bool = False) -> Any:
        """Return the other model's response. With `decoupled`, return an iterator over that one response."""
        inputs = {str(each.name()): _plain_array(each) for each in self._inputs}
        reply = self.link.call_model(*self._model, inputs, list(map(str, self._outputs)), json.loads(self.parameters()))
        if "error" in reply:
            response = InferenceResponse(error=TritonError(reply["error"][1], reply["error"][0]))
        else:
            response = InferenceResponse(Tensor(name, np.array(array)) for name, array in reply["outputs"].items())
        return iter([response]) if decoupled else response

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(None, self.exec, decoupled)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((each for each in inference_request.inputs() if each.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _NUMPY_TYPES[data_type - 1]


def numpy_to_triton_type(data_type: Any) -> int:
    dtype = np.dtype(data_type)
    return len(_NUMPY_TYPES) if dtype.kind in "OSU" else _NUMPY_TYPES.index(dtype) + 1


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes | NDArray[Any]:
    """As in Triton, an empty tensor gives an empty array."""
    from trunkline_protos import tensors  # It imports gRPC, which most models have no use for.

    strings = list(_plain_array(Tensor("input_tensor", input_tensor)).flat)
    return tensors.pack(tensors.BYTES, strings) if strings else np.empty(0, object)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[Any]:
    from trunkline_protos import tensors

    return np.array(tensors.unpack(tensors.BYTES, bytes(encoded_tensor)), object)


def plain_response(response: object) -> dict[str, Any]:
    """Convert a response to what the worker can read without the model's classes. Triton has no such function."""
    if not isinstance(response, InferenceResponse):
        raise TypeError(f"execute gave a request {type(response).__name__}, not an InferenceResponse")
    if error := response.error():
        return {"error": (str(error.code()), error.message())}
    outputs = {str(each.name()): _plain_array(each) for each in response.output_tensors()}
    return {"outputs": outputs, "parameters": json.loads(response.parameters())}


def _read_parameters(given: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """A model may pass on the JSON text that `parameters()` gave it."""
    return dict(json.loads(given) if given and isinstance(given, str) else given or {})


def _plain_array(tensor: Tensor) -> NDArray[Any]:
    """Convert any kind of string array to one of bytes objects. As in Triton, any other object becomes its text."""
    array = tensor.as_numpy()
    if array.dtype.kind in "OSU":
        values = [bytes(each) if isinstance(each, bytes) else str(each).encode() for each in array.flat]
        return np.array(values, object).reshape(array.shape)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"the output {tensor.name()} is {array.dtype}, which KServe has no datatype for")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
