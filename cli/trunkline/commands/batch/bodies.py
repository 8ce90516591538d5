"""Applies the command's flags to each row's request, and refuses those that the model cannot obey."""

from typing import Any

from trunkline.commands.batch.job import BatchConfig
from trunkline.commands.batch.truncation import is_system
from trunkline_loadtest.datasets import rows
from trunkline_loadtest.errors import BenchError

GENERATING_ROUTES = (rows.CHAT, rows.COMPLETION)
_ONE_SHOT_TASKS = {
    "embed": (rows.EMBEDDING, "an embedding model"),
    "rerank": (rows.RERANK, "a reranker"),
    "classify-text": (rows.CLASSIFY, "a classifier"),
    "classify-tokens": (rows.CLASSIFY, "a classifier"),
}


def choose_route(config: BatchConfig, model: str, task: str, has_answers: bool) -> str:
    """Returns the route for rows that hold a plain text."""
    if config.source.query and task != "rerank":
        raise BenchError(f"{model} is not a reranker, so --query does not apply")
    if task in ("classify-image", "tensors"):
        raise BenchError(f"{model} does not take text, and batch sends nothing else")
    if task not in _ONE_SHOT_TASKS:
        if config.truncate and not config.raw and "max_tokens" not in config.defaults:
            raise BenchError("--truncate needs --max-tokens, to know how much of the context to leave for the answer")
        return rows.COMPLETION if config.raw else rows.CHAT
    route, kind = _ONE_SHOT_TASKS[task]
    # Release 0.1.0 let a reranker's run begin with these flags.
    if (config.defaults or config.raw) and not has_answers:
        raise BenchError(f"{model} is {kind}, so --raw and the sampling flags do not apply")
    if config.system or config.schema is not None:
        raise BenchError(f"{model} is {kind}, so --system and --json-schema do not apply")
    return route


def request_body(config: BatchConfig, model: str, route: str, row_body: dict[str, Any]) -> dict[str, Any]:
    generates = route in GENERATING_ROUTES
    body = {"model": model, **(config.defaults if generates else {}), **row_body, "pool": "batch"}
    if config.model:
        body["model"] = model
    if "max_completion_tokens" in row_body and "max_tokens" not in row_body:
        body.pop("max_tokens", None)
    for key in ("stream", "stream_options"):
        body.pop(key, None)
    if config.truncate and not generates:
        body.setdefault("truncate", True)
    if config.schema is not None and generates:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": config.schema}}
    if config.system and isinstance(messages := body.get("messages"), list) and not any(map(is_system, messages)):
        body["messages"] = [{"role": "system", "content": config.system}, *messages]
    return body


def conflict(config: BatchConfig, row: rows.Row) -> str:
    """Says why a row cannot obey the flags, if it cannot."""
    if config.schema is not None and "response_format" in (row.body or {}):
        return "it has its own response_format, so --json-schema cannot apply"
    if config.system and row.route == rows.COMPLETION:
        return "it is a plain prompt, so --system cannot apply"
    return ""
