"""ModelStreamInfer: many inference requests on one bidirectional stream."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

import grpc

from trunkline_protos.errors import TrunklineError, to_proto
from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse
from trunkline_protos.repository import EMPTY_FINAL_PARAMETER, FINAL_PARAMETER
from trunkline_protos.transport.budget import Hold
from trunkline_protos.transport.guard import GRPC, Guard
from trunkline_protos.v1.worker_pb2 import InferResponse
from trunkline_router.api.proto_limits import read_request
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher
from trunkline_router.oneshot.job import Send
from trunkline_router.workers.connection import WorkerConnection
from trunkline_router.workers.directory import ModelDirectory

logger = logging.getLogger(__name__)

MAX_STREAM_REQUESTS = 256
_REQUEST_OVERHEAD_BYTES = 8 << 10  # Counted with each request, so that many streams of tiny ones are bounded too.

Infer = Callable[[ModelInferRequest, Caller, Send | None], Awaitable[ModelInferResponse]]
Write = Callable[[ModelStreamInferResponse], Awaitable[None]]


class _DecoupledCall:
    """Passes a decoupled model's responses on as they come. It can move to another worker only before the first."""

    def __init__(self, directory: ModelDirectory, write: Write) -> None:
        self.has_sent_final = False
        self._has_sent = False
        self._directory = directory
        self._write = write

    def send(self, connection: WorkerConnection, data: bytes) -> asyncio.Task[InferResponse]:
        return asyncio.create_task(self._run(connection, data))

    async def _run(self, connection: WorkerConnection, data: bytes) -> InferResponse:
        if self.has_sent_final:
            return InferResponse()
        if not self._has_sent and (link := self._directory.links.get(connection)):
            call = link.infer_decoupled(data)
            try:
                async for message in call:
                    if message.HasField("outcome"):
                        return InferResponse.FromString(message.outcome.SerializeToString())
                    self._has_sent = True
                    self.has_sent_final = message.response.parameters[FINAL_PARAMETER].bool_param
                    await self._write(ModelStreamInferResponse(infer_response=message.response))
            finally:
                call.cancel()
        problem = "the worker was lost before the request's last response"
        return InferResponse(error=to_proto(TrunklineError(grpc.StatusCode.UNAVAILABLE, problem)))


class InferStream:
    """One open call. Its requests run at once, so they can share batches.

    As in Triton, they are answered in order, except that a decoupled request neither waits nor is waited for.
    """

    def __init__(self, dispatcher: Dispatcher, guard: Guard, infer: Infer, caller: Caller) -> None:
        self._dispatcher = dispatcher
        self._guard = guard
        self._infer = infer
        self._caller = caller
        self._tenant = caller.account.tenant
        self._room = asyncio.Semaphore(MAX_STREAM_REQUESTS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns: dict[int, asyncio.Event] = {}  # The requests that must be answered in order, by number.
        # Only `serve` writes to the stream, so cancelling a request never interrupts a write.
        self._outbox = asyncio.Queue[ModelStreamInferResponse | None](1)

    async def serve(self, messages: AsyncIterator[bytes], write: Write) -> None:
        """Run until the client half-closes or idles, or the router drains, and every request has its answer."""
        reader = asyncio.create_task(self._read(messages))
        drainer = asyncio.create_task(self._dispatcher.draining.wait())
        drainer.add_done_callback(lambda _: reader.cancel())
        closer = asyncio.create_task(self._end_after(reader))
        try:
            while (response := await self._next_response()) is not None:
                await write(response)
                del response  # It would stay in memory, uncounted, until the next one.
            if reader.cancelled():
                raise TrunklineError(grpc.StatusCode.UNAVAILABLE, "the router is draining; open a new stream", "", 0)
            await reader
        finally:
            for each in (reader, drainer, closer, *self._tasks):
                each.cancel()

    async def _next_response(self) -> ModelStreamInferResponse | None:
        while True:
            try:
                async with asyncio.timeout(idle := self._guard.limits.timeouts.idle):
                    return await self._outbox.get()
            except TimeoutError:
                if not self._tasks and self._outbox.empty():
                    self._guard.shed(GRPC, "idle")
                    problem = f"the stream was idle for {idle:g} s; open a new one"
                    raise TrunklineError(grpc.StatusCode.UNAVAILABLE, problem, retry_delay=0) from None

    async def _end_after(self, reader: asyncio.Task[None]) -> None:
        await asyncio.wait([reader])
        await asyncio.wait([reader, *self._tasks])
        await self._outbox.put(None)

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        """While too many requests are unanswered it reads no more, and flow control holds the client back."""
        await self._room.acquire()
        numbers = itertools.count(1)
        async for data in messages:
            self._turns[number := next(numbers)] = asyncio.Event()
            self._pass_turn()
            self._tasks.add(task := asyncio.create_task(self._answer(data, number)))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: self._room.release())
            del data
            await self._room.acquire()

    def _pass_turn(self, leaving: int = 0) -> None:
        """Take a request out of the line, if one is given, and let the first in line answer."""
        self._turns.pop(leaving, None)
        if first := next(iter(self._turns.values()), None):
            first.set()

    async def _answer(self, data: bytes, number: int) -> None:
        answer, decoupled, is_wanted = ModelStreamInferResponse(), None, True
        try:
            with self._guard.hold_request(GRPC, self._tenant, len(data) + _REQUEST_OVERHEAD_BYTES):
                request = await read_request(self._dispatcher.threads, self._tenant, ModelInferRequest, data)
                del data
                answer.infer_response.id = request.id
                if not self._guard.reply_bytes.fits(self._tenant, 0):
                    raise self._guard.refuse(GRPC, "reply_bytes")
                if self._is_decoupled(request):
                    decoupled = _DecoupledCall(self._dispatcher.registry, self._send)
                    self._pass_turn(number)
                caller = replace(self._caller, request_id=f"{self._caller.request_id}/{number}")
                answer.infer_response.MergeFrom(
                    await self._infer(request, caller, decoupled.send if decoupled else None)
                )
                if decoupled:
                    asked = request.parameters.get(EMPTY_FINAL_PARAMETER)
                    is_wanted = bool(asked and asked.bool_param) and not decoupled.has_sent_final
                del request
        except TrunklineError as error:
            answer.error_message = error.message
        except Exception:
            logger.exception("A request failed with an unexpected error")
            answer.error_message = "internal error in the router"
        answer.infer_response.parameters[FINAL_PARAMETER].bool_param = True
        if is_wanted:
            await self._send(answer, self._turns.get(number))
        self._pass_turn(number)

    async def _send(self, response: ModelStreamInferResponse, turn: asyncio.Event | None = None) -> None:
        with Hold(self._guard.reply_bytes, self._tenant, response.ByteSize()):
            if turn is not None:
                await turn.wait()
            await self._outbox.put(response)

    def _is_decoupled(self, request: ModelInferRequest) -> bool:
        try:
            _, config = self._dispatcher.registry.find_one_shot(request.model_name).version(request.model_version)
        except TrunklineError:  # Running the request reports it, and counts it.
            return False
        return config.model_transaction_policy.decoupled
