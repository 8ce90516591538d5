"""Serves `InferStream`: each request runs as an `Infer` call would, and replies that end together share a message."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from trunkline_protos import errors
from trunkline_protos.v1.worker_pb2 import InferRequest, InferResponse, InferStreamRequest, InferStreamResponse

logger = logging.getLogger(__name__)

_MESSAGE_BYTES = 256 << 10  # A message takes no further reply once it has this many.


async def serve_infer_stream(
    messages: AsyncIterator[InferStreamRequest],
    infer: Callable[[InferRequest], Awaitable[InferResponse]],
    write: Callable[[InferStreamResponse], Awaitable[None]],
) -> None:
    """Runs until the router ends the stream, which cancels its requests."""
    running: dict[int, asyncio.Task[None]] = {}
    finished = asyncio.Queue[tuple[int, InferResponse]]()

    async def run(request_id: int, request: InferRequest) -> None:
        try:
            response = await infer(request)
        except Exception as error:  # It must not end the stream, which other requests share.
            logger.exception("A one-shot request failed")
            problem = errors.TrunklineError(grpc.StatusCode.INTERNAL, f"the worker failed: {type(error).__name__}")
            response = InferResponse(error=errors.to_proto(problem))
        running.pop(request_id, None)
        finished.put_nowait((request_id, response))

    async def send_replies() -> None:
        while True:
            message, size = InferStreamResponse(), 0
            while not message.ids or (size < _MESSAGE_BYTES and not finished.empty()):
                request_id, response = await finished.get()
                message.ids.append(request_id)
                message.responses.append(response)
                size += response.ByteSize()
            await write(message)

    sender = asyncio.create_task(send_replies())
    try:
        async for message in messages:
            for request_id, request in zip(message.ids, message.requests, strict=True):
                running[request_id] = asyncio.create_task(run(request_id, request))
            for request_id in message.cancelled_ids:
                if task := running.pop(request_id, None):
                    task.cancel()
    finally:
        for task in (sender, *running.values()):
            task.cancel()
