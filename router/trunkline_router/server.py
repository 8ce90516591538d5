"""The router process. It keeps no state that it cannot rebuild from its workers."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc
from opentelemetry.trace import Tracer
from prometheus_client import CollectorRegistry

from trunkline_protos.errors import TrunklineError
from trunkline_protos.heap import never_keep_large_blocks
from trunkline_protos.transport.endpoint import Endpoint, ListenConfig
from trunkline_protos.wire import REQUEST_ID_KEY
from trunkline_router.api.about.ports import ports_header
from trunkline_router.api.about.routes import AboutRoutes
from trunkline_router.api.anthropic.routes import ID_HEADER, AnthropicRoutes
from trunkline_router.api.auth import Authenticator
from trunkline_router.api.cors import Cors
from trunkline_router.api.grpc.methods import add_service, find_tenant
from trunkline_router.api.grpc.service import SERVICE, InferenceService
from trunkline_router.api.http import HttpServer
from trunkline_router.api.kserve import service as kserve
from trunkline_router.api.kserve.routes import KServeRoutes
from trunkline_router.api.openai import errors as openai_errors
from trunkline_router.api.openai.adapters import AdapterRoutes
from trunkline_router.api.openai.embeddings import EmbeddingRoutes
from trunkline_router.api.openai.responses.routes import ResponsesRoutes
from trunkline_router.api.openai.routes import OpenAIRoutes
from trunkline_router.api.worker_metrics import WorkerMetricsRoutes
from trunkline_router.config import RouterConfig
from trunkline_router.dispatch import Dispatcher
from trunkline_router.telemetry.images import ImageMetrics
from trunkline_router.telemetry.metrics import RouterMetrics
from trunkline_router.text.tokenizer import TokenizerError
from trunkline_router.workers.models import ServedLanguageModel
from trunkline_router.workers.names import NameConflictError

_GRPC_WINDOW_BYTES = 1 << 20


def tune_memory() -> None:
    """Set up the allocator and the garbage collector of a process that will run a router."""
    never_keep_large_blocks()
    gc.freeze()  # Parsing large JSON sets off full collections, which need not walk the imported modules.
    # Each step makes a dozen short-lived objects for each stream, and by default 700 start a collection. The lower
    # thresholds of the older generations keep full collections about as frequent as before.
    gc.set_threshold(20_000, 1, 1)


@dataclass(frozen=True, kw_only=True)
class RouterStatus:
    is_listening: bool = False
    num_workers: int = 0
    models: list[str] = field(default_factory=list)
    has_chat_template: dict[str, bool] = field(default_factory=dict)  # For each language model.
    problem: str = ""  # Why a worker cannot be used, if trying again will not help.


class Router:
    """Wires the fronts, the dispatcher and the metrics to a gRPC port and an HTTP port."""

    def __init__(self, config: RouterConfig, tracer: Tracer | None = None, *, shares_ports: bool = False) -> None:
        """With `shares_ports`, it is one of several processes that listen on a `SharedPorts`."""
        self._are_siblings_ready = True
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self.dispatcher = Dispatcher(config, tracer, self._changed.set)
        self.metrics = metrics = CollectorRegistry()
        metrics.register(RouterMetrics(self.dispatcher.registry, self.dispatcher.totals))
        metrics.register(ImageMetrics(self.dispatcher.images.held_bytes))
        if self.dispatcher.vllm_metrics is not None:
            metrics.register(self.dispatcher.vllm_metrics)
        options = (
            ("grpc.so_reuseport", int(shares_ports)),
            ("grpc.max_receive_message_length", config.max_message_bytes),
            # This makes clients reconnect, which spreads them over new routers. Calls in flight are not cut.
            ("grpc.max_connection_age_ms", round(config.max_connection_age_seconds * 1000)),
            # A fixed flow-control window bounds what a call can send before it is read. gRPC's own grows from 4 MiB.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _GRPC_WINDOW_BYTES),
        )
        services = SERVICE.full_name, kserve.SERVICE.full_name
        authenticator = Authenticator(config.accounts, self.dispatcher.record_unidentified)
        public_methods = {f"/{kserve.SERVICE.full_name}/{name}" for name in kserve.PUBLIC_METHODS}
        self.endpoint = Endpoint(
            services, metrics, options, config.limits, partial(find_tenant, authenticator, public_methods)
        )
        self._add_fronts(authenticator)

    def _add_fronts(self, authenticator: Authenticator) -> None:
        """Register every API that clients can call, on the gRPC port and on the HTTP port."""
        dispatcher, server = self.dispatcher, self.endpoint.server
        kserve_service = kserve.KServeService(dispatcher, self.endpoint.guard)
        inference_service = InferenceService(dispatcher, self.endpoint.guard)
        trailers = {"ListModels": partial(ports_header, self.endpoint)}
        add_service(server, SERVICE, inference_service, authenticator, dispatcher.threads, trailers=trailers)
        add_service(server, kserve.SERVICE, kserve_service, authenticator, dispatcher.threads, kserve.PUBLIC_METHODS)

        # Errors on the router's own routes and on unknown paths use OpenAI's format, which most clients can read.
        self._http = HttpServer(self.endpoint, dispatcher, authenticator, openai_errors.render_error)
        OpenAIRoutes(dispatcher, self._http)
        ResponsesRoutes(dispatcher, self._http)
        AdapterRoutes(dispatcher, self._http)
        EmbeddingRoutes(dispatcher, self._http)
        AnthropicRoutes(dispatcher, self._http)
        WorkerMetricsRoutes(dispatcher.registry, self._http, openai_errors.render_error)
        KServeRoutes(kserve_service, self._http)
        AboutRoutes(self._http, self.endpoint, openai_errors.render_error)
        Cors(self.endpoint.app, dispatcher.config.cors, (REQUEST_ID_KEY, ID_HEADER, "retry-after", "retry-after-ms"))

    @property
    def status(self) -> RouterStatus:
        registry = self.dispatcher.registry
        lasting = (each for each in registry.problems.values() if isinstance(each, TokenizerError | NameConflictError))
        return RouterStatus(
            is_listening=bool(self.endpoint.http_address),
            num_workers=len(registry.connections),
            models=sorted(registry.models),
            has_chat_template={
                name: bool(model.tokenizer.template)
                for name, model in registry.models.items()
                if isinstance(model, ServedLanguageModel)
            },
            problem=str(next(lasting, "")),
        )

    @contextlib.asynccontextmanager
    async def running(self, listen: ListenConfig | None) -> AsyncIterator[None]:
        """Serve for as long as the block lasts. Requests still in flight at its end fail with UNAVAILABLE.

        Without `listen`, the router can connect to workers, and takes clients only after a call of that name.
        """
        try:
            if listen is not None:
                await self.listen(listen)
            self._spawn(self._update_readiness())
            self._spawn(self.dispatcher.registry.tick())
            if self.dispatcher.vllm_metrics is not None and self.dispatcher.config.owns_workers:
                self._spawn(self.dispatcher.vllm_metrics.poll_workers())
            yield
        finally:
            self.dispatcher.draining.set()
            self.dispatcher.fail_all(
                TrunklineError(grpc.StatusCode.UNAVAILABLE, "the router is stopping", retry_delay=0)
            )
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.endpoint.stop()
            await self.dispatcher.grammars.close()
            await self.dispatcher.images.fetcher.aclose()

    async def listen(self, config: ListenConfig) -> None:
        await self.endpoint.start(config, is_ready=self._is_ready)

    def set_siblings_ready(self, are_ready: bool) -> None:
        """Health checks pass only while the other processes behind the same ports can serve too."""
        self._are_siblings_ready = are_ready
        self._changed.set()

    def add_worker(self, address: str) -> asyncio.Task[None]:
        """Connect to a worker, or to every worker behind a dns:/// name. Cancel the returned task to stop."""
        return self._spawn(self.dispatcher.registry.watch(address))

    async def drain(self, grace_seconds: float) -> None:
        """Stop taking requests, and wait up to `grace_seconds` for those in flight to finish."""
        self.dispatcher.draining.set()
        await self.endpoint.set_ready(False)
        # gRPC gets a longer grace period, so that calls still open at the end fail with our error, which says why.
        fronts = self.endpoint.server.stop(grace_seconds + 10), self._http.wait_idle()
        await asyncio.wait(list(map(self._spawn, fronts)), timeout=grace_seconds)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @property
    def _is_ready(self) -> bool:
        return self.dispatcher.is_ready and self._are_siblings_ready

    async def _update_readiness(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self.endpoint.set_ready(self._is_ready)
