"""Runs ONNX files with ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from trunkline_protos import tensors
from trunkline_protos.errors import invalid
from trunkline_protos.kserve.kserve_pb2 import ModelConfig
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.backend import Tensors, strings
from trunkline_worker.oneshot.backends.tensor import TensorSpec
from trunkline_worker.oneshot.device import DeviceContext

_DATATYPES = {f"tensor({name.lower()})": name for name in tensors.CODES if not name.startswith("FP")}
_DATATYPES |= {"tensor(float16)": "FP16", "tensor(float)": "FP32", "tensor(double)": "FP64", "tensor(string)": "BYTES"}
_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}  # By Triton's numbers.


def choose_providers(context: DeviceContext, tensorrt: Mapping[str, str] | None, available: Sequence[str]) -> list[Any]:
    """Return the execution providers to use. The first must be installed, and the rest are its fallbacks."""
    providers: list[tuple[str, dict[str, str]]] = [(_CPU, {})]
    if context.device.type == "cuda":
        device = {"device_id": str(context.device.index)}
        providers.insert(0, (_CUDA, device | {"arena_extend_strategy": "kSameAsRequested"}))
        if tensorrt is not None:
            providers.insert(0, (_TENSORRT, {**device, **tensorrt}))
    if providers[0][0] not in available:
        raise StartupError(
            f"ONNX Runtime has no {providers[0][0]}; replace onnxruntime with onnxruntime-gpu, or use --device cpu"
        )
    return providers


def session_options(context: DeviceContext, config: ModelConfig) -> Any:
    """Apply a config's graph level and its parameters, which have been checked."""
    given = {name: parameter.string_value for name, parameter in config.parameters.items()}
    options = onnxruntime.SessionOptions()
    level = _GRAPH_LEVELS.get(config.optimization.graph.level, "ORT_ENABLE_ALL")
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = context.threads
    options.inter_op_num_threads = 1
    if given.get("execution_mode") == "1":
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.inter_op_num_threads = min(
            int(given.get("inter_op_thread_count", 0)) or context.threads, context.threads
        )
    options.enable_cpu_mem_arena = given.get("enable_mem_arena") != "0"
    options.enable_mem_pattern = given.get("enable_mem_pattern") != "0"
    options.log_severity_level = 4  # Log only fatal errors. A request's error is sent to its client.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Other models need the cores too.
    return options


class OnnxGraph:
    """Implements `Graph`. Inputs stay NumPy arrays, which ONNX Runtime copies to the device itself."""

    platform = "onnxruntime_onnx"

    def __init__(
        self,
        path: Path,
        context: DeviceContext,
        tensorrt: Mapping[str, str] | None = None,
        config: ModelConfig | None = None,
    ) -> None:
        options = session_options(context, config or ModelConfig())
        providers = choose_providers(context, tensorrt, onnxruntime.get_available_providers())
        try:
            self._session = onnxruntime.InferenceSession(str(path), options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise StartupError(f"{path} cannot be loaded: {error}") from error
        if self._session.get_providers()[0] != providers[0][0]:
            raise StartupError(f"{path}: ONNX Runtime could not start its {providers[0][0]}")
        self.inputs = [_spec(path, each) for each in self._session.get_inputs()]
        self.outputs: list[TensorSpec] | None = [_spec(path, each) for each in self._session.get_outputs()]

    def to_device(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.dtype != object:
            return array
        try:
            return np.array([each.decode() for each in array.flat], object).reshape(array.shape)
        except UnicodeDecodeError:
            raise invalid("inputs", "an ONNX model's BYTES inputs must be valid UTF-8") from None

    def concatenate(self, parts: Sequence[Any]) -> NDArray[Any]:
        return np.concatenate(parts)

    def run(self, inputs: Sequence[Any]) -> Tensors:
        results = self._session.run(None, {spec.name: each for spec, each in zip(self.inputs, inputs, strict=True)})
        return {
            spec.name: strings([text.encode() for text in each.flat]).reshape(each.shape)
            if each.dtype == object
            else each
            for spec, each in zip(self.outputs or (), results, strict=True)
        }


def _spec(path: Path, value: Any) -> TensorSpec:
    if value.type not in _DATATYPES:
        raise StartupError(f"{path}: {value.name} is a {value.type}, which is not supported")
    return TensorSpec(
        value.name, _DATATYPES[value.type], tuple(size if isinstance(size, int) else -1 for size in value.shape)
    )
