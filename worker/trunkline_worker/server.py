"""A worker process: it listens first, so that probes answer while the model loads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from prometheus_client import CollectorRegistry

from trunkline_protos.endpoint import Endpoint, ListenConfig
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_worker.loaded import LoadedModel
from trunkline_worker.metrics import WorkerMetrics
from trunkline_worker.service import WorkerService

STUCK_SECONDS = 300.0  # Longer than any honest step, even a large model's on a CPU.
_WATCH_SECONDS = 0.2


class Worker:
    def __init__(self, load: Callable[[], LoadedModel], stuck_seconds: float = STUCK_SECONDS) -> None:
        self.service = WorkerService(load)
        self._stuck_seconds = stuck_seconds
        registry = CollectorRegistry()
        registry.register(WorkerMetrics(self.service))
        name = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"].full_name
        # No size limit: routers bound each request, and a limit here would cut the stream that all of them share.
        self.endpoint = Endpoint(name, registry, max_request_bytes=-1, is_live=self._is_progressing)
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(self.service, self.endpoint.server)

    @contextlib.asynccontextmanager
    async def running(self, listen: ListenConfig) -> AsyncIterator[None]:
        tasks = []
        try:
            await self.endpoint.start(listen)
            self.service.engine.start()
            tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self.service.send_heartbeats())]
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.service.close()
            await self.endpoint.stop()

    async def wait_loaded(self) -> None:
        """Raises what loading raised."""
        engine = self.service.engine
        futures: list[asyncio.Future[object]] = [engine.loaded, engine.ended]  # type: ignore[list-item]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not engine.loaded.done():
            engine.ended.result()

    async def wait_failed(self) -> None:
        """Raises what kills the engine's thread."""
        await asyncio.shield(self.service.engine.ended)

    def _is_progressing(self) -> bool:
        return not self.service.engine.ended.done() and self.service.engine.seconds_in_step < self._stuck_seconds

    async def _watch(self) -> None:
        await asyncio.shield(self.service.engine.loaded)
        while True:
            await self.endpoint.set_ready(self._is_progressing())
            await asyncio.sleep(_WATCH_SECONDS)
