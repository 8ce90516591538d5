"""trunkline.v1.InferenceService."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from trunkline_protos import errors
from trunkline_protos.channels import metadata_values
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.access import Caller
from trunkline_router.checks import decode
from trunkline_router.dispatch import Dispatcher
from trunkline_router.session import Session

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]

_Context = grpc.aio.ServicerContext[Any, Any]
_Method = Callable[[Any, Caller, _Context], Awaitable[Any]]


class InferenceService:
    """grpc.aio cancels a handler when its client leaves or its deadline passes, and that closes its jobs."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def add_to(self, server: grpc.aio.Server) -> None:
        """Methods get bytes: gRPC would answer a message that it cannot parse with UNKNOWN and log a traceback."""
        kinds: dict[tuple[bool, bool], Any] = {
            (False, False): grpc.unary_unary_rpc_method_handler,
            (False, True): grpc.unary_stream_rpc_method_handler,
            (True, True): grpc.stream_stream_rpc_method_handler,
        }
        handlers = {
            method.name: kinds[method.client_streaming, method.server_streaming](
                self._serve(getattr(self, method.name)), None, getattr(pb, method.output_type.name).SerializeToString
            )
            for method in SERVICE.methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])

    def _serve(self, method: _Method) -> Callable[[Any, _Context], Awaitable[Any]]:
        async def handle(request: Any, context: _Context) -> Any:
            try:
                caller = self._dispatcher.identify(partial(metadata_values, context), context.time_remaining())
                return await method(request, caller, context)
            except errors.TrunklineError as error:
                await errors.abort(context, error)

        return handle

    async def Generate(self, data: bytes, caller: Caller, context: _Context) -> pb.GenerateResponse:
        async with self._dispatcher.generate(decode(pb.GenerateRequest, data), caller, streaming=False) as job:
            return await job.next()

    async def GenerateStream(self, data: bytes, caller: Caller, context: _Context) -> None:
        async with self._dispatcher.generate(decode(pb.GenerateRequest, data), caller, streaming=True) as job:
            while not job.is_read:
                await context.write(await job.next())

    async def Session(self, messages: AsyncIterator[bytes], caller: Caller, context: _Context) -> None:
        await Session(self._dispatcher, caller, context.write).serve(messages)

    async def Tokenize(self, data: bytes, caller: Caller, context: _Context) -> pb.TokenizeResponse:
        return pb.TokenizeResponse(token_ids=await self._dispatcher.tokenize(decode(pb.TokenizeRequest, data)))

    async def ListModels(self, data: bytes, caller: Caller, context: _Context) -> pb.ListModelsResponse:
        response = pb.ListModelsResponse()
        for name, model in sorted(self._dispatcher.pool.models.items()):
            entry = response.models.add(name=name, max_model_len=model.max_model_len, vocab_size=model.vocab_size)
            entry.has_chat_template = model.tokenizer.template is not None
            entry.tool_format = model.dialect.tools.name if entry.has_chat_template else ""
            for link in map(model.links.__getitem__, model.balancer.views):
                entry.workers.add(address=link.address).MergeFrom(link.hello.info)
        return response
