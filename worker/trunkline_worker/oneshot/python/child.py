"""The process of one instance of a Python model. It imports only NumPy, so that it starts quickly.

Its arguments are the model's file, a socket and a pipe. On the socket, it answers each pickled (method, argument) with
(error, result). The pipe is never written to: it closes when the worker ends.
"""

import asyncio
import fcntl
import importlib.util
import inspect
import json
import os
import pickle
import socket
import sys
import traceback
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline_worker.oneshot.python import triton_python_backend_utils as utils


class Runner:
    """Its public methods are those that the worker calls. They take and return only plain data and arrays."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._model_type: Any = None
        self._model: Any = None
        self._loop = asyncio.Runner()

    def configure(self, config_json: str) -> Any:
        """Return the config as the model completes it, or None if it has no way to."""
        if complete := getattr(self._import(), "auto_complete_config", None):
            config = utils.ModelConfig(config_json)
            return str(complete(config) or config)
        return None

    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = self._import()()
        if not hasattr(self._model, "execute"):
            raise TypeError("TritonPythonModel has no execute method")
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments)

    def execute(self, payloads: list[dict[str, Any]]) -> list[dict[str, Any]]:
        requests = []
        for each in payloads:
            inputs = [utils.Tensor(name, np.array(array)) for name, array in each["inputs"].items()]  # Writable.
            requests.append(utils.InferenceRequest(**each | {"inputs": inputs}))
        responses = self._model.execute(requests)
        if inspect.iscoroutine(responses):
            responses = self._loop.run(responses)
        if responses is None:
            responses = [None] * len(requests)
        if not isinstance(responses, list) or len(responses) != len(requests):
            raise TypeError("execute must return a list with one InferenceResponse for each request")
        return [
            _plain_response(response or request.get_response_sender().response)
            for request, response in zip(requests, responses, strict=True)
        ]

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _import(self) -> Any:
        if self._model_type is None:
            spec: Any = importlib.util.spec_from_file_location("model", self._path)
            module = sys.modules["model"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            self._model_type = module.TritonPythonModel
        return self._model_type


def _plain_response(response: object) -> dict[str, Any]:
    if not isinstance(response, utils.InferenceResponse):
        raise TypeError(f"execute gave a request {type(response).__name__}, not an InferenceResponse")
    if error := response.error():
        return {"error": (str(error.code()), error.message())}
    outputs = {str(each.name()): _plain_array(each) for each in response.output_tensors()}
    return {"outputs": outputs, "parameters": json.loads(response.parameters())}


def _plain_array(tensor: utils.Tensor) -> NDArray[Any]:
    """Convert any kind of string array to one of bytes objects. As in Triton, any other object becomes its text."""
    array = tensor.as_numpy()
    if array.dtype.kind in "OSU":
        values = [bytes(each) if isinstance(each, bytes) else str(each).encode() for each in array.flat]
        return np.array(values, object).reshape(array.shape)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"the output {tensor.name()} is {array.dtype}, which KServe has no datatype for")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _end_with_worker(pipe: int) -> None:
    """The kernel sends SIGIO to the process group when the pipe closes. That ends even code that holds the GIL."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    path, connection, pipe = sys.argv[1], socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])
    _end_with_worker(pipe)
    connection.setblocking(True)
    connection.set_inheritable(False)
    sys.argv = [path]
    sys.path.insert(0, os.path.dirname(path))
    sys.modules["triton_python_backend_utils"] = utils
    runner, reader = Runner(path), connection.makefile("rb")
    while reader.peek(1):
        method, argument = pickle.load(reader)
        try:
            reply = None, getattr(runner, method)(argument)
        except Exception as error:
            if method != "execute":  # A request's error goes to its client, and may quote its data.
                traceback.print_exc()
            places = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == path]
            where = f" (line {places[-1].lineno} of {os.path.basename(path)})" if places else ""
            reply = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}{where}", None  # type: ignore[assignment]
        connection.sendall(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
    runner.finalize()


if __name__ == "__main__":
    main()
