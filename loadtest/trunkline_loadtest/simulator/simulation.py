"""A discrete-event simulation of routers and workers."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from trunkline_loadtest.bench.baselines.roofline import Roofline
from trunkline_protos.errors import TrunklineError
from trunkline_protos.hashes import page_hashes
from trunkline_protos.load import Speeds
from trunkline_router.config import AdmissionConfig
from trunkline_router.scheduling.balancer import Balancer
from trunkline_router.scheduling.policy import LeastCost, Policy
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import Capacity, WorkerView
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.engine import Engine, StepReport, work_of
from trunkline_worker.core.scheduling.scheduler import Scheduler, SchedulerConfig
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.speed import calibrate
from trunkline_worker.core.step import ChunkResult, Masks, Sampling, StepPlan, StepResult

PAGE_SIZE = 16
OUTPUT_TOKEN = 0
_SAMPLED, _NOTHING, _GREEDY = ChunkResult((OUTPUT_TOKEN,)), ChunkResult(), Sampling()


@dataclass(frozen=True, kw_only=True)
class FleetConfig:
    rooflines: tuple[Roofline, ...]  # One for each worker.
    kv_tokens: int
    limits: SchedulerConfig
    event_delay: float  # Seconds for load reports and cache events to reach a router. Tokens take no time.
    num_routers: int = 1
    policy: Callable[[], Policy] = LeastCost
    admission: AdmissionConfig = field(default_factory=AdmissionConfig)


class _RooflineRunner:
    """A model runner that computes nothing, and adds each step's roofline time to `busy_seconds`."""

    depth = 1

    def __init__(self, roofline: Roofline) -> None:
        self.busy_seconds = 0.0
        self._roofline = roofline
        self._result = StepResult(())

    def launch(self, plan: StepPlan) -> None:
        work, results = work_of(plan), tuple(_SAMPLED if chunk.samples else _NOTHING for chunk in plan.chunks)
        sampled = sum(chunk.samples for chunk in plan.chunks)
        self.busy_seconds += self._roofline.step_seconds(
            work.tokens, sampled, work.context_tokens, work.attention_pairs
        )
        self._result = StepResult(results)

    def sample_tokens(self, masks: Masks) -> None:
        raise TypeError("simulated requests have no grammar")

    def wait(self) -> StepResult:
        return self._result


@dataclass(eq=False, kw_only=True)
class SimulatedRequest:
    """A client's request, with the outcome that the simulation fills in."""

    prompt: list[int]
    max_tokens: int
    on_end: Callable[["SimulatedRequest"], None]
    tenant: str = ""
    sent: float = 0.0
    first_token: float | None = None
    ended: float = 0.0
    cached_tokens: int = 0
    worker: int = -1
    refused: bool = False


class _Job:
    """Holds a request's ticket in a router's balancer, and submits the request to the worker that is chosen."""

    def __init__(self, simulation: "Simulation", router: int, request: SimulatedRequest) -> None:
        self.simulation, self.router, self.request = simulation, router, request
        hashes = page_hashes(b"", request.prompt[:-1], PAGE_SIZE)
        self.ticket = Ticket(
            hashes=hashes,
            prompt_tokens=len(request.prompt),
            max_tokens=request.max_tokens,
            may_stop_early=False,
            tenant=request.tenant,
        )

    def start(self, view: WorkerView, request_id: int) -> None:
        self.request.worker = self.simulation.balancers[self.router].views.index(view)
        self.simulation.workers[self.request.worker].submit(self)

    def fail(self, error: TrunklineError) -> None:
        self.request.refused = True
        self.end()

    def end(self) -> None:
        self.request.ended = self.simulation.now
        self.simulation.at(self.simulation.now, partial(self.request.on_end, self.request))


class _Worker:
    def __init__(self, simulation: "Simulation", index: int, config: FleetConfig) -> None:
        self._simulation = simulation
        self._runner = _RooflineRunner(config.rooflines[index])
        num_pages = config.kv_tokens // PAGE_SIZE
        self._engine = Engine(Scheduler(config.limits, KVCache(num_pages, PAGE_SIZE)), self._runner)
        self._meter = calibrate(self._engine, config.kv_tokens, lambda: self._runner.busy_seconds)
        capacity = Capacity(
            max_num_seqs=config.limits.max_num_seqs,
            max_model_len=config.kv_tokens,
            num_pages=num_pages,
            page_size=PAGE_SIZE,
        )
        self.views = [WorkerView(f"worker {index}", capacity, self._meter.speeds) for _ in range(config.num_routers)]
        self._delay = config.event_delay
        self._acknowledged = [0] * config.num_routers
        self._jobs: dict[int, _Job] = {}
        self._ids = itertools.count()
        self._is_stepping = False

    def submit(self, job: _Job) -> None:
        prompt, sequence_id = job.request.prompt, next(self._ids)
        self._engine.scheduler.add(
            Sequence(
                id=sequence_id,
                token_ids=list(prompt),
                num_prompt_tokens=len(prompt),
                max_tokens=job.request.max_tokens,
                sampling=_GREEDY,
                tenant=job.ticket.tenant,
                weight=job.ticket.weight,
            )
        )
        self._jobs[sequence_id] = job
        self._acknowledged[job.router] = job.ticket.request_id
        if not self._is_stepping:
            self._is_stepping = True
            self._simulation.at(self._simulation.now, self._step)

    def _step(self) -> None:
        before = self._runner.busy_seconds
        report = self._engine.step()
        seconds = self._runner.busy_seconds - before
        if report.work is not None:
            self._meter.observe(report.work, seconds)
        self._simulation.at(
            self._simulation.now + seconds, partial(self._finish_step, report, list(self._acknowledged))
        )

    def _finish_step(self, report: StepReport, acknowledged: list[int]) -> None:
        simulation, prefilled = self._simulation, []
        simulation.generated_tokens += len(report.outputs)
        for output in report.outputs:
            job = self._jobs[output.sequence_id]
            job.ticket.generated_tokens += 1
            if job.request.first_token is None:
                job.request.first_token, job.request.cached_tokens = simulation.now, output.num_cached_tokens
                prefilled.append(job)
            if output.finish is not None:
                del self._jobs[output.sequence_id]
                balancer = simulation.balancers[job.router]
                balancer.forecast.observe(job.ticket, job.request.max_tokens, stopped=False)
                balancer.finish(job.ticket)
                job.end()
        deliver = partial(self._deliver, report, self._meter.speeds, acknowledged, prefilled)
        simulation.at(simulation.now + self._delay, deliver)
        self._is_stepping = self._engine.has_work
        if self._is_stepping:
            self._step()

    def _deliver(self, report: StepReport, speeds: Speeds, acknowledged: list[int], prefilled: list[_Job]) -> None:
        for view, request_id in zip(self.views, acknowledged, strict=True):
            view.report(report.load, speeds, request_id)
            view.index.update(report.stored_hashes, report.evicted_hashes)
        for job in prefilled:
            self.views[job.router].prefilled(job.ticket)
        for balancer in self._simulation.balancers:
            balancer.dispatch()


class Simulation:
    def __init__(self, config: FleetConfig) -> None:
        self.now = 0.0
        self.generated_tokens = 0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._orders = itertools.count()
        self.workers = [_Worker(self, index, config) for index in range(len(config.rooflines))]
        self.balancers = [
            Balancer(config.admission, config.policy(), lambda: self.now) for _ in range(config.num_routers)
        ]
        for router, balancer in enumerate(self.balancers):
            balancer.views = [worker.views[router] for worker in self.workers]

    def at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._orders), event))

    def send(self, request: SimulatedRequest, router: int = 0) -> None:
        request.sent = self.now
        job = _Job(self, router, request)
        try:
            self.balancers[router].submit(job.ticket, job)
        except TrunklineError as error:
            job.fail(error)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._events and not until():
            self.now, _, event = heapq.heappop(self._events)
            event()
