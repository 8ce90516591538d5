"""The router's end of one stream to one worker. Every request to that worker shares it."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.hashes import files_digest
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_protos.wire import PROTOCOL_VERSION
from trunkline_router.policy import WorkerView

_FETCH_SECONDS = 60


class LinkError(Exception):
    pass


class Receiver(Protocol):
    def on_output(self, output: worker_pb2.Output) -> None: ...

    def on_lost(self, error: TrunklineError) -> None: ...


class Link:
    """Lives as long as its stream. A worker that comes back gets a new link, and so a clean view."""

    def __init__(self, address: str, stub: Any, call: Any, hello: worker_pb2.Hello) -> None:
        self.address = address
        self.hello = hello
        self.model = hello.language_model
        self.view = WorkerView(hello.boot_id, self.model.max_num_seqs)
        self.receivers: dict[int, Receiver] = {}
        self._stub = stub
        self._call = call
        self._request_ids = itertools.count(1)
        self._unsent = worker_pb2.RouterMessage()
        self._has_unsent = asyncio.Event()
        self._silent_seconds = 0

    @classmethod
    async def open(cls, address: str, channel: grpc.aio.Channel) -> "Link":
        """Returns once the worker has loaded its model and sent its cache's contents."""
        stub: Any = worker_pb2_grpc.WorkerServiceStub(channel)
        call = stub.Connect()
        try:
            link = cls(address, stub, call, (await _read(call)).hello)
            if (version := link.hello.protocol_version) != PROTOCOL_VERSION:
                raise LinkError(f"it speaks protocol version {version}, and this router {PROTOCOL_VERSION}")
            while True:
                snapshot = (await _read(call)).snapshot
                link.view.index.update(snapshot.page_hashes)
                if snapshot.last:
                    return link
        except BaseException:
            call.cancel()
            raise

    async def fetch_tokenizer(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        async for chunk in self._stub.FetchTokenizer(worker_pb2.FetchTokenizerRequest(), timeout=_FETCH_SECONDS):
            files[chunk.name] = files.get(chunk.name, b"") + chunk.data
        if files_digest(files) != self.model.tokenizer_digest:
            raise LinkError("its tokenizer files do not match their digest")
        return files

    def submit(self, submit: worker_pb2.Submit, receiver: Receiver) -> int:
        request_id = next(self._request_ids)
        self.receivers[request_id] = receiver
        self.send(worker_pb2.Command(request_id=request_id, submit=submit))
        return request_id

    def send(self, command: worker_pb2.Command) -> None:
        """Commands that pile up travel as one message."""
        self._unsent.commands.append(command)
        self._has_unsent.set()

    async def run(self, silence_limit: int) -> None:
        """Relay both ways until the stream fails, and raise why."""
        loops: list[Callable[[], Awaitable[None]]] = [
            self._receive,
            self._transmit,
            lambda: self._listen(silence_limit),
        ]
        tasks = [asyncio.ensure_future(loop()) for loop in loops]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
        raise next((result for result in results if isinstance(result, Exception)), LinkError("the stream closed"))

    def close(self) -> None:
        self._call.cancel()
        message = f"worker {self.address} was lost before the answer was complete"
        for receiver in list(self.receivers.values()):
            receiver.on_lost(TrunklineError(grpc.StatusCode.UNAVAILABLE, message, retry_delay=1.0))

    async def _receive(self) -> None:
        while True:
            step = (await _read(self._call)).step
            self._silent_seconds = 0
            self.view.index.update(step.stored_page_hashes, step.evicted_page_hashes)
            self.view.reported_sequences = step.load.running_sequences + step.load.waiting_sequences
            for output in step.outputs:
                if receiver := self.receivers.get(output.request_id):
                    receiver.on_output(output)

    async def _transmit(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            message, self._unsent = self._unsent, worker_pb2.RouterMessage()
            try:
                await self._call.write(message)
            except asyncio.InvalidStateError as error:
                raise LinkError("the stream closed") from error

    async def _listen(self, limit: int) -> None:
        # Counting ticks, not reading a clock, keeps a pause of this process from being blamed on the worker.
        while self._silent_seconds < limit:
            await asyncio.sleep(1)
            self._silent_seconds += 1
        raise LinkError(f"it has been silent for {limit} s")


async def _read(call: Any) -> worker_pb2.WorkerMessage:
    message = await call.read()
    if not isinstance(message, worker_pb2.WorkerMessage):
        raise LinkError("it closed the stream")
    return message
