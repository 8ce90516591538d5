"""Builds the OpenAPI document from the routes that are registered."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from trunkline_router.api.about.schemas import REFERENCE, Json, build_schemas
from trunkline_router.api.http import Route


class _Operation(NamedTuple):
    summary: str
    body: str | None = None  # The name of its schema.
    reply_types: tuple[str, ...] = ("application/json",)


_TEXT = ("text/plain",)
_MAY_STREAM = ("application/json", "text/event-stream")
_MODEL_OPERATIONS = {
    "": _Operation("A model's KServe metadata"),
    "/infer": _Operation("Run a one-shot model", "InferRequest"),
    "/ready": _Operation("Whether a model is ready"),
    "/config": _Operation("A model's Triton configuration"),
    "/stats": _Operation("A model's Triton statistics"),
}
# By path. A test fails if a route is missing.
_OPERATIONS = {
    "/": _Operation("The list of paths", reply_types=_TEXT),
    "/health": _Operation("Whether the router is ready for requests", reply_types=_TEXT),
    "/live": _Operation("Whether the router is alive", reply_types=_TEXT),
    "/metrics": _Operation("The router's Prometheus metrics", reply_types=_TEXT),
    "/metrics/workers": _Operation("Every worker's metrics"),
    "/version": _Operation("Trunkline's version"),
    "/openapi.json": _Operation("This document"),
    "/tokenize": _Operation("Tokenize a prompt or a chat", "TokenizeRequest"),
    "/detokenize": _Operation("Turn token ids into text", "DetokenizeRequest"),
    "/v1/chat/completions": _Operation("OpenAI's chat completions", "ChatCompletionRequest", _MAY_STREAM),
    "/v1/completions": _Operation("OpenAI's text completions", "CompletionRequest", _MAY_STREAM),
    "/v1/responses": _Operation("OpenAI's Responses API, with no stored state", "ResponsesRequest", _MAY_STREAM),
    "/v1/responses/input_tokens": _Operation("Count a response's input tokens", "ResponsesRequest"),
    "/v1/messages": _Operation("Anthropic's Messages API", "MessagesRequest", _MAY_STREAM),
    "/v1/messages/count_tokens": _Operation("Count a message's input tokens", "CountTokensRequest"),
    "/v1/embeddings": _Operation("OpenAI's embeddings", "EmbeddingRequest"),
    **dict.fromkeys(
        ("/rerank", "/v1/rerank", "/v2/rerank"),
        _Operation("Order documents by their relevance to a query", "RerankRequest"),
    ),
    **dict.fromkeys(("/score", "/v1/score"), _Operation("Score pairs of texts", "ScoreRequest")),
    "/classify": _Operation("Label texts, or find their entities", "ClassifyRequest"),
    "/pooling": _Operation("A token classifier's probabilities for each token", "ClassifyRequest"),
    "/v2/embed": _Operation("Cohere's embeddings", "CohereEmbedRequest"),
    "/v1/models": _Operation("The served models"),
    "/v1/models/{name}": _Operation("One served model"),
    "/v1/load_lora_adapter": _Operation("Load a LoRA adapter on every worker", "LoadAdapterRequest", _TEXT),
    "/v1/unload_lora_adapter": _Operation("Unload a LoRA adapter from every worker", "UnloadAdapterRequest", _TEXT),
    "/v2": _Operation("The server's KServe metadata"),
    "/v2/health/live": _Operation("KServe's liveness probe"),
    "/v2/health/ready": _Operation("KServe's readiness probe"),
    "/v2/repository/index": _Operation("The served models, as Triton lists them"),
    "/v2/repository/models/{name}/load": _Operation("Load or reload a repository's model on every worker"),
    "/v2/repository/models/{name}/unload": _Operation("Unload a repository's model from every worker"),
    "/v2/models/stats": _Operation("Every model's Triton statistics"),
    **{
        f"/v2/models/{{name}}{version}{action}": operation
        for version in ("", "/versions/{version}")
        for action, operation in _MODEL_OPERATIONS.items()
    },
}
_ERRORS = {  # By prefix.
    "/v1/messages": "AnthropicError",
    **dict.fromkeys(("/v2/rerank", "/v2/embed"), "OpenAIError"),
    "/v2": "KServeError",
    "": "OpenAIError",
}


def build_document(version: str, routes: Iterable[tuple[str, str, Route | None]]) -> Json:
    """`routes` is what `HttpServer.list_routes` returns."""
    paths: dict[str, Json] = {}
    schemes = {"bearer": {"type": "http", "scheme": "bearer"}}
    for method, path, route in routes:
        operation = paths.setdefault(path, {})[method.lower()] = _describe(method, path)
        if route is not None:
            operation["security"] = [{"bearer": []}]
            if header := route.key_header:
                schemes[header] = {"type": "apiKey", "in": "header", "name": header}
                operation["security"].append({header: []})
    description = (
        "Replies have the shapes of the APIs that the routes implement. A key is needed only if the router has keys."
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Trunkline", "version": version, "description": description},
        "paths": paths,
        "components": {"schemas": build_schemas(), "securitySchemes": schemes},
    }


def _describe(method: str, path: str) -> Json:
    summary, body, reply_types = _OPERATIONS.get(path, _Operation(""))
    error = next(name for prefix, name in _ERRORS.items() if path.startswith(prefix))
    operation = {
        "operationId": "_".join([method.lower(), *re.findall(r"\w+", path)]),
        "summary": summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            "200": {"description": "Success", "content": {each: {} for each in reply_types}},
            "default": {"description": "An error", "content": _json_content(error)},
        },
    }
    return operation | {"requestBody": {"required": True, "content": _json_content(body)}} if body else operation


def _json_content(schema: str) -> Json:
    return {"application/json": {"schema": {"$ref": REFERENCE.format(name=schema)}}}
