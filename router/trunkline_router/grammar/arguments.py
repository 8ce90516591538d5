"""Turns a tool's JSON Schema into a grammar for a format that does not write its arguments as JSON.

Numbers, and the nested values of tagged arguments, are still JSON, and llguidance compiles those.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import regex_to_lark

from trunkline_router.chat.formats import BareKeyArguments, TaggedArguments
from trunkline_router.chat.value_types import ValueTypes, resolve
from trunkline_router.grammar.lark import ANY_TEXT, Lark, either, quoted
from trunkline_router.grammar.schemas import Schema, with_options
from trunkline_router.grammar.string_formats import STANDARD_FORMATS
from trunkline_router.grammar.variants import variants

_KEY_CHARACTER = r'[^\s\x00-\x1f:,<>{}\[\]"]'  # The others end a key in one of the syntaxes.
_KEY = f"/{_KEY_CHARACTER}( ?{_KEY_CHARACTER}){{0,127}}/"
_WORDS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_NUMBER_KEYWORDS = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# A string that may also be of another type must not start as that type does, or the parser would read it as one.
_LOOKALIKES = {
    "number": r"/\s*-?[0-9][0-9.eE+-]*(\s*|[\n<](?s:.*))/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


def arguments_grammar(schema: Schema, syntax: dict[str, str], tokens: Mapping[str, int], lenient: bool) -> str:
    """Return the Lark grammar. `syntax` has the fields of a `TaggedArguments` or a `BareKeyArguments`."""
    lark = Lark(tokens)
    if "quote" in syntax:
        return lark.text(_BareKeys(schema, lark, lenient, BareKeyArguments(**syntax)).value(schema))
    return lark.text(_Tagged(schema, lark, lenient, TaggedArguments(**syntax)).arguments())


class _Compiler:
    """What the two syntaxes share."""

    def __init__(self, root: Schema, lark: Lark, lenient: bool) -> None:
        self._root, self._lark, self._lenient = root, lark, lenient

    def _refuse(self, what: str) -> None:
        if not self._lenient:
            raise ValueError(f"{what} cannot be enforced in this model's tool call format")

    def _json(self, schema: Schema) -> str:
        if schema["type"] in _WORDS:  # Templates teach some models to write True and None.
            values = schema.get("enum", _WORDS[schema["type"]])
            return either(quoted(spell(value)) for value in values for spell in (json.dumps, repr))
        return self._lark.rule(f"%json {json.dumps(with_options(schema, self._lenient))}")

    def _string(self, schema: Schema, close: str, *excluded: str) -> str:
        """Return a terminal for a string's text, which has no quotes or escapes, and never contains `close`."""
        conditions = [ANY_TEXT]
        if "enum" in schema:
            conditions, excluded = [either(map(quoted, schema["enum"]))], ()
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        conditions += map(_search, schema.get("patterns", ()))
        if "format" in schema:
            conditions.append(_search(f"^({STANDARD_FORMATS[schema['format']]})$"))
        conditions += (f"~{each}" for each in (f"({ANY_TEXT} {quoted(close)} {ANY_TEXT})", *excluded))
        return self._lark.rule(" & ".join(conditions), "TEXT")

    def _members(self, schema: Schema) -> tuple[list[tuple[str, Any, bool]], tuple[str, Any] | None]:
        """Return each listed property's key, schema and whether it is required.

        Only an object that lists none may have other keys. Their terminal and their values' schema come second.
        """
        for keyword in ("minProperties", "maxProperties"):
            if keyword in schema:
                self._refuse(keyword)
        required, others = dict.fromkeys(schema.get("required", ())), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        patterns = schema.get("patternProperties", {})
        if len(patterns) > (0 if properties else 1):
            self._refuse("patternProperties beside other properties")
        if properties:
            possible = (key for key in properties if key in required or variants(properties[key], self._root))
            return [(key, properties[key], key in required) for key in possible], None
        for pattern, each in patterns.items():
            return [], (self._lark.rule(f"{_KEY} & {_search(pattern)}", "KEY"), each)
        return [], None if others is False else (_KEY, others)


def _search(pattern: str) -> str:
    """Return a terminal for the texts in which a JSON Schema pattern is found."""
    alternatives, depth, start = [], 0, 0
    for token in re.finditer(r"\\.|\[(?:\\.|[^\]\\])*\]|[()|]|\Z", pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if not token[0] or (token[0] == "|" and not depth):
            text, start = pattern[start : token.start()], token.end()
            is_closed = re.search(r"(?<!\\)(\\\\)*\$\Z", text)
            before = "" if text.startswith("^") else "(?s:.*)"
            inner = (text[:-1] if is_closed else text).removeprefix("^")
            alternatives.append(f"{before}(?:{inner}){'' if is_closed else '(?s:.*)'}")
    return f"/{regex_to_lark('|'.join(alternatives), use_ascii='dw')}/"


class _Tagged(_Compiler):
    def __init__(self, root: Schema, lark: Lark, lenient: bool, tags: TaggedArguments) -> None:
        super().__init__(root, lark, lenient)
        self._tags, self._types = tags, ValueTypes(root).of_arguments()

    def arguments(self) -> str:
        return either(self._object(each) for each in variants(self._root, self._root))

    def _object(self, schema: Schema) -> str:
        if "enum" in schema:
            self._refuse("const or enum for all the arguments")
        listed, others = self._members(schema)
        members = [f"{self._argument(key, each)}{'' if is_required else '?'}" for key, each, is_required in listed]
        if others is not None:
            members.append(f"{self._argument(None, others[1], others[0])}*")
        return " ".join(members) or '""'

    def _argument(self, key: str | None, schema: Any, any_key: str = "") -> str:
        tags, lark = self._tags, self._lark
        if key is not None and not re.fullmatch(r'(?=\S)[^<>"\n]{1,256}(?<=\S)', key):
            raise ValueError(f"this model's tool call format cannot write the property name {key[:100]!r}")
        shows_type, close = "$is_string" in tags.open, tags.pad + tags.close
        types = () if shows_type else self._types.get(key, _LOOKALIKES) if key else _LOOKALIKES
        lookalikes = [each for kind, each in _LOOKALIKES.items() if kind in types]
        if schema is True and not shows_type:  # Any text is some value.
            schema, lookalikes = {"type": "string"}, []
        values: dict[bool, list[str]] = {True: [], False: []}
        for each in variants(schema, self._root):
            if each["type"] == "string":
                values[True].append(lark.text_until(self._string(each, tags.close, *lookalikes), close))
            else:
                values[False].append(f"{self._json(self._standalone(each))} {lark.layout(close)}")
        before, _, after = (tags.open + tags.pad).partition("$key")
        alternatives = []
        for is_string, each_value in values.items():
            flag = json.dumps(is_string)
            opening = lark.layout(tags.open + tags.pad, key=key, is_string=flag) if key else ""
            opening = opening or f"{lark.layout(before)} {any_key} {lark.layout(after, is_string=flag)}"
            alternatives += [f"{opening} {either(each_value)}"] if each_value else []
        return lark.rule(f"{either(alternatives)} {lark.layout(tags.after)}")

    def _standalone(self, variant: Schema) -> Schema:
        """Return a copy with its own definitions of what it refers to."""
        names: dict[str, str] = {}
        pending: list[str] = []

        def copied(value: Any) -> Any:
            if isinstance(value, list):
                return [copied(each) for each in value]
            if not isinstance(value, dict):
                return value
            result = {key: copied(each) for key, each in value.items()}
            if resolve(self._root, reference := value.get("$ref")) is not None:
                if reference not in names:
                    names[str(reference)] = str(len(names))
                    pending.append(str(reference))
                result["$ref"] = f"#/$defs/{names[str(reference)]}"
            return result

        schema: Schema = copied({key: value for key, value in variant.items() if key != "patterns"})
        definitions = {names[reference]: copied(resolve(self._root, reference)) for reference in pending}
        return schema | {"$defs": definitions}


class _BareKeys(_Compiler):
    def __init__(self, root: Schema, lark: Lark, lenient: bool, syntax: BareKeyArguments) -> None:
        super().__init__(root, lark, lenient)
        self._quote = syntax.quote
        self._names: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        """Return the name of a schema's rule. It is named before it is defined, because it may refer to itself."""
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = f"value{len(self._names)}"
            self._lark.define(name, either(each for one in variants(schema, self._root) for each in self._variant(one)))
        return self._names[key]

    def _variant(self, schema: Schema) -> Iterator[str]:
        lark, kind = self._lark, schema["type"]
        if kind == "string":
            yield f"{lark.layout(self._quote)} {lark.text_until(self._string(schema, self._quote), self._quote)}"
        elif kind in ("object", "array"):
            shapes = map(_exactly, schema["enum"]) if "enum" in schema else [schema]
            yield from map(self._object if kind == "object" else self._array, shapes)
        else:
            yield self._json({key: schema[key] for key in _NUMBER_KEYWORDS if key in schema})

    def _object(self, schema: Schema) -> str:
        listed, others = self._members(schema)
        if others is not None:
            member = self._lark.rule(f'{others[0]} ":" {self.value(others[1])}')
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last property back: `first` is the list from here if nothing came before, and `later` if it did.
        first = later = '""'
        for key, each, is_required in sorted(listed, key=lambda member: member[0].lower(), reverse=True):
            member = f"{self._key(key)} {self.value(each)}"
            first = self._lark.rule(f"{member} {later}" if is_required else f"{member} {later} | {first}")
            later = self._lark.rule(f'("," {member}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _key(self, key: str) -> str:
        if re.fullmatch(r"(?=\S)[^:,<{}\[\]]{1,256}(?<=\S)", key):
            return quoted(f"{key}:")
        return f'{self.value({"const": key})} ":"'

    def _array(self, schema: Schema) -> str:
        leading, others = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(others, list):
            leading, others = others, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not leading and others is not False and most != 0:
            leading = [others]
        leading, rest = leading[:most], ""
        if others is not False and most != len(leading):
            counts = f"{max(0, least - len(leading))},{'' if most is None else most - len(leading)}"
            rest = f'("," {self.value(others)}){{{counts}}}'
        for index in reversed(range(len(leading))):
            comma = '","' if index else ""
            rest = f"({comma} {self.value(leading[index])} {rest}){'' if index < least else '?'}"
        return f'"[" {rest} "]"'


def _exactly(value: dict[str, Any] | list[Any]) -> Schema:
    """Return a schema for just this object or array."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": each} for each in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
