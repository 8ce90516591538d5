"""A prompt with `{column}` placeholders. Unlike `str.format`, a name may hold any character but a brace."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from trunkline_loadtest.datasets.text import normalize_name
from trunkline_protos.flags.values import BadValueError, utf8

_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


@dataclass(frozen=True)
class Template:
    text: str
    columns: tuple[str, ...]  # Normalized.

    @classmethod
    def parse(cls, text: str) -> Self:
        names = [match[1] for match in _TOKEN.finditer(utf8(text)) if match[0] not in ("{{", "}}")]
        if not all(name and normalize_name(name) for name in names):
            raise BadValueError(text, "text with {column} placeholders; write a literal brace as {{ or }}")
        return cls(text, tuple(dict.fromkeys(map(normalize_name, names))))

    def render(self, fields: Mapping[str, Any]) -> str:
        """A cell is inserted as it is, so braces in it are not expanded."""

        def fill(match: re.Match[str]) -> str:
            return as_text(fields[normalize_name(match[1])]) if match[1] else match[0][0]

        return _TOKEN.sub(fill, self.text)


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.hex()
    if isinstance(value, bool | list | dict):
        try:
            return json.dumps(value, ensure_ascii=False, default=as_text)
        except TypeError:  # A Parquet map can have keys that JSON cannot.
            return str(value)
    return "" if value is None else str(value)
