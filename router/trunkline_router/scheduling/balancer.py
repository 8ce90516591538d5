"""One model's queue and load balancer. It does no I/O and takes a clock, so the simulator runs the same code."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_router.config import AdmissionConfig
from trunkline_router.scheduling import admission
from trunkline_router.scheduling.blame import Loss
from trunkline_router.scheduling.fair_queue import FairQueue
from trunkline_router.scheduling.forecast import Forecast
from trunkline_router.scheduling.placement import Placement
from trunkline_router.scheduling.policy import Policy
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView

_OVERDUE_SECONDS = 2.0  # See `Ticket.is_overdue`.
# A worker that is still there this long after a loss has survived it. Its stream may outlast a failed call briefly.
_SURVIVAL_SECONDS = 1.0
_WAKE_RETRY_SECONDS = 10.0
_LOOKAHEAD = 32  # How many requests may wait for a preferred worker while those behind them go ahead.


class RequestHandler(Protocol):
    """Runs a request once the balancer has chosen its worker."""

    def start(self, view: WorkerView, request_id: int) -> None:
        """Send the request to the chosen worker. It is called again after each `requeue`."""

    def fail(self, error: TrunklineError) -> None:
        """End the request with an error. The balancer has already released it."""


class Balancer:
    """Queues requests, and assigns each one to a worker only when that worker has room.

    Call `dispatch` after any change to a view.
    """

    def __init__(self, config: AdmissionConfig, policy: Policy, clock: Callable[[], float]) -> None:
        self.views: list[WorkerView] = []  # The workers that take new requests.
        self.queues = {is_batch: FairQueue(config.tenant_weights) for is_batch in (False, True)}
        self.forecast = Forecast()
        self.placement = Placement(self.forecast)
        self.assignments: dict[Ticket, WorkerView] = {}  # The worker of each running request.
        self._handlers: dict[Ticket, RequestHandler] = {}
        self._config = config
        self._policy = policy
        self._clock = clock
        self._orders = itertools.count()
        self._without_worker_since: dict[Ticket, float] = {}
        self._losses: list[Loss] = []  # Those whose workers may yet turn out to be alive.

    @property
    def num_waiting(self) -> int:
        return len(self.queues[False]) + len(self.queues[True])

    def submit(self, ticket: Ticket, handler: RequestHandler) -> None:
        """Admit a request, or raise. The caller must eventually call `finish` for an admitted request."""
        views = [view for view in self.views if view.may_run(ticket)]
        if not views:
            kind = "" if ticket.is_batch else "interactive "
            problem = f"no {kind}worker is ready"
            if lacking := {
                name for view in self.views for name in ticket.added_parameters - view.capacity.added_parameters
            }:
                problem += f" that supports {' and '.join(sorted(lacking))}; upgrade the workers"
            raise admission.RefusalError("no_worker", problem, 1.0)
        queue = self.queues[ticket.is_batch]
        ticket.order, ticket.expected_output = next(self._orders), self.forecast.output_tokens(ticket)
        ticket.growth_tokens = self.forecast.mean_output / 2
        ticket.weight, ticket.headroom = queue.weight(ticket.tenant), queue.headroom(ticket.tenant)
        if self.placement.copies:
            self._admit_on_demand(ticket, views, queue)
        else:
            admission.admit(ticket, views, queue, self._config, self.forecast, self._clock())
        self._handlers[ticket] = handler
        queue.push(ticket)
        self.dispatch()

    def finish(self, ticket: Ticket) -> None:
        """Release the request's place in the queue or on its worker. Calling it again does nothing."""
        if (view := self.assignments.pop(ticket, None)) is not None:
            view.release(ticket)
        self._handlers.pop(ticket, None)
        self._without_worker_since.pop(ticket, None)
        self.queues[ticket.is_batch].finish(ticket)

    def requeue(self, ticket: Ticket, crashed: bool) -> None:
        """Put back a request whose worker was lost or rejected it. It keeps its place, and skips admission control."""
        view = self.assignments.pop(ticket)
        if crashed:
            ticket.record.add(self._loss_of(view, ticket), ticket.generated_tokens, ticket.sequences)
        if error := self.placement.wake_error(ticket, view):
            ticket.wake_errors[view.boot_id] = error
        view.release(ticket)
        ticket.passed_over_at, ticket.blocked_at, ticket.is_overdue = None, None, False
        self.queues[ticket.is_batch].push(ticket)

    def dispatch(self) -> None:
        """Start as many queued requests as there is room for, interactive ones first."""
        for queue in self.queues.values():
            while queue and self._start_one(queue):
                pass

    def tick(self) -> None:
        """Fail the requests that have been unable to run for too long. Call it a few times a second.

        A request that is blamed for crashes waits as long as one with no worker, in case those workers only froze.
        """
        now, limit = self._clock(), self._config.worker_wait_seconds
        self._find_survivors(now)
        if self.placement.copies:
            self.placement.mark_spares(self.views, self.num_waiting, now)
        tickets = (ticket for queue in self.queues.values() for ticket in queue)
        stranded = (each for each in tickets if each.record.verdict or not any(v.may_run(each) for v in self.views))
        self._without_worker_since = {ticket: self._without_worker_since.get(ticket, now) for ticket in stranded}
        for ticket in [ticket for ticket, since in self._without_worker_since.items() if now - since >= limit]:
            if verdict := ticket.record.verdict:
                self._fail(ticket, TrunklineError(grpc.StatusCode.INTERNAL, verdict))
            else:
                message = "no worker is left to finish the request"
                self._fail(ticket, TrunklineError(grpc.StatusCode.UNAVAILABLE, message, retry_delay=1.0))
        self.dispatch()

    def fail_waiting(self, error: TrunklineError) -> None:
        for ticket in [ticket for queue in self.queues.values() for ticket in queue]:
            self._fail(ticket, error)

    def _admit_on_demand(self, ticket: Ticket, views: list[WorkerView], queue: FairQueue) -> None:
        placement = self.placement
        if not (chosen := placement.choose(ticket, views, len(queue))):
            raise self._wake_failure(ticket, views[0])
        try:
            wake = admission.WakeWait(*placement.wait_seconds(chosen))
            admission.admit(ticket, chosen, queue, self._config, self.forecast, self._clock(), wake)
        except admission.RefusalError as refusal:
            # Otherwise a model whose clients all have short deadlines would sleep forever.
            if refusal.reason == "deadline" and not ticket.is_batch and not any(map(placement.is_awake, views)):
                placement.claim(chosen[0])
                placement.copies[chosen[0]].ask_to_wake()
            raise

    def _wake_failure(self, ticket: Ticket, view: WorkerView) -> TrunklineError:
        return admission.RefusalError("no_worker", self.placement.wake_error(ticket, view), _WAKE_RETRY_SECONDS)

    def _loss_of(self, view: WorkerView, ticket: Ticket) -> Loss:
        """Return the loss that this request is part of. The first request to report it stands for all on the worker."""
        for loss in reversed(self._losses):
            if loss.boot_id == view.boot_id and ticket.record in loss.records and loss not in ticket.record.losses:
                return loss
        records = {each.record for each in view.tickets.values()}
        self._losses.append(Loss(boot_id=view.boot_id, time=self._clock(), records=records))
        return self._losses[-1]

    def _find_survivors(self, now: float) -> None:
        if self._losses:
            alive, unfinished = {view.boot_id for view in self.views}, {ticket.record for ticket in self._handlers}
            for loss in self._losses:
                loss.worker_survived = loss.boot_id in alive and now - loss.time >= _SURVIVAL_SECONDS
                loss.records &= unfinished
            self._losses = [loss for loss in self._losses if loss.records and not loss.worker_survived]

    def _start_one(self, queue: FairQueue) -> bool:
        """Start or expire the first request that can leave the queue, and return whether there was one."""
        now, slot_seconds = self._clock(), self.forecast.slot_seconds
        num_waiting_for: Counter[WorkerView] = Counter()
        held_back: set[str] = set()
        is_blocked = False
        for ticket in queue.first(_LOOKAHEAD):
            if ticket.deadline <= now:
                message = "the deadline passed while the request was queued"
                self._fail(ticket, TrunklineError(grpc.StatusCode.DEADLINE_EXCEEDED, message))
                return True
            if ticket.tenant in held_back or ticket.record.verdict:
                continue
            ticket.headroom = queue.headroom(ticket.tenant)
            views = self.views
            if self.placement.copies and (able := [view for view in views if view.may_run(ticket)]):
                views = self.placement.choose(ticket, able, len(queue))
                if not views:
                    self._fail(ticket, self._wake_failure(ticket, able[0]))
                    return True
            # Time already spent waiting is added to the cost of waiting, so a request eventually gives up on a worker
            # that stays full.
            waited = 0.0 if ticket.passed_over_at is None else now - ticket.passed_over_at
            waits = {
                view: 0.0 if view.has_room(ticket) else waited + (1 + num_waiting_for[view]) * slot_seconds(view)
                for view in views
                if view.may_run(ticket) and not (ticket.is_batch and self._has_interactive_demand(ticket, view))
            }
            if is_blocked or all(waits.values()):
                if owing := {view: 0.0 for view in waits if view.owes_share(ticket)}:
                    self._start(ticket, self._policy.choose(ticket, owing))
                    return True
                # No worker has room. Block the queue, or smaller requests would keep taking the room that this one
                # needs. If its tenant is over its fair share, block only that tenant.
                if waits and not ticket.is_suspect:
                    held_back.add(ticket.tenant)
                    if not ticket.headroom and not is_blocked:
                        ticket.blocked_at = now if ticket.blocked_at is None else ticket.blocked_at
                        ticket.is_overdue = not ticket.is_batch and now - ticket.blocked_at > _OVERDUE_SECONDS
                        is_blocked = True  # Only a request that another tenant must make room for may still pass.
                    if is_blocked and (len(held_back) == queue.num_backlogged or not self._has_surplus()):
                        return False
                continue
            view = self._policy.choose(ticket, waits)
            if not waits[view]:
                self._start(ticket, view)
                return True
            num_waiting_for[view] += 1
            ticket.passed_over_at = now - waited
        return False

    def _start(self, ticket: Ticket, view: WorkerView) -> None:
        self.queues[ticket.is_batch].start(ticket)
        view.assign(ticket)
        self.placement.claim(view)
        self.assignments[ticket] = view
        self._handlers[ticket].start(view, ticket.request_id)

    def _has_surplus(self) -> bool:
        return any(view.has_surplus for view in self.views)

    def _has_interactive_demand(self, ticket: Ticket, view: WorkerView) -> bool:
        return self.placement.refuses(ticket, view) or (not view.capacity.batch_pool and bool(self.queues[False]))

    def _fail(self, ticket: Ticket, error: TrunklineError) -> None:
        handler = self._handlers[ticket]
        self.finish(ticket)
        handler.fail(error)
