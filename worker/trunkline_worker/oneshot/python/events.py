"""Handles what a Python model's processes send of their own accord: decoupled responses and calls to other models."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import ModelConfig
from trunkline_protos.repository import to_parameter
from trunkline_worker.oneshot.backend import OneShotModel, Tensors
from trunkline_worker.oneshot.backends.tensor import reshape
from trunkline_worker.oneshot.messages import ResponseTensors
from trunkline_worker.oneshot.python.process import ModelProcess

STREAM_PARAMETER = "triton_stream"  # The worker gives a decoupled request the number of its stream in this.

# Takes a response or None, and whether it is the last. It is called on a thread.
OnResponse = Callable[[ResponseTensors | None, bool], None]


class ModelCall(NamedTuple):
    name: str
    version: int
    inputs: Tensors
    outputs: list[str]
    parameters: dict[str, Any]


CallModel = Callable[[ModelCall], Coroutine[Any, Any, Tensors]]


@dataclass
class _Stream:
    on_response: OnResponse
    process: ModelProcess | None = None  # Set once a batch has taken the request, and cleared by its last response.


class ModelEvents:
    def __init__(self, config: ModelConfig, timeout: float) -> None:
        self.timeout = timeout
        self.num_restarts = 0
        self._config = config
        self._numbers = itertools.count()
        self._streams: dict[int, _Stream] = {}
        self._calls: dict[asyncio.Task[None], ModelProcess] = {}  # Only the event loop changes it.
        self._service: tuple[asyncio.AbstractEventLoop, CallModel] | None = None

    def connect(self, call_model: CallModel) -> None:
        """Let the model call others. Call this on the event loop that serves them."""
        self._service = asyncio.get_running_loop(), call_model

    @contextlib.contextmanager
    def streaming(self, on_response: OnResponse) -> Iterator[int]:
        """Yield the number of a new stream. If the block ends before its last response, the model is told."""
        stream = self._streams[number := next(self._numbers)] = _Stream(on_response)
        try:
            yield number
        finally:
            del self._streams[number]
            if process := stream.process:
                process.send("cancel", number)

    def assign(self, numbers: Iterable[int | None], process: ModelProcess) -> None:
        for number in (each for each in numbers if each is not None):
            if stream := self._streams.get(number):
                stream.process = process
            else:
                process.send("cancel", number)

    def handle(self, process: ModelProcess, event: tuple[Any, ...]) -> None:
        match event:
            case "response", number, reply, is_final:
                if stream := self._streams.get(number):
                    stream.process = None if is_final else process
                    stream.on_response(reply and read_reply(reply, self._config), is_final)
            case "call", call_id, *fields:
                if self._service is None:
                    process.send("reply", call_id, {"error": ("UNAVAILABLE", "a model cannot call others as it loads")})
                else:
                    loop, call_model = self._service
                    loop.call_soon_threadsafe(self._start_call, process, call_id, call_model, ModelCall(*fields))
            case ("ended",):
                error = TrunklineError(grpc.StatusCode.INTERNAL, "the model's process ended before its last response")
                for stream in [each for each in list(self._streams.values()) if each.process is process]:
                    stream.on_response(ResponseTensors(error=error), True)
                self.cancel_calls(process)

    def cancel_calls(self, process: ModelProcess) -> None:
        """Cancel the calls of a process that has ended, and block until they have left their queues."""

        async def cancel() -> None:
            if tasks := [task for task, caller in self._calls.items() if caller is process and task.cancel()]:
                await asyncio.wait(tasks)

        if self._service is not None and self._calls:
            with contextlib.suppress(RuntimeError, TimeoutError, CancelledError):  # The worker is stopping.
                asyncio.run_coroutine_threadsafe(cancel(), self._service[0]).result(self.timeout)

    def _start_call(self, process: ModelProcess, call_id: int, call_model: CallModel, call: ModelCall) -> None:
        self._calls[task := asyncio.create_task(_answer(process, call_id, call_model, call))] = process
        task.add_done_callback(self._calls.pop)


def events_of(model: OneShotModel) -> ModelEvents | None:
    """Only a Python model has them."""
    return getattr(model.backend, "events", None)


def read_reply(reply: dict[str, Any], config: ModelConfig) -> ResponseTensors:
    """Convert what `plain_response` made. A wrong response fails only its own request."""
    if "error" in reply:
        code, message = reply["error"]
        error = TrunklineError(grpc.StatusCode.__members__.get(code, grpc.StatusCode.INTERNAL), message)
        return ResponseTensors(error=error)
    try:
        outputs = ResponseTensors({name: to_parameter(value) for name, value in reply["parameters"].items()})
        for declared in config.output:
            if (array := reply["outputs"].get(declared.name)) is not None:
                if declared.HasField("reshape"):
                    array = reshape(array, declared.reshape.shape, declared.dims, config.max_batch_size > 0)
                outputs[declared.name] = array
    except (TypeError, ValueError) as cause:
        problem = f"the model's response has a wrong shape or parameter: {cause}"
        return ResponseTensors(error=TrunklineError(grpc.StatusCode.INTERNAL, problem))
    return outputs


async def _answer(process: ModelProcess, call_id: int, call_model: CallModel, call: ModelCall) -> None:
    try:
        process.send("reply", call_id, {"outputs": dict(await call_model(call))})
    except TrunklineError as error:
        process.send("reply", call_id, {"error": (error.code.name, error.message)})
    except Exception as error:  # The model waits for a reply, whatever was wrong with its call.
        process.send("reply", call_id, {"error": ("INTERNAL", f"{type(error).__name__}: {error}")})
