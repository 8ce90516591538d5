"""The servers that `trunkline bench router` compares, each in its own process, and the fake worker for the router."""

import asyncio
import contextlib
import multiprocessing
import signal
from collections.abc import AsyncIterator, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import grpc
import psutil
import tokenizers
import uvloop

from trunkline_protos.hashes import files_digest
from trunkline_protos.transport.endpoint import ListenConfig
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_protos.wire import HEARTBEAT_SECONDS, PROTOCOL_VERSION
from trunkline_router.config import RouterConfig
from trunkline_router.server import Router

_MODEL, _TOKEN = "instant", "Ġtoken"
_START_SECONDS = 120


class InstantWorker(worker_pb2_grpc.WorkerServiceServicer):
    """A fake worker. Each `step` gives every request one token, so each token is one message to a client."""

    def __init__(self) -> None:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({_TOKEN: 0}, []))
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        self._files = {"tokenizer.json": tokenizer.to_str().encode()}
        self._outbox: asyncio.Queue[worker_pb2.Step] = asyncio.Queue()
        self._acknowledged = 0
        self.remaining: dict[int, int] = {}  # The tokens left to generate, by request id.

    def step(self) -> None:
        step = worker_pb2.Step(acknowledged_request_id=self._acknowledged)
        for request_id, count in self.remaining.items():
            reason = pb.FINISH_REASON_LENGTH if count == 1 else None
            step.outputs.add(request_id=request_id, token_ids=[0], finish_reason=reason)
        self.remaining = {request_id: count - 1 for request_id, count in self.remaining.items() if count > 1}
        self._outbox.put_nowait(step)

    async def Connect(self, request_iterator: Any, context: Any) -> AsyncIterator[worker_pb2.WorkerMessage]:
        model = worker_pb2.LanguageModel(name=_MODEL, max_model_len=1 << 20, vocab_size=1, page_size=16)
        model.max_num_seqs, model.tokenizer_digest = 1 << 20, files_digest(self._files)
        info = pb.WorkerInfo(kv_cache_tokens=1 << 30)
        yield worker_pb2.WorkerMessage(
            hello=worker_pb2.Hello(protocol_version=PROTOCOL_VERSION, language_model=model, info=info)
        )
        yield worker_pb2.WorkerMessage(snapshot=worker_pb2.Snapshot(last=True))
        reader = asyncio.create_task(self._read(request_iterator))
        try:
            step = worker_pb2.Step()
            while True:
                yield worker_pb2.WorkerMessage(step=step)
                step = worker_pb2.Step()
                with contextlib.suppress(TimeoutError):
                    step = await asyncio.wait_for(self._outbox.get(), HEARTBEAT_SECONDS)
        finally:
            reader.cancel()

    async def FetchTokenizer(self, request: Any, context: Any) -> AsyncIterator[worker_pb2.FileChunk]:
        for name, data in self._files.items():
            yield worker_pb2.FileChunk(name=name, data=data)

    async def Infer(self, request: Any, context: Any) -> NoReturn:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "the benchmark's worker supports only generation")
        raise AssertionError

    Statistics = ReadMetrics = Infer
    InferStream: Any = Infer

    async def _read(self, messages: AsyncIterator[worker_pb2.RouterMessage]) -> None:
        async for message in messages:
            for command in message.commands:
                if command.HasField("submit"):
                    self.remaining[command.request_id] = command.submit.sampling.max_tokens
                    self._acknowledged = command.request_id


@contextlib.contextmanager
def server_process(worker_address: str | None) -> Iterator[tuple[psutil.Process, Connection]]:
    """Start a router for `worker_address`, or a bare gRPC server if it is None.

    Yields the process and a pipe, on which the server sends its address once it is ready.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(worker_address, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), ours
    finally:
        process.kill()
        process.join()


def _main(worker_address: str | None, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    uvloop.run(_run_router(worker_address, parent) if worker_address else _run_bare(parent))


async def _serve(address: str, parent: Connection) -> None:
    parent.send(address)
    await asyncio.to_thread(parent.poll, None)  # Returns when the parent exits.


async def _run_router(worker_address: str, parent: Connection) -> None:
    # The fake worker shares an event loop with all the clients, so its heartbeats can be late.
    router = Router(RouterConfig(silence_seconds=60))
    async with router.running(ListenConfig(host="127.0.0.1", grpc_port=0, http_port=0)):
        router.add_worker(worker_address)
        async with asyncio.timeout(_START_SECONDS):
            while not router.dispatcher.registry.models:
                await asyncio.sleep(0.01)
        await _serve(router.endpoint.grpc_address, parent)


async def _run_bare(parent: Connection) -> None:
    async def stream(request: pb.GenerateRequest, context: Any) -> None:
        message = pb.GenerateResponse(model=_MODEL, choices=[pb.Choice(text=" token", token_ids=[0])])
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
    await _serve(f"127.0.0.1:{port}", parent)
