"""One model's call to another on the same worker: a step of an ensemble, or a Python model's request."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import grpc

from trunkline_protos import tensors
from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import DataType, ModelConfig, ModelInferRequest
from trunkline_protos.repository import to_parameter, value_of
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.oneshot.backend import OneShotModel, Tensors
from trunkline_worker.oneshot.python.events import ModelCall
from trunkline_worker.oneshot.repository.ensemble import Ensemble, Step
from trunkline_worker.service.infer.tensors import read_inputs, write_outputs

Infer = Callable[[worker_pb2.InferRequest], Awaitable[worker_pb2.InferResponse]]


class RawTensor(NamedTuple):
    datatype: str
    shape: Sequence[int]
    data: bytes
    is_batched: bool | None = None  # Whether the model that it comes from has a batch dimension, if that is known.


def decode(values: dict[str, RawTensor]) -> Tensors:
    message = ModelInferRequest()
    for name, (datatype, shape, data, _) in values.items():
        message.inputs.add(name=name, datatype=datatype, shape=shape)
        message.raw_input_contents.append(data)
    return read_inputs(message)


async def run_model_call(call: ModelCall, model: OneShotModel, infer: Infer, tenant: str) -> Tensors:
    """Answer a Python model's request to another model."""
    if unknown := call.inputs.keys() - {each.name for each in model.config.input}:
        raise TrunklineError(grpc.StatusCode.INVALID_ARGUMENT, f"{call.name} has no input {min(unknown)!r}")
    encoded = write_outputs(ModelInferRequest(), [call.inputs], model)
    values = {
        each.name: RawTensor(each.datatype, each.shape, data)
        for each, data in zip(encoded.outputs, encoded.raw_output_contents, strict=True)
    }
    request = ModelInferRequest(parameters={name: to_parameter(value) for name, value in call.parameters.items()})
    step = Step(model=model, inputs={name: name for name in values}, outputs={name: name for name in call.outputs})
    return decode(
        await run_step(step, infer, worker_pb2.InferRequest(request=request, charge=1, tenant=tenant), values)
    )


async def run_step(
    step: Step, infer: Infer, call: worker_pb2.InferRequest, values: dict[str, RawTensor]
) -> dict[str, RawTensor]:
    """Run a step on the tensors so far, and return its outputs under the ensemble's names."""
    config, parameters = step.model.config, dict(call.request.parameters)
    policy, timeouts = config.dynamic_batching.default_queue_policy, []
    if (given := parameters.pop("timeout", None)) and policy.allow_timeout_override:
        timeouts.append(value_of(given))
    if given and isinstance(step.model.backend, Ensemble):
        parameters["timeout"] = given
    own = worker_pb2.InferRequest(
        charge=call.charge,
        priority=call.priority,
        timeout_seconds=min(filter(None, [policy.default_timeout_microseconds, *timeouts]), default=0) / 1e6,
        truncate=parameters["truncate"].bool_param if "truncate" in parameters else call.truncate,
        trace_headers=call.trace_headers,
        tenant=call.tenant,
    )
    request = own.request
    request.model_name, request.model_version, request.id = config.name, str(step.model.version), call.request.id
    request.MergeFrom(ModelInferRequest(parameters=parameters))
    for name in step.outputs:
        request.outputs.add(name=name)
    try:
        _add_inputs(request, step, values)
        response = (await infer(own)).response
    except TrunklineError as error:
        message = f"in the step {config.name}: {error.message}"
        raise TrunklineError(error.code, message, error.field, error.retry_delay) from None
    return {
        step.outputs.get(each.name, each.name): RawTensor(each.datatype, each.shape, data, config.max_batch_size > 0)
        for each, data in zip(response.outputs, response.raw_output_contents, strict=True)
        if each.name in step.outputs or not step.outputs
    }


def _add_inputs(request: ModelInferRequest, step: Step, values: dict[str, RawTensor]) -> None:
    """Check each input as a router would, so that a bad one cannot fail the batch that it joins."""
    config = step.model.config
    for declared in config.input:
        if (tensor := values.get(step.inputs.get(declared.name, ""))) is None:
            if not declared.optional:
                raise TrunklineError(grpc.StatusCode.INVALID_ARGUMENT, f"its input {declared.name} was not given")
            continue
        shape: Sequence[int] | None = tensor.shape
        if declared.data_type:
            datatype = tensors.datatype_of(DataType.Name(declared.data_type))
            if (shape := fit_shape(tensor, config, declared.dims)) is None or tensor.datatype != datatype:
                expected = [-1] * (config.max_batch_size > 0) + list(declared.dims)
                problem = f"{declared.name} is {tensor.datatype} {list(tensor.shape)}, not {datatype} {expected}"
                raise TrunklineError(grpc.StatusCode.INVALID_ARGUMENT, problem)
        request.inputs.add(name=declared.name, datatype=tensor.datatype, shape=shape)
        request.raw_input_contents.append(tensor.data)
    rows = {each.shape[0] for each in request.inputs} if config.max_batch_size else {1}
    most = math.inf if step.model.takes_text else config.max_batch_size or 1  # Texts are split over batches.
    if len(rows) != 1 or not 1 <= min(rows) <= most:
        problem = f"its inputs' first dimensions are {sorted(rows)}; expected one batch size, from 1 to {most}"
        raise TrunklineError(grpc.StatusCode.INVALID_ARGUMENT, problem)


def fit_shape(tensor: RawTensor, config: ModelConfig, dims: Sequence[int]) -> list[int] | None:
    """Return the shape as the model declares it, or None if it does not match.

    As in Triton, a batch dimension of 1 is added or dropped between a model that has one and a model that has none.
    """
    shape, is_batched = list(tensor.shape), config.max_batch_size > 0
    pattern = [-1] * is_batched + list(dims)
    other = [1, *shape] if is_batched else shape[1:] if shape[:1] == [1] else shape
    for each in [shape] if tensor.is_batched == is_batched else [shape, other]:
        if len(each) == len(pattern) and all(want in (-1, size) for want, size in zip(pattern, each, strict=True)):
            return each
    return None
