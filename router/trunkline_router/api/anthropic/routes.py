"""The routes of the Messages API."""

from functools import partial

from aiohttp import web

from trunkline_router.api.agent.serving import answer, count_tokens
from trunkline_router.api.anthropic.errors import render_error
from trunkline_router.api.anthropic.replies import MessageReply
from trunkline_router.api.anthropic.requests import read_count_tokens, read_messages
from trunkline_router.api.auth import KEY_HEADER
from trunkline_router.api.http import HttpServer, Route
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher

ID_HEADER = "request-id"


class AnthropicRoutes:
    """Registers the routes and handles their requests."""

    def __init__(self, dispatcher: Dispatcher, http: HttpServer) -> None:
        self._dispatcher = dispatcher
        self._http = http
        post = partial(Route, "POST", key_header=KEY_HEADER, id_header=ID_HEADER)
        routes = [post("/v1/messages", self._create), post("/v1/messages/count_tokens", self._count, runs_model=False)]
        http.add_routes(routes, render_error, prefix="/v1/messages")

    async def _create(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        call = await self._http.read_json(request, partial(read_messages, context=self._dispatcher.longest_context))
        return await answer(self._dispatcher, request, caller, call, partial(MessageReply, call))

    async def _count(self, request: web.Request, caller: Caller) -> web.Response:
        call = await self._http.read_json(request, partial(read_count_tokens, context=self._dispatcher.longest_context))
        return web.json_response({"input_tokens": await count_tokens(self._dispatcher, caller, call)})
