"""Converts between KServe's inference messages and NumPy arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline_protos import tensors
from trunkline_protos.errors import invalid
from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest, ModelInferResponse
from trunkline_worker.oneshot.backend import DATATYPES, OneShotModel, Tensors, strings
from trunkline_worker.oneshot.messages import RequestTensors, ResponseTensors

MAX_CLASSIFIED_SCORES = 1 << 23  # Sorting takes 16 bytes for each.


def read_inputs(request: ModelInferRequest) -> Tensors:
    """Decode a request's inputs. The router has already validated them and converted them to raw bytes."""
    inputs = RequestTensors(request)
    for tensor, data in zip(request.inputs, request.raw_input_contents, strict=True):
        if tensor.datatype == tensors.BYTES:
            flat = strings(tensors.unpack(tensor.datatype, data))
        else:
            flat = np.frombuffer(data, tensors.CODES[tensor.datatype])
        inputs[tensor.name] = flat.reshape(tuple(tensor.shape))
    return inputs


def write_outputs(
    request: ModelInferRequest, parts: Sequence[Tensors], model: OneShotModel, max_bytes: float = math.inf
) -> ModelInferResponse:
    """Encode the outputs that a request asked for, or all of them. `parts` has the outputs of each of its items."""
    response = ModelInferResponse(model_name=model.config.name, model_version=str(model.version), id=request.id)
    if isinstance(parts[0], ResponseTensors):
        parts[0].complete(response)
    num_bytes = 0
    for wanted in request.outputs or [ModelInferRequest.InferRequestedOutputTensor(name=name) for name in parts[0]]:
        if wanted.name not in parts[0]:
            raise invalid("outputs", f"{wanted.name[:100]!r} is not among the model's outputs: {', '.join(parts[0])}")
        array = parts[0][wanted.name] if len(parts) == 1 else np.concatenate([part[wanted.name] for part in parts])
        if "classification" in wanted.parameters and (count := wanted.parameters["classification"].int64_param):
            array = _classify(array, count, model.labels.get(wanted.name, ()), bool(model.config.max_batch_size))
        datatype = DATATYPES[array.dtype]
        is_bytes = datatype == tensors.BYTES
        num_bytes += tensors.packed_size(array.flat) if is_bytes else array.nbytes
        tensors.check_reply_size(num_bytes, max_bytes)
        response.outputs.add(name=wanted.name, datatype=datatype, shape=array.shape)
        response.raw_output_contents.append(tensors.pack(datatype, list(array.flat)) if is_bytes else array.tobytes())
    return response


def _classify(scores: NDArray[Any], count: int, labels: Sequence[str], is_batched: bool) -> NDArray[Any]:
    """Triton's classification extension: return each row's top classes as "score:index:label" strings."""
    if scores.dtype == object:
        raise invalid("outputs", "classification needs a numeric output")
    if scores.size > MAX_CLASSIFIED_SCORES:
        raise invalid("outputs", f"classification of {scores.size} scores exceeds the limit of {MAX_CLASSIFIED_SCORES}")
    rows = scores.reshape(len(scores) if is_batched else 1, -1)
    tensors.check_num_classes(len(rows) * min(count, rows.shape[1]))
    best = np.argsort(np.negative(rows, dtype=np.float64), axis=1, kind="stable")[:, :count]
    texts = [
        ":".join([f"{float(row[index]):f}", str(index), *labels[index : index + 1]]).encode()
        for row, indices in zip(rows, best, strict=True)
        for index in indices
    ]
    return strings(texts).reshape(best.shape if is_batched else -1)
