"""`/metrics/workers`, which relays every worker's metrics, because often only the router's port is reachable."""

import asyncio
from typing import Any

import grpc
from aiohttp import web
from google.protobuf.json_format import MessageToDict

from trunkline_protos.v1.inference_pb2 import WorkerInfo
from trunkline_router.api.http import HttpServer, Route
from trunkline_router.api.http_errors import ErrorRenderer
from trunkline_router.caller import Caller
from trunkline_router.workers.connection import WorkerConnection
from trunkline_router.workers.registry import WorkerRegistry


class WorkerMetricsRoutes:
    """Registers the route. A worker that does not answer is listed with an error code instead of its metrics."""

    def __init__(self, registry: WorkerRegistry, http: HttpServer, render_error: ErrorRenderer) -> None:
        self._registry = registry
        http.add_routes([Route("GET", "/metrics/workers", self._read_all)], render_error)

    async def _read_all(self, request: web.Request, caller: Caller) -> web.Response:
        reads = (_read(each, self._registry) for each in list(self._registry.connections))
        return web.json_response({"workers": await asyncio.gather(*reads)})


def worker_info(connection: WorkerConnection, model: str) -> WorkerInfo:
    """The worker's own description is about its language model, so a one-shot model gets only a part of it."""
    info = connection.info
    if one_shot := connection.one_shot_models.get(model):
        return WorkerInfo(device=one_shot.device, pool=info.pool, hardware=info.hardware, versions=info.versions)
    return info


async def _read(connection: WorkerConnection, registry: WorkerRegistry) -> dict[str, Any]:
    found = {
        "models": {
            alias: MessageToDict(worker_info(connection, name), preserving_proto_field_name=True)
            for name, model in registry.models.items()
            if connection in model.connections.values()
            for alias in (name, *model.aliases)
        },
        "address": connection.address,
        "boot_id": connection.hello.boot_id,
        "batch_pool": connection.view.capacity.batch_pool,
    }
    try:
        reply = await connection.read_metrics()
    except grpc.aio.AioRpcError as error:
        return found | {"error": error.code().name}
    return found | {"gpu_uuid": reply.gpu_uuid, "metrics": reply.text}
