"""A one-shot request as it is sent to a worker."""

from dataclasses import dataclass

from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest
from trunkline_protos.v1.worker_pb2 import InferRequest

_SMALL_BYTES, _SMALL_ROWS = 4096, 16


@dataclass(frozen=True, kw_only=True)
class WorkerCall:
    """The tensors stay outside the message, because protobuf would copy them to store them and twice to encode them."""

    head: InferRequest  # Everything but `request.raw_input_contents`.
    raw_inputs: list[bytes]
    is_batch: bool  # Whether it belongs to the batch pool.

    @property
    def is_small(self) -> bool:
        """Whether a text model's request, and so its reply, is too small to hold up others that share its stream."""
        size = sum(map(len, self.raw_inputs)) + self.head.ByteSize()
        return size <= _SMALL_BYTES and self.head.request.inputs[0].shape[0] <= _SMALL_ROWS

    def serialize(self) -> bytes:
        """Return the whole InferRequest. A parser merges the second `request` field into the first."""
        number = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
        pieces = [piece for data in self.raw_inputs for piece in (field_header(number, len(data)), data)]
        header = field_header(InferRequest.REQUEST_FIELD_NUMBER, sum(map(len, pieces)))
        return b"".join([self.head.SerializeToString(), header, *pieces])


def field_header(number: int, length: int) -> bytes:
    """Return what comes before a protobuf field of `length` bytes: its tag, and then the length."""
    return _varint(number << 3 | 2) + _varint(length)


def _varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    digits = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])
