"""Serves one language model over the routers' `Connect` streams.

A router sends commands (submit, cancel, pause and resume), and gets back one message per engine step, with its
requests' new tokens, the changes to the prefix cache and the worker's load. Quick decode steps may share a message.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import grpc
from opentelemetry.trace import Tracer

from trunkline_protos import errors
from trunkline_protos.load import Load
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.config import ServiceConfig
from trunkline_worker.core.totals import Totals
from trunkline_worker.service import messages
from trunkline_worker.service.adapters.service import AdapterService
from trunkline_worker.service.engine_thread import Command, EngineThread
from trunkline_worker.service.held_reports import TimedReport, joined_outputs
from trunkline_worker.service.images import ImageFetcher
from trunkline_worker.service.outbox import joined_messages
from trunkline_worker.service.preparing import prepare, prepare_at_once
from trunkline_worker.service.repository.model_set import ModelSet
from trunkline_worker.service.requests import RequestTable, RouterStream
from trunkline_worker.service.snapshots import cache_snapshot, engine_snapshot
from trunkline_worker.service.structured_output.grammar import GrammarCompiler
from trunkline_worker.service.structured_output.mask_threads import MaskThreads
from trunkline_worker.startup.loaded import LoadedModel
from trunkline_worker.telemetry.machine import describe_hardware, software_versions
from trunkline_worker.telemetry.metrics import EngineSnapshot
from trunkline_worker.telemetry.traces import RequestTraces
from trunkline_worker.telemetry.utilization import UtilizationTracker

# A router that will not use this worker closes its stream at once, and opens another. One that stays is using it.
_HEARTBEATS_UNTIL_USED = 3
_MAX_UNSENT_MESSAGES = 10_000


@dataclass(frozen=True, kw_only=True)
class WorkerIdentity:
    """What all of a worker's streams have in common."""

    config: ServiceConfig
    tracer: Tracer | None
    boot_id: str
    adapters: AdapterService


class ModelService:
    """Runs on the event loop. It reaches the scheduler only through commands, and reads it only through reports."""

    def __init__(
        self, load: Callable[[], LoadedModel | None], worker: WorkerIdentity, one_shots: ModelSet | None
    ) -> None:
        """`one_shots` is given to the worker's first model, whose streams also describe those."""
        self.engine = EngineThread(partial(self._load_model, load), self._on_reports)
        self.load = Load()
        self.totals = Totals()
        self.draining = False
        self.utilization = UtilizationTracker(time.monotonic)
        self._worker = worker
        self._one_shots = one_shots
        self._traces = RequestTraces(worker.tracer)
        self.images = ImageFetcher(lambda command: self.engine.send([command]), self._send_output, self._fail)
        self._requests = RequestTable(self._traces, self.images.remove)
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
    def model(self) -> LoadedModel | None:
        """The language model, while it is in memory."""
        return self.engine.loaded.result() if self.engine.loaded.done() else None

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self.model.tokenizer_files if self.model else {}

    async def serve(
        self,
        router: RouterStream,
        commands: AsyncIterator[worker_pb2.RouterMessage],
        write: Callable[[worker_pb2.WorkerMessage], Awaitable[None]],
    ) -> None:
        """Run one router's stream until either side ends it."""
        self._attach(router)
        reader = asyncio.create_task(self._read_commands(router, commands))
        reader.add_done_callback(lambda _: self._detach(router))
        try:
            async for message in joined_messages(router.outbox):
                await write(message)
            if reader.done():
                reader.result()
        finally:
            reader.cancel()
            self._detach(router)

    def metrics_snapshot(self) -> EngineSnapshot | None:
        if (model := self.model) is None:
            return None
        image_rows = self.images.metric_rows(self.totals.images, model.images)
        return engine_snapshot(model, self.load, self.totals, self.utilization, self.engine.step_age, image_rows)

    def send_heartbeat(self) -> None:
        for router in list(self._routers):
            router.num_heartbeats += 1
            self._send_step(router, worker_pb2.Step(one_shot_loads=self._one_shots.loads() if self._one_shots else {}))

    def drain(self) -> None:
        """Refuse new requests, and tell the routers so."""
        self.draining = True
        self.send_heartbeat()

    def close(self) -> None:
        for router in list(self._routers):
            self._detach(router)
        self.engine.stop()

    def _load_model(self, load: Callable[[], LoadedModel | None]) -> LoadedModel | None:
        """Runs on the engine thread."""
        if (model := load()) is not None:
            self._grammars.warm_up(model)
            self._worker.adapters.attach(model)
            model.engine.scheduler.compute_masks = MaskThreads(self.engine.wake).compute
            model.engine.scheduler.cache.wake = self.engine.wake
        return model

    @property
    def gpu_uuid(self) -> str:
        return self.model.gpu_uuid if self.model else ""

    def _hello(self) -> worker_pb2.Hello:
        worker = self._worker
        return messages.make_hello(self.model, worker.boot_id, worker.config.batch_pool, self.engine.meter.speeds)

    def _attach(self, router: RouterStream) -> None:
        """Open a router's stream with the models served, the prefix cache's contents and the current load."""
        self._routers.add(router)
        hello = self._hello()
        hello.one_shot_models.extend(self._one_shots.describe() if self._one_shots else ())
        hello.info.hardware = describe_hardware(self.gpu_uuid)
        hello.info.versions.update(software_versions())
        self._send(router, worker_pb2.WorkerMessage(hello=hello))
        self._send_snapshot(router)
        self._send_step(router, worker_pb2.Step())

    def _detach(self, router: RouterStream) -> None:
        """End a router's stream and cancel its requests. It is safe to call this twice."""
        if router in self._routers:
            self._routers.remove(router)
            router.outbox.put_nowait(None)
        sequence_ids = [each for request_id in router.requests for each in router.sequence_ids(request_id)]
        self.engine.send(self._cancel(sequence_ids))

    async def _read_commands(self, router: RouterStream, stream: AsyncIterator[worker_pb2.RouterMessage]) -> None:
        async for message in stream:
            self._on_message(router, message)

    def _on_message(self, router: RouterStream, message: worker_pb2.RouterMessage) -> None:
        self.engine.send([each for command in message.commands for each in self._on_command(router, command)])
        if message.resend_snapshot:
            self._send_snapshot(router)

    def _on_command(self, router: RouterStream, command: worker_pb2.Command) -> list[Command]:
        request_id = command.request_id
        match command.WhichOneof("action"):
            case "submit" if (model := self.model) is not None:
                return self._submit(router, request_id, command.submit, model)
            case "cancel":
                choice = command.cancel.choice if command.cancel.HasField("choice") else None
                return self._cancel(router.sequence_ids(request_id, choice))
            case "pause" | "resume" as action:
                return [methodcaller(action, each) for each in router.sequence_ids(request_id)]
        return []

    def _submit(
        self, router: RouterStream, request_id: int, submit: worker_pb2.Submit, model: LoadedModel
    ) -> list[Command]:
        """Accept or refuse a request. It reaches the scheduler once its grammar and its adapter are ready."""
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
        self.images.add((router, request_id), sequences[0].images, submit.cache_namespace, model.images)
        if lease := self._worker.adapters.lease(model, submit):
            router.adapters[request_id] = lease
        if prepare_at_once(sequences, submit, lease):
            return [methodcaller("add", sequence) for sequence in sequences]

        async def compile_then_add() -> None:
            try:
                await prepare(sequences, submit, lease, self._grammars, model)
            except errors.TrunklineError as error:
                del router.compiling[request_id]
                self._requests.remove(router.sequence_ids(request_id))
                self._send_error(router, request_id, error)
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
        model = self.model
        assert model is not None
        for report, seconds in reports:
            self.utilization.observe(report, seconds, model.costs, model.peaks)
            self._traces.observe(report, seconds)
        report, _ = reports[-1]  # The earlier ones have only tokens.
        self.load, self.totals = report.load, report.totals
        self._worker.adapters.observe(model.name, report)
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
        self.images.follow(report.wanted_images)

    def _send_snapshot(self, router: RouterStream) -> None:
        for message in cache_snapshot(self._cached_hashes):
            self._send(router, message)

    def _send_error(self, router: RouterStream, request_id: int, error: errors.TrunklineError) -> None:
        self._send_output(router, worker_pb2.Output(request_id=request_id, error=errors.to_proto(error)))

    def _send_output(self, router: RouterStream, output: worker_pb2.Output) -> None:
        self._send_step(router, worker_pb2.Step(outputs=[output]))

    def _fail(self, router: RouterStream, request_id: int, error: errors.TrunklineError) -> None:
        """End a request that has been accepted."""
        self.engine.send(self._cancel(router.sequence_ids(request_id)))
        self._send_error(router, request_id, error)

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
