"""Runs a Python model's batches in its processes, and replaces a process that crashes or hangs."""

import json
import logging
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import grpc
from google.protobuf import json_format

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.kserve.kserve_pb2 import ModelConfig, ModelInferRequest
from trunkline_protos.repository import REVISION_PARAMETER, to_json, value_of
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.backend import OneShotModel, Tensors
from trunkline_worker.oneshot.backends.tensor import reshape
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading import sizing
from trunkline_worker.oneshot.loading.repository import PYTHON, ModelFile, check_tensors
from trunkline_worker.oneshot.messages import RequestTensors, ResponseTensors
from trunkline_worker.oneshot.python.events import STREAM_PARAMETER, ModelEvents, read_reply
from trunkline_worker.oneshot.python.process import ModelCrashError, ModelError, ModelProcess
from trunkline_worker.oneshot.queue import Item

logger = logging.getLogger(__name__)

MAX_START_SECONDS = 600
MAX_FINALIZE_SECONDS = 3
_LONGEST_RESTART_DELAY = 30.0
_FAILURES = ModelError, ModelCrashError, OSError  # TimeoutError is an OSError.


class PythonBackend:
    """Each request is one item, and `execute` gets a batch as a list of requests. It completes `file.config`."""

    def __init__(self, file: ModelFile, context: DeviceContext, timeout: float) -> None:
        self.processes: set[ModelProcess] = set()
        self._file, self._config, self._timeout = file, file.config, timeout
        self.events = ModelEvents(file.config, timeout)
        self._idle = queue.SimpleQueue[ModelProcess]()
        self._closing = threading.Event()
        self._restart_error = ""  # Why the last restart failed, if it did.
        try:
            self.processes.add(first := ModelProcess(file.path, self.events.handle))
            self._complete_config(first)
            self.num_instances = sum(group.count for group in self._config.instance_group)
            self._arguments = {
                "model_config": json.dumps(to_json(self._config)),
                "model_instance_kind": "CPU" if context.device.type == "cpu" else "GPU",
                "model_instance_device_id": str(context.device.index or 0),
                "model_repository": str(file.path.absolute().parent.parent),
                "model_version": str(file.version),
                "model_name": self._config.name,
            }
            started = [self._start(index, None if index else first) for index in range(self.num_instances)]
        except BaseException as error:
            for process in self.processes:
                process.wait(0)
            if isinstance(error, _FAILURES):
                raise StartupError(f"{file.path}: {error}") from None
            raise
        for index, process in enumerate(started):
            threading.Thread(target=self._keep_running, args=(index, process), name="python", daemon=True).start()

    def prepare(self, inputs: Tensors, truncate: bool) -> list[Item]:
        config, is_batched = self._config, self._config.max_batch_size > 0
        request = inputs.request if isinstance(inputs, RequestTensors) else ModelInferRequest()
        declared = [each for each in config.input if each.name in inputs]
        arrays = {
            each.name: reshape(inputs[each.name], each.dims, each.reshape.shape, is_batched)
            if each.HasField("reshape")
            else inputs[each.name]
            for each in declared
        }
        parameters = {name: value_of(each) for name, each in request.parameters.items() if name != REVISION_PARAMETER}
        stream = parameters.pop(STREAM_PARAMETER, None)
        if config.model_transaction_policy.decoupled and stream is None:
            raise invalid("model", f"{config.name} is decoupled, so it needs gRPC's ModelStreamInfer")
        payload = {
            "stream": stream,
            "inputs": arrays,
            "request_id": request.id,
            "correlation_id": parameters.pop("sequence_id", 0),
            "flags": bool(parameters.pop("sequence_start", 0)) + 2 * bool(parameters.pop("sequence_end", 0)),
            "requested_output_names": [each.name for each in request.outputs] or [each.name for each in config.output],
            "parameters": parameters,
        }
        # As in Triton, a model that does not ask for batching gets one request at a time, which its code may rely on.
        shapes = tuple((each.name, each.allow_ragged_batch or arrays[each.name].shape[1:]) for each in declared)
        group = shapes if config.HasField("dynamic_batching") else object()
        return [Item(payload=payload, rows=len(next(iter(arrays.values()))) if is_batched else 1, group=group)]

    def run(self, payloads: Sequence[Any]) -> list[Tensors]:
        """After an exception or a crash, the batcher finds the request at fault. A hang is too slow to repeat."""
        if (process := self._take_process()) is None:
            problem = f"the model's process is restarting{self._restart_error}"
            return _fail_all(payloads, grpc.StatusCode.UNAVAILABLE, problem, retry_delay=1.0)
        self.events.assign([each["stream"] for each in payloads], process)
        is_decoupled = self._config.model_transaction_policy.decoupled
        try:
            replies = process.call("execute", payloads, self._timeout)
        except TimeoutError as error:
            self.events.cancel_calls(process)  # If it waited for a call to itself, the next process would hang on that.
            problem = f"the model is being restarted: {error} (--python-backend-timeout-seconds)"
            return _fail_all(payloads, grpc.StatusCode.DEADLINE_EXCEEDED, problem)
        except (ModelError, ModelCrashError) as error:
            if isinstance(error, ModelError):
                self._idle.put(process)
            if is_decoupled:  # Some responses may have been sent, so the batch cannot run again.
                return _fail_all(payloads, grpc.StatusCode.INTERNAL, f"the model failed on this batch: {error}")
            raise
        self._idle.put(process)
        return [{} for _ in payloads] if is_decoupled else [read_reply(each, self._config) for each in replies]

    def sample(self) -> NoReturn:
        raise LookupError("a Python model is not run on made-up inputs")

    def ask_to_end(self) -> None:
        self._closing.set()
        for process in list(self.processes):
            process.ask_to_end()

    def _complete_config(self, process: ModelProcess) -> None:
        config, path = self._config, self._file.path
        config.backend = config.platform = PYTHON
        if completed := process.call("configure", json.dumps(to_json(config)), MAX_START_SECONDS):
            try:
                config.CopyFrom(json_format.Parse(completed, ModelConfig()))
            except json_format.ParseError as error:
                raise StartupError(f"{path}: auto_complete_config: {str(error)[:300]}") from None
            check_tensors(config, path)
        if not config.input or not config.output:
            raise StartupError(f"{path}: config.pbtxt or auto_complete_config must list the inputs and outputs")
        sizing.check_settings(config)

    def _start(self, index: int, process: ModelProcess | None = None) -> ModelProcess:
        self.processes.add(process := process or ModelProcess(self._file.path, self.events.handle))
        arguments = self._arguments | {"model_instance_name": f"{self._config.name}_0_{index}"}
        try:
            process.call("initialize", arguments, MAX_START_SECONDS)
        except _FAILURES:
            process.wait(0)
            self.processes.remove(process)
            raise
        if self._closing.is_set():
            process.ask_to_end()
        self._idle.put(process)
        return process

    def _keep_running(self, index: int, process: ModelProcess) -> None:
        """The loop of one instance's thread."""
        name, delay = self._config.name, 0.0
        while True:
            outcome = process.wait()
            self.processes.remove(process)
            if not self._closing.is_set():
                logger.warning("The process of %s %s; restarting it", name, outcome)
            # A process that keeps ending with no request to blame must not take a core to restart.
            delay = 0.0 if process.has_run_a_batch else min(2 * delay + 1, _LONGEST_RESTART_DELAY)
            while not self._closing.wait(delay):
                self.events.num_restarts += 1
                try:
                    process = self._start(index)
                    self._restart_error = ""
                    break
                except _FAILURES as error:
                    self._restart_error, delay = f": {error}", min(2 * delay + 1, _LONGEST_RESTART_DELAY)
                    logger.warning("%s cannot restart: %s", name, error)
            else:
                return

    def _take_process(self) -> ModelProcess | None:
        """Wait for a restart that is under way, but not for one that has failed before."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                if (process := self._idle.get(timeout=0.05)).is_alive:
                    return process
                process.kill()
            except queue.Empty:
                if self._restart_error or self._closing.is_set() or time.monotonic() > deadline:
                    return None


def close_models(models: Iterable[OneShotModel]) -> None:
    """End the processes of those that are Python models. They all run `finalize` at once, for a limited time."""
    backends = [model.backend for model in models if isinstance(model.backend, PythonBackend)]
    processes = [process for backend in backends for process in list(backend.processes)]
    for backend in backends:
        backend.ask_to_end()
    deadline = time.monotonic() + MAX_FINALIZE_SECONDS
    for process in processes:
        process.wait(max(0.0, deadline - time.monotonic()))


def _fail_all(
    payloads: Sequence[Any], code: grpc.StatusCode, problem: str, retry_delay: float | None = None
) -> list[Tensors]:
    return [ResponseTensors(error=TrunklineError(code, problem, retry_delay=retry_delay)) for _ in payloads]
