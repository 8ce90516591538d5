"""The methods of AdapterService. adapters.proto documents each one."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from trunkline_protos import errors
from trunkline_protos.adapter_directives import Directives, merged, newer
from trunkline_protos.telemetry.metrics import metric_families
from trunkline_protos.v1 import adapters_pb2, adapters_pb2_grpc, worker_pb2
from trunkline_worker.core.engine import StepReport
from trunkline_worker.service.adapters.host_cache import Lease
from trunkline_worker.service.adapters.model import ModelAdapters, Threads
from trunkline_worker.startup.loaded import LoadedModel

_REPORT_SECONDS = 0.05  # Changes that are closer together than this share a message.

_Context = grpc.aio.ServicerContext[Any, Any]


class AdapterService(adapters_pb2_grpc.AdapterServiceServicer, Collector):
    """The adapters of all of a worker's language models, and their metrics."""

    def __init__(self) -> None:
        self.models: dict[str, ModelAdapters] = {}
        self._directives: Directives = {}  # The worker keeps them only so that routers need not.
        self._serial = 0
        self._watchers: set[asyncio.Event] = set()
        self._is_closed = False
        self._threads = Threads(
            lookups=ThreadPoolExecutor(2, "lora-lookup"),
            hashing=ThreadPoolExecutor(1, "lora-hash"),
            loading=ThreadPoolExecutor(1, "lora-load"),  # A load briefly needs several times the adapter's size.
            listing=ThreadPoolExecutor(1, "lora-list"),
        )

    def attach(self, model: LoadedModel) -> None:
        """Serve the adapters of a model that has been loaded, or loaded again. It runs on the model's engine thread."""
        if model.adapter_sources is not None:
            if model.name not in self.models:  # A new dict, because the event loop may be reading the old one.
                self.models = self.models | {
                    model.name: ModelAdapters(model.adapter_sources, self._threads, self._on_change)
                }
            self.models[model.name].read = model.read_adapter

    def detach(self, name: str) -> None:
        """Free the adapters of a model that sleeps. Routers can still find them by name."""
        if name in self.models:
            self.models[name].unload_all()

    def lease(self, model: LoadedModel, submit: worker_pb2.Submit) -> Lease | None:
        return self.models[model.name].lease(submit) if submit.HasField("adapter") else None

    def observe(self, name: str, report: StepReport) -> None:
        if name in self.models:
            self.models[name].observe(report)

    def close(self) -> None:
        self._is_closed = True
        self._on_change()
        for threads in self._threads:
            threads.shutdown(wait=False)

    def collect(self) -> Iterator[Metric]:
        return metric_families({name: each.metrics() for name, each in self.models.items()})

    async def FindAdapter(
        self, request: adapters_pb2.FindAdapterRequest, context: _Context
    ) -> adapters_pb2.FindAdapterResponse:
        known = self._directives.get(request.name)
        try:
            if known is not None and request.HasField("stamp") and known.stamp > request.stamp:
                raise errors.TrunklineError(
                    grpc.StatusCode.NOT_FOUND, "model: it was loaded or unloaded since", "model"
                )
            return await self._model(request.model).find(request)
        except errors.TrunklineError as error:
            await errors.abort(context, error)

    async def ListAdapters(
        self, request: adapters_pb2.ListAdaptersRequest, context: _Context
    ) -> adapters_pb2.ListAdaptersResponse:
        try:
            return await self._model(request.model).list_adapters()
        except errors.TrunklineError as error:
            await errors.abort(context, error)

    async def WatchAdapters(
        self, request: adapters_pb2.WatchAdaptersRequest, context: _Context
    ) -> AsyncIterator[adapters_pb2.AdapterState]:
        self._watchers.add(changed := asyncio.Event())
        sent_serial = 0
        try:
            while not self._is_closed:
                changed.clear()
                state = adapters_pb2.AdapterState(models={name: each.describe() for name, each in self.models.items()})
                if sent_serial != self._serial:
                    state.directives.CopyFrom(self._directives_since(sent_serial))
                    sent_serial = self._serial
                yield state
                await asyncio.sleep(_REPORT_SECONDS)
                await changed.wait()
        finally:
            self._watchers.remove(changed)

    async def DirectAdapters(
        self, request: adapters_pb2.AdapterDirectives, context: _Context
    ) -> adapters_pb2.AdapterDirectives:
        if newer(request.directives, self._directives):
            self._directives = merged(self._directives, request.directives)
            self._serial += 1
            self._on_change()
        return self._directives_since(request.serial)

    def _directives_since(self, serial: int) -> adapters_pb2.AdapterDirectives:
        directives = self._directives if serial != self._serial else {}
        return adapters_pb2.AdapterDirectives(directives=directives, serial=self._serial)

    def _model(self, name: str) -> ModelAdapters:
        if self._is_closed or name not in self.models:
            raise errors.TrunklineError(grpc.StatusCode.UNAVAILABLE, "the worker has no adapters for this model now")
        return self.models[name]

    def _on_change(self) -> None:
        for changed in self._watchers:
            changed.set()
