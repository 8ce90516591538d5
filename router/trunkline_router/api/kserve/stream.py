"""ModelStreamInfer: many inference requests on one bidirectional stream."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse
from trunkline_protos.transport.budget import Hold
from trunkline_protos.transport.guard import GRPC, Guard
from trunkline_router.api.proto_limits import read_request
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher

logger = logging.getLogger(__name__)

MAX_STREAM_REQUESTS = 256
_REQUEST_OVERHEAD_BYTES = 8 << 10  # Counted with each request, so that many streams of tiny ones are bounded too.

Infer = Callable[[ModelInferRequest, Caller], Awaitable[ModelInferResponse]]
Write = Callable[[ModelStreamInferResponse], Awaitable[None]]


class InferStream:
    """One open call. Its requests run at once, so they can share batches, and are answered in order, as in Triton."""

    def __init__(self, dispatcher: Dispatcher, guard: Guard, infer: Infer, caller: Caller) -> None:
        self._dispatcher = dispatcher
        self._guard = guard
        self._infer = infer
        self._caller = caller
        self._tenant = caller.account.tenant
        self._unanswered = asyncio.Queue[asyncio.Task[ModelStreamInferResponse] | None]()
        self._room = asyncio.Semaphore(MAX_STREAM_REQUESTS)
        self._tasks: set[asyncio.Task[ModelStreamInferResponse]] = set()
        self._unsent = Hold(guard.reply_bytes, self._tenant)

    async def serve(self, messages: AsyncIterator[bytes], write: Write) -> None:
        """Run until the client half-closes or idles, or the router drains, and every request has its answer."""
        reader = asyncio.create_task(self._read(messages))
        drainer = asyncio.create_task(self._dispatcher.draining.wait())
        reader.add_done_callback(lambda _: self._unanswered.put_nowait(None))
        drainer.add_done_callback(lambda _: reader.cancel())
        try:
            while (task := await self._next_task()) is not None:
                await write(response := await task)
                self._tasks.remove(task)
                self._unsent.resize(self._unsent.amount - response.ByteSize())
                self._room.release()
                del task, response  # They would stay in memory, uncounted, until the next request.
            if reader.cancelled():
                raise TrunklineError(grpc.StatusCode.UNAVAILABLE, "the router is draining; open a new stream", "", 0)
            await reader
        finally:
            for each in (reader, drainer, *self._tasks):
                each.cancel()
            self._unsent.release()

    async def _next_task(self) -> asyncio.Task[ModelStreamInferResponse] | None:
        try:
            async with asyncio.timeout(idle := self._guard.limits.timeouts.idle):
                return await self._unanswered.get()
        except TimeoutError:
            self._guard.shed(GRPC, "idle")
            problem = f"the stream was idle for {idle:g} s; open a new one"
            raise TrunklineError(grpc.StatusCode.UNAVAILABLE, problem, retry_delay=0) from None

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        """While too many requests are unanswered it reads no more, and flow control holds the client back."""
        numbers = itertools.count(1)
        await self._room.acquire()
        async for data in messages:
            self._tasks.add(task := asyncio.create_task(self._answer(data, next(numbers))))
            self._unanswered.put_nowait(task)
            del data, task
            await self._room.acquire()

    async def _answer(self, data: bytes, number: int) -> ModelStreamInferResponse:
        answer = ModelStreamInferResponse()
        try:
            with self._guard.hold_request(GRPC, self._tenant, len(data) + _REQUEST_OVERHEAD_BYTES):
                request = await read_request(self._dispatcher.threads, self._tenant, ModelInferRequest, data)
                del data
                answer.infer_response.id = request.id
                if not self._guard.reply_bytes.fits(self._tenant, 0):
                    raise self._guard.refuse(GRPC, "reply_bytes")
                caller = replace(self._caller, request_id=f"{self._caller.request_id}/{number}")
                answer.infer_response.CopyFrom(await self._infer(request, caller))
        except TrunklineError as error:
            answer.error_message = error.message
        except Exception:
            logger.exception("A request failed with an unexpected error")
            answer.error_message = "internal error in the router"
        answer.infer_response.parameters["triton_final_response"].bool_param = True
        self._unsent.resize(self._unsent.amount + answer.ByteSize())
        return answer
