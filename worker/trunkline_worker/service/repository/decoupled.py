"""Runs a request of a decoupled Python model, which may send any number of responses, even after its batch ends."""

import asyncio
import math
from collections.abc import Awaitable, Callable

import grpc

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest, ModelInferResponse
from trunkline_protos.repository import FINAL_PARAMETER, REVISION_PARAMETER
from trunkline_protos.v1.worker_pb2 import InferRequest, InferResponse
from trunkline_worker.oneshot.backend import OneShotModel
from trunkline_worker.oneshot.messages import ResponseTensors
from trunkline_worker.oneshot.python.events import STREAM_PARAMETER, events_of
from trunkline_worker.service.infer.tensors import write_outputs
from trunkline_worker.service.repository.model_set import ModelSet

MAX_UNREAD_BYTES = 64 << 20
_RESPONSE_OVERHEAD_BYTES = 1024

Write = Callable[[ModelInferResponse], Awaitable[None]]


class _Responses:
    """The responses that wait for the client. The model is not slowed down, since its other requests would be too."""

    def __init__(self, call: InferRequest, model: OneShotModel) -> None:
        self.queue = asyncio.Queue[ModelInferResponse | TrunklineError | None]()
        self._loop = asyncio.get_running_loop()
        self._request = ModelInferRequest(id=call.request.id, outputs=call.request.outputs)
        self._model, self._max_bytes = model, call.max_response_bytes or math.inf
        self._bytes_added = self._bytes_taken = 0  # Each has one thread that writes it.
        self._has_failed = False

    def add(self, outputs: ResponseTensors | None, is_final: bool) -> None:
        """Runs on the thread that reads from the model's process."""
        if self._has_failed:
            return
        try:
            if outputs is not None:
                self._put(self._encode(outputs, is_final))
            if is_final:
                self._put(None)
        except TrunklineError as error:
            self._has_failed = True
            self._put(error)

    async def send_all(self, write: Write, timeout: float, running: asyncio.Task[InferResponse]) -> None:
        """Until the batch has ended, its own timeouts apply. After that, the model may be silent for `timeout`."""
        while True:
            try:
                is_timed = running.done()
                async with asyncio.timeout(timeout):
                    response = await self.queue.get()
            except TimeoutError:
                if not is_timed:
                    continue
                problem = f"the model sent nothing for {timeout:g} s (--python-backend-timeout-seconds)"
                raise TrunklineError(grpc.StatusCode.DEADLINE_EXCEEDED, problem) from None
            if response is None:
                return
            if isinstance(response, TrunklineError):
                raise response
            await write(response)
            self._bytes_taken += response.ByteSize() + _RESPONSE_OVERHEAD_BYTES

    def _encode(self, outputs: ResponseTensors, is_final: bool) -> ModelInferResponse:
        if self._bytes_added - self._bytes_taken > MAX_UNREAD_BYTES:
            problem = f"more than {MAX_UNREAD_BYTES >> 20} MiB of this request's responses are unread"
            raise TrunklineError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        request = ModelInferRequest(
            id=self._request.id, outputs=[e for e in self._request.outputs if e.name in outputs]
        )
        if self._request.outputs and not request.outputs:
            outputs.clear()  # A response may have only some of the outputs, and this one has none that is wanted.
        response = write_outputs(request, [outputs], self._model, self._max_bytes)
        response.parameters[FINAL_PARAMETER].bool_param = is_final
        self._bytes_added += response.ByteSize() + _RESPONSE_OVERHEAD_BYTES
        return response

    def _put(self, item: ModelInferResponse | TrunklineError | None) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.queue.put_nowait, item)


async def run_decoupled(models: ModelSet, call: InferRequest, write: Write) -> InferResponse:
    """Write each of the request's responses, and return its outcome or raise its error."""
    request, loaded = call.request, models.loaded.get(call.request.model_name)
    wanted = request.parameters.get(REVISION_PARAMETER)
    if loaded is None or (wanted is not None and wanted.string_param != loaded.description.revision):
        return InferResponse(has_no_room=True)
    model = next((each for each in loaded.versions if str(each.version) == request.model_version), None)
    if model is None or not model.config.model_transaction_policy.decoupled or not (events := events_of(model)):
        raise invalid("model", "it is no longer a decoupled model")
    responses = _Responses(call, model)
    with models.holding(loaded), events.streaming(responses.add) as number:
        request.parameters[STREAM_PARAMETER].int64_param = number
        del request.outputs[:]  # The batch itself gives none.
        running = asyncio.create_task(loaded.service.infer(call))
        sending = asyncio.create_task(responses.send_all(write, events.timeout, running))
        try:
            await asyncio.wait((running, sending), return_when=asyncio.FIRST_COMPLETED)
            if running.done() and isinstance(error := running.exception(), TrunklineError):
                responses.queue.put_nowait(error)  # What the model sent before it failed goes first.
            elif running.done():
                running.result()
            await sending
            await asyncio.wait((running,))  # The rest of its batch may still run. This counts it as a success.
        finally:
            for task in (running, sending):
                task.cancel()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return InferResponse()
