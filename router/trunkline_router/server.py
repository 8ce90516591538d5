"""The router process. It keeps no state that it cannot rebuild from its workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from functools import partial
from typing import Any

import grpc
from opentelemetry.trace import Tracer
from prometheus_client import CollectorRegistry

from trunkline_protos.errors import TrunklineError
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
from trunkline_router.api.openai.embeddings import EmbeddingRoutes
from trunkline_router.api.openai.responses.routes import ResponsesRoutes
from trunkline_router.api.openai.routes import OpenAIRoutes
from trunkline_router.api.worker_metrics import WorkerMetricsRoutes
from trunkline_router.config import RouterConfig
from trunkline_router.dispatch import Dispatcher
from trunkline_router.telemetry.metrics import RouterMetrics

_GRPC_WINDOW_BYTES = 1 << 20


class Router:
    """Wires the fronts, the dispatcher and the metrics to a gRPC port and an HTTP port."""

    def __init__(self, config: RouterConfig, tracer: Tracer | None = None) -> None:
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self.dispatcher = Dispatcher(config, tracer, self._changed.set)
        metrics = CollectorRegistry()
        metrics.register(RouterMetrics(self.dispatcher.registry, self.dispatcher.totals))
        if self.dispatcher.vllm_metrics is not None:
            metrics.register(self.dispatcher.vllm_metrics)
        options = (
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
        EmbeddingRoutes(dispatcher, self._http)
        AnthropicRoutes(dispatcher, self._http)
        WorkerMetricsRoutes(dispatcher.registry, self._http, openai_errors.render_error)
        KServeRoutes(kserve_service, self._http)
        AboutRoutes(self._http, self.endpoint, openai_errors.render_error)
        Cors(self.endpoint.app, dispatcher.config.cors, (REQUEST_ID_KEY, ID_HEADER, "retry-after", "retry-after-ms"))

    @contextlib.asynccontextmanager
    async def running(self, listen: ListenConfig) -> AsyncIterator[None]:
        """Serve for as long as the block lasts. Requests still in flight at its end fail with UNAVAILABLE."""
        try:
            await self.endpoint.start(listen)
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

    async def _update_readiness(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self.endpoint.set_ready(self.dispatcher.is_ready)
