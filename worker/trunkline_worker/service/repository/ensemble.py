"""Runs an ensemble's requests. Each step is a request to its own model, so it is batched with all others to it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import grpc
from opentelemetry.trace import Tracer

from trunkline_protos import tensors
from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import DataType, ModelConfig, ModelInferRequest, ModelStatistics
from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.oneshot.backend import OneShotModel
from trunkline_worker.oneshot.repository.ensemble import Ensemble, Step
from trunkline_worker.service.oneshot import OneShotService
from trunkline_worker.service.tensors import read_inputs, write_outputs

Infer = Callable[[worker_pb2.InferRequest], Awaitable[worker_pb2.InferResponse]]

_INLINE_BYTES = 64 << 10  # A larger response, or one with classes, is encoded on a thread.


class _Tensor(NamedTuple):
    datatype: str
    shape: Sequence[int]
    data: bytes


class EnsembleService(OneShotService):
    """The versions of one ensemble."""

    def __init__(self, tracer: Tracer | None, find: Callable[[str], Infer]) -> None:
        """`find` is asked for each step's model at the start, so a request never mixes two revisions of one."""
        super().__init__(tracer)
        self._find = find
        self._models: dict[int, OneShotModel] = {}
        self._steps: dict[str, Infer] = {}
        self._statistics: dict[int, ModelStatistics] = {}
        self._held_tokens = 0

    def start(self, models: Iterable[OneShotModel]) -> None:
        for model in models:
            self._models[model.version] = model
            self._statistics[model.version] = ModelStatistics(name=model.config.name, version=str(model.version))
            self._steps |= {
                each.model_name: self._find(each.model_name) for each in model.config.ensemble_scheduling.step
            }

    def describe(self) -> Iterator[worker_pb2.OneShotModel]:
        latest = self._models[max(self._models)]
        revision = " ".join(model.revision for model in self._models.values())
        yield worker_pb2.OneShotModel(
            task=latest.task,
            revision=revision,
            canonical_revision=revision,
            versions={version: model.config for version, model in self._models.items()},
            device=latest.device,
            row_seconds=latest.row_seconds,
        )

    def loads(self) -> dict[str, worker_pb2.OneShotLoad]:
        return {each.name: worker_pb2.OneShotLoad(held_tokens=self._held_tokens) for each in self.statistics()}

    def statistics(self) -> Iterator[ModelStatistics]:
        return iter(self._statistics.values())

    def metrics(self) -> dict[str, list[MetricRow]]:
        return {}  # Its steps have the batchers.

    async def infer(self, call: worker_pb2.InferRequest) -> worker_pb2.InferResponse:
        if (model := self._models.get(int(call.request.model_version))) is None:
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, "model: this worker does not serve that model", "model")
        statistics, began = self._statistics[model.version], time.monotonic_ns()
        outcome = statistics.inference_stats.fail
        self.num_requests += 1
        self._held_tokens += call.charge
        try:
            reply = await self._run(model, call)
            outcome = statistics.inference_stats.success
            statistics.inference_count += call.request.inputs[0].shape[0] if model.config.max_batch_size else 1
            statistics.execution_count += 1
            statistics.last_inference = round(time.time() * 1000)
            return reply
        finally:
            self.num_requests -= 1
            self._held_tokens -= call.charge
            outcome.count += 1
            outcome.ns += time.monotonic_ns() - began

    async def _run(self, model: OneShotModel, call: worker_pb2.InferRequest) -> worker_pb2.InferResponse:
        assert isinstance(model.backend, Ensemble)
        request, config = call.request, model.config
        values = {
            each.name: _Tensor(each.datatype, each.shape, data)
            for each, data in zip(request.inputs, request.raw_input_contents, strict=True)
        }
        for stage in model.backend.stages:
            tasks = [asyncio.create_task(self._run_step(step, call, values)) for step in stage]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        results = ModelInferRequest()  # The form that `read_inputs` decodes.
        for declared in config.output:
            datatype, shape, data = values[declared.name]
            results.inputs.add(name=declared.name, datatype=datatype, shape=_fit(shape, config, declared.dims) or shape)
            results.raw_input_contents.append(data)

        def encode() -> worker_pb2.InferResponse:
            response = write_outputs(request, [read_inputs(results)], model, call.max_response_bytes or math.inf)
            return worker_pb2.InferResponse(response=response)

        is_small = results.ByteSize() <= _INLINE_BYTES and not any(each.parameters for each in request.outputs)
        return encode() if is_small else await asyncio.to_thread(encode)

    async def _run_step(self, step: Step, call: worker_pb2.InferRequest, values: dict[str, _Tensor]) -> None:
        """Run a step on the tensors so far, and add its outputs to them."""
        config = step.model.config
        own = worker_pb2.InferRequest(
            charge=call.charge,
            priority=call.priority,
            timeout_seconds=config.dynamic_batching.default_queue_policy.default_timeout_microseconds / 1e6,
            trace_headers=call.trace_headers,
            tenant=call.tenant,
        )
        request = own.request
        request.model_name, request.model_version, request.id = config.name, str(step.model.version), call.request.id
        request.parameters.MergeFrom(call.request.parameters)
        for name in step.outputs:
            request.outputs.add(name=name)
        try:
            _add_inputs(request, step, values)
            response = (await self._steps[config.name](own)).response
        except TrunklineError as error:
            message = f"in the step {config.name}: {error.message}"
            raise TrunklineError(error.code, message, error.field, error.retry_delay) from None
        for each, data in zip(response.outputs, response.raw_output_contents, strict=True):
            if each.name in step.outputs:
                values[step.outputs[each.name]] = _Tensor(each.datatype, each.shape, data)


def _add_inputs(request: ModelInferRequest, step: Step, values: dict[str, _Tensor]) -> None:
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
            if (shape := _fit(tensor.shape, config, declared.dims)) is None or tensor.datatype != datatype:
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


def _fit(shape: Sequence[int], config: ModelConfig, dims: Sequence[int]) -> list[int] | None:
    """Return the shape as the model declares it, or None if it does not match.

    As in Triton, a batch dimension of 1 is added or dropped between a model that has one and a model that has none.
    """
    pattern = [-1] * (config.max_batch_size > 0) + list(dims)
    other = [1, *shape] if config.max_batch_size else list(shape[1:] if list(shape[:1]) == [1] else shape)
    for each in (list(shape), other):
        if len(each) == len(pattern) and all(want in (-1, size) for want, size in zip(pattern, each, strict=True)):
            return each
    return None
