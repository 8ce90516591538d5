"""Sorts a config's settings: those that are applied, hints that are only noted, and those that are refused.

A hint changes how fast or where a model runs. A setting is refused only if the answer would differ without it.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from google.protobuf.message import Message

from trunkline_protos.kserve.kserve_pb2 import ModelConfig, ModelInstanceGroup, ModelQueuePolicy
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading.repository import ENSEMBLE, PYTHON

logger = logging.getLogger(__name__)

ONNX, TORCH = "onnxruntime", "pytorch"

_THREADS = {ONNX: "intra_op_thread_count", TORCH: "INTRA_OP_THREAD_COUNT"}
_APPLIED_PARAMETERS = {
    ONNX: (_THREADS[ONNX], "inter_op_thread_count", "execution_mode", "enable_mem_arena", "enable_mem_pattern"),
    TORCH: (_THREADS[TORCH],),
}
_NOTED = ("cc_model_filenames", "metric_tags", "model_warmup", "response_cache", "model_metrics")
_NOTED_IN_GROUPS = ("profile", "rate_limiter", "passive", "host_policy")


def apply_hints(config: ModelConfig, backend: str, context: DeviceContext) -> DeviceContext:
    """Return the device and threads for a model, and log the hints that are not applied."""
    if problem := next(_refusals(config, backend), None):
        raise StartupError(f"{config.name}: {problem}")
    groups = config.instance_group
    if groups and all(group.kind == ModelInstanceGroup.KIND_CPU for group in groups):
        context = replace(context, device=torch.device("cpu"))
    if (name := _THREADS.get(backend, "")) and name in config.parameters:
        wanted = int(config.parameters[name].string_value)
        context = replace(context, threads=min(wanted or context.threads, context.threads))
    notes = [*_placement_notes(config, context), *_scheduling_notes(config, backend), *_tuning_notes(config, backend)]
    if notes:
        logger.warning("%s: hints that are not applied: %s", config.name, "; ".join(dict.fromkeys(notes)))
    return context


def tensorrt_options(config: ModelConfig) -> dict[str, str] | None:
    """Return the options for ONNX Runtime's TensorRT provider, or None if the config does not ask for it."""
    options = None
    for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator:
        options = {}
        for key, value in accelerator.parameters.items():
            if key == "precision_mode" and value in ("FP16", "FP32"):
                options["trt_fp16_enable"] = str(value == "FP16")
            elif key == "max_workspace_size_bytes":
                options["trt_max_workspace_size"] = value
            elif key.startswith("trt_"):  # ONNX Runtime's own names, which it checks.
                options[key] = value
            else:
                raise StartupError(f"{config.name}: TensorRT's {key} = {value!r} is not supported")
    return options


def _refusals(config: ModelConfig, backend: str) -> Iterator[str]:
    if config.model_transaction_policy.decoupled and backend != PYTHON:
        yield "model_transaction_policy: only a Python model can be decoupled"
    if config.runtime and not config.runtime.startswith("libtriton_"):
        yield f"runtime {config.runtime!r} is not supported"
    if backend == PYTHON and "EXECUTION_ENV_PATH" in config.parameters:
        yield "EXECUTION_ENV_PATH is not supported; install the model's packages beside Trunkline, and remove it"
    if backend in (ONNX, TORCH):
        if any(each.allow_ragged_batch for each in config.input):
            yield "allow_ragged_batch is supported only for Python models"
        for name in set(_APPLIED_PARAMETERS[backend]).intersection(config.parameters):
            if not re.fullmatch("[0-9]{1,6}", value := config.parameters[name].string_value):
                yield f"the parameter {name} is {value[:40]!r}, not a whole number"


def _placement_notes(config: ModelConfig, context: DeviceContext) -> Iterator[str]:
    """Also removes the accelerators that do not apply."""
    is_on_cpu = context.device.type == "cpu"
    for group in config.instance_group:
        yield from (f"instance_group.{name}" for name in _given(group) if name in _NOTED_IN_GROUPS)
        kind = group.kind or (ModelInstanceGroup.KIND_GPU if group.gpus else ModelInstanceGroup.KIND_AUTO)
        here = ModelInstanceGroup.KIND_CPU if is_on_cpu else ModelInstanceGroup.KIND_GPU
        if kind not in (ModelInstanceGroup.KIND_AUTO, here) or list(group.gpus) not in ([], [0]):
            yield f"instance_group's devices (it runs on {context.device})"
    accelerators = config.optimization.execution_accelerators
    yield from (f"the accelerator {each.name!r}" for each in accelerators.cpu_execution_accelerator)
    for index, each in reversed(list(enumerate(accelerators.gpu_execution_accelerator))):
        if is_on_cpu or each.name != "tensorrt":
            yield f"the accelerator {each.name!r}" + " (it runs on the CPU)" * is_on_cpu
            del accelerators.gpu_execution_accelerator[index]


def _scheduling_notes(config: ModelConfig, backend: str) -> Iterator[str]:
    """Also clears the settings that a router would otherwise act on."""
    batching = config.dynamic_batching
    if batching.priority_queue_policy:
        yield "priority_queue_policy (every level has the default policy)"
    if (policy := batching.default_queue_policy).timeout_action == ModelQueuePolicy.DELAY:
        policy.default_timeout_microseconds, policy.allow_timeout_override = 0, False
        yield "timeout_action DELAY (a late request keeps its place)"
    if config.ensemble_scheduling.max_inflight_requests:
        yield "max_inflight_requests"
    for each in config.input:
        if each.optional and backend not in (PYTHON, ENSEMBLE):
            each.optional = False
            yield f"optional (a request must send {each.name!r})"


def _tuning_notes(config: ModelConfig, backend: str) -> Iterator[str]:
    yield from (name for name in _given(config) if name in _NOTED)
    applied = ("execution_accelerators", "graph") if backend == ONNX else ("execution_accelerators",)
    yield from (f"optimization.{name}" for name in _given(config.optimization) if name not in applied)
    if backend != PYTHON:  # A Python model reads its own parameters.
        unused = set(config.parameters).difference(_APPLIED_PARAMETERS.get(backend, ()))
        yield from (f"the parameter {name!r}" for name in sorted(unused))


def _given(message: Message) -> list[str]:
    return [field.name for field, _ in message.ListFields()]
