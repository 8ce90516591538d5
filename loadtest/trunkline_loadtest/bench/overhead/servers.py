"""The servers of `trunkline bench router`, each in its own process: a fake worker, a router and a bare gRPC server."""

import asyncio
import contextlib
import multiprocessing
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import grpc
import psutil
import uvloop

from trunkline_loadtest.bench.overhead.fake_worker import MODEL, InstantWorker
from trunkline_protos.transport.endpoint import ListenConfig
from trunkline_protos.transport.limits import raise_file_limit
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1 import worker_pb2_grpc
from trunkline_router.config import ANY_TENANT, RouterConfig
from trunkline_router.server import Router, tune_memory

_START_SECONDS = 120

_Main = Callable[..., Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    pipe: Connection
    grpc_address: str
    http_address: str

    def cpu_seconds(self) -> float:
        """User and system time, over all threads."""
        return sum(self.process.cpu_times()[:2])


@contextlib.asynccontextmanager
async def server_process(main: _Main, *arguments: str) -> AsyncIterator[Server]:
    """Run one of the functions below in a new process, and wait until it is ready."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(main, theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield Server(psutil.Process(process.pid), ours, *await asyncio.to_thread(ours.recv))
    finally:
        process.kill()
        process.join()


def _run(main: _Main, parent: Connection, *arguments: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise_file_limit()
    with contextlib.suppress(EOFError):  # The parent has exited.
        uvloop.run(main(parent, *arguments))


async def run_worker(parent: Connection) -> None:
    """Run each `Steps` that the parent sends. Several steps are answered with the time of the first."""
    worker, server = InstantWorker(), grpc.aio.server()
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(worker, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    parent.send((f"127.0.0.1:{port}", ""))
    while True:
        start = await worker.run(steps := await asyncio.to_thread(parent.recv))
        if steps.count > 1:
            parent.send(start)


async def run_router(parent: Connection, worker_address: str) -> None:
    """The router is set up as `trunkline router` sets it up, with every metric on and a rate limit."""
    tune_memory()
    # The fake worker shares the machine with all the clients, so its heartbeats can be late.
    router = Router(RouterConfig(silence_seconds=60, vllm_metrics=True, tenant_tokens_per_minute={ANY_TENANT: 1e9}))
    async with router.running(ListenConfig(host="127.0.0.1", grpc_port=0, http_port=0)):
        router.add_worker(worker_address)
        async with asyncio.timeout(_START_SECONDS):
            while not router.dispatcher.registry.models:
                await asyncio.sleep(0.01)
        parent.send((router.endpoint.grpc_address, router.endpoint.http_address))
        await asyncio.to_thread(parent.recv)


async def run_bare(parent: Connection) -> None:
    async def stream(request: pb.GenerateRequest, context: Any) -> None:
        message = pb.GenerateResponse(model=MODEL, choices=[pb.Choice(text=" token", token_ids=[0])])
        for _ in range(request.sampling.max_tokens):
            await context.write(message)

    handler: Any = grpc.unary_stream_rpc_method_handler(
        stream, pb.GenerateRequest.FromString, pb.GenerateResponse.SerializeToString
    )
    server = grpc.aio.server()
    name = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, {"GenerateStream": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    parent.send((f"127.0.0.1:{port}", ""))
    await asyncio.to_thread(parent.recv)
