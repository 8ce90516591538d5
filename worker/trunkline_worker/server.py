"""A worker's lifecycle: listen, load the models, serve, and drain.

It listens before it loads, so that health probes are answered during a long load.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from opentelemetry.trace import Tracer

from trunkline_protos.load import Work
from trunkline_protos.transport.endpoint import Endpoint, ListenConfig
from trunkline_protos.transport.grpc_calls import require_secret
from trunkline_protos.v1 import repository_pb2_grpc, worker_pb2, worker_pb2_grpc
from trunkline_protos.wire import HEARTBEAT_SECONDS
from trunkline_worker.config import ServiceConfig
from trunkline_worker.service.repository.control import RepositoryService
from trunkline_worker.service.service import WorkerService
from trunkline_worker.startup.loaded import LoadedModel, Models
from trunkline_worker.telemetry.metrics import EngineSnapshot, WorkerMetrics, WorkerSnapshot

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
        self._repository = RepositoryService(
            self.service.one_shots, self.service.engine.loaded, lambda: self.service.draining
        )
        repository_pb2_grpc.add_RepositoryServiceServicer_to_server(self._repository, self.endpoint.server)

    @contextlib.asynccontextmanager
    async def running(self, listen: ListenConfig) -> AsyncIterator[None]:
        """Listen and start loading the models. Leaving the context stops the worker at once."""
        self._watcher = asyncio.create_task(self._watch())
        updater = asyncio.create_task(self._repository.keep_updated())
        try:
            await self.endpoint.start(listen)
            self.service.engine.start()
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
        await asyncio.wait((self.service.engine.loaded, self._watcher), return_when=asyncio.FIRST_COMPLETED)
        if not self.service.engine.loaded.done():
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
                while (self.service.num_sequences or self.service.one_shots.num_requests) and not self._watcher.done():
                    await asyncio.sleep(_POLL_SECONDS)

    async def _watch(self) -> None:
        """Send heartbeats for as long as the models make progress. Raises if the engine dies or a model hangs."""
        engine = self.service.engine
        await asyncio.wait((engine.loaded, engine.ended), return_when=asyncio.FIRST_COMPLETED)
        # Ages are counted in heartbeats, not by the clock, so that suspending the process does not look like a hang.
        last_step: int | None = None
        step_age = 0.0
        batch_ages: dict[object, float] = {}
        while not engine.ended.done():
            is_same_step = last_step is not None and last_step == engine.current_step
            step_age = step_age + HEARTBEAT_SECONDS if is_same_step else 0.0
            last_step = engine.current_step
            if step_age > max(self._stuck_seconds, _STUCK_FACTOR * self._longest_step_seconds()):
                raise StuckError(f"the engine has been in one step for {step_age:g} s")
            batches = self.service.one_shots.running_batches
            batch_ages = {batch: batch_ages.get(batch, 0.0) + HEARTBEAT_SECONDS for batch in batches}
            if (batch_age := max(batch_ages.values(), default=0.0)) > _STUCK_FACTOR * self._stuck_seconds:
                raise StuckError(f"a one-shot model has been in one batch for {batch_age:g} s")
            await self.endpoint.set_ready(not self.service.draining)
            self.service.send_heartbeat()
            await asyncio.wait((engine.ended,), timeout=HEARTBEAT_SECONDS)
        engine.ended.result()

    def _longest_step_seconds(self) -> float:
        """Predict the time of a step that uses the whole token budget, with the contexts that are loaded now."""
        if (model := self.service.engine.loaded.result()) is None:
            return 0.0
        tokens = model.engine.scheduler.config.max_num_batched_tokens
        context_tokens = max(self.service.load.context_tokens, tokens)
        attention_pairs = tokens * min(context_tokens, model.max_model_len)
        work = Work(steps=1, tokens=tokens, context_tokens=context_tokens, attention_pairs=attention_pairs)
        return self.service.engine.meter.speeds.seconds(work)

    def _metrics_snapshot(self) -> WorkerSnapshot | None:
        service = self.service
        if not service.engine.loaded.done():
            return None
        model = service.engine.loaded.result()
        return WorkerSnapshot(
            engine=None if model is None else self._engine_snapshot(model),
            one_shot_rows=service.one_shots.metrics(),
            gpu_uuid=service.gpu_uuid,
            num_routers=service.num_routers,
        )

    def _engine_snapshot(self, model: LoadedModel) -> EngineSnapshot:
        service, scheduler = self.service, model.engine.scheduler
        return EngineSnapshot(
            model_name=model.name,
            config=scheduler.config,
            num_ranks=model.tensor_parallel_size * scheduler.config.num_stages,
            num_pages=model.kv_cache_tokens // scheduler.cache.page_size,
            kv_cache_tokens=model.kv_cache_tokens,
            kv_cache_bytes=model.kv_cache_bytes,
            state_bytes=model.state_bytes,
            weight_bytes=model.weight_bytes,
            has_kernel_fallback=bool(model.kernel_fallback),
            peaks=model.peaks,
            load=service.load,
            totals=service.totals,
            utilization=service.utilization,
            step_age_seconds=service.engine.step_age,
        )
