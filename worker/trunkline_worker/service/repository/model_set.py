"""A worker's one-shot models: those of its command line, which are fixed, and those of its repositories."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import grpc
from opentelemetry.trace import Tracer

from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import ModelStatistics
from trunkline_protos.repository import REVISION_PARAMETER
from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.oneshot.backend import OneShotModel, Tensors
from trunkline_worker.oneshot.python.events import ModelCall, events_of
from trunkline_worker.service.infer.oneshot import OneShotService
from trunkline_worker.service.repository.ensemble import EnsembleService
from trunkline_worker.service.repository.steps import Infer, run_model_call

if TYPE_CHECKING:  # The service imports this file before torch, so that probes answer at once.
    from trunkline_worker.oneshot.repository.manager import ModelState, Repository

_IDLE_POLL_SECONDS = 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class _Loaded:
    """One load of a repository's model."""

    versions: Sequence[OneShotModel]
    steps: Sequence[Sequence[OneShotModel]]  # The `versions` of each model that it calls as an ensemble.
    service: OneShotService
    description: worker_pb2.OneShotModel


class ModelSet(OneShotService):
    """It serves the fixed models itself. Each of the others has a service of its own, which a reload replaces."""

    def __init__(self, tracer: Tracer | None) -> None:
        super().__init__(tracer)
        self.repository: Repository | None = None
        self.states: Mapping[str, ModelState] = {}
        self.loaded: dict[str, _Loaded] = {}
        self._fixed: dict[str, Sequence[OneShotModel]] = {}
        self._retired: list[_Loaded] = []  # Replaced or unloaded, but still finishing their requests.
        self._reaper: asyncio.Task[None] | None = None

    def serve(self, fixed: Sequence[OneShotModel], repository: "Repository | None") -> None:
        self.start(fixed)
        self._fixed = {model.config.name: [model] for model in fixed}
        self.repository = repository
        self.follow_repository()

    def follow_repository(self) -> None:
        """Switch to the repository's loaded models, all at once. Requests that have begun finish on the old ones."""
        self.states = self.repository.states if self.repository else {}
        old, self.loaded = self.loaded, {}
        for name, state in self.states.items():  # A step comes before its ensemble.
            if name in old and old[name].versions is state.versions:
                self.loaded[name] = old.pop(name)
            elif state.versions:
                is_ensemble = state.versions[0].config.ensemble_scheduling.step
                service = EnsembleService(self._tracer, self._find) if is_ensemble else OneShotService(self._tracer)
                service.start(state.versions)
                for events in filter(None, map(events_of, state.versions)):
                    events.connect(partial(self._call_model, name))
                self.loaded[name] = _Loaded(
                    versions=state.versions,
                    steps=list(state.steps.values()),
                    service=service,
                    description=next(service.describe()),
                )
        self._retired += old.values()
        if self._retired and (self._reaper is None or self._reaper.done()):
            self._reaper = asyncio.create_task(self._stop_retired())

    def stop(self) -> None:
        super().stop()
        if self._reaper is not None:
            self._reaper.cancel()
        for each in (every := [*self.loaded.values(), *self._retired]):
            each.service.stop()
        if self.repository is not None:
            self.repository.close([model for each in every for model in each.versions])

    @property
    def gpu_uuid(self) -> str:
        return max([super().gpu_uuid, *(each.service.gpu_uuid for each in self.loaded.values())])

    @property
    def running_batches(self) -> set[object]:
        others = (each.service.running_batches for each in (*self.loaded.values(), *self._retired))
        return super().running_batches.union(*others)

    def describe(self) -> Iterator[worker_pb2.OneShotModel]:
        yield from super().describe()
        yield from (each.description for each in self.loaded.values())

    def loads(self) -> dict[str, worker_pb2.OneShotLoad]:
        return super().loads() | {name: each.service.loads()[name] for name, each in self.loaded.items()}

    def statistics(self) -> Iterator[ModelStatistics]:
        yield from super().statistics()
        for each in self.loaded.values():
            yield from each.service.statistics()

    def metrics(self) -> dict[str, list[MetricRow]]:
        rows = super().metrics()
        for name, state in self.states.items():
            own = rows[name] = self.loaded[name].service.metrics().get(name, []) if name in self.loaded else []
            own.append(("repository_load_failed", "1 if the last attempt to load the model failed.", bool(state.error)))
            if python := list(filter(None, map(events_of, state.versions))):
                restarts = sum(each.num_restarts for each in python)
                own.append(("python_restarts_total", "Restarts of a Python model's processes.", restarts))
        return rows

    async def infer(self, call: worker_pb2.InferRequest) -> worker_pb2.InferResponse:
        loaded, wanted = self.loaded.get(call.request.model_name), call.request.parameters.get(REVISION_PARAMETER)
        if wanted is not None and (loaded is None or wanted.string_param != loaded.description.revision):
            return worker_pb2.InferResponse(has_no_room=True)  # Its router is about to learn of the change.
        if loaded is None:
            return await super().infer(call)
        with self.holding(loaded):
            return await loaded.service.infer(call)

    @contextlib.contextmanager
    def holding(self, loaded: _Loaded) -> Iterator[None]:
        """For the block, the model is not stopped, and a drain waits."""
        self.num_requests += 1
        loaded.service.num_requests += 1
        try:
            yield
        finally:
            self.num_requests -= 1
            loaded.service.num_requests -= 1

    async def _call_model(self, caller: str, call: ModelCall) -> Tensors:
        """A batch may mix tenants, so a Python model's own requests take turns under its name."""
        versions = self.loaded[call.name].versions if call.name in self.loaded else self._fixed.get(call.name, ())
        if not (matching := [model for model in versions if call.version in (-1, model.version)]):
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, f"{call.name} is not loaded on this worker in that version")
        return await run_model_call(call, matching[-1], self._find(call.name), tenant=f"model {caller}")

    def _find(self, name: str) -> Infer:
        return self.loaded[name].service.infer if name in self.loaded else partial(OneShotService.infer, self)

    async def _stop_retired(self) -> None:
        assert self.repository is not None
        while self._retired:
            if (idle := next(filter(self._is_idle, self._retired), None)) is None:
                await asyncio.sleep(_IDLE_POLL_SECONDS)
                continue
            idle.service.stop()
            await asyncio.to_thread(self.repository.close, idle.versions)
            self._retired.remove(idle)

    def _is_idle(self, loaded: _Loaded) -> bool:
        """A retired ensemble may still call its steps, so they outlast it."""
        is_step = any(loaded.versions is steps for each in self._retired for steps in each.steps)
        return not (is_step or loaded.service.num_requests or loaded.service.running_batches)
