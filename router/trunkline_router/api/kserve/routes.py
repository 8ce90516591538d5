"""KServe's HTTP routes, which are thin wrappers around its gRPC methods."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import Any, NoReturn, TypeVar

from aiohttp import web
from grpc import StatusCode

from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_protos.repository import to_json
from trunkline_router.api.http import INLINE_BYTES, HttpServer, PublicRoute, Route
from trunkline_router.api.json_body import JsonFields, convert
from trunkline_router.api.json_reply import json_pieces
from trunkline_router.api.kserve.bodies import HEADER_LENGTH, read_infer_body, write_reply
from trunkline_router.api.kserve.errors import render_error
from trunkline_router.api.kserve.service import KServeService
from trunkline_router.caller import Caller
from trunkline_router.oneshot.validation import MAX_TENSORS
from trunkline_router.text.strict_json import parse_object

_T = TypeVar("_T")


class KServeRoutes:
    """Registers the routes under /v2 and handles their requests."""

    def __init__(self, service: KServeService, http: HttpServer) -> None:
        self._service = service
        self._http = http
        statistics = partial(self._describe, service.ModelStatistics, pb.ModelStatisticsRequest)
        config = partial(self._describe, self._config, pb.ModelConfigRequest)
        metadata = partial(self._describe, service.ModelMetadata, pb.ModelMetadataRequest)
        routes: list[Route | PublicRoute] = [
            PublicRoute("/v2/health/live", self._live),
            PublicRoute("/v2/health/ready", self._ready),
            Route("GET", "/v2", self._server),
            Route("POST", "/v2/repository/index", self._index, runs_model=False),
            Route("POST", "/v2/repository/models/{name}/load", self._load),
            Route("POST", "/v2/repository/models/{name}/unload", self._unload),
            Route("GET", "/v2/models/stats", statistics),
        ]
        # A model's name may contain slashes, so the more specific paths must come first.
        model_paths = ("/v2/models/{name:.+}/versions/{version:[^/]+}", "/v2/models/{name:.+}")
        for path in model_paths:
            routes += [
                Route("POST", f"{path}/infer", self._infer),
                Route("GET", f"{path}/ready", self._model_ready),
                Route("GET", f"{path}/config", config),
                Route("GET", f"{path}/stats", statistics),
            ]
        routes += [Route("GET", path, metadata) for path in model_paths]
        for action in ("generate", "generate_stream"):
            path = f"/v2/models/{{name:.+}}/{action}"
            routes.append(Route("POST", path, _refuse_generate, runs_model=False, is_listed=False))
        http.add_routes(routes, render_error, prefix="/v2")

    async def _live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        is_ready = (await self._service.ServerReady(pb.ServerReadyRequest(), None)).ready
        return web.json_response({"ready": is_ready}, status=200 if is_ready else 503)

    async def _server(self, request: web.Request, caller: Caller) -> web.Response:
        return web.json_response(to_json(await self._service.ServerMetadata(pb.ServerMetadataRequest(), caller)))

    async def _index(self, request: web.Request, caller: Caller) -> web.Response:
        only_ready = await self._read_optional(request, lambda body: bool(body.get("ready", bool)))
        models = to_json(await self._service.RepositoryIndex(pb.RepositoryIndexRequest(ready=only_ready), caller))
        return web.json_response([{key: value for key, value in each.items() if value} for each in models["models"]])

    async def _load(self, request: web.Request, caller: Caller) -> web.Response:
        parameters = await self._read_optional(request, _control_parameters)
        message = pb.RepositoryModelLoadRequest(model_name=_path(request)["name"], parameters=parameters)
        await self._service.RepositoryModelLoad(message, caller)
        return web.Response()

    async def _unload(self, request: web.Request, caller: Caller) -> web.Response:
        parameters = await self._read_optional(request, _control_parameters)
        message = pb.RepositoryModelUnloadRequest(model_name=_path(request)["name"], parameters=parameters)
        await self._service.RepositoryModelUnload(message, caller)
        return web.Response()

    async def _read_optional(self, request: web.Request, read: Callable[[JsonFields], _T]) -> _T:
        """Like `read_json`, for a body that may be empty."""
        return await self._http.read_body(
            request, lambda data: (read(body := JsonFields(parse_object("body", data.strip() or b"{}"))), body)
        )

    async def _model_ready(self, request: web.Request, caller: Caller) -> web.Response:
        reply = await self._service.ModelReady(pb.ModelReadyRequest(**(path := _path(request))), caller)
        return web.json_response({"name": path["name"], "ready": reply.ready}, status=200 if reply.ready else 400)

    async def _config(self, request: pb.ModelConfigRequest, caller: Caller) -> pb.ModelConfig:
        return (await self._service.ModelConfig(request, caller)).config

    async def _describe(
        self, method: Callable[[Any, Caller], Awaitable[Any]], kind: Any, request: web.Request, caller: Caller
    ) -> web.Response:
        """Call a gRPC method with the model name and version from the path, and return its response as JSON."""
        return web.json_response(to_json(await method(kind(**_path(request)), caller)))

    async def _infer(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        max_bytes = self._service.dispatcher.config.max_message_bytes
        read = partial(read_infer_body, header_length=request.headers.get(HEADER_LENGTH), max_bytes=max_bytes)
        call, path = await self._http.read_body(request, read), _path(request)
        call.request.model_name, call.request.model_version = path["name"], path["version"]
        response = await self._service.ModelInfer(call.request, caller)
        size = response.ByteSize()
        if size > INLINE_BYTES:
            body, header_length = await asyncio.to_thread(write_reply, call, response)
        else:
            body, header_length = write_reply(call, response)
        if isinstance(body, bytes):
            return web.Response(body=body, headers={HEADER_LENGTH: str(header_length)})
        if size > INLINE_BYTES:
            return await self._http.send_large_json(request, body, size + call.request.ByteSize())
        return web.Response(body="".join(json_pieces(body)).encode(), content_type="application/json")


async def _refuse_generate(request: web.Request, caller: Caller) -> NoReturn:
    message = "Triton's generate extension is not supported; use /v1/completions or /v1/chat/completions"
    raise TrunklineError(StatusCode.INVALID_ARGUMENT, message)


def _control_parameters(body: JsonFields) -> dict[str, pb.ModelRepositoryParameter]:
    """The only parameter that is obeyed is a switch. The others are refused by name, so their values are dropped."""
    given = islice((body.get("parameters", dict) or {}).items(), MAX_TENSORS)
    return {
        convert("parameters", key, str): pb.ModelRepositoryParameter(bool_param=value is True) for key, value in given
    }


def _path(request: web.Request) -> dict[str, str]:
    """Return the model name and version from the path, with any invalid UTF-8 replaced."""
    return {key: request.match_info.get(key, "").encode(errors="replace").decode() for key in ("name", "version")}
