"""Runs an ensemble's requests. Each step is a request to its own model, so it is batched with all others to it."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator

import grpc
from opentelemetry.trace import Tracer

from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import ModelStatistics
from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.oneshot.backend import OneShotModel
from trunkline_worker.oneshot.repository.ensemble import Ensemble, Step
from trunkline_worker.service.infer.oneshot import OneShotService
from trunkline_worker.service.infer.tensors import write_outputs
from trunkline_worker.service.repository.steps import Infer, RawTensor, decode, fit_shape, run_step

_INLINE_BYTES = 64 << 10  # A larger response, or one with classes, is encoded on a thread.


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
            durations = statistics.inference_stats  # perf_analyzer finds the version by the count of its queue.
            for each in (durations.queue, durations.compute_input, durations.compute_infer, durations.compute_output):
                each.count += 1
            durations.compute_infer.ns += time.monotonic_ns() - began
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
            each.name: RawTensor(each.datatype, each.shape, data, config.max_batch_size > 0)
            for each, data in zip(request.inputs, request.raw_input_contents, strict=True)
        }
        await self._run_steps(model.backend, call, values)
        outputs = {}
        for declared in config.output:
            tensor = values[declared.name]
            outputs[declared.name] = tensor._replace(shape=fit_shape(tensor, config, declared.dims) or tensor.shape)

        def encode() -> worker_pb2.InferResponse:
            response = write_outputs(request, [decode(outputs)], model, call.max_response_bytes or math.inf)
            return worker_pb2.InferResponse(response=response)

        is_small = sum(len(each.data) for each in outputs.values()) <= _INLINE_BYTES
        is_small = is_small and not any(each.parameters for each in request.outputs)
        return encode() if is_small else await asyncio.to_thread(encode)

    async def _run_steps(self, ensemble: Ensemble, call: worker_pb2.InferRequest, values: dict[str, RawTensor]) -> None:
        """Add each step's outputs to `values`. A step waits only for those that give its inputs."""
        givers: dict[str, asyncio.Task[None]] = {}

        async def run(step: Step) -> None:
            for tensor in givers.keys() & step.inputs.values():
                await givers[tensor]
            found = await run_step(step, self._steps[step.model.config.name], call, values)
            values.update(found if step.outputs else {})

        tasks = []
        for step in ensemble.steps:
            tasks.append(asyncio.create_task(run(step)))
            givers |= dict.fromkeys(step.outputs.values(), tasks[-1])
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
