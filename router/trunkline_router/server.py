"""A router process. It holds nothing that it cannot rebuild from its workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from trunkline_protos.endpoint import Endpoint, ListenConfig
from trunkline_protos.v1 import inference_pb2, inference_pb2_grpc
from trunkline_protos.wire import MAX_REQUEST_BYTES
from trunkline_router.api.grpc import InferenceService
from trunkline_router.config import RouterConfig
from trunkline_router.dispatch import Dispatcher
from trunkline_router.metrics import RouterMetrics


class Router:
    def __init__(self, config: RouterConfig) -> None:
        self._changed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        metrics = RouterMetrics(self._read_gauges)
        self.dispatcher = Dispatcher(config, metrics, self._changed.set)
        name = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
        self.endpoint = Endpoint(name, metrics.registry, MAX_REQUEST_BYTES)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(
            InferenceService(self.dispatcher), self.endpoint.server
        )

    @contextlib.asynccontextmanager
    async def running(self, listen: ListenConfig) -> AsyncIterator[None]:
        try:
            await self.endpoint.start(listen)
            self._tasks.append(asyncio.create_task(self._follow_workers()))
            yield
        finally:
            # Links close first, so that each client gets an error that says why.
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.endpoint.stop()

    def add_worker(self, address: str) -> None:
        self._tasks.append(asyncio.create_task(self.dispatcher.pool.watch(address)))

    async def _follow_workers(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self.endpoint.set_ready(bool(self.dispatcher.pool.models))

    def _read_gauges(self) -> Iterator[tuple[str, int, int, int]]:
        for name, links in self.dispatcher.pool.links.items():
            running = sum(link.view.booked_sequences for link in links)
            yield name, len(links), self.dispatcher.queues[name].num_unbound, running
