"""trunkline.v1.InferenceService."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from trunkline_protos import errors
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1 import inference_pb2_grpc
from trunkline_protos.wire import TENANT_KEY
from trunkline_router.dispatch import Dispatcher, identify
from trunkline_router.job import Caller
from trunkline_router.session import Session

_Context = grpc.aio.ServicerContext[Any, Any]


def _caller(context: _Context) -> Caller:
    tenants = [str(value) for key, value in context.invocation_metadata() or () if key == TENANT_KEY]
    return identify(tenants, context.time_remaining())


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    """grpc.aio cancels a handler when its client leaves or its deadline passes, and that closes its jobs."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> pb.GenerateResponse:
        try:
            async with self._dispatcher.generate(request, _caller(context), streaming=False) as job:
                return await job.next()
        except errors.TrunklineError as error:
            await errors.abort(context, error)

    async def GenerateStream(self, request: pb.GenerateRequest, context: _Context) -> None:  # type: ignore[override]
        try:
            async with self._dispatcher.generate(request, _caller(context), streaming=True) as job:
                done = False
                while not done:
                    response = await job.next()
                    done = response.HasField("usage")
                    await context.write(response)
        except errors.TrunklineError as error:
            await errors.abort(context, error)

    async def Session(self, request_iterator: AsyncIterator[pb.SessionRequest], context: _Context) -> None:  # type: ignore[override]
        try:
            await Session(self._dispatcher, _caller(context), context.write).serve(request_iterator)
        except errors.TrunklineError as error:
            await errors.abort(context, error)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        try:
            return pb.TokenizeResponse(token_ids=await self._dispatcher.tokenize(request))
        except errors.TrunklineError as error:
            await errors.abort(context, error)

    async def ListModels(self, request: pb.ListModelsRequest, context: _Context) -> pb.ListModelsResponse:
        pool, response = self._dispatcher.pool, pb.ListModelsResponse()
        for name, model in sorted(pool.models.items()):
            entry = response.models.add(name=name, max_model_len=model.max_model_len, vocab_size=model.vocab_size)
            entry.has_chat_template = model.tokenizer.template is not None
            for link in map(model.links.__getitem__, model.balancer.views):
                entry.workers.add(address=link.address).MergeFrom(link.hello.info)
        return response
