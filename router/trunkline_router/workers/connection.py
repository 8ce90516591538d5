"""The router's end of its stream to one worker. All generation requests to that worker share the stream."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import grpc

from trunkline_protos.cache_shape import CacheShape
from trunkline_protos.hashes import files_digest
from trunkline_protos.kserve.kserve_pb2 import ModelStatisticsRequest
from trunkline_protos.residency import Residency
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_protos.v1.inference_pb2 import POOL_BATCH, WorkerInfo
from trunkline_protos.wire import MODEL_INDEX_KEY, PROTOCOL_VERSION
from trunkline_router.scheduling.placement import Copy
from trunkline_router.scheduling.worker_view import Capacity, WorkerView
from trunkline_router.workers.images import ImageSender, image_support
from trunkline_router.workers.infer_stream import InferStream
from trunkline_router.workers.reports import describe_worker, load_from_proto, residency_from_proto, speeds_from_proto

# The ways to lose a worker. They are also the values of a metric's label.
LOSSES = CRASH, FREEZE, DRAIN = "crash", "freeze", "drain"
_INFER = "/trunkline.v1.WorkerService/Infer"
_FETCH_SECONDS = 60
_STATISTICS_SECONDS = 5


class WorkerConnectionError(Exception):
    """The worker cannot be used. The message completes the sentence "Worker X is not in use: ..."."""


class LossListener(Protocol):
    """A request that must be told when its worker goes away. `loss` is one of LOSSES."""

    def on_lost(self, loss: str) -> None: ...


class OutputReceiver(LossListener, Protocol):
    """A generation request, which also receives its outputs from the stream."""

    def on_output(self, connection: "WorkerConnection", output: worker_pb2.Output) -> None: ...


class WorkerConnection:
    """One stream to a worker, which has a further stream for each further language model that it offers.

    A worker that reconnects gets a new connection, so no stale load or cache state remains.
    """

    def __init__(
        self,
        address: str,
        side_channel: grpc.aio.Channel,
        metadata: Sequence[tuple[str, str]],
        call: Any,
        hello: worker_pb2.Hello,
    ) -> None:
        side_stub: Any = worker_pb2_grpc.WorkerServiceStub(side_channel)
        self.address = address
        self.hello = hello
        self.model = model = hello.language_model
        self.one_shot_models = {next(iter(each.versions.values())).name: each for each in hello.one_shot_models}
        self.one_shot_jobs: set[LossListener] = set()  # One-shot requests in flight.
        infer: Any = side_channel.unary_unary(_INFER, response_deserializer=worker_pb2.InferResponse.FromString)
        self.infer = partial(infer, metadata=metadata)  # It takes a serialized InferRequest.
        self.infer_stream = InferStream(partial(side_stub.InferStream, metadata=metadata))
        self.statistics = partial(
            side_stub.Statistics, ModelStatisticsRequest(), timeout=_STATISTICS_SECONDS, metadata=metadata
        )
        self.read_metrics = partial(
            side_stub.ReadMetrics, worker_pb2.ReadMetricsRequest(), timeout=_STATISTICS_SECONDS, metadata=metadata
        )
        self.image_support = images = image_support(model)
        self.image_sender = ImageSender(partial(side_stub.PutImage, metadata=metadata))
        num_pages = hello.info.kv_cache_tokens // (model.page_size or 1)
        capacity = Capacity(
            max_num_seqs=model.max_num_seqs,
            max_model_len=model.max_model_len,
            num_pages=num_pages,
            page_size=model.page_size,
            batch_pool=hello.info.pool == POOL_BATCH,
            shape=CacheShape(**{name: getattr(model.cache_shape, name) for name in CacheShape._fields}),
            added_parameters=frozenset([*model.added_parameters, *([images.feature] if images else [])]),
        )
        self.view = WorkerView(hello.boot_id, capacity, speeds_from_proto(hello.speeds))
        self.receivers: dict[int, OutputReceiver] = {}
        self.draining = False
        self.copy: Copy | None = None  # Set if the worker loads its models on demand.
        self._on_residency: Callable[[], None] = lambda: None
        self._fetch_tokenizer = partial(
            side_stub.FetchTokenizer, worker_pb2.FetchTokenizerRequest(), timeout=_FETCH_SECONDS, metadata=metadata
        )
        self._loss = CRASH
        self._call = call
        self._unsent = worker_pb2.RouterMessage()
        self._has_unsent = asyncio.Event()
        self._silent_seconds = 0
        self._snapshot: list[bytes] | None = []  # The hashes received so far, or None if no snapshot is due.

    @classmethod
    async def open(
        cls,
        address: str,
        channel: grpc.aio.Channel,
        side_channel: grpc.aio.Channel,
        metadata: Sequence[tuple[str, str]],
        model_index: int = 0,
    ) -> "WorkerConnection":
        """Connect, and return once the worker has loaded its models and reported its cached pages and its load.

        Large messages use `side_channel`, a separate TCP connection, so that they never delay tokens on the stream.
        """
        stub: Any = worker_pb2_grpc.WorkerServiceStub(channel)
        metadata = *metadata, (MODEL_INDEX_KEY, str(model_index))
        call = stub.Connect(metadata=metadata)
        try:
            hello = (await _read(call)).hello
            if hello.protocol_version != PROTOCOL_VERSION:
                raise WorkerConnectionError(
                    f"it speaks protocol version {hello.protocol_version}, but this router speaks {PROTOCOL_VERSION}"
                )
            connection = cls(address, side_channel, metadata, call, hello)
            while not connection._handle(await _read(call)):
                pass
            return connection
        except BaseException:
            call.cancel()
            raise

    @property
    def info(self) -> WorkerInfo:
        """How `ListModels` describes the worker, for this stream's language model."""
        return describe_worker(self.hello.info, self.copy.residency if self.copy else None)

    @property
    def loss(self) -> str:
        """Which of LOSSES it would be if the stream ended now."""
        return DRAIN if self.draining else self._loss

    async def fetch_tokenizer(self) -> dict[str, bytes]:
        """Download the tokenizer files and the chat template, by file name."""
        files: dict[str, bytes] = {}
        async for chunk in self._fetch_tokenizer():
            files[chunk.name] = files.get(chunk.name, b"") + chunk.data
        if files_digest(files) != self.model.tokenizer_digest:
            raise WorkerConnectionError("its tokenizer files do not match their digest")
        return files

    def send(self, request_id: int, action: Mapping[str, Any]) -> None:
        """Queue a command. Commands queued while a write is in progress are sent together in the next message."""
        self._unsent.commands.add(request_id=request_id, **action)
        self._has_unsent.set()

    async def run(self, silence_limit: int, on_step: Callable[[worker_pb2.Step], None]) -> None:
        """Send and receive until the stream fails or is silent for `silence_limit` seconds, then raise the cause."""
        self._on_residency = partial(on_step, worker_pb2.Step())  # Either may let a queued request start.
        loops = self._receive(on_step), self._transmit(), self._watch_heartbeats(silence_limit)
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
        raise next(
            (result for result in results if isinstance(result, Exception)), WorkerConnectionError("the stream closed")
        )

    def close(self, loss: str | None = None) -> None:
        """Close the stream and tell its requests that the worker was lost. `loss` is how, if another stream knows."""
        self._call.cancel()
        self.infer_stream.close()
        for receiver in [*self.receivers.values(), *self.one_shot_jobs]:
            receiver.on_lost(loss or self.loss)

    async def _receive(self, on_step: Callable[[worker_pb2.Step], None]) -> None:
        while True:
            if self._handle(message := await _read(self._call)):
                on_step(message.step)

    def _handle(self, message: worker_pb2.WorkerMessage) -> bool:
        """Apply a message from the worker, and return whether it was a step."""
        self._silent_seconds = 0
        view = self.view
        if message.HasField("snapshot") and self._snapshot is not None:
            self._snapshot += message.snapshot.page_hashes
            if message.snapshot.last:
                view.index.replace(self._snapshot)
                self._snapshot = None
        if not message.HasField("step"):
            if message.HasField("residency"):
                self._set_residency(residency_from_proto(message.residency))
            return False
        step = message.step
        load, speeds = load_from_proto(step.load), speeds_from_proto(step.speeds)
        view.report(load, speeds, step.acknowledged_request_id, except_for=step.unacknowledged_request_ids)
        view.reported_suspect, self.draining = step.has_suspect, step.draining
        view.index.update(step.stored_page_hashes, step.evicted_page_hashes)
        # If the page counts differ, a cache event was missed. Ask for a snapshot, so that the index is never wrong for
        # long and cannot grow without bound.
        if view.index.num_reported != step.load.cached_pages and self._snapshot is None:
            self._snapshot, self._unsent.resend_snapshot = [], True
            self._has_unsent.set()
        for output in _merged(step.outputs) if len(step.outputs) > len(self.receivers) else step.outputs:
            if receiver := self.receivers.get(output.request_id):
                receiver.on_output(self, output)
        return True

    def _set_residency(self, residency: Residency) -> None:
        if self.copy is None:
            self.copy = Copy(
                residency=residency,
                ask_to_wake=partial(self._send_hint, "wake", True),
                set_spare=partial(self._send_hint, "is_spare"),
            )
        self.copy.residency = residency
        self._on_residency()

    def _send_hint(self, name: str, value: bool) -> None:
        setattr(self._unsent, name, value)
        self._has_unsent.set()

    async def _transmit(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            message, self._unsent = self._unsent, worker_pb2.RouterMessage()
            try:
                await self._call.write(message)
            except asyncio.InvalidStateError as error:
                raise WorkerConnectionError("the stream closed") from error

    async def _watch_heartbeats(self, limit: int) -> None:
        # Count ticks instead of reading a clock, so that a pause of this process is not blamed on the worker.
        while self._silent_seconds < limit:
            await asyncio.sleep(1)
            self._silent_seconds += 1
        self._loss = FREEZE
        raise WorkerConnectionError(f"it has sent no heartbeat for {limit} s")


def _merged(outputs: Iterable[worker_pb2.Output]) -> list[worker_pb2.Output]:
    """Merge each choice's outputs in steps that the worker joined, so that a router that is behind has less to do."""
    merged = []
    firsts: dict[tuple[int, int], worker_pb2.Output] = {}
    for output in outputs:
        stays_apart = output.finish_reason or output.HasField("error") or output.wanted_images
        first = output if stays_apart else firsts.setdefault((output.request_id, output.choice), output)
        if first is output:
            merged.append(output)
        else:
            first.MergeFrom(output)
    return merged


async def _read(call: Any) -> worker_pb2.WorkerMessage:
    message = await call.read()
    if not isinstance(message, worker_pb2.WorkerMessage):
        raise WorkerConnectionError("it closed the stream")
    return message
