"""The gRPC service that routers call. Each router keeps one `Connect` stream open for each language model."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import grpc
from opentelemetry.trace import Tracer
from prometheus_client import CollectorRegistry, generate_latest

from trunkline_protos import errors
from trunkline_protos.kserve import kserve_pb2
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_protos.wire import MODEL_INDEX_KEY
from trunkline_worker.config import ServiceConfig
from trunkline_worker.service.adapters.service import AdapterService
from trunkline_worker.service.demand.models import OnDemandModels
from trunkline_worker.service.infer.infer_stream import serve_infer_stream
from trunkline_worker.service.model_service import ModelService, WorkerIdentity
from trunkline_worker.service.repository.model_set import ModelSet
from trunkline_worker.service.requests import RouterStream
from trunkline_worker.startup.loaded import LoadedModel, Models

_FILE_CHUNK_BYTES = 1 << 20

_Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService(ModelService, worker_pb2_grpc.WorkerServiceServicer):
    """It serves a worker's only language model itself. Models that are loaded on demand each have a service."""

    def __init__(self, load_models: Callable[[], Models], config: ServiceConfig, tracer: Tracer | None) -> None:
        self.one_shots = ModelSet(tracer)
        self.adapters = AdapterService()
        worker = WorkerIdentity(config=config, tracer=tracer, boot_id=uuid.uuid4().hex, adapters=self.adapters)
        super().__init__(partial(self._load_models, load_models), worker, self.one_shots)
        self.registry = CollectorRegistry()
        self.on_demand: OnDemandModels | None = None
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._models = Models(None)

    @property
    def model_services(self) -> Sequence[ModelService]:
        """In the order of their streams."""
        return self.on_demand.services if self.on_demand else [self]

    @property
    def gpu_uuid(self) -> str:
        """The UUID of the GPU that the loaded models are on, or an empty string if there is none."""
        if self.on_demand:
            return self.on_demand.services[0].gpu_uuid
        return self.model.gpu_uuid if self.model else self.one_shots.gpu_uuid

    async def run(self) -> None:
        """Load the models and set `ready`. It never returns, and raises if loading fails or an engine dies."""
        self.engine.start()
        await self.engine.wait_loaded()
        models = self._models
        self.one_shots.serve(models.one_shots, models.repository)
        if models.on_demand:
            self.on_demand = OnDemandModels(models.on_demand, models.max_loaded, self._worker, self.one_shots)
            await self.on_demand.start()
        self.ready.set_result(None)
        await (self.on_demand.run() if self.on_demand else asyncio.shield(self.engine.ended))

    async def Connect(self, request_iterator: AsyncIterator[worker_pb2.RouterMessage], context: _Context) -> None:  # type: ignore[override]
        service = await self._chosen_service(context)
        if self.draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is draining")
        router = RouterStream(reads_residency=_model_index(context) is not None)
        await service.serve(router, request_iterator, context.write)

    async def FetchTokenizer(
        self, request: worker_pb2.FetchTokenizerRequest, context: _Context
    ) -> AsyncIterator[worker_pb2.FileChunk]:
        for name, data in (await self._chosen_service(context)).tokenizer_files.items():
            for start in range(0, len(data) or 1, _FILE_CHUNK_BYTES):
                yield worker_pb2.FileChunk(name=name, data=data[start : start + _FILE_CHUNK_BYTES])

    async def PutImage(self, request: worker_pb2.PutImageRequest, context: _Context) -> worker_pb2.PutImageResponse:
        (await self._chosen_service(context)).images.put(request.digest, request.data)
        return worker_pb2.PutImageResponse()

    async def Infer(self, request: worker_pb2.InferRequest, context: _Context) -> worker_pb2.InferResponse:
        await asyncio.shield(self.ready)
        if self.draining:
            return worker_pb2.InferResponse(has_no_room=True)
        try:
            return await self.one_shots.infer(request)
        except errors.TrunklineError as error:
            return worker_pb2.InferResponse(error=errors.to_proto(error))

    async def InferStream(self, messages: AsyncIterator[worker_pb2.InferStreamRequest], context: _Context) -> None:  # type: ignore[override]
        await serve_infer_stream(messages, partial(self.Infer, context=context), context.write)

    async def Statistics(
        self, request: kserve_pb2.ModelStatisticsRequest, context: _Context
    ) -> kserve_pb2.ModelStatisticsResponse:
        await asyncio.shield(self.ready)
        return kserve_pb2.ModelStatisticsResponse(model_stats=self.one_shots.statistics())

    async def ReadMetrics(self, request: worker_pb2.ReadMetricsRequest, context: _Context) -> worker_pb2.Metrics:
        await asyncio.shield(self.ready)
        return worker_pb2.Metrics(text=generate_latest(self.registry).decode(), gpu_uuid=self.gpu_uuid)

    def drain(self) -> None:
        super().drain()
        for service in self.on_demand.services if self.on_demand else ():
            service.drain()

    def close(self) -> None:
        super().close()
        for service in self.on_demand.services if self.on_demand else ():
            service.close()
        self.one_shots.stop()
        self.adapters.close()

    async def _chosen_service(self, context: _Context) -> ModelService:
        await asyncio.shield(self.ready)
        services = {str(index): service for index, service in enumerate(self.model_services)}
        if (index := _model_index(context) or "0") not in services:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"{MODEL_INDEX_KEY} must be below {len(services)}")
        return services[index]

    def _load_models(self, load_models: Callable[[], Models]) -> LoadedModel | None:
        """Runs on the engine thread."""
        self._models = load_models()
        return self._models.language


def _model_index(context: _Context) -> str | None:
    """A router of an earlier release sends none."""
    return next((str(value) for key, value in context.invocation_metadata() or () if key == MODEL_INDEX_KEY), None)
