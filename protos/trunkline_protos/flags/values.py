"""Parsers for the values of flags.

Each takes the text from a command line, or the value that a Python caller passed, and returns the normalized value.
Parsing a result again returns it unchanged. A bad value raises BadValueError, which says what was expected.
"""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

_MAX_JSON_CHARS = 1 << 16
_MAX_JSON_DEPTH = 32
_MAX_QUOTED_CHARS = 200
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class BadValueError(argparse.ArgumentTypeError):
    """argparse prints the message of this error type, and replaces the message of any other."""

    def __init__(self, value: object, expected: str) -> None:
        super().__init__(f"{repr(value)[:_MAX_QUOTED_CHARS]} is not {expected}")


class OneOf:
    """One of a fixed set of names. An alias is replaced by the name that it stands for."""

    def __init__(self, *choices: str, aliases: Mapping[str, str] | None = None) -> None:
        self.choices = choices
        self.aliases = aliases or {}

    def __call__(self, value: object) -> str:
        if isinstance(value, str) and (name := self.aliases.get(value, value)) in self.choices:
            return name
        raise BadValueError(value, f"one of {', '.join(self.choices)}")


def integer(low: int, high: int = 2**31 - 1) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if re.fullmatch(r"-?[0-9]{1,20}", text := str(value)) and low <= int(text) <= high:
            return int(text)
        raise BadValueError(value, f"a whole number from {low} to {high}")

    return parse


def token_count(low: int, high: int = 2**31 - 1) -> Callable[[object], int]:
    """A whole number that may have vLLM's suffixes: 32k is 32,000, and 32K is 32,768."""

    def parse(value: object) -> int:
        if not (found := re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]{1,10})?)([kmgKMG])", str(value))):
            return integer(low, high)(value)
        if not low <= (count := int(Decimal(found[1]) * _MULTIPLES[found[2]])) <= high:
            raise BadValueError(value, f"a whole number from {low} to {high}")
        return count

    return parse


def number(low: float, high: float = 1e6) -> Callable[[object], float]:
    def parse(value: object) -> float:
        with contextlib.suppress(ValueError):
            if low <= (parsed := float(str(value))) <= high:
                return parsed
        raise BadValueError(value, f"a number from {low:g} to {high:g}")

    return parse


def switch(value: object) -> bool:
    """A flag that is on or off. The words are YAML's."""
    word = str(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise BadValueError(value, "true or false")
    return word in ("true", "yes", "on")


def duration(value: object) -> float:
    """Returns seconds. Text must have a unit, and a Python number is in seconds."""
    seconds = 0.0
    if isinstance(value, str):
        if found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s)", value):
            seconds = float(found[1]) / (1000 if found[2] == "ms" else 1)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    if not 0 < seconds <= 1e9:
        raise BadValueError(value, "a time such as 100ms or 1.5s")
    return seconds


def matching(value: object, pattern: str, expected: str) -> str:
    if isinstance(value, str) and re.fullmatch(pattern, value):
        return value
    raise BadValueError(value, expected)


def json_value(text: str) -> Any:
    if len(text) > _MAX_JSON_CHARS:
        raise BadValueError(text, f"JSON of up to {_MAX_JSON_CHARS:,} characters")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadValueError(text, f"JSON ({error})") from None


def json_object(value: object) -> dict[str, Any]:
    parsed = json_value(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise BadValueError(value, "a JSON object")
    level: list[Any] = [parsed]
    for _ in range(_MAX_JSON_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise BadValueError(value, f"JSON of up to {_MAX_JSON_DEPTH} levels")
    return parsed


def device_name(value: object) -> str:
    return matching(value, r"auto|cpu|cuda(:[0-9]{1,2})?", "auto, cpu, cuda or cuda:N")


def folder(value: object) -> Path:
    text = matching(str(value) if isinstance(value, Path) else value, r"[^\0\ud800-\udfff]+", "the path of a folder")
    return Path(os.path.expanduser(text))


def utf8(value: object) -> str:
    return matching(value, r"(?s)[^\ud800-\udfff]+", "valid UTF-8 text of at least one character")
