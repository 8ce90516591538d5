"""Turns a dataset's records into requests. It accepts prompts, chats, ShareGPT and OpenAI Batch API lines."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trunkline_loadtest.datasets.records import BadRecord, Record, is_undecoded, read_records
from trunkline_loadtest.datasets.sheets import Columns
from trunkline_loadtest.datasets.template import Template, as_text
from trunkline_loadtest.datasets.text import normalize_name

CHAT, COMPLETION, EMBEDDING, RERANK = ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"
CLASSIFY = "/classify"
_PROMPT_COLUMNS = ("messages", "conversations", "prompt", "question", "instruction", "text", "input")
_ID_COLUMNS = ("custom_id", "id")
_NUMBER_FIELDS = {"max_tokens": int, "seed": int, "temperature": float, "top_p": float}
_PASSTHROUGH_FIELDS = ("stop", "response_format", "tools", "tool_choice")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_MAX_WARNINGS = 20
_DEFAULT_QUERY = Template.parse("{query}")


@dataclass(frozen=True)
class DatasetSource:
    path: Path
    column: str | None = None
    encoding: str | None = None
    template: Template | None = None  # Makes the prompt. Every field is then data, and none is a sampling parameter.
    id_column: str | None = None
    query: Template | None = None  # For a reranker.
    one_line_header: bool = False  # Release 0.1.0 took the rest of a header with a line break in it for a row.

    @cached_property
    def columns(self) -> Columns:
        queried = self.query.columns if self.query else ()
        required = [*queried, *([normalize_name(self.id_column)] if self.id_column else [])]
        if self.template:
            required = [*self.template.columns, *required]
            return Columns(prompts=self.template.columns, required=required, unique=required)
        prompts = [normalize_name(self.column)] if self.column else [n for n in _PROMPT_COLUMNS if n not in queried]
        unique = [*prompts, *required, *_NUMBER_FIELDS, *_PASSTHROUGH_FIELDS, "system", "query"]
        return Columns(prompts=prompts, required=required, unique=unique, one_line_header=self.one_line_header)

    @property
    def text_field(self) -> str:
        """The field that a record has if it is only a text, as in a .txt file."""
        return normalize_name(self.column or "prompt")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One row of a dataset: either a request's `route` and `body`, or the `error` that makes it unusable."""

    number: int  # Starts at 1. Headers and blank lines are not counted.
    id: Any
    route: str = ""
    body: dict[str, Any] | None = None
    error: str = ""
    is_conversation: bool = False  # A recorded multi-turn chat, whose user turns can be replayed one by one.
    longest_cell: str = ""  # Of those that a template inserted.


class _RowError(Exception):
    pass


def read_rows(
    source: DatasetSource, route: str, notify: Callable[[str], None], report_unused: bool = True
) -> Iterator[Row]:
    """Yield the dataset's rows. `route` is the API route for rows that hold only a plain text."""
    warned = {"query", *source.columns.required}
    id_column = normalize_name(source.id_column or "")
    for number, record in enumerate(read_records(source.path, source.columns, source.encoding, notify), 1):
        unused: dict[str, Any] = {}
        identifier: Any = None if id_column else number
        try:
            fields, unused = _fields(record, source.text_field)
            if id_column:
                identifier = _id(fields[id_column]) if id_column in unused else None
            else:
                identifier = next((_id(unused.pop(key)) for key in _ID_COLUMNS if key in unused), number)
            if is_undecoded(record):
                raise _RowError("it has bytes that are not text in the file's encoding")
            if missing := [name for name in source.columns.required if name not in fields]:
                raise _RowError(f"it has no {missing[0]} field")
            row = _build_row(number, identifier, fields, unused, source, route)
        except (_RowError, RecursionError) as error:
            row, unused = Row(number=number, id=identifier, error=str(error)), {}
        for name in unused.keys() - warned if report_unused else ():
            if len(warned) < _MAX_WARNINGS:
                warned.add(name)
                notify(f"{source.path}: the field {name[:64]!r} is not used")
        yield row


def _id(value: Any) -> Any:
    return value if isinstance(value, str | int) else str(value)


def _fields(record: Record, text_field: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return all of a record's fields by their normalized names, and those that are not empty."""
    if isinstance(record, BadRecord):
        raise _RowError(record.message)
    if isinstance(record, str):
        record = {text_field: record}
    if not isinstance(record, dict):
        raise _RowError("expected an object or a string")
    named = [(normalize_name(key), value) for key, value in record.items()]
    filled = {name: value for name, value in named if value is not None}
    return dict(named) | filled, filled


def _build_row(
    number: int, identifier: Any, fields: dict[str, Any], unused: dict[str, Any], source: DatasetSource, route: str
) -> Row:
    """Build a row's request. The fields that it uses are removed from `unused`, so the caller can report the rest."""
    longest_cell, name = "", ""
    if source.template:
        content: Any = _render(source.template, fields)
        longest_cell = max((as_text(fields[each]) for each in source.template.columns), key=len)
        unused = {}
    elif "body" in unused and "url" in unused and not _is_data(unused, source):
        url, body = unused.pop("url"), unused.pop("body")
        if unused.pop("method", "POST") != "POST" or url not in ROUTES or not isinstance(body, dict):
            raise _RowError(f"method must be POST, body must be an object, and url must be one of {', '.join(ROUTES)}")
        return Row(number=number, id=identifier, route=url, body=_check_serializable(body))
    else:
        name, content = _take_prompt(unused, source.columns.prompts)
    if route in (EMBEDDING, CLASSIFY):
        body = {"input": content}
    elif route == RERANK:
        if source.query is None and "query" not in fields:
            raise _RowError("it has no query field; give the reranker's query with --query")
        body = {"query": _render(source.query or _DEFAULT_QUERY, fields), "documents": [content]}
        body["return_documents"] = False
    else:
        route, body = _generation(content, unused, route)
    return Row(
        number=number,
        id=identifier,
        route=route,
        body=_check_serializable(body),
        is_conversation=name == "conversations" and route == CHAT,
        longest_cell=longest_cell,
    )


def _is_data(fields: dict[str, Any], source: DatasetSource) -> bool:
    """A table of web pages also has `url` and `body`. An OpenAI batch line has an object as its body, or no prompt."""
    return not isinstance(fields["body"], dict) and any(name in fields for name in source.columns.prompts)


def _render(template: Template, fields: dict[str, Any]) -> str:
    if template.columns and not any(as_text(fields[name]).strip() for name in template.columns):
        raise _RowError(f"{' and '.join(template.columns)} {'are' if template.columns[1:] else 'is'} empty")
    return template.render(fields)


def _take_prompt(fields: dict[str, Any], prompt_columns: Collection[str]) -> tuple[str, str | list[Any]]:
    if (name := next((each for each in prompt_columns if each in fields), None)) is None:
        raise _RowError(f"it has no {' or '.join(prompt_columns)} field")
    content = fields.pop(name)
    if name == "instruction" and isinstance(content, str) and isinstance(fields.get("input"), str):
        content = f"{content}\n\n{fields.pop('input')}".strip()
    if name in _PROMPT_COLUMNS[:2] and isinstance(content, str):
        try:
            content = json.loads(content)
        except ValueError as error:
            raise _RowError(f"{name} is not JSON: {error}") from None
    if not content or not isinstance(content, str | list) or (isinstance(content, str) and content.isspace()):
        raise _RowError(f"{name} must be non-empty text or a list of messages")
    return name, content


def _generation(content: str | list[Any], fields: dict[str, Any], route: str) -> tuple[str, dict[str, Any]]:
    body = {key: _number(key, fields.pop(key)) for key in _NUMBER_FIELDS if key in fields}
    body |= {key: _parse_json_cell(fields.pop(key)) for key in _PASSTHROUGH_FIELDS if key in fields}
    if isinstance(content, str) and route == COMPLETION:
        return route, body | {"prompt": content}
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else _messages(content)
    system = [{"role": "system", "content": fields.pop("system")}] if "system" in fields else []
    return CHAT, body | {"messages": system + messages}


def _parse_json_cell(value: Any) -> Any:
    """Parse a string that holds a JSON list or object, which is how a CSV cell has to store one."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and isinstance(parsed := json.loads(value), list | dict):
            return parsed
    return value


def _role(name: object) -> str:
    return _ROLES.get(name := str(name).strip().lower(), name)


def _check_serializable(body: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(body, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise _RowError(f"it cannot be sent as JSON: {error}") from None
    return body


def _number(name: str, value: Any) -> Any:
    """Parse a number as spreadsheets write it: 16 as "16.0", and 0.5 as "0,5" in many locales.

    Ranges are left for the server to check.
    """
    if isinstance(value, str):
        if _NUMBER_FIELDS[name] is int and value.lstrip("-").isdecimal() and len(value) < 30:
            return int(value)
        if _NUMBER_FIELDS[name] is int and value[-4:-3] in (",", "."):
            raise _RowError(f"{name} {value[:40]!r} may have a thousands separator; write it with digits only")
        try:
            value = float(value.replace(",", "."))
        except ValueError:
            raise _RowError(f"{name} {value[:40]!r} is not a number") from None
    return int(value) if _NUMBER_FIELDS[name] is int and isinstance(value, float) and value.is_integer() else value


def _messages(turns: list[Any]) -> list[dict[str, Any]]:
    """Convert turns to OpenAI messages. Trailing assistant turns are dropped, because the model generates those."""
    if not all(isinstance(turn, dict) for turn in turns):
        raise _RowError("each message must be an object")
    messages = [
        {"role": _role(turn["from"]), "content": turn.get("value")} if "from" in turn else turn for turn in turns
    ]
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()
    if not messages:
        raise _RowError("it has no message to answer")
    return messages
