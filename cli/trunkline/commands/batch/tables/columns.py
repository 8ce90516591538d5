"""The names and types of a table's new columns. A type is the narrowest that holds every value exactly."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from trunkline_loadtest.datasets.text import normalize_name


class Kind(Enum):
    TEXT = auto()  # Lists and objects are written as JSON.
    BOOLEAN = auto()
    INTEGER = auto()
    LONG_INTEGER = auto()  # It fits in 64 bits, but a float would round it.
    NUMBER = auto()
    VECTOR = auto()


class Vector(list[float]):
    """An embedding, which Parquet stores as a list of float32."""


@dataclass
class Column:
    name: str
    kinds: set[Kind] = field(default_factory=set)

    def observe(self, value: Any) -> None:
        if isinstance(value, int) and not isinstance(value, bool) and -(2**63) <= value < 2**63:
            self.kinds.add(Kind.INTEGER if abs(value) <= 2**53 else Kind.LONG_INTEGER)
        elif value is not None:
            self.kinds.add({bool: Kind.BOOLEAN, float: Kind.NUMBER, Vector: Kind.VECTOR}.get(type(value), Kind.TEXT))

    @property
    def kind(self) -> Kind:
        kinds = self.kinds - {Kind.INTEGER} if self.kinds & {Kind.NUMBER, Kind.LONG_INTEGER} else self.kinds
        return next(iter(kinds)) if len(kinds) == 1 else Kind.TEXT


def schema_columns(schema: Mapping[str, Any]) -> list[Column]:
    """One column for each property of a JSON Schema's object, with the type that the schema declares."""
    properties = _followed(schema, schema).get("properties")
    if not isinstance(properties, dict):
        return []
    return [Column(name, _declared_kinds(each, schema)) for name, each in properties.items()]


def _followed(node: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follows a local $ref. If it leads nowhere, the values alone decide the column's type."""
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        node = root
        for key in reference.split("/")[1:]:
            node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def _declared_kinds(node: Any, root: Mapping[str, Any]) -> set[Kind]:
    node = _followed(node, root)
    options = node.get("anyOf") if isinstance(node.get("anyOf"), list) else []
    types = [each.get("type") for each in (node, *(_followed(option, root) for option in options or ()))]
    names = {str(name) for each in types for name in (each if isinstance(each, list) else [each])} - {"None", "null"}
    kinds = {"boolean": Kind.BOOLEAN, "integer": Kind.INTEGER, "number": Kind.NUMBER}
    return {kinds.get(name, Kind.TEXT) for name in names}


def free_names(wanted: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Adds _2, _3 and so on to a name that is taken. Case is ignored, as it is in spreadsheets and SQL."""
    wanted, used, names = list(wanted), set(map(normalize_name, taken)), []
    reserved = set(map(normalize_name, wanted))
    for name in wanted:
        free, count = name, 1
        while (key := normalize_name(free)) in used or (count > 1 and key in reserved):
            count += 1
            free = f"{name}_{count}"
        used.add(key)
        names.append(free)
    return names
