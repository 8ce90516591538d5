"""The methods of trunkline.v1.InferenceService. inference.proto documents each one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from importlib import metadata
from typing import Any

from trunkline_protos.transport.guard import Guard
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api import embeddings
from trunkline_router.api.grpc.session import Session
from trunkline_router.api.worker_metrics import worker_info
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher
from trunkline_router.generate.job import GenerateJob
from trunkline_router.workers.models import ServedLanguageModel

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]

_Write = Callable[[Any], Awaitable[None]]


class InferenceService:
    """The servicer. grpc.aio cancels a handler on disconnect or deadline, and that cancels the handler's jobs."""

    def __init__(self, dispatcher: Dispatcher, guard: Guard) -> None:
        self._dispatcher = dispatcher
        self._guard = guard

    async def Generate(self, request: pb.GenerateRequest, caller: Caller) -> pb.GenerateResponse:
        async with self._dispatcher.generate(request, caller, streaming=False) as job:
            return await job.next()

    async def GenerateStream(self, request: pb.GenerateRequest, caller: Caller, write: _Write) -> None:
        async with self._dispatcher.generate(request, caller, streaming=True) as job:
            # In this task, each token would pass twice through the ten coroutines that enclose the handler.
            await asyncio.create_task(_write_all(job, write))

    async def Session(self, messages: AsyncIterator[bytes], caller: Caller, write: _Write) -> None:
        await Session(self._dispatcher, self._guard, caller, write).serve(messages)

    async def Embed(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        return await embeddings.embed(self._dispatcher, request, caller)

    async def Rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        return await embeddings.rerank(self._dispatcher, request, caller)

    async def Score(self, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
        return await embeddings.score(self._dispatcher, request, caller)

    async def Classify(self, request: pb.ClassifyRequest, caller: Caller) -> pb.ClassifyResponse:
        return await embeddings.classify(self._dispatcher, request, caller)

    async def Tokenize(self, request: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        if embeddings.is_text_model(self._dispatcher, request.model):
            return pb.TokenizeResponse(token_ids=(await embeddings.tokenize(self._dispatcher, request, caller))[0])
        return pb.TokenizeResponse(token_ids=await self._dispatcher.tokenize(request, caller))

    async def ListModels(self, request: pb.ListModelsRequest, caller: Caller) -> pb.ListModelsResponse:
        response = pb.ListModelsResponse(router_version=_version())
        for name, model in sorted(self._dispatcher.registry.models.items()):
            entry = response.models.add(name=name, task=model.task, max_model_len=model.max_model_len)
            entry.aliases.extend(model.aliases)
            entry.is_sleeping = not model.num_awake
            if isinstance(model, ServedLanguageModel):
                entry.vocab_size, entry.has_chat_template = model.vocab_size, model.tokenizer.template is not None
                entry.tool_format = model.chat_format.tool_format.name if entry.has_chat_template else ""
                entry.default_sampling.MergeFrom(model.defaults.sampling)
                if model.defaults.max_tokens:
                    entry.default_sampling.max_tokens = model.defaults.max_tokens
                entry.max_images = support.max_images if (support := model.image_support()) else 0
            for connection in map(model.connections.__getitem__, model.balancer.views):
                entry.workers.add(address=connection.address).MergeFrom(worker_info(connection, name))
        bases = {entry.name: pb.Model.FromString(entry.SerializeToString()) for entry in response.models}
        for base in bases.values():
            del base.workers[:], base.aliases[:]
        for name, model in await self._dispatcher.adapters.list_adapters():
            if model.name in bases:
                entry = response.models.add()
                entry.CopyFrom(bases[model.name])
                entry.name, entry.parent = name, model.name
        return response


@cache
def _version() -> str:
    """It is empty when the router runs from a source tree that is not installed."""
    return next((each.version for each in metadata.distributions(name="trunkline")), "")


async def _write_all(job: GenerateJob, write: _Write) -> None:
    while not job.is_finished:
        await write(await job.next())
