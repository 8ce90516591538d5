"""Validates a KServe request against its model's config, so that a bad request can never fail a whole batch."""

import math
import struct
from itertools import islice
from typing import Any

from trunkline_protos import tensors
from trunkline_protos.errors import invalid
from trunkline_protos.kserve.kserve_pb2 import DataType, ModelConfig, ModelInferRequest, ModelInput
from trunkline_protos.v1.worker_pb2 import InferRequest
from trunkline_router.oneshot.parameters import read_parameters
from trunkline_router.oneshot.worker_call import WorkerCall
from trunkline_router.workers.oneshot_model import TEXT_TASKS, ServedOneShotModel

MAX_ROWS = 2048  # The most texts in one request.
MAX_IMAGES = 32
MAX_STRINGS = 1 << 18
MAX_RANK = 32
MAX_TENSORS = 1024  # The most inputs, the most outputs, and the most parameters of each.

_Input = ModelInferRequest.InferInputTensor
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def check_request(request: ModelInferRequest, model: ServedOneShotModel, max_response_bytes: int) -> WorkerCall:
    """Return the request to send to the worker.

    Everything that the names and shapes decide is checked before any data is read.
    """
    _check_counts(request)
    version, config = model.version(request.model_version)
    call = InferRequest(request=ModelInferRequest(model_name=model.name, model_version=version, id=request.id))
    is_batch = read_parameters(request.parameters, call, config, model)
    declared = {each.name: each for each in config.input}
    names = sorted(each.name for each in request.inputs)
    if not names or names != sorted(name for name, each in declared.items() if not each.optional or name in names):
        listed = ", ".join(each.name + " (optional)" * each.optional for each in config.input)
        raise invalid("inputs", f"expected each of these exactly once: {listed}")
    if len(request.raw_input_contents) not in (0, len(request.inputs)):
        raise invalid("raw_input_contents", "expected one entry for each input, or none")
    for given in request.inputs:
        shape = _check_shape(given, declared[given.name], config, model)
        call.request.inputs.add(name=given.name, datatype=given.datatype, shape=shape)

    rows = {each.shape[0] for each in call.request.inputs} if config.max_batch_size else {1}
    max_rows = (
        config.max_batch_size or 1 if model.task == "tensors" else MAX_ROWS if model.task in TEXT_TASKS else MAX_IMAGES
    )
    if len(rows) > 1 or not 1 <= min(rows) <= max_rows:
        raise invalid(
            "inputs", f"their first dimensions are {sorted(rows)}; expected one batch size, from 1 to {max_rows}"
        )
    _check_outputs(request, config)
    _check_reply(request, config, min(rows), max_response_bytes)
    call.request.outputs.extend(request.outputs)
    call.max_response_bytes = max_response_bytes

    raw_inputs = [
        _check_data(given, request.raw_input_contents[index] if request.raw_input_contents else None)
        for index, given in enumerate(request.inputs)
    ]
    call.charge = model.charge(min(rows), sum(map(len, raw_inputs)))
    return WorkerCall(head=call, raw_inputs=raw_inputs, is_batch=is_batch)


def _check_counts(request: ModelInferRequest) -> None:
    for field, count in (("inputs", len(request.inputs)), ("outputs", len(request.outputs))):
        if count > MAX_TENSORS:
            raise invalid(field, f"{count} entries exceed the limit of {MAX_TENSORS}")
    owners: list[Any] = [request, *request.inputs, *request.outputs]
    if (count := max(len(each.parameters) for each in owners)) > MAX_TENSORS:
        raise invalid("parameters", f"{count} entries exceed the limit of {MAX_TENSORS}")


def _check_shape(given: _Input, declared: ModelInput, config: ModelConfig, model: ServedOneShotModel) -> list[int]:
    """Check an input's datatype and shape, and return the shape that the worker expects."""
    field, shape = f"inputs.{given.name}", list(given.shape[: MAX_RANK + 1])
    if "shared_memory_region" in given.parameters:  # Triton reads no other parameter of an input.
        raise invalid(field, "shared memory is not supported")
    if given.datatype not in (*tensors.CODES, tensors.BYTES):
        raise invalid(field, f"{given.datatype[:20]!r} is not a supported datatype")
    if len(shape) > MAX_RANK or not all(0 <= size < 2**31 for size in shape) or (config.max_batch_size and not shape):
        raise invalid(field, f"expected up to {MAX_RANK} non-negative dimensions, with the batch size first")
    if math.prod(filter(None, shape)) >= 2**31:  # Zeros are skipped, or they would hide huge dimensions.
        raise invalid(field, "its shape is too large")
    if not declared.data_type:
        return shape
    if given.datatype != (datatype := tensors.datatype_of(DataType.Name(declared.data_type))):
        raise invalid(field, f"its datatype is {given.datatype}, but the model takes {datatype}")
    shape += [1] * (model.task != "tensors" and len(shape) == 1)
    expected = [-1] * (config.max_batch_size > 0) + list(declared.dims)
    if len(shape) != len(expected) or any(
        wanted not in (-1, size) for wanted, size in zip(expected, shape, strict=True)
    ):
        raise invalid(field, f"its shape is {list(given.shape)}, but the model takes {expected}")
    return shape


def _check_data(given: _Input, raw: bytes | None) -> bytes:
    """Return an input's data as raw bytes, after checking that it has as many elements as its shape."""
    field, count = f"inputs.{given.name}", math.prod(given.shape)
    filled = [each.name for each, _ in given.contents.ListFields()]
    if given.datatype == tensors.BYTES and count > MAX_STRINGS:
        raise invalid(field, f"it has more than {MAX_STRINGS} strings")
    if filled and (raw is not None or filled != [_CONTENTS.get(given.datatype)]):
        alternative = f", or only in {_CONTENTS[given.datatype]}" if given.datatype in _CONTENTS else ""
        raise invalid(field, f"send its data only in raw_input_contents{alternative}")
    try:
        data = (
            tensors.pack(given.datatype, getattr(given.contents, filled[0]) if filled else ()) if raw is None else raw
        )
        if given.datatype == tensors.BYTES:
            found: float = sum(1 for _ in islice(tensors.spans(data), count + 1))
        else:
            found = len(data) / tensors.item_bytes(given.datatype)
    except (struct.error, ValueError) as error:
        raise invalid(field, str(error)) from None
    if found != count:
        raise invalid(
            field, f"its shape needs {count} elements, but its data has {'more' if found > count else f'{found:g}'}"
        )
    return data


def _check_outputs(request: ModelInferRequest, config: ModelConfig) -> None:
    names = [each.name for each in config.output]
    if len({each.name for each in request.outputs}) < len(request.outputs):
        raise invalid("outputs", "an output is requested twice")
    for wanted in request.outputs:
        if names and wanted.name not in names:
            raise invalid("outputs", f"{wanted.name[:100]!r} is not among {', '.join(names)}")
        for name, parameter in wanted.parameters.items():
            is_count = parameter.HasField("int64_param") and parameter.int64_param >= 0
            if name == "shared_memory_region" or (name == "classification" and not is_count):
                raise invalid(
                    f"outputs.{wanted.name[:100]}", f"the parameter {name[:60]}, or its value, is not supported"
                )


def _check_reply(request: ModelInferRequest, config: ModelConfig, rows: int, max_bytes: int) -> None:
    """Refuse a request whose reply would be too large, as far as the config's fixed shapes tell."""
    wanted = {each.name: each.parameters.get("classification") for each in request.outputs}
    num_bytes = 0
    for declared in config.output:
        if (wanted and declared.name not in wanted) or -1 in declared.dims or not declared.data_type:
            continue
        width, datatype = math.prod(declared.dims), tensors.datatype_of(DataType.Name(declared.data_type))
        if (classification := wanted.get(declared.name)) and classification.int64_param:
            tensors.check_num_classes(rows * min(classification.int64_param, width))
        elif datatype in tensors.CODES:
            num_bytes += rows * width * tensors.item_bytes(datatype)
    tensors.check_reply_size(num_bytes, max_bytes)
