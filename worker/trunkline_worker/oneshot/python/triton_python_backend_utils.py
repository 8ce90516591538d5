"""The module that a Python model imports under this name, usually as `pb_utils`. It follows Triton's documented API."""

import enum
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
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

_Json = dict[str, Any]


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
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors, self._parameters = list(output_tensors or ()), dict(parameters or {})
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
    """Lets a model send its one response before `execute` returns, in place of returning it."""

    def __init__(self) -> None:
        self.response: InferenceResponse | None = None

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if response is not None and self.response is not None:
            raise TritonModelException("a request gets exactly one response: decoupled models are not supported")
        self.response = self.response or response

    def is_cancelled(self) -> bool:
        return False


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        *_: object,
        flags: int = 0,
        parameters: Mapping[str, Any] | None = None,
        **__: object,
    ) -> None:
        self._id, self._correlation_id, self._flags = request_id, correlation_id, flags
        self._inputs, self._outputs, self._parameters = list(inputs), list(requested_output_names), parameters or {}
        self._sender = InferenceResponseSender()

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

    def get_response_sender(self) -> InferenceResponseSender:
        return self._sender

    def is_cancelled(self) -> bool:
        """A request that is cancelled while it is queued never gets here. A later cancellation is not passed on."""
        return False

    def exec(self, decoupled: bool = False) -> NoReturn:
        raise TritonModelException("calling another model from a Python model (BLS) is not supported; use an ensemble")

    async_exec = exec


class Logger:
    """Writes to the worker's log. Verbose messages are dropped."""

    LogLevel = enum.Enum("LogLevel", "INFO WARNING ERROR VERBOSE")
    INFO, WARNING, ERROR, VERBOSE = LogLevel

    @staticmethod
    def log(message: object, level: LogLevel = LogLevel.INFO) -> None:
        if level is not Logger.LogLevel.VERBOSE:
            print(f"{level.name} {message}", file=sys.stderr, flush=True)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Logger.LogLevel.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Logger.LogLevel.ERROR)

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Logger.LogLevel.VERBOSE)


class ModelConfig:
    """What `auto_complete_config` gets. It may add to config.pbtxt, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: _Json = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> _Json:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if self._config["max_batch_size"] > max_batch_size:
            raise ValueError(f"config.pbtxt's max_batch_size is greater than {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, policy: _Json) -> None:
        self._config["model_transaction_policy"] = policy

    def add_input(self, tensor: _Json) -> None:
        self._add("input", tensor)

    def add_output(self, tensor: _Json) -> None:
        self._add("output", tensor)

    def _add(self, kind: str, tensor: _Json) -> None:
        if (declared := _find(self._config[kind], tensor["name"])) is None:
            self._config[kind].append(tensor)
        elif (declared["data_type"], declared["dims"]) != (tensor["data_type"], list(tensor["dims"])):
            raise ValueError(f"config.pbtxt has another data_type or other dims for {tensor['name']}")


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((each for each in inference_request.inputs() if each.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)


def get_input_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _find(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _find(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: _Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    """Return the folder of the model's version."""
    return os.path.dirname(sys.argv[0])


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _NUMPY_TYPES[data_type - 1]


def numpy_to_triton_type(data_type: Any) -> int:
    dtype = np.dtype(data_type)
    return len(_NUMPY_TYPES) if dtype.kind in "OSU" else _NUMPY_TYPES.index(dtype) + 1


def _find(tensors: Iterable[_Json], name: str) -> _Json | None:
    return next((each for each in tensors if each["name"] == name), None)
