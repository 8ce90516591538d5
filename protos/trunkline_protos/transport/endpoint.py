"""The two ports of a router or a worker: gRPC with health checks and reflection, and HTTP with probes and metrics."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from aiohttp import web
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from trunkline_protos.transport.grpc_calls import Authenticate, CallInterceptor, require_secret
from trunkline_protos.transport.grpc_port import GrpcPort
from trunkline_protos.transport.guard import GRPC, Guard
from trunkline_protos.transport.http_port import HttpPort, bind
from trunkline_protos.transport.limits import Limits
from trunkline_protos.transport.tls import Tls
from trunkline_protos.wire import join_address

_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Clients may ping once a second. Allow half that interval, so that jitter does not count as abuse.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    # By default gRPC cancels calls without a reason once 1,000 are pending. Leave overload to admission control.
    ("grpc.server.max_pending_requests", 65_536),
    ("grpc.server.max_pending_requests_hard_limit", 65_536),
)
_STOP_GRACE_SECONDS = 2.0


class ListenError(Exception):
    """A port cannot be bound. The message names the flags that choose it."""


@dataclass(frozen=True, kw_only=True)
class ListenConfig:
    """Where to listen. Port 0 picks any free port."""

    host: str
    grpc_port: int
    http_port: int
    grpc_tls: Tls | None = None
    http_tls: Tls | None = None
    http_listeners: Sequence[socket.socket] = ()  # Those of `SharedPorts`, which then holds the gRPC port too.


class _MethodAwarePool:
    """A descriptor pool that also finds methods, because ghz looks them up by symbol through reflection."""

    def __init__(self) -> None:
        self._pool: Any = descriptor_pool.Default()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return self._pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return self._pool.FindMethodByName(symbol).containing_service.file


class Endpoint:
    """A gRPC server and an HTTP server.

    Add handlers to `server` and routes to `app`, then call `start`. It reports not ready until `set_ready(True)`.
    """

    def __init__(
        self,
        services: Sequence[str],
        registry: CollectorRegistry,
        options: Sequence[tuple[str, int]],
        limits: Limits | None = None,
        authenticate: Authenticate | None = None,
    ) -> None:
        """`authenticate` runs before a gRPC call's first message is read. Without it, every caller is trusted."""
        limits = limits or Limits()
        self.guard = Guard(limits, time.monotonic)
        registry.register(self.guard)
        self.app = web.Application(client_max_size=limits.max_message_bytes)
        self._http_port = HttpPort(self.app, self.guard)
        self._grpc_port = GrpcPort(self.guard, self._http_port.files)
        self.pause_accepting = self._http_port.pause
        self._watcher: asyncio.Task[None] | None = None
        limit_options = (
            ("grpc.max_allowed_incoming_connections", self.guard.max_connections[GRPC]),
            ("grpc.server_handshake_timeout_ms", round(1000 * limits.timeouts.read)),
            ("grpc.max_connection_idle_ms", round(1000 * limits.timeouts.idle)),
        )
        self.server = grpc.aio.server(
            interceptors=[CallInterceptor(self._grpc_port, authenticate or require_secret(None))],
            options=tuple(dict((*_SERVER_OPTIONS, *limit_options, *options)).items()),
        )
        self.grpc_address = ""
        self.http_address = ""
        self._services = services
        self._ready: bool | None = None
        self._runner = web.AppRunner(self.app, handler_cancellation=True, shutdown_timeout=_STOP_GRACE_SECONDS)
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        pool: Any = _MethodAwarePool()
        reflection.enable_server_reflection(
            (*services, health.SERVICE_NAME, reflection.SERVICE_NAME), self.server, pool
        )

        async def live(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def ready(request: web.Request) -> web.Response:
            return await live(request) if self._ready else web.Response(status=503, text="not ready\n")

        async def read_metrics() -> bytes:
            return generate_latest(registry)

        self.read_metrics: Callable[[], Awaitable[bytes]] = read_metrics

        async def metrics(_: web.Request) -> web.Response:
            return web.Response(body=await self.read_metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        async def index(_: web.Request) -> web.Response:
            paths = sorted({resource.canonical for resource in self.app.router.resources()} - {"/"})
            return web.Response(text="\n".join([f"{services[0]} is on {self.grpc_address}. HTTP routes:", *paths, ""]))

        self.app.router.add_get("/", index)
        self.app.router.add_get("/health", ready)
        self.app.router.add_get("/live", live)
        self.app.router.add_get("/metrics", metrics)

    async def start(self, config: ListenConfig, is_ready: bool = False) -> None:
        await self.set_ready(is_ready)
        await self._runner.setup()
        # gRPC does not say why a bind failed, so try its port with an ordinary listener first.
        for trial in () if config.http_listeners else listen(config.host, config.grpc_port, "--grpc-port"):
            trial.close()
        address, tls = join_address(config.host, config.grpc_port), config.grpc_tls
        port = (
            self.server.add_secure_port(address, tls.server_credentials())
            if tls
            else self.server.add_insecure_port(address)
        )
        self.grpc_address = join_address(config.host, port)
        await self.server.start()
        self._watcher = asyncio.create_task(self._grpc_port.watch(port))
        context = config.http_tls.context() if config.http_tls else None
        listeners = list(config.http_listeners) or listen(config.host, config.http_port, "--port")
        assert self._runner.server is not None
        self._http_port.start(listeners, self._runner.server, context, is_shared=bool(config.http_listeners))
        self.http_address = join_address(config.host, listeners[0].getsockname()[1])

    async def set_ready(self, ready: bool) -> None:
        """Set what /health and the gRPC health service report."""
        if ready is self._ready:
            return
        self._ready = ready
        status = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for service in ("", *self._services):
            await self._health.set(service, status)

    async def stop(self) -> None:
        await self.set_ready(False)
        await self.server.stop(_STOP_GRACE_SECONDS)
        if self._watcher is not None:
            self._watcher.cancel()
        self._http_port.stop()
        await self._runner.cleanup()


def listen(host: str, port: int, flag: str) -> list[socket.socket]:
    try:
        return bind(host, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ListenError(f"cannot listen on {join_address(host, port)} (--host, {flag}): {reason}") from error
