"""The OpenAI-compatible routes for language models, and vLLM's /tokenize and /detokenize."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from trunkline_protos.errors import context_too_long
from trunkline_protos.v1.inference_pb2 import GenerateResponse
from trunkline_router.api import embeddings
from trunkline_router.api.auth import KEY_HEADER
from trunkline_router.api.http import HttpServer, Route
from trunkline_router.api.json_body import JsonFields
from trunkline_router.api.json_reply import json_pieces, write_pieces
from trunkline_router.api.openai.errors import render_error
from trunkline_router.api.openai.replies import Json, ReplyBuilder, check_repeated_logprobs
from trunkline_router.api.openai.requests import CompletionRequest, read_chat, read_completion, read_tokenize
from trunkline_router.api.openai.sampling_fields import read_token_ids
from trunkline_router.api.sse import EventStream, compact_json, encode_events
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher
from trunkline_router.generate.job import GenerateJob
from trunkline_router.generate.output import TextDelta
from trunkline_router.generate.reply_memory import ReplyMemory
from trunkline_router.generate.sampling import check_vocabulary
from trunkline_router.workers.models import ServedModel

_DONE_EVENT = b"data: [DONE]\n\n"
_MAX_INLINE_TOKENS = 4096
_LISTED_TOKEN_BYTES = 40  # A Python integer and its place in a list.

_Responses = AsyncGenerator[tuple[int, GenerateResponse]]  # Each response comes with the index of its prompt.


class _EventSink:
    """Writes the chunks of a request that has one prompt."""

    def __init__(self, stream: EventStream, reply: ReplyBuilder) -> None:
        self.is_writable = stream.is_writable
        self._stream = stream
        self._reply = reply

    def write(self, taken: TextDelta | GenerateResponse) -> None:
        if isinstance(taken, TextDelta):
            self._stream.send_now(self._reply.text_event(taken))
        else:
            self._stream.send_now(encode_events(self._reply.chunks(0, taken, is_large=False)))


class OpenAIRoutes:
    """Registers the routes and handles their requests."""

    def __init__(self, dispatcher: Dispatcher, http: HttpServer) -> None:
        self._dispatcher = dispatcher
        self._http = http
        self._started = int(time.time())
        routes = [
            Route("POST", "/v1/chat/completions", partial(self._complete, read_chat)),
            Route("POST", "/v1/completions", partial(self._complete, read_completion)),
            Route("GET", "/v1/models", self._list_models, key_header=KEY_HEADER),
            Route("GET", "/v1/models/{name:.+}", self._get_model, key_header=KEY_HEADER),
            Route("POST", "/tokenize", self._tokenize, runs_model=False),
            Route("POST", "/detokenize", self._detokenize, runs_model=False),
        ]
        http.add_routes(routes, render_error)

    async def _complete(
        self, read: Callable[[JsonFields, int], CompletionRequest], request: web.Request, caller: Caller
    ) -> web.StreamResponse:
        context = self._dispatcher.longest_context
        call = await self._http.read_json(request, lambda body: read(body, context))
        with self._dispatcher.reply_memory(caller) as memory:
            return await (self._stream if call.stream else self._reply_at_once)(request, call, caller, memory)

    async def _reply_at_once(
        self, request: web.Request, call: CompletionRequest, caller: Caller, memory: ReplyMemory
    ) -> web.StreamResponse:
        async with self._generate(call, caller, memory) as (reply, responses):
            finished = {index: response async for index, response in responses}
        is_large = reply.is_large(finished.values())
        body = reply.whole([finished[index] for index in sorted(finished)], is_large)
        if is_large:
            # The reply is counted in `memory`, but its requests no longer count as in flight.
            return await self._http.send_large_json(request, body, sum(each.ByteSize() for each in call.requests))
        return web.json_response(body, dumps=compact_json)

    async def _stream(
        self, request: web.Request, call: CompletionRequest, caller: Caller, memory: ReplyMemory
    ) -> web.StreamResponse:
        stream = EventStream(request, lambda error: encode_events([render_error(error)]))
        async with stream, self._generate(call, caller, memory, stream) as (reply, responses):
            async for index, response in responses:
                if reply.is_large([response]):
                    await write_pieces(stream.send, _event_pieces(reply.chunks(index, response, is_large=True)))
                else:
                    await stream.send(encode_events(reply.chunks(index, response, is_large=False)))
            await stream.send(encode_events(reply.last_chunks()) + _DONE_EVENT)
        return stream.response

    @contextlib.asynccontextmanager
    async def _generate(
        self, call: CompletionRequest, caller: Caller, memory: ReplyMemory, stream: EventStream | None = None
    ) -> AsyncIterator[tuple[ReplyBuilder, _Responses]]:
        """Run a job for each of the call's prompts. If one is rejected or fails, all of them are cancelled."""
        # Token ids are counted before any is admitted. Text and truncated prompts are counted as they become known.
        if not call.requests[0].sampling.truncate_prompt_tokens:
            check_repeated_logprobs(call, sum(len(each.token_ids) for each in call.requests))
        async with contextlib.AsyncExitStack() as stack:
            jobs: list[GenerateJob] = []
            prompt_tokens = 0
            for each in call.requests:
                if jobs and each.token_ids:  # Token ids need no thread, so nothing else would let other tasks run.
                    await asyncio.sleep(0)
                admission = self._dispatcher.generate(each, caller, call.stream, memory)
                jobs.append(await stack.enter_async_context(admission))
                prompt_tokens += len(jobs[-1].request.prompt)
                check_repeated_logprobs(call, prompt_tokens)
                caller = replace(caller, earlier_charge=caller.earlier_charge + jobs[-1].ticket.charge)
            reply = ReplyBuilder(call, [job.request for job in jobs])
            if stream is not None and len(jobs) == 1 and reply.takes_text_deltas:
                jobs[0].sink = _EventSink(stream, reply)
            yield reply, await stack.enter_async_context(contextlib.aclosing(_merge(jobs)))

    async def _list_models(self, request: web.Request, caller: Caller) -> web.Response:
        models = sorted(self._dispatcher.registry.models.items())
        cards = [self._card(each, model) for name, model in models for each in (name, *model.aliases)]
        cards += [self._adapter_card(*each) for each in await self._dispatcher.adapters.list_adapters()]
        return web.json_response({"object": "list", "data": cards, "has_more": False})

    async def _get_model(self, request: web.Request, caller: Caller) -> web.Response:
        registry, name = self._dispatcher.registry, request.match_info["name"]
        if (model := registry.models.get(registry.served_name(name, None))) is not None:
            return web.json_response(self._card(name, model))
        return web.json_response(self._adapter_card(name, (await self._dispatcher.adapters.find(name))[0]))

    def _adapter_card(self, name: str, base: ServedModel) -> Json:
        """vLLM's `root` is the adapter's path, which clients have no need to know."""
        return self._card(name, base) | {"root": name, "parent": base.name}

    def _card(self, name: str, model: ServedModel) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "trunkline"}
        created = datetime.fromtimestamp(self._started, UTC).isoformat()
        card |= {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}  # Anthropic's.
        return card | {
            "root": model.name,
            "parent": None,
            "max_model_len": model.max_model_len,
            "task": self._dispatcher.registry.tasks[model.name],
            "is_sleeping": not model.num_awake,
        }

    async def _tokenize(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        context = self._dispatcher.longest_context
        given, with_strings = await self._http.read_json(
            request, lambda body: (read_tokenize(body, context), body.flag("return_token_strs"))
        )
        if embeddings.is_text_model(self._dispatcher, given.model):
            tokens, pieces, max_model_len = await embeddings.tokenize(self._dispatcher, given, caller)
        else:
            model, _ = await self._dispatcher.adapters.find(given.model)
            given.model = model.name
            tokens = await self._dispatcher.tokenize(given, caller)
            pieces, max_model_len = map(model.tokenizer.pieces.raw, tokens), model.max_model_len
        texts = (piece.decode(errors="replace") for piece in pieces)
        head = {"count": len(tokens), "max_model_len": max_model_len}
        if len(tokens) <= _MAX_INLINE_TOKENS:
            return web.json_response(head | {"tokens": tokens, "token_strs": list(texts) if with_strings else None})
        body = {**head, "tokens": iter(tokens), "token_strs": texts if with_strings else None}
        return await self._http.send_large_json(request, body, given.ByteSize() + _LISTED_TOKEN_BYTES * len(tokens))

    async def _detokenize(self, request: web.Request, caller: Caller) -> web.Response:
        def read(body: JsonFields) -> tuple[str, list[int]]:
            return body.text("model"), read_token_ids("tokens", body.require("tokens", list))

        name, tokens = await self._http.read_json(request, read)
        model, _ = await self._dispatcher.adapters.find(name)
        if len(tokens) > model.max_model_len:
            raise context_too_long("tokens", f"{len(tokens)} tokens exceed the context limit of {model.max_model_len}")
        check_vocabulary("tokens", tokens, model.vocab_size)
        tenant, decode = caller.account.tenant, model.tokenizer.decode
        text = await self._dispatcher.threads.run(tenant, 4 * len(tokens), decode, tokens, False)
        return web.json_response({"prompt": text})


async def _merge(jobs: Sequence[GenerateJob]) -> _Responses:
    """Yield the responses of all the jobs as they arrive, each with its job's index."""
    if len(jobs) == 1:  # The common case skips the queue and the tasks, which cost time on every token.
        while not jobs[0].is_finished:
            yield 0, await jobs[0].next()
        return
    ready: asyncio.Queue[tuple[int, GenerateResponse | Exception]] = asyncio.Queue(1)

    async def forward(index: int) -> None:
        try:
            while not jobs[index].is_finished:
                await ready.put((index, await jobs[index].next()))
        except Exception as error:
            await ready.put((index, error))

    tasks, num_open = [asyncio.create_task(forward(index)) for index in range(len(jobs))], len(jobs)
    try:
        while num_open:
            index, response = await ready.get()
            if isinstance(response, Exception):
                try:
                    raise response
                finally:
                    del response  # Its traceback refers to this frame, and the cycle would keep the replies alive.
            num_open -= response.HasField("usage")
            yield index, response
    finally:
        for task in tasks:
            task.cancel()


def _event_pieces(events: Iterable[Json]) -> Iterator[str]:
    for event in events:
        yield "data: "
        yield from json_pieces(event)
        yield "\n\n"
