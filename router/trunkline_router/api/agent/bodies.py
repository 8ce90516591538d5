"""Validates a request body against its msgspec type.

msgspec gets JSON that `strict_json` has parsed and whose lists the front has counted, so the limits come before the
cost. It ignores unknown fields, which these APIs' clients add with every release.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from trunkline_protos.errors import invalid
from trunkline_router.api.json_body import JsonFields

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
TokenCount = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]

_Body = TypeVar("_Body", bound=msgspec.Struct)
_MAX_QUOTED_CHARS = 100


class Typed(msgspec.Struct, tag_field="type"):
    """An object whose `type` says which member of a union it is."""


def load(body: JsonFields, kind: type[_Body]) -> _Body:
    """Return the body as `kind`, or raise INVALID_ARGUMENT for the field at fault. Null counts as absent."""
    given = {name: _as_integer(value) for name in kind.__struct_fields__ if (value := body.raw(name)) is not None}
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise invalid(*_explain(str(error))) from None


def _as_integer(value: Any) -> Any:
    """JSON has one number type, so some clients write 16.0 for an integer. A float field takes an integer too."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def _explain(message: str) -> tuple[str, str]:
    """Split msgspec's message into the field and its problem."""
    located = re.fullmatch(r"(?s)(.*) - at (?:`key` in )?`\$\.(.*)`", message)
    problem, field = located.groups() if located else (message, "")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return f"{field}.{missing[1]}".lstrip("."), "this field is required"
    if value := re.match("Invalid (?:enum )?value ", problem):
        return field, f"{problem[value.end() :][:_MAX_QUOTED_CHARS]} is not supported"
    return field or "body", problem[0].lower() + problem[1:].replace("`", "")


def array(value: Any) -> list[Any]:
    """Return JSON that has not been validated yet if it is an array, and otherwise an empty one."""
    return value if isinstance(value, list) else []


def objects(value: Any) -> Iterator[Json]:
    """Yield the objects in an array that has not been validated yet."""
    return (each for each in array(value) if isinstance(each, dict))


def check_count(field: str, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise invalid(field, f"{count} {what} exceed the limit of {limit}")


@contextlib.contextmanager
def refusing_surrogates() -> Iterator[None]:
    """JSON can spell half of a UTF-16 pair, which fails when the string is copied into a proto."""
    try:
        yield
    except UnicodeEncodeError:
        raise invalid("body", "a string has an unpaired UTF-16 surrogate") from None
