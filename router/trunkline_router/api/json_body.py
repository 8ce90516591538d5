"""Typed access to a JSON request body. Null counts as absent, and every error names the field at fault."""

import json
from collections.abc import Mapping, Set
from itertools import islice
from typing import Any, TypeVar

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.v1.inference_pb2 import POOL_BATCH, POOL_INTERACTIVE, Pool
from trunkline_router.grammar.builder import MAX_GRAMMAR_BYTES

_T = TypeVar("_T", bool, int, float, str, list[Any], dict[str, Any])
_Unread = tuple[str, dict[str, None]]  # An object's path, and its keys that have not been read.
_MAX_UNKNOWN_KEYS = 20_000  # They are only logged, so any more are left out.
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


def convert(field: str, value: Any, kind: type[_T]) -> _T:
    """Return a JSON value as `kind`, or raise INVALID_ARGUMENT."""
    # JSON has one number type, so clients write 16.0 for an integer and 1 for a float.
    is_number = (kind, type(value)) == (float, int) and abs(value) < 1e300
    is_whole = (kind, type(value)) == (int, float) and value.is_integer()
    if type(value) is not kind and not is_number and not is_whole:
        raise invalid(field, f"expected {_KINDS[kind]}")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(field, "the string has an unpaired UTF-16 surrogate") from None
    return value if type(value) is kind else kind(value)


def bounded(field: str, value: Any, low: int = 0, high: int = 2**32 - 1) -> int:
    """Return a JSON value as an integer in an inclusive range, or raise INVALID_ARGUMENT."""
    if not low <= (number := convert(field, value, int)) <= high:
        raise invalid(field, f"expected an integer from {low} to {high}")
    return number


def schema_text(field: str, schema: Any) -> str:
    """Return the schema as JSON. One that is surely too large is refused first, which is faster than encoding it."""
    pending, least_bytes = [schema], 0
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            # An entry is followed by a comma and a space, and a key also has its quotes, a colon and a space.
            least_bytes += 6 * len(value) + sum(map(len, value)) if isinstance(value, dict) else 2 * len(value)
        elif isinstance(value, str):
            least_bytes += len(value)
        if least_bytes > MAX_GRAMMAR_BYTES:
            raise invalid(field, f"the schema is too large; the limit is {MAX_GRAMMAR_BYTES} bytes")
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return json.dumps(schema)


class JsonFields:
    """One JSON object of a request. It tracks which keys were never read, in itself and in its children."""

    def __init__(self, values: dict[str, Any], path: str = "", all_unread: list[_Unread] | None = None) -> None:
        self._unread = dict.fromkeys(key for key, value in values.items() if value is not None)
        self._values = values
        self._path = path
        # A list of the objects themselves would be a reference cycle, which keeps the parsed body in memory.
        self._all_unread = all_unread or []
        self._all_unread.append((path, self._unread))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    @property
    def unread(self) -> Set[str]:
        """The keys with a value that have not been read yet."""
        return self._unread.keys()

    def name(self, key: str) -> str:
        """Return the key's full path in the body, such as `messages[0].role`."""
        return f"{self._path}.{key}" if self._path else key

    def invalid(self, key: str, problem: str) -> TrunklineError:
        return invalid(self.name(key), problem)

    def raw(self, key: str) -> Any:
        """Return the key's value without checking its type, and mark the key as read."""
        self._unread.pop(key, None)
        return self._values.get(key)

    def get(self, key: str, kind: type[_T]) -> _T | None:
        return None if (value := self.raw(key)) is None else convert(self.name(key), value, kind)

    def text(self, key: str) -> str:
        return self.get(key, str) or ""

    def flag(self, key: str) -> bool:
        return self.get(key, bool) or False

    def require(self, key: str, kind: type[_T]) -> _T:
        if (value := self.get(key, kind)) is None:
            raise self.invalid(key, "this field is required")
        return value

    def integer(self, key: str, low: int = 0, high: int = 2**32 - 1) -> int | None:
        return None if (value := self.raw(key)) is None else bounded(self.name(key), value, low, high)

    def pool(self) -> Pool.ValueType:
        if (pool := self.get("pool", str)) not in (None, "interactive", "batch"):
            raise self.invalid("pool", "expected interactive or batch")
        return POOL_BATCH if pool == "batch" else POOL_INTERACTIVE

    def child(self, key: str) -> "JsonFields":
        """Return a nested object, which is empty if the key is absent."""
        return JsonFields(self.get(key, dict) or {}, self.name(key), self._all_unread)

    def children(self, key: str, limit: int) -> "list[JsonFields]":
        """Return the objects of an array that may have up to `limit` entries."""
        if len(items := self.get(key, list) or []) > limit:
            raise self.invalid(key, f"{len(items)} entries exceed the limit of {limit}")
        names = [f"{self.name(key)}[{index}]" for index in range(len(items))]
        return [
            JsonFields(convert(name, item, dict), name, self._all_unread)
            for name, item in zip(names, items, strict=True)
        ]

    def skip(self, *keys: str) -> None:
        """Mark keys as read that are accepted but have no effect on the output."""
        for key in keys:
            self.raw(key)

    def reject_unsupported(self, no_op_values: Mapping[str, tuple[Any, ...]], advice: str = "") -> None:
        """Raise if one of these unsupported keys is set, unless it is empty or has one of its listed no-op values."""
        for key, values in no_op_values.items():
            if (value := self.raw(key)) not in (None, "", [], {}) and value not in values:
                raise self.invalid(key, "this field is not supported" + (advice and f"; {advice}"))

    def unknown(self) -> set[tuple[str, str]]:
        """Return the keys that were never read, as pairs of the enclosing top-level field and the key."""
        unread = ((path, key) for path, keys in self._all_unread for key in keys)
        return {(path.split("[")[0].split(".")[0], key) for path, key in islice(unread, _MAX_UNKNOWN_KEYS)}
