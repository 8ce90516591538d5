"""A worker's lifecycle: listen, load the models, serve, and drain.

It listens before it loads, so that health probes are answered during a long load.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from opentelemetry.trace import Tracer

from trunkline_protos.load import Work
from trunkline_protos.transport.endpoint import Endpoint, ListenConfig
from trunkline_protos.transport.grpc_calls import require_secret
from trunkline_protos.v1 import adapters_pb2_grpc, repository_pb2_grpc, worker_pb2, worker_pb2_grpc
from trunkline_protos.wire import HEARTBEAT_SECONDS
from trunkline_worker.config import ServiceConfig
from trunkline_worker.service.model_service import ModelService
from trunkline_worker.service.repository.control import RepositoryService
from trunkline_worker.service.service import WorkerService
from trunkline_worker.startup.loaded import Models
from trunkline_worker.telemetry.metrics import WorkerMetrics, WorkerSnapshot

_STUCK_FACTOR = 10  # A step or batch counts as hung after this many times the longest that it should take.
_POLL_SECONDS = 0.05


class StuckError(Exception):
    """An engine step or a one-shot batch has run for so long that it must be hung."""


class Worker:
    """Puts the worker service on a gRPC and HTTP endpoint, and watches it for hangs."""

    def __init__(self, load: Callable[[], Models], config: ServiceConfig, tracer: Tracer | None = None) -> None:
        self.service = WorkerService(load, config, tracer)
        self._stuck_seconds = config.stuck_seconds
        self._watcher: asyncio.Task[None]
        registry = self.service.registry
        registry.register(WorkerMetrics(self._metrics_snapshot, config.vllm_metrics))
        name = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"].full_name
        # Routers limit the size of each request. A limit here would break a stream that many requests share.
        options = [("grpc.max_receive_message_length", -1)]
        self.endpoint = Endpoint([name], registry, options, authenticate=require_secret(config.secret))
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(self.service, self.endpoint.server)
        self._repository = RepositoryService(self.service.one_shots, self.service.ready, lambda: self.service.draining)
        repository_pb2_grpc.add_RepositoryServiceServicer_to_server(self._repository, self.endpoint.server)
        adapters_pb2_grpc.add_AdapterServiceServicer_to_server(self.service.adapters, self.endpoint.server)
        registry.register(self.service.adapters)

    @contextlib.asynccontextmanager
    async def running(self, listen: ListenConfig) -> AsyncIterator[None]:
        """Listen and start loading the models. Leaving the context stops the worker at once."""
        is_listening = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch(is_listening))
        updater = asyncio.create_task(self._repository.keep_updated())
        try:
            await self.endpoint.start(listen)
            is_listening.set()
            yield
        finally:
            # After a deliberate stop, routers must not suspect the running requests of crashing the worker.
            if self._watcher.cancel():
                self.service.drain()
            updater.cancel()
            self.service.close()
            self._repository.close()
            await self.endpoint.stop()

    async def wait_loaded(self) -> None:
        """Wait until the models are loaded. If loading fails, raise its exception."""
        await asyncio.wait((self.service.ready, self._watcher), return_when=asyncio.FIRST_COMPLETED)
        if not self.service.ready.done():
            self._watcher.result()

    async def wait_failed(self) -> None:
        """Wait until the engine dies or hangs, and raise the reason."""
        await asyncio.shield(self._watcher)

    async def drain(self, grace_seconds: float) -> None:
        """Refuse new requests, and wait up to `grace_seconds` for the running ones to finish.

        The routers move any that remain to other workers once the caller leaves `running`.
        """
        self.service.drain()
        await self.endpoint.set_ready(False)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while self._has_requests() and not self._watcher.done():
                    await asyncio.sleep(_POLL_SECONDS)

    def _has_requests(self) -> bool:
        return (
            any(each.num_sequences for each in self.service.model_services) or self.service.one_shots.num_requests > 0
        )

    async def _watch(self, is_listening: asyncio.Event) -> None:
        """Send heartbeats for as long as the models make progress. Raises if an engine dies or a model hangs."""
        await is_listening.wait()
        running = asyncio.create_task(self.service.run())
        try:
            await asyncio.wait((self.service.ready, running), return_when=asyncio.FIRST_COMPLETED)
            # Ages are counted in heartbeats, not by the clock, so that a suspended process does not look hung.
            ages: dict[object, float] = {}
            while not running.done():
                work = list(self._work_in_progress())
                ages = {key: ages.get(key, -HEARTBEAT_SECONDS) + HEARTBEAT_SECONDS for key, _, _ in work}
                for key, limit, what in work:
                    if ages[key] > limit:
                        raise StuckError(f"{what} for {ages[key]:g} s")
                await self.endpoint.set_ready(not self.service.draining)
                for service in self.service.model_services:
                    service.send_heartbeat()
                await asyncio.wait((running,), timeout=HEARTBEAT_SECONDS)
            running.result()
        finally:
            running.cancel()

    def _work_in_progress(self) -> Iterator[tuple[object, float, str]]:
        """Yield a key for each step, batch and wake, the seconds after which it is hung, and the words for that."""
        for service in self.service.model_services:
            if (step := service.engine.current_step) is not None:
                limit = max(self._stuck_seconds, _STUCK_FACTOR * _longest_step_seconds(service))
                yield (id(service.engine), step), limit, "the engine has been in one step"
        for batch in self.service.one_shots.running_batches:
            yield batch, _STUCK_FACTOR * self._stuck_seconds, "a one-shot model has been in one batch"
        if self.service.on_demand and (move := self.service.on_demand.turns.move):
            limit = _STUCK_FACTOR * max(self._stuck_seconds, move.model.wake_seconds)
            yield move, limit, f"{move.model.name} has been {'waking' if move.is_wake else 'going to sleep'}"

    def _metrics_snapshot(self) -> WorkerSnapshot | None:
        service = self.service
        if not service.ready.done():
            return None
        return WorkerSnapshot(
            engines=[snapshot for each in service.model_services if (snapshot := each.metrics_snapshot())],
            one_shot_rows=service.one_shots.metrics(),
            gpu_uuid=service.gpu_uuid,
            num_routers=service.model_services[0].num_routers,
        )


def _longest_step_seconds(service: ModelService) -> float:
    """Predict the time of a step that uses the whole token budget, with the contexts that are loaded now."""
    if (model := service.model) is None:
        return 0.0
    tokens = model.engine.scheduler.config.max_num_batched_tokens
    context_tokens = max(service.load.context_tokens, tokens)
    attention_pairs = tokens * min(context_tokens, model.max_model_len)
    work = Work(steps=1, tokens=tokens, context_tokens=context_tokens, attention_pairs=attention_pairs)
    return service.engine.meter.speeds.seconds(work)
