"""Real balancers and real `Turns` on virtual time. Each router hears from the workers after a delay of its own."""

import random
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from trunkline_protos.load import Load, Speeds
from trunkline_protos.residency import ModelState
from trunkline_router.config import AdmissionConfig
from trunkline_router.scheduling.balancer import Balancer
from trunkline_router.scheduling.placement import Copy
from trunkline_router.scheduling.policy import LeastCost
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import Capacity, WorkerView
from trunkline_worker.service.demand.turns import Place, Turns

TICK = 0.1  # A running request gets one token in each.
SLOTS = 8
_SPEEDS = Speeds(step_seconds=TICK, token_seconds=1e-5)
_CAPACITY = Capacity(max_num_seqs=SLOTS, max_model_len=10**6, num_pages=10**6, page_size=16)


@dataclass(eq=False)
class Request:
    fleet: "VirtualFleet"
    balancer: Balancer
    ticket: Ticket
    arrived: float
    first_token: float | None = None
    has_advanced: bool = False
    link: "Link | None" = None

    def start(self, view, request_id):
        self.link, self.has_advanced = self.fleet.links[view], False
        model = self.link.model
        model.place.count_request(self.fleet.now, is_batch=self.ticket.is_batch)
        (model.running if model.place.state is ModelState.AWAKE else model.held).append(self)

    def fail(self, error):
        raise error


@dataclass(eq=False)
class WorkerModel:
    place: Place
    links: list = field(default_factory=list)
    held: list = field(default_factory=list)
    running: list = field(default_factory=list)
    reported: object = None


@dataclass(eq=False)
class Link:
    model: WorkerModel
    balancer: Balancer
    view: WorkerView
    delay: float
    acknowledged: int = 0
    is_spare: bool = False
    in_transit: deque = field(default_factory=deque)


def _is_all_batch(requests):
    return bool(requests) and all(each.ticket.is_batch for each in requests)


class VirtualFleet:
    """Every worker starts with the same first models awake, as real ones do."""

    def __init__(self, seed, *, wake_seconds, workers, max_loaded, routers, is_blind=False):
        """Routers that are blind are not told where the models are awake."""
        self.rng, self.now, self.ticks = random.Random(seed), 0.0, 0
        self.wake_seconds, self.links, self.workers = wake_seconds, {}, []
        self.wakes, self.finished, self.unfinished = [], [], set()
        config = AdmissionConfig(max_queue_seconds=1e6)
        self.routers = [
            {name: Balancer(config, LeastCost(), lambda: self.now) for name in wake_seconds} for _ in range(routers)
        ]
        for number in range(workers):
            models = [WorkerModel(Place(name=name, wake_seconds=each)) for name, each in wake_seconds.items()]
            for model in models[:max_loaded]:
                model.place.state = ModelState.AWAKE
            turns = Turns([model.place for model in models], max_loaded)
            self.workers.append((turns, models))
            for index, router in enumerate(self.routers):
                for model in models:
                    self._connect(f"{seed} {number}", turns, model, router[model.place.name], index * TICK, is_blind)

    def run(self, seconds, rates, tokens=(5, 40), batch=()):
        """Requests arrive at random, at each model's rate a second. The models in `batch` get batch requests."""
        for _ in range(round(seconds / TICK)):
            for name, rate in rates.items():
                if self.rng.random() < rate * TICK:
                    self.submit(name, self.rng.randint(*tokens), name in batch)
            self._tick()

    def run_until_idle(self, max_seconds):
        end = self.now + max_seconds
        while self.unfinished and self.now < end:
            self._tick()

    def submit(self, name, max_tokens, is_batch=False):
        ticket = Ticket(hashes=[], prompt_tokens=10, max_tokens=max_tokens, may_stop_early=False, is_batch=is_batch)
        request = Request(self, self.rng.choice(self.routers)[name], ticket, self.now)
        self.unfinished.add(request)
        request.balancer.submit(ticket, request)
        return request

    def num_awake(self, name):
        places = (place for turns, _ in self.workers for place in turns.models)
        return sum(place.name == name and place.state is ModelState.AWAKE for place in places)

    def _connect(self, boot_id, turns, model, balancer, delay, is_blind):
        view = WorkerView(boot_id, _CAPACITY, _SPEEDS)
        self.links[view] = link = Link(model, balancer, view, delay)
        model.links.append(link)
        balancer.views.append(view)
        balancer.placement.name = model.place.name
        if not is_blind:
            balancer.placement.copies[view] = Copy(
                residency=turns.residency(model.place, 0),
                ask_to_wake=None,
                set_spare=partial(setattr, link, "is_spare"),
            )

    def _tick(self):
        self.ticks += 1
        self.now = self.ticks * TICK
        for turns, models in self.workers:
            self._run_worker(turns, models)
        for link in self.links.values():
            while link.in_transit and link.in_transit[0][0] <= self.now:
                _, residency, load, acknowledged = link.in_transit.popleft()
                link.view.report(load, _SPEEDS, acknowledged)
                if copy := link.balancer.placement.copies.get(link.view):
                    copy.residency = residency
        for router in self.routers:
            for balancer in router.values():
                balancer.dispatch() if self.ticks % 5 else balancer.tick()

    def _run_worker(self, turns, models):
        move = turns.move
        if move and (not move.is_wake or self.now >= move.began + self.wake_seconds[move.model.name]):
            turns.finish(self.now)
        for model in models:
            place = model.place
            if place.state is ModelState.AWAKE:
                model.running, model.held = model.running + model.held, []
            self._step(model, turns.is_overdue(place, self.now), turns.is_preempted(place))
            place.is_busy, place.is_spare = bool(model.running), all(link.is_spare for link in model.links)
            place.wanted_since = (place.wanted_since or self.now) if model.held else None
            place.runs_only_batch, place.holds_only_batch = _is_all_batch(model.running), _is_all_batch(model.held)
        if (move := turns.advance(self.now)) and move.is_wake:
            self.wakes.append((self.now, move.model.name))
        assert sum(place.state is not ModelState.ASLEEP for place in turns.models) <= turns.max_loaded
        for model in models:
            residency, count = turns.residency(model.place, self.now), len(model.running)
            news = residency._replace(wake_seconds=0, wait_seconds=0, displaced_seconds=0), count
            while residency.refuses_batch and _is_all_batch(model.held):
                request = model.held.pop()
                request.balancer.requeue(request.ticket, crashed=False)
            if news != model.reported or self.ticks % 10 == 0:  # On a change, and with each heartbeat.
                model.reported = news
                load = Load(running_sequences=min(count, SLOTS), waiting_sequences=max(0, count - SLOTS))
                for link in model.links:
                    link.in_transit.append((self.now + link.delay, residency, load, link.acknowledged))

    def _step(self, model, is_overdue, is_preempted):
        assert not model.running or model.place.state in (ModelState.AWAKE, ModelState.YIELDING)
        for position, request in enumerate(list(model.running)):
            ticket = request.ticket
            request.link.acknowledged = max(request.link.acknowledged, ticket.request_id)
            if is_preempted or (is_overdue and request.has_advanced):
                model.running.remove(request)
                request.balancer.requeue(ticket, crashed=False)
            elif position < SLOTS:
                ticket.generated_tokens += 1
                request.first_token, request.has_advanced = request.first_token or self.now, True
                if ticket.generated_tokens == ticket.max_tokens:
                    model.running.remove(request)
                    request.balancer.forecast.observe(ticket, ticket.max_tokens, stopped=False)
                    request.balancer.finish(ticket)
                    self.unfinished.remove(request)
                    self.finished.append(request)
