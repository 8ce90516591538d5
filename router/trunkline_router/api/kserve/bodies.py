"""Reads and writes KServe's HTTP bodies: JSON, followed by raw tensors when the binary extension is used."""

import contextlib
import io
import math
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from google.protobuf.internal.containers import MessageMap

from trunkline_protos import tensors
from trunkline_protos.errors import invalid
from trunkline_protos.kserve.kserve_pb2 import InferParameter, ModelInferRequest, ModelInferResponse
from trunkline_protos.repository import to_parameter, value_of
from trunkline_protos.wire import MAX_REQUEST_BYTES
from trunkline_router.api.json_body import JsonFields, bounded, convert
from trunkline_router.api.json_reply import LargeItems, json_pieces
from trunkline_router.api.kserve.long_arrays import LongArray, take_long_arrays
from trunkline_router.oneshot.validation import MAX_RANK, MAX_STRINGS, MAX_TENSORS
from trunkline_router.text.strict_json import parse_object

HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_JSON_VALUES = 1 << 22  # Each takes about 50 bytes while it is parsed. Long arrays of numbers are not counted.
_SLICE_BYTES = 32 << 10


@dataclass(frozen=True)
class InferBody:
    """A parsed inference request, and which of its outputs the client wants as raw bytes."""

    request: ModelInferRequest
    binary_by_default: bool
    binary: dict[str, bool]  # By output name.


def read_infer_body(
    data: bytes, header_length: str | None, max_bytes: int = MAX_REQUEST_BYTES
) -> tuple[InferBody, JsonFields]:
    """Parse the body. `header_length` is the size of its JSON part, or None if all of it is JSON.

    Once packed, its long JSON tensors may take `max_bytes`, or the default of that limit if it is more.
    """
    if header_length is not None and not (
        header_length.isascii() and header_length.isdigit() and len(header_length) < 12
    ):
        raise invalid(HEADER_LENGTH, "expected a number")
    offset = len(data) if header_length is None else int(header_length)
    text, long_arrays = take_long_arrays(data, offset)
    body, room = JsonFields(parse_object("body", text, MAX_JSON_VALUES)), max(max_bytes, MAX_REQUEST_BYTES)
    request, parameters = ModelInferRequest(id=body.text("id")), body.get("parameters", dict) or {}
    binary_by_default = bool(parameters.pop("binary_data_output", False))
    _set_parameters("parameters", parameters, request.parameters)
    for given in body.children("inputs", MAX_TENSORS):
        if len(sizes := given.require("shape", list)) > MAX_RANK:
            raise given.invalid("shape", f"expected up to {MAX_RANK} dimensions")
        shape = [bounded(given.name("shape"), size) for size in sizes]
        tensor = request.inputs.add(
            name=given.require("name", str), datatype=given.require("datatype", str), shape=shape
        )
        parameters = given.get("parameters", dict) or {}
        if (size := parameters.pop("binary_data_size", None)) is None:
            field, values = given.name("data"), given.require("data", list)
            if values and isinstance(values[0], str) and (array := long_arrays.get(values[0])):
                room -= _check_long_array(field, tensor.datatype, math.prod(shape), array, room)
                packed = b"".join(_pack(field, tensor.datatype, each) for each in array.slices(field))
            else:
                packed = _pack(field, tensor.datatype, values)
            request.raw_input_contents.append(packed)
        else:
            request.raw_input_contents.append(
                data[offset : (offset := offset + bounded(given.name("binary_data_size"), size))]
            )
        _set_parameters(given.name("parameters"), parameters, tensor.parameters)
    if offset != len(data):
        raise invalid("body", f"it has {len(data)} bytes, but its JSON and binary_data_size values add up to {offset}")

    binary = {}
    for wanted in body.children("outputs", MAX_TENSORS):
        output, parameters = request.outputs.add(name=wanted.require("name", str)), wanted.get("parameters", dict) or {}
        binary[output.name] = bool(parameters.pop("binary_data", binary_by_default))
        _set_parameters(wanted.name("parameters"), parameters, output.parameters)
    return InferBody(request=request, binary_by_default=binary_by_default, binary=binary), body


def write_reply(call: InferBody, response: ModelInferResponse) -> tuple[dict[str, Any] | bytes, int]:
    """Return a reply with raw tensors as its body and the length of its JSON part.

    A reply that is all JSON is returned as a value for `json_pieces` instead, so that it can be sent as it is encoded.
    """
    outputs, raw, num_values = [], [], 0
    for output, data in zip(response.outputs, response.raw_output_contents, strict=True):
        entry: dict[str, Any] = {"name": output.name, "datatype": output.datatype, "shape": list(output.shape)}
        if call.binary.get(output.name, call.binary_by_default):
            entry["parameters"] = {"binary_data_size": len(data)}
            raw.append(data)
        else:
            entry["data"] = _json_data(output.datatype, data)
            num_values += math.prod(output.shape)
        outputs.append(entry)
    value: dict[str, Any] = {"model_name": response.model_name, "model_version": response.model_version}
    if response.parameters:
        value["parameters"] = {name: value_of(each) for name, each in response.parameters.items()}
    value |= ({"id": response.id} if response.id else {}) | {"outputs": LargeItems(outputs)}
    if not raw:
        return value, 0
    if num_values > MAX_JSON_VALUES:
        problem = f"beside binary outputs, JSON outputs may have {MAX_JSON_VALUES} values; ask for binary_data for all"
        raise invalid("outputs", problem)
    body = io.BytesIO()
    body.writelines(piece.encode() for piece in json_pieces(value))
    header_length = body.tell()
    body.writelines(raw)
    return body.getvalue(), header_length


def _json_data(datatype: str, data: bytes) -> Iterator[Any] | LargeItems:
    """Return a tensor's values lazily. They are checked now, because a reply cannot fail once it has begun."""

    def values() -> Iterator[Any]:
        if datatype == tensors.BYTES:
            return (data[start:end].decode() for start, end in tensors.spans(data))
        starts = range(0, len(data), _SLICE_BYTES)
        return chain.from_iterable(tensors.unpack(datatype, data[start : start + _SLICE_BYTES]) for start in starts)

    with contextlib.suppress(UnicodeDecodeError):
        if datatype == tensors.BYTES:
            deque(values(), maxlen=0)
            return LargeItems(values())
        if not datatype.startswith("FP") or all(map(math.isfinite, values())):
            return values()
    raise invalid("outputs", "JSON cannot hold a NaN, an infinity or bytes that are not UTF-8; ask for binary_data")


def _set_parameters(field: str, given: dict[str, Any], target: MessageMap[str, InferParameter]) -> None:
    if len(given) > MAX_TENSORS:
        raise invalid(field, f"more than {MAX_TENSORS} parameters were given")
    for key, value in given.items():
        if isinstance(value, str):
            value = convert(field, value, str)
        elif not isinstance(value, bool | float):
            value = bounded(f"{field}.{key[:60]}", value, -(2**63), 2**64 - 1)
        target[convert(field, key, str)].CopyFrom(to_parameter(value))


def _check_long_array(field: str, datatype: str, count: int, array: LongArray, room: int) -> int:
    """Return the bytes that a tensor of `count` elements takes once it is packed, or refuse it before it is parsed."""
    if datatype not in tensors.CODES:
        raise invalid(field, f"it has numbers, but {datatype[:20]!r} is not a supported numeric datatype")
    found = array.count_values()
    size = found * tensors.item_bytes(datatype)
    if size > room:
        problem = f"its {found} values take {size} bytes as {datatype}, and the request has room for {room}"
        raise invalid(field, f"{problem}; raise --max-message-mib, and send large tensors as binary data")
    if count and found != count:
        raise invalid(field, f"its shape needs {count} elements, but its data has {found}")
    return size


def _pack(field: str, datatype: str, values: list[Any]) -> bytes:
    """Flatten a tensor's nested JSON values and pack them into raw bytes."""
    while values and all(type(each) is list for each in values):
        values = list(chain.from_iterable(values))
    if datatype == tensors.BYTES:
        if len(values) > MAX_STRINGS:
            raise invalid(field, f"it has more than {MAX_STRINGS} strings")
        return tensors.pack(datatype, [convert(field, each, str).encode() for each in values])
    if datatype not in tensors.CODES:
        raise invalid(field, f"{datatype[:20]!r} is not a supported datatype")
    try:
        if datatype == "BOOL" and not all(each in (0, 1) for each in values):
            raise struct.error("expected true or false")
        return tensors.pack(datatype, values)
    except (struct.error, OverflowError) as error:
        raise invalid(field, f"a value does not fit {datatype}: {error}") from None
