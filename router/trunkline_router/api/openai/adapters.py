"""vLLM's routes that load and unload LoRA adapters at run time."""

import grpc
from aiohttp import web

from trunkline_protos.errors import TrunklineError
from trunkline_router.api.http import HttpServer, Route
from trunkline_router.api.json_body import JsonFields
from trunkline_router.api.openai.errors import render_error
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher
from trunkline_router.workers.adapters.updates import load_adapter, unload_adapter


class AdapterRoutes:
    """Registers the routes. A successful reply is plain text, as in vLLM."""

    def __init__(self, dispatcher: Dispatcher, http: HttpServer) -> None:
        self._dispatcher = dispatcher
        self._http = http
        routes = (
            Route("POST", "/v1/load_lora_adapter", self._load),
            Route("POST", "/v1/unload_lora_adapter", self._unload),
        )
        http.add_routes(routes, render_error)

    async def _load(self, request: web.Request, caller: Caller) -> web.Response:
        def read(body: JsonFields) -> tuple[str, str, bool]:
            if body.flag("is_3d_lora_weight"):
                raise body.invalid("is_3d_lora_weight", "not supported; the adapter's files decide their layout")
            return body.require("lora_name", str), body.require("lora_path", str), body.flag("load_inplace")

        self._check_permission(caller)
        name, path, in_place = await self._http.read_json(request, read)
        await load_adapter(self._dispatcher.adapters, name, path, in_place)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload(self, request: web.Request, caller: Caller) -> web.Response:
        self._check_permission(caller)
        name = await self._http.read_json(request, lambda body: body.require("lora_name", str))
        await unload_adapter(self._dispatcher.adapters, name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    def _check_permission(self, caller: Caller) -> None:
        """The flag is refused without API keys, so whoever gets past this has shown one."""
        config, denied = self._dispatcher.config, grpc.StatusCode.PERMISSION_DENIED
        if not config.allow_runtime_lora_updating:
            raise TrunklineError(denied, "loading and unloading adapters need --allow-runtime-lora-updating")
        if config.lora_admin and caller.account.tenant not in config.lora_admin:
            raise TrunklineError(denied, "this API key's tenant is not one of --lora-admin")
