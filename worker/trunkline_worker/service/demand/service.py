"""The streams of a language model that may be asleep. Its requests are held until it is awake."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.load import Load
from trunkline_protos.residency import ModelState
from trunkline_protos.telemetry.metrics import Histogram, MetricRow
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.config import StartupError
from trunkline_worker.service.demand.turns import RETRY_SECONDS, Place, Turns
from trunkline_worker.service.engine_thread import Command, EngineThread
from trunkline_worker.service.held_reports import TimedReport
from trunkline_worker.service.model_service import ModelService, WorkerIdentity
from trunkline_worker.service.repository.model_set import ModelSet
from trunkline_worker.service.requests import RouterStream
from trunkline_worker.startup.loaded import LoadedModel, OnDemandModel
from trunkline_worker.telemetry.metrics import EngineSnapshot

logger = logging.getLogger(__name__)

MAX_HELD_REQUESTS = 4096  # For each model. A router sends at most a batch of them, and queues the rest itself.
_WAKE_BUCKETS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(kw_only=True)
class _Counts:
    wakes: int = 0
    failed_wakes: int = 0
    sleeps: int = 0
    interrupted: int = 0
    wake_seconds: Histogram = field(default_factory=lambda: Histogram(_WAKE_BUCKETS))


class OnDemandService(ModelService):
    """Each wake has a new engine thread, which is all that refers to the loaded model."""

    def __init__(
        self,
        source: OnDemandModel,
        worker: WorkerIdentity,
        one_shots: ModelSet | None,
        turns: Turns,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(self._wake_source, worker, one_shots)
        self.place = Place(name=source.name)
        self.load_seconds = 0.0  # Of the last wake, without the calibration that only the first one has.
        self._gpu_uuid = ""
        self._source = source
        self._turns = turns
        self._on_change = on_change
        self._held: dict[tuple[RouterStream, int], worker_pb2.Submit] = {}  # In the order of arrival.
        self._is_asked_to_wake = False
        self._spare_for: set[RouterStream] = set()
        self._advanced: set[int] = set()  # The running sequences that have had a token since the wake.
        self._interactive: set[tuple[RouterStream, int]] = set()  # The running requests outside the batch pool.
        self._reported: tuple[object, ...] = ()
        self._counts = _Counts()
        # These describe the model while it sleeps.
        self._description = worker_pb2.Hello()
        self._tokenizer_files: dict[str, bytes] = {}
        self._last_snapshot: EngineSnapshot | None = None

    @property
    def num_sequences(self) -> int:
        return super().num_sequences + sum(len(submit.choices) for submit in self._held.values())

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self._tokenizer_files

    async def wake(self) -> str:
        """Load the model. Returns why that failed, or an empty string."""
        self.engine.start()
        problem = await self._load_problem()
        if (model := self.model) is None:
            self._counts.failed_wakes += 1
            await self._release()
            return f"{self.place.name} could not be woken: {problem}"
        self._counts.wakes += 1
        self._counts.wake_seconds.add(self.load_seconds)
        if not self._tokenizer_files:
            self._description, self._tokenizer_files = super()._hello(), model.tokenizer_files
            self._gpu_uuid = model.gpu_uuid
        return ""

    async def sleep(self) -> None:
        self._last_snapshot = super().metrics_snapshot()
        await self._release()
        self._counts.sleeps += 1
        self.images.follow({})
        evicted, self._cached_hashes, self.load = list(self._cached_hashes), set(), Load()
        for router in list(self._routers):
            self._send_step(router, worker_pb2.Step(evicted_page_hashes=evicted))

    def update_place(self) -> None:
        """Tell `Turns` about the requests. Raises if the engine has died in a step."""
        place = self.place
        if self.engine.loaded.done() and self.engine.ended.done():
            self.engine.ended.result()
        self._interactive = {(router, each) for router, each in self._interactive if each in router.requests}
        place.is_busy = bool(self._requests.owners)
        place.runs_only_batch = place.is_busy and not self._interactive
        has_interactive = self._is_asked_to_wake or not all(submit.background for submit in self._held.values())
        place.holds_only_batch = bool(self._held) and not has_interactive
        place.is_spare = bool(self._spare_for) and self._spare_for >= self._routers
        if not (self._held or self._is_asked_to_wake):
            place.wanted_since = None
        elif place.wanted_since is None:
            place.wanted_since = time.monotonic()
        self._advanced &= self._requests.owners.keys()

    def follow_place(self) -> None:
        """Act on the state that `Turns` has given the model."""
        now = time.monotonic()
        residency = self._turns.residency(self.place, now)
        # A router of an earlier release would send them straight back, so its batch requests wait here.
        batch = (key for key, submit in self._held.items() if submit.background and key[0].reads_residency)
        refused = list(batch) if residency.refuses_batch else []
        news = residency._replace(wake_seconds=0, wait_seconds=0, displaced_seconds=0)  # Times go with the heartbeats.
        if refused or news != self._reported:
            self._reported = news
            self._send_residency(*self._routers)
        for key in refused:
            if self._held.pop(key, None) is not None:  # A send can end the router's stream.
                self._send_back(*key)
        if residency.state in (ModelState.AWAKE, ModelState.FAILED):
            held, self._held, self._is_asked_to_wake = self._held, {}, False
            for (router, request_id), submit in held.items():
                if router in self._routers:
                    self.engine.send(self._accept(router, request_id, submit))
        elif self._turns.is_preempted(self.place):
            self._interrupt(self._requests.owners)
        elif self._turns.is_overdue(self.place, now):
            # A request that has had no token in this turn stays, or one with a long prefill might never get any.
            self._interrupt(self._advanced)

    def metrics_snapshot(self) -> EngineSnapshot | None:
        snapshot = super().metrics_snapshot() or self._last_snapshot
        assert snapshot is not None
        return replace(snapshot, load=self.load, totals=self.totals, on_demand_rows=self._metric_rows())

    def send_heartbeat(self) -> None:
        self._send_residency(*self._routers)
        super().send_heartbeat()

    def drain(self) -> None:
        super().drain()
        held, self._held = self._held, {}
        for router, request_id in held:
            self._send_back(router, request_id)

    def _wake_source(self) -> LoadedModel:
        """Runs on the engine thread."""
        began = time.monotonic()
        model = self._source.wake()
        self.load_seconds = time.monotonic() - began
        fresh, images = model.engine.scheduler.totals, self.totals.images
        images = replace(images, cached_tokens=0, num_pending=0) if images else fresh.images
        model.engine.scheduler.totals = replace(self.totals, tiers=fresh.tiers, images=images)
        # With the same bytes object, the grammar compiler finds its index of the vocabulary at once.
        return replace(model, tokenizer_files=self._tokenizer_files or model.tokenizer_files)

    async def _load_problem(self) -> str:
        """Only the text is kept, because an exception's traceback holds the half-loaded model."""
        try:
            await self.engine.wait_loaded()
        except StartupError as error:
            return str(error)
        except Exception as error:
            logger.exception("Waking %s failed", self.place.name)
            return f"{type(error).__name__}: {error}"
        return ""

    async def _release(self) -> None:
        await self.engine.finish()
        load = partial(self._load_model, self._wake_source)
        self.engine = EngineThread(load, self._on_reports, self.engine.meter)
        self._worker.adapters.detach(self.place.name)
        await asyncio.to_thread(self._source.release)

    @property
    def gpu_uuid(self) -> str:
        return self._gpu_uuid

    def _hello(self) -> worker_pb2.Hello:
        hello = copy(self._description)
        hello.num_on_demand_models = len(self._turns.models)
        return hello

    def _send_snapshot(self, router: RouterStream) -> None:
        super()._send_snapshot(router)
        self._send_residency(router)

    def _detach(self, router: RouterStream) -> None:
        super()._detach(router)
        self._held = {key: submit for key, submit in self._held.items() if key[0] is not router}
        self._spare_for.discard(router)

    def _on_message(self, router: RouterStream, message: worker_pb2.RouterMessage) -> None:
        super()._on_message(router, message)
        if message.HasField("is_spare"):
            (self._spare_for.add if message.is_spare else self._spare_for.discard)(router)
        self._is_asked_to_wake |= message.wake
        if self._held or message.wake:
            self._on_change()

    def _on_command(self, router: RouterStream, command: worker_pb2.Command) -> list[Command]:
        key = router, command.request_id
        if command.HasField("submit"):
            self.place.count_request(time.monotonic(), is_batch=command.submit.background)
            return self._accept(*key, command.submit)
        if command.HasField("cancel") and (submit := self._held.get(key)):
            cancel = command.cancel
            for position in reversed(range(len(submit.choices))):
                if not cancel.HasField("choice") or submit.choices[position].index == cancel.choice:
                    del submit.choices[position]
            if not submit.choices:
                del self._held[key]
        return super()._on_command(router, command)

    def _accept(self, router: RouterStream, request_id: int, submit: worker_pb2.Submit) -> list[Command]:
        """Run, hold or refuse a request."""
        if self.place.state is ModelState.AWAKE and (model := self.model) is not None:
            if not submit.background:
                self._interactive.add((router, request_id))
            return self._submit(router, request_id, submit, model)
        if self.place.state is ModelState.FAILED:
            # A retry delay makes a router look for another worker. An older one would keep returning to this one.
            delay = RETRY_SECONDS if router.reads_residency else None
            error = TrunklineError(grpc.StatusCode.UNAVAILABLE, self.place.error, retry_delay=delay)
            self._send_error(router, request_id, error)
        elif self.draining or len(self._held) >= MAX_HELD_REQUESTS:
            self._send_back(router, request_id)
        else:
            self._held[router, request_id] = submit
        return []

    def _interrupt(self, sequence_ids: Iterable[int]) -> None:
        """Hand these sequences' requests back to their routers, which resume them as after a failover."""
        owners = filter(None, map(self._requests.owners.get, sequence_ids))
        for router, request_id in {(owner.router, owner.request_id) for owner in owners}:
            self._counts.interrupted += 1
            self.engine.send(self._cancel(router.sequence_ids(request_id)))
            self._send_back(router, request_id)

    def _send_back(self, router: RouterStream, request_id: int) -> None:
        problem = "the worker cannot run this request now"
        self._send_error(router, request_id, TrunklineError(grpc.StatusCode.UNAVAILABLE, problem, retry_delay=1.0))

    def _on_reports(self, reports: list[TimedReport]) -> None:
        super()._on_reports(reports)
        self._advanced.update(output.sequence_id for output in reports[-1][0].outputs)
        if not self._requests.owners:
            self._on_change()

    def _send_residency(self, *routers: RouterStream) -> None:
        fields: dict[str, Any] = self._turns.residency(self.place, time.monotonic())._asdict()
        for router in routers:
            if router.reads_residency:
                self._send(router, worker_pb2.WorkerMessage(residency=worker_pb2.Residency(**fields)))

    def _metric_rows(self) -> list[MetricRow]:
        counts = self._counts
        return [
            ("model_loaded", "1 if the model is in memory.", int(self.model is not None)),
            ("max_loaded_models", "How many language models the worker holds at once.", self._turns.max_loaded),
            ("model_requests_held", "Requests that wait for the model to wake.", len(self._held)),
            ("model_wakes_total", "Times that the model was woken, including once at start-up.", counts.wakes),
            ("model_wake_failures_total", "Wakes that failed, or gave a different model.", counts.failed_wakes),
            ("model_sleeps_total", "Times that the model was put to sleep.", counts.sleeps),
            ("model_interrupted_requests_total", "Running requests that had to make room.", counts.interrupted),
            ("model_wake_seconds", "Time to load and check the model.", counts.wake_seconds),
        ]
