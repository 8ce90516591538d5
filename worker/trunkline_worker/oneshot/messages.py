"""Tensors that travel with the rest of their KServe message, for models that read or write more than tensors."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import InferParameter, ModelInferRequest, ModelInferResponse


class RequestTensors(dict[str, NDArray[Any]]):
    def __init__(self, request: ModelInferRequest) -> None:
        self.request = request


class ResponseTensors(dict[str, NDArray[Any]]):
    """With an `error`, one request fails while the others in its batch succeed."""

    def __init__(
        self, parameters: Mapping[str, InferParameter] | None = None, error: TrunklineError | None = None
    ) -> None:
        self._parameters = parameters or {}
        self._error = error

    def complete(self, response: ModelInferResponse) -> None:
        """Add the parameters to the response, or raise the error."""
        if self._error is not None:
            raise self._error
        for name, parameter in self._parameters.items():
            response.parameters[name].CopyFrom(parameter)
