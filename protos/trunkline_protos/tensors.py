"""KServe's tensor types, and their raw form."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

# Each type's code, in struct's and NumPy's notation.
CODES = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
BYTES = "BYTES"
_LENGTH = struct.Struct("<I")


def datatype_of(config_type: str) -> str:
    """From the name that a model's config has for it."""
    return BYTES if config_type == "TYPE_STRING" else config_type.removeprefix("TYPE_")


def config_type_of(datatype: str) -> str:
    return "TYPE_STRING" if datatype == BYTES else f"TYPE_{datatype}"


def pack(datatype: str, values: Sequence[Any]) -> bytes:
    """Raises struct.error or OverflowError for a value that does not fit."""
    if datatype == BYTES:
        return b"".join(part for value in values for part in (_LENGTH.pack(len(value)), value))
    return struct.pack(f"<{len(values)}{CODES[datatype]}", *values)


def unpack(datatype: str, data: bytes) -> list[Any]:
    if datatype == BYTES:
        return [data[start:end] for start, end in spans(data)]
    return list(struct.unpack(f"<{len(data) // item_bytes(datatype)}{CODES[datatype]}", data))


def item_bytes(datatype: str) -> int:
    return struct.calcsize(f"<{CODES[datatype]}")


def spans(data: bytes) -> Iterable[tuple[int, int]]:
    """Where each element of a BYTES tensor lies. Raises ValueError if one is cut short."""
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, start - _LENGTH.size)[0]) > len(data):
            raise ValueError("an element is longer than the data that is left")
        yield start, end
