"""Sends a worker's small one-shot requests over one stream, so that those that wait together share a message.

A unary call costs both ends more than embedding a short text does.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import grpc

from trunkline_protos.v1.worker_pb2 import InferResponse, InferStreamRequest

_REQUESTS_PER_MESSAGE = 64

# Takes the worker's reply, or the status code and details with which the stream ended.
OnOutcome = Callable[[InferResponse | tuple[grpc.StatusCode, str]], None]


class InferStream:
    """It opens with its first request, and again after a failure."""

    def __init__(self, open_call: Callable[[], Any]) -> None:
        self._open_call = open_call
        self._ids = itertools.count()
        self._waiting: dict[int, OnOutcome] = {}
        self._unsent: dict[int, bytes] = {}
        self._cancelled: list[int] = []
        self._has_unsent = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def send(self, request: bytes, on_outcome: OnOutcome) -> Callable[[], None]:
        """Queue a serialized InferRequest. Returns a function that cancels it, if it has no outcome yet."""
        request_id = next(self._ids)
        self._waiting[request_id], self._unsent[request_id] = on_outcome, request
        self._has_unsent.set()
        self._task = self._task or asyncio.create_task(self._run())

        def cancel() -> None:
            if self._waiting.pop(request_id, None) and self._unsent.pop(request_id, None) is None:
                self._cancelled.append(request_id)
                self._has_unsent.set()

        return cancel

    def close(self) -> None:
        """End the stream. Its requests get no outcome, because the connection tells them that the worker is lost."""
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        call = self._open_call()
        writer = asyncio.create_task(self._write(call))
        status = grpc.StatusCode.UNAVAILABLE, "it closed the stream"
        try:
            async for message in call:
                for request_id, response in zip(message.ids, message.responses, strict=False):
                    if on_outcome := self._waiting.pop(request_id, None):
                        on_outcome(response)
        except grpc.aio.AioRpcError as error:
            # gRPC reports a write to a dead worker as INTERNAL. A request's own failure is in its reply instead.
            if error.code() is not grpc.StatusCode.INTERNAL:
                status = error.code(), error.details() or ""
        finally:
            writer.cancel()
            call.cancel()
        lost, self._task = list(self._waiting), None
        self._unsent.clear()
        for request_id in lost:  # An outcome may cancel other requests, or send new ones on a new stream.
            if on_outcome := self._waiting.pop(request_id, None):
                on_outcome(status)

    async def _write(self, call: Any) -> None:
        while await self._has_unsent.wait():
            message = InferStreamRequest(cancelled_ids=self._cancelled)
            self._cancelled.clear()
            for request_id in list(itertools.islice(self._unsent, _REQUESTS_PER_MESSAGE)):
                message.ids.append(request_id)
                message.requests.add().MergeFromString(self._unsent.pop(request_id))
            if not self._unsent:
                self._has_unsent.clear()
            try:
                await call.write(message)
            except (asyncio.InvalidStateError, grpc.aio.AioRpcError):
                return  # The reader gets the stream's status.
