"""Sends a chaos run's request over gRPC or HTTP, and returns its answer."""

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any, Protocol

import aiohttp
from google.protobuf.json_format import MessageToDict

from trunkline_loadtest.chaos.answers import Answer, add_delta
from trunkline_loadtest.chaos.requests import Arguments, Request
from trunkline_loadtest.client.http import HttpServer
from trunkline_loadtest.errors import BenchError
from trunkline_protos.v1 import inference_pb2 as pb


class GrpcClient(Protocol):
    """The Python client, which this package cannot import."""

    async def generate(self, *args: Any, **kwargs: Any) -> pb.GenerateResponse: ...
    def stream(self, *args: Any, **kwargs: Any) -> AsyncGenerator[pb.GenerateResponse]: ...
    async def embed(self, *args: Any, **kwargs: Any) -> pb.EmbedResponse: ...
    async def rerank(self, *args: Any, **kwargs: Any) -> pb.RerankResponse: ...
    async def tokenize(self, *args: Any, **kwargs: Any) -> list[int]: ...
    async def close(self) -> None: ...


async def ask_grpc(client: GrpcClient, request: Request, streamed: bool) -> Answer:
    if request.task == "embed":
        embeddings = (await client.embed(**request.arguments)).embeddings
        return {f"embeddings.{index}": list(each.values) for index, each in enumerate(embeddings)}
    if request.task == "rerank":
        results = (await client.rerank(**request.arguments)).results
        return {f"scores.{each.index}": [each.score] for each in results}
    answer: Answer = {}
    if streamed:
        async with contextlib.aclosing(client.stream(**request.arguments)) as responses:
            async for response in responses:
                _add_response(answer, response)
    else:
        _add_response(answer, await client.generate(**request.arguments))
    return answer


async def ask_http(server: HttpServer, request: Request, streamed: bool) -> Answer:
    route, body = _to_openai(request, streamed)
    async with server.session.post(f"{server.api}/{route}", json=body) as response:
        if response.status != 200:
            raise BenchError(f"HTTP {response.status}: {await response.text()}")
        if request.task == "embed":
            return {f"embeddings.{each['index']}": each["embedding"] for each in (await response.json())["data"]}
        if request.task == "rerank":
            results = (await response.json())["results"]
            return {f"scores.{each['index']}": [each["relevance_score"]] for each in results}
        answer: Answer = {}
        for chunk in await _read_events(response) if streamed else [await response.json()]:
            for choice in chunk["choices"]:
                add_delta(answer, f"choices.{choice['index']}", choice)
            if usage := chunk.get("usage"):
                answer["usage"] = [usage["prompt_tokens"], usage["completion_tokens"]]
        return answer


def _add_response(answer: Answer, response: pb.GenerateResponse) -> None:
    for choice in response.choices:
        fields = MessageToDict(choice, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        if not choice.finish_reason:
            del fields["finish_reason"]
        add_delta(answer, f"choices.{choice.index}", fields)
    if response.HasField("usage"):
        answer["usage"] = [response.usage.prompt_tokens, response.usage.completion_tokens]


async def _read_events(response: aiohttp.ClientResponse) -> list[dict[str, Any]]:
    events = [line[6:] for line in (await response.read()).splitlines() if line.startswith(b"data: ")]
    if events[-1:] != [b"[DONE]"]:
        raise BenchError(f"the stream ended with {b''.join(events[-1:]).decode()!r}")
    return [json.loads(event) for event in events[:-1]]


def _to_openai(request: Request, streamed: bool) -> tuple[str, Arguments]:
    """Returns the route and the body. Arguments that are not named here have the same name in both APIs."""
    body = dict(request.arguments)
    if request.task == "embed":
        return "embeddings", {"input": body.pop("texts"), **body}
    if request.task == "rerank":
        return "rerank", body
    body["return_token_ids"] = True
    if streamed:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    for name, field in (("json_schema", "json"), ("grammar", "grammar")):
        if name in body:
            body["structured_outputs"] = {field: body.pop(name)}
    if "tools" in body:
        body["tools"] = [{"type": "function", "function": tool} for tool in body["tools"]]
    if isinstance(body["prompt"], str):
        return "completions", body
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return "chat/completions", {"messages": list(map(_to_openai_message, body.pop("prompt"))), **body}


def _to_openai_message(message: Arguments) -> Arguments:
    if "parts" not in message:
        return message
    content = [
        {"type": "image_url", "image_url": part["image"]} if "image" in part else {"type": "text", **part}
        for part in message["parts"]
    ]
    return {"role": message["role"], "content": content}
