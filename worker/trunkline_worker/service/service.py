"""The gRPC service that routers call.

Each router keeps one `Connect` stream open. It sends commands (submit, cancel, pause and resume), and gets back one
message per engine step, with its requests' new tokens, the changes to the prefix cache and the worker's load. Quick
decode steps may share a message.
"""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial
from operator import methodcaller
from typing import Any

import grpc
from opentelemetry.trace import Tracer
from prometheus_client import CollectorRegistry, generate_latest

from trunkline_protos import errors
from trunkline_protos.kserve import kserve_pb2
from trunkline_protos.load import Load
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_worker.config import ServiceConfig
from trunkline_worker.core.totals import Totals
from trunkline_worker.service import messages
from trunkline_worker.service.engine_thread import Command, EngineThread
from trunkline_worker.service.grammar import GrammarCompiler, GrammarError
from trunkline_worker.service.held_reports import TimedReport, joined_outputs
from trunkline_worker.service.infer_stream import serve_infer_stream
from trunkline_worker.service.mask_threads import MaskThreads
from trunkline_worker.service.outbox import joined_messages
from trunkline_worker.service.repository.model_set import ModelSet
from trunkline_worker.service.requests import RequestTable, RouterStream
from trunkline_worker.startup.loaded import LoadedModel, Models
from trunkline_worker.telemetry.machine import describe_hardware, software_versions
from trunkline_worker.telemetry.traces import RequestTraces
from trunkline_worker.telemetry.utilization import UtilizationTracker

# A router that will not use this worker closes its stream at once, and opens another. One that stays is using it.
_HEARTBEATS_UNTIL_USED = 3
_MAX_UNSENT_MESSAGES = 10_000
_HASHES_PER_MESSAGE = 8192
_FILE_CHUNK_BYTES = 1 << 20

_Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService(worker_pb2_grpc.WorkerServiceServicer):
    """Runs on the event loop. It reaches the scheduler only through commands, and reads it only through reports."""

    def __init__(self, load_models: Callable[[], Models], config: ServiceConfig, tracer: Tracer | None) -> None:
        self.engine = EngineThread(partial(self._load_models, load_models), self._on_reports)
        self.one_shots = ModelSet(tracer)
        self._models = Models(None)
        self.engine.loaded.add_done_callback(
            lambda _: self.one_shots.serve(self._models.one_shots, self._models.repository)
        )
        self.load = Load()
        self.totals = Totals()
        self.draining = False
        self.utilization = UtilizationTracker(time.monotonic)
        self.registry = CollectorRegistry()
        self._config = config
        self._traces = RequestTraces(tracer)
        self._requests = RequestTable(self._traces)
        self._boot_id = uuid.uuid4().hex
        self._routers: set[RouterStream] = set()
        self._sequence_ids = itertools.count()
        self._grammars = GrammarCompiler()
        # The prefix cache as of the last report, so that a snapshot and the steps after it neither overlap nor skip.
        self._cached_hashes: set[bytes] = set()

    @property
    def num_sequences(self) -> int:
        return len(self._requests.owners)

    @property
    def num_routers(self) -> int:
        return sum(router.num_heartbeats >= _HEARTBEATS_UNTIL_USED for router in self._routers)

    @property
    def gpu_uuid(self) -> str:
        """The UUID of the GPU that the loaded models are on, or an empty string if there is none."""
        model = self.engine.loaded.result()
        return model.gpu_uuid if model else self.one_shots.gpu_uuid

    async def Connect(self, request_iterator: AsyncIterator[worker_pb2.RouterMessage], context: _Context) -> None:  # type: ignore[override]
        model = await self._loaded_model()
        if self.draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is draining")
        router = self._attach(model)
        reader = asyncio.create_task(self._read_commands(router, request_iterator, model))
        reader.add_done_callback(lambda _: self._detach(router))
        try:
            async for message in joined_messages(router.outbox):
                await context.write(message)
            if reader.done():
                reader.result()
        finally:
            reader.cancel()
            self._detach(router)

    async def FetchTokenizer(
        self, request: worker_pb2.FetchTokenizerRequest, context: _Context
    ) -> AsyncIterator[worker_pb2.FileChunk]:
        model = await self._loaded_model()
        for name, data in model.tokenizer_files.items() if model else ():
            for start in range(0, len(data) or 1, _FILE_CHUNK_BYTES):
                yield worker_pb2.FileChunk(name=name, data=data[start : start + _FILE_CHUNK_BYTES])

    async def Infer(self, request: worker_pb2.InferRequest, context: _Context) -> worker_pb2.InferResponse:
        await self._loaded_model()
        if self.draining:
            return worker_pb2.InferResponse(has_no_room=True)
        try:
            return await self.one_shots.infer(request)
        except errors.TrunklineError as error:
            return worker_pb2.InferResponse(error=errors.to_proto(error))

    async def InferStream(self, messages: AsyncIterator[worker_pb2.InferStreamRequest], context: _Context) -> None:  # type: ignore[override]
        await serve_infer_stream(messages, partial(self.Infer, context=context), context.write)

    async def Statistics(
        self, request: kserve_pb2.ModelStatisticsRequest, context: _Context
    ) -> kserve_pb2.ModelStatisticsResponse:
        await self._loaded_model()
        return kserve_pb2.ModelStatisticsResponse(model_stats=self.one_shots.statistics())

    async def ReadMetrics(self, request: worker_pb2.ReadMetricsRequest, context: _Context) -> worker_pb2.Metrics:
        await self._loaded_model()
        return worker_pb2.Metrics(text=generate_latest(self.registry).decode(), gpu_uuid=self.gpu_uuid)

    def send_heartbeat(self) -> None:
        for router in list(self._routers):
            router.num_heartbeats += 1
            self._send_step(router, worker_pb2.Step(one_shot_loads=self.one_shots.loads()))

    def drain(self) -> None:
        """Refuse new requests, and tell the routers so."""
        self.draining = True
        self.send_heartbeat()

    def close(self) -> None:
        for router in list(self._routers):
            self._detach(router)
        self.engine.stop()
        self.one_shots.stop()

    async def _loaded_model(self) -> LoadedModel | None:
        """Wait for the models to load. Returns the language model, if there is one."""
        return await asyncio.shield(self.engine.loaded)

    def _load_models(self, load_models: Callable[[], Models]) -> LoadedModel | None:
        """Runs on the engine thread."""
        self._models = models = load_models()
        if models.language is not None:
            self._grammars.warm_up(models.language)
            models.language.engine.scheduler.compute_masks = MaskThreads(self.engine.wake).compute
        return models.language

    def _attach(self, model: LoadedModel | None) -> RouterStream:
        """Open a router's stream with the models served, the prefix cache's contents and the current load."""
        router = RouterStream()
        self._routers.add(router)
        hello = messages.make_hello(model, self._boot_id, self._config.batch_pool, self.engine.meter.speeds)
        hello.one_shot_models.extend(self.one_shots.describe())
        hello.info.hardware = describe_hardware(self.gpu_uuid)
        hello.info.versions.update(software_versions())
        self._send(router, worker_pb2.WorkerMessage(hello=hello))
        self._send_snapshot(router)
        self._send_step(router, worker_pb2.Step())
        return router

    def _detach(self, router: RouterStream) -> None:
        """End a router's stream and cancel its requests. It is safe to call this twice."""
        if router in self._routers:
            self._routers.remove(router)
            router.outbox.put_nowait(None)
        sequence_ids = [each for request_id in router.requests for each in router.sequence_ids(request_id)]
        self.engine.send(self._cancel(sequence_ids))

    async def _read_commands(
        self, router: RouterStream, stream: AsyncIterator[worker_pb2.RouterMessage], model: LoadedModel | None
    ) -> None:
        async for message in stream:
            commands: list[Command] = []
            for command in message.commands:
                request_id = command.request_id
                match command.WhichOneof("action"):
                    case "submit" if model is not None:
                        commands += self._submit(router, request_id, command.submit, model)
                    case "cancel":
                        choice = command.cancel.choice if command.cancel.HasField("choice") else None
                        commands += self._cancel(router.sequence_ids(request_id, choice))
                    case "pause" | "resume" as action:
                        commands += [methodcaller(action, each) for each in router.sequence_ids(request_id)]
            self.engine.send(commands)
            if message.resend_snapshot:
                self._send_snapshot(router)

    def _submit(
        self, router: RouterStream, request_id: int, submit: worker_pb2.Submit, model: LoadedModel
    ) -> list[Command]:
        """Accept or refuse a request. One with a grammar reaches the scheduler later, once that is compiled."""
        try:
            if self.draining or not self._requests.has_room(submit):
                problem = "the worker cannot accept this request now"
                raise errors.TrunklineError(grpc.StatusCode.UNAVAILABLE, problem, retry_delay=1.0)
            if request_id in router.requests or len({choice.index for choice in submit.choices}) < len(submit.choices):
                raise errors.invalid("request_id", "this request, or one of its choices, is already running")
            sequences = messages.make_sequences(submit, model, self._sequence_ids)
        except errors.TrunklineError as error:
            self._send_error(router, request_id, error)
            return []
        self._requests.add(router, request_id, submit, sequences)
        if not submit.HasField("grammar"):
            return [methodcaller("add", sequence) for sequence in sequences]

        async def compile_then_add() -> None:
            try:
                await self._grammars.attach(sequences, submit.grammar, model)
            except GrammarError as error:
                del router.compiling[request_id]
                self._requests.remove(router.sequence_ids(request_id))
                self._send_error(router, request_id, errors.invalid("output_format", str(error)))
                return
            del router.compiling[request_id]
            # Some choices may have been cancelled while the grammar compiled.
            self.engine.send([methodcaller("add", each) for each in sequences if each.id in self._requests.owners])

        router.compiling[request_id] = asyncio.create_task(compile_then_add())
        return []

    def _cancel(self, sequence_ids: list[int]) -> list[Command]:
        self._requests.remove(sequence_ids)
        return [methodcaller("cancel", sequence_id) for sequence_id in sequence_ids]

    def _on_reports(self, reports: list[TimedReport]) -> None:
        """Record engine steps, and send each router its own outputs and all the changes to the prefix cache."""
        model = self.engine.loaded.result()
        assert model is not None
        for report, seconds in reports:
            self.utilization.observe(report, seconds, model.costs, model.peaks)
            self._traces.observe(report, seconds)
        report, _ = reports[-1]  # The earlier ones have only tokens.
        self.load, self.totals = report.load, report.totals
        self._cached_hashes.difference_update(report.evicted_hashes)
        self._cached_hashes.update(report.stored_hashes)
        steps = {
            router: worker_pb2.Step(stored_page_hashes=report.stored_hashes, evicted_page_hashes=report.evicted_hashes)
            for router in self._routers
        }
        self._requests.acknowledge(report.added_ids)
        for output in joined_outputs(reports):
            if owner := self._requests.owners.get(output.sequence_id):
                self._requests.count_tokens(owner, len(output.token_ids))
                if owner.router in steps:
                    messages.add_output(steps[owner.router], owner.request_id, owner.choice, output)
                if output.finish is not None:
                    self._requests.remove([output.sequence_id])
        for router, step in steps.items():
            self._send_step(router, step)

    def _send_snapshot(self, router: RouterStream) -> None:
        """Send every hash in the prefix cache, for the router to rebuild its prefix index from."""
        hashes = list(self._cached_hashes)
        for start in range(0, len(hashes) or 1, _HASHES_PER_MESSAGE):
            end = start + _HASHES_PER_MESSAGE
            snapshot = worker_pb2.Snapshot(page_hashes=hashes[start:end], last=end >= len(hashes))
            self._send(router, worker_pb2.WorkerMessage(snapshot=snapshot))

    def _send_error(self, router: RouterStream, request_id: int, error: errors.TrunklineError) -> None:
        output = worker_pb2.Output(request_id=request_id, error=errors.to_proto(error))
        self._send_step(router, worker_pb2.Step(outputs=[output]))

    def _send_step(self, router: RouterStream, step: worker_pb2.Step) -> None:
        """Add the worker's current load and status to a step message, and send it."""
        state = worker_pb2.Step(
            load=worker_pb2.Load(**self.load._asdict()),
            speeds=worker_pb2.Speeds(**self.engine.meter.speeds._asdict()),
            acknowledged_request_id=router.acknowledged_request_id,
            unacknowledged_request_ids=router.overtaken_request_ids(),
            draining=self.draining,
            has_suspect=self._requests.has_suspect,
        )
        step.MergeFrom(state)
        self._send(router, worker_pb2.WorkerMessage(step=step))

    def _send(self, router: RouterStream, message: worker_pb2.WorkerMessage) -> None:
        router.outbox.put_nowait(message)
        if router.outbox.qsize() > _MAX_UNSENT_MESSAGES:  # The router has stopped reading.
            self._detach(router)
