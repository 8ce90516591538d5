"""The HTTP routes of text models: OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's score and classify."""

import base64
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiohttp import web

from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api import embeddings
from trunkline_router.api.http import INLINE_BYTES, HttpServer, Route
from trunkline_router.api.json_reply import LargeItems, json_text
from trunkline_router.api.openai import text_fields
from trunkline_router.api.openai.errors import render_error
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher

Json = dict[str, Any]

_OPTIONS = (r"^options\.", "")
_COHERE_PARAMS = ((r"^options\.dimensions", "output_dimension"), _OPTIONS)


def _sign_bytes(vector: memoryview) -> Iterator[int]:
    """Pack a vector into a bit for each value, which is set if the value is positive. The first is the highest."""
    bits = "".join("1" if value > 0 else "0" for value in embeddings.floats(vector))
    return (int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8))


_ENCODINGS: dict[str, Callable[[memoryview], Any]] = {
    "float": embeddings.floats,
    "base64": lambda vector: base64.b64encode(vector).decode(),
    "ubinary": lambda vector: list(_sign_bytes(vector)),
    "binary": lambda vector: [each - 128 for each in _sign_bytes(vector)],
}


class EmbeddingRoutes:
    """Registers the routes and handles their requests."""

    def __init__(self, dispatcher: Dispatcher, http: HttpServer) -> None:
        self._dispatcher = dispatcher
        self._http = http
        routes = [
            Route("POST", "/v1/embeddings", self._embed),
            *(Route("POST", path, partial(self._rerank, False)) for path in ("/rerank", "/v1/rerank")),
            Route("POST", "/v2/rerank", partial(self._rerank, True)),
            *(Route("POST", path, self._score) for path in ("/score", "/v1/score")),
            Route("POST", "/classify", self._classify),
            Route("POST", "/pooling", self._pool),
        ]
        http.add_routes(routes, partial(render_error, params=((r"^texts", "input"), _OPTIONS)))
        http.add_routes([Route("POST", "/v2/embed", self._embed_cohere)], partial(render_error, params=_COHERE_PARAMS))

    async def _embed(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        given, encoding = await self._http.read_json(request, text_fields.read_embeddings)
        embedding = embeddings.embed_raw(self._dispatcher, given, caller)
        del given  # This copy of the texts would stay in memory, uncounted, until the reply is read.
        reply, vectors = await embedding
        entries = (
            {"object": "embedding", "index": index, "embedding": _ENCODINGS[encoding](vector)}
            for index, vector in enumerate(vectors)
        )
        body = {"object": "list", "model": reply.model, "usage": _usage(reply.usage), "data": LargeItems(entries)}
        return await self._send(request, body, sum(map(len, vectors)))

    async def _embed_cohere(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        given, types = await self._http.read_json(request, text_fields.read_cohere_embed)
        reply, vectors = await embeddings.embed_raw(self._dispatcher, given, caller)
        body = {
            "id": _new_id("embd"),
            "response_type": "embeddings_by_type",
            "embeddings": {each: LargeItems(map(_ENCODINGS[each], vectors)) for each in types},
            "texts": LargeItems(iter(given.texts)),
            "meta": _cohere_meta(input_tokens=reply.usage.prompt_tokens),
        }
        return await self._send(request, body, given.ByteSize() + sum(map(len, vectors)))

    async def _rerank(self, is_cohere_v2: bool, request: web.Request, caller: Caller) -> web.StreamResponse:
        read = partial(text_fields.read_rerank, is_cohere_v2=is_cohere_v2)
        given, returns_documents = await self._http.read_json(request, read)
        reply = await embeddings.rerank(self._dispatcher, given, caller)
        results = (
            {"index": each.index, "relevance_score": each.score}
            | ({"document": {"text": given.documents[each.index]}} if returns_documents else {})
            for each in reply.results
        )
        body = {"id": _new_id("rerank"), "model": reply.model, "results": LargeItems(results)}
        body |= {"usage": _usage(reply.usage), "meta": _cohere_meta(search_units=1)}
        return await self._send(request, body, given.ByteSize() if returns_documents else 0)

    async def _score(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        given, (queries, documents) = await self._http.read_json(request, text_fields.read_score)
        try:
            reply = await embeddings.score(self._dispatcher, given, caller)
        except TrunklineError as error:
            field = error.field.replace("queries", queries).replace("documents", documents)
            raise embeddings.renamed(error, field) from None
        entries = ({"index": index, "object": "score", "score": each} for index, each in enumerate(reply.scores))
        return await self._send(request, _list_of("score", reply, entries), 0)

    async def _classify(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        given = await self._http.read_json(request, text_fields.read_classify)
        reply = await embeddings.classify(self._dispatcher, given, caller)
        del given
        entries = ({"index": index} | _classification(each) for index, each in enumerate(reply.results))
        return await self._send(request, _list_of("classify", reply, entries), reply.ByteSize())

    async def _pool(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        given = await self._http.read_json(request, text_fields.read_pooling)
        given.model = self._dispatcher.registry.find_one_shot(given.model, "classify-tokens").name
        reply = await embeddings.classify(self._dispatcher, given, caller)
        del given
        entries = (
            {"index": index, "object": "pooling", "data": _rows(list(each.probabilities), len(reply.labels))}
            for index, each in enumerate(reply.results)
        )
        return await self._send(request, _list_of("pool", reply, entries), reply.ByteSize())

    async def _send(self, request: web.Request, body: Json, size: int) -> web.StreamResponse:
        """Send a reply whose data has `size` bytes. A large one is encoded only as fast as the client reads it."""
        if size > INLINE_BYTES:
            return await self._http.send_large_json(request, body, size)
        return web.json_response(text=json_text(body))


def _new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(16)}"


def _list_of(prefix: str, reply: pb.ScoreResponse | pb.ClassifyResponse, entries: Iterator[Json]) -> Json:
    head = {"id": _new_id(prefix), "object": "list", "created": int(time.time()), "model": reply.model}
    return head | {"usage": _usage(reply.usage), "data": LargeItems(entries)}


def _classification(result: pb.Classification) -> Json:
    if result.probabilities:
        return {"label": result.label, "probs": list(result.probabilities), "num_classes": len(result.probabilities)}
    names = "label", "score", "start", "end", "text"
    return {"entities": [{name: getattr(entity, name) for name in names} for entity in result.entities]}


def _rows(values: list[float], width: int) -> list[list[float]]:
    return [values[start : start + width] for start in range(0, len(values), width)]


def _usage(usage: pb.Usage) -> Json:
    counts: Json = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
    return counts | {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}} if usage.cached_tokens else counts


def _cohere_meta(**billed_units: int) -> Json:
    return {"api_version": {"version": "2"}, "billed_units": billed_units}
