"""Reads the journal in the input's order, as cells. Its index is a temporary file, so memory stays flat."""

import base64
import json
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from trunkline.commands.batch.tables.columns import Column, Kind, Vector, schema_columns

_OFFSET = struct.Struct("<Q")
# A table has those of these columns that any of its rows needs, in this order.
_COLUMNS = ("answer", "reasoning", "tool_calls", "embedding", "label", "score", "results", "entities")
_STATUS_COLUMNS = ("finish_reason", "truncated", "error")


class Answers:
    def __init__(self, journal: BinaryIO, index: BinaryIO, schema: Mapping[str, Any] | None) -> None:
        self._journal, self._index = journal, index
        self._fields = schema_columns(schema or {})
        found, offset = {"error": Column("error")}, 0
        for line in journal:
            entry = json.loads(line)
            os.pwrite(index.fileno(), _OFFSET.pack(offset), (entry["row"] - 1) * _OFFSET.size)
            offset += len(line)
            fields, cells = self._split(entry)
            for column in self._fields:
                column.observe(fields.get(column.name))
            for name, value in cells.items():
                found.setdefault(name, Column(name)).observe(value)
        if "score" in found:
            found["score"].kinds.add(Kind.NUMBER)
        self._others = [found[name] for name in (*_COLUMNS, *_STATUS_COLUMNS) if name in found]
        self.columns = [*self._fields, *self._others]

    def __iter__(self) -> Iterator[list[Any]]:
        self._index.seek(0)
        while packed := self._index.read(_OFFSET.size):
            self._journal.seek(_OFFSET.unpack(packed)[0])
            fields, cells = self._split(json.loads(self._journal.readline()))
            yield [*(fields.get(each.name) for each in self._fields), *(cells.get(each.name) for each in self._others)]

    def _split(self, entry: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the values of the schema's fields, and the other cells."""
        if entry["error"]:
            return {}, {"error": entry["error"]["message"]}
        cells = _response_cells(entry["response"]["body"])
        if "truncated" in entry:
            cells["truncated"] = entry["truncated"]
        # The runner has checked that the answer is JSON.
        if self._fields and "answer" in cells and isinstance(fields := json.loads(cells["answer"]), dict):
            del cells["answer"]
            return fields, cells
        return {}, cells


def answer_text(choice: Mapping[str, Any]) -> str | None:
    text: str | None = choice["message"].get("content") if "message" in choice else choice.get("text")
    return text


def _response_cells(body: dict[str, Any]) -> dict[str, Any]:
    """A request for several answers, which only an OpenAI batch line can make, gets them all under `results`."""
    items = body.get("choices") or body.get("results") or body.get("data") or []
    if len(items) != 1:
        return {"results": items}
    (item,) = items
    if "choices" in body:
        message = item.get("message") or {}
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        optional = {"reasoning": reasoning, "tool_calls": message.get("tool_calls")}
        cells = {"answer": answer_text(item), "finish_reason": item.get("finish_reason")}
        return cells | {name: value for name, value in optional.items() if value}
    if "embedding" in item:
        vector = item["embedding"]
        values = memoryview(base64.b64decode(vector)).cast("f") if isinstance(vector, str) else vector
        return {"embedding": Vector(values)}
    if "relevance_score" in item:
        return {"score": item["relevance_score"]}
    if "probs" in item:
        return {"label": item["label"], "score": max(item["probs"])}
    return {"entities": item["entities"]} if "entities" in item else {"results": items}
