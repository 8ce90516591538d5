"""All of a router's streams to one worker: one for each language model. They begin and end together."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

import grpc

from trunkline_protos.v1.worker_pb2 import Step
from trunkline_protos.wire import MAX_LANGUAGE_MODELS
from trunkline_router.workers.connection import CRASH, WorkerConnection, WorkerConnectionError


async def open_streams(
    address: str, channel: grpc.aio.Channel, side_channel: grpc.aio.Channel, metadata: Sequence[tuple[str, str]]
) -> list[WorkerConnection]:
    """The first stream stands for the worker, and has its one-shot models."""
    streams = [await WorkerConnection.open(address, channel, side_channel, metadata)]
    try:
        for index in range(1, min(streams[0].hello.num_on_demand_models, MAX_LANGUAGE_MODELS)):
            streams.append(await WorkerConnection.open(address, channel, side_channel, metadata, index))
            if streams[-1].hello.boot_id != streams[0].hello.boot_id:
                raise WorkerConnectionError("its models' streams reach different workers")
    except BaseException:
        close_streams(streams)
        raise
    return streams


async def run_streams(
    streams: Sequence[WorkerConnection], silence_limit: int, on_step: Callable[[WorkerConnection, Step], None]
) -> None:
    """Run until any stream fails, then raise the cause."""
    tasks = [asyncio.create_task(stream.run(silence_limit, partial(on_step, stream))) for stream in streams]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()


def close_streams(streams: Sequence[WorkerConnection]) -> None:
    """One stream may have seen the drain or the freeze before the others."""
    loss = next((stream.loss for stream in streams if stream.loss != CRASH), CRASH)
    for stream in streams:
        stream.close(loss)
