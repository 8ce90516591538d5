"""Chooses where a model that loads on demand should run: on the workers that have it awake, or else on one to wake.

Every rule uses only what the workers report, with ties broken by a hash, so routers agree without talking.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trunkline_protos.residency import ModelState, Residency
from trunkline_router.scheduling.forecast import Forecast
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView

_TIE_RATIO = 1.25  # Prices within this ratio are a tie, because routers have reports of different ages.
_SWITCH_RATIO = 2.0  # How much cheaper another worker must be than one that is already going to wake the model.
# A copy is spare if the others would be at most this full without it. The gap to a full one prevents flapping.
_SPARE_FULLNESS = 0.5
_PEAK_SECONDS = 20.0  # How long a peak of load keeps a copy from being spare.


@dataclass(eq=False, kw_only=True)
class Copy:
    """A model on one worker that may put it to sleep, and the two hints that a router can give that worker."""

    residency: Residency
    ask_to_wake: Callable[[], None]
    set_spare: Callable[[bool], None]
    is_spare: bool = field(default=False, init=False)  # As the worker was last told.

    @property
    def price(self) -> float:
        """The seconds that sending it a request costs, to that request and to the model that must make room."""
        return self.residency.wait_seconds + (0.0 if self.residency.is_wanted else self.residency.displaced_seconds)

    def would_interrupt(self, ticket: Ticket) -> bool:
        """Whether a wake would displace work that matters as much as this request."""
        return self.residency.displaces_busy_model or (ticket.is_batch and self.residency.displaces_batch_work)


class Placement:
    def __init__(self, forecast: Forecast) -> None:
        self.copies: dict[WorkerView, Copy] = {}  # A worker that always has the model loaded is not here.
        self.name = ""  # The model's, so that different models prefer different workers in a tie.
        self._forecast = forecast
        self._peak_sequences = 0.0
        self._peak_at = 0.0

    def is_awake(self, view: WorkerView) -> bool:
        return (copy := self.copies.get(view)) is None or copy.residency.state is ModelState.AWAKE

    def wake_error(self, ticket: Ticket, view: WorkerView) -> str:
        """Why the model cannot wake on this worker. A request tries each worker once."""
        copy = self.copies.get(view)
        return (copy.residency.error if copy else "") or ticket.wake_errors.get(view.boot_id, "")

    def refuses(self, ticket: Ticket, view: WorkerView) -> bool:
        """Whether it is a batch request that would displace a model that interactive requests use."""
        return ticket.is_batch and (copy := self.copies.get(view)) is not None and copy.residency.refuses_batch

    def choose(self, ticket: Ticket, views: Sequence[WorkerView], num_queued: int) -> list[WorkerView]:
        """Narrow the workers that could run the request to those that it should choose from."""
        awake = [view for view in views if self.is_awake(view)]
        sleeping = [view for view in views if not self.is_awake(view) and not self.wake_error(ticket, view)]
        if all(self.refuses(ticket, view) for view in sleeping):
            return awake or sleeping  # The balancer keeps a request in its queue while these refuse it.
        sleeping = [view for view in sleeping if not self.refuses(ticket, view)]
        wanted = self._cheapest([view for view in sleeping if self.copies[view].residency.is_wanted])
        if not awake:
            best = self._cheapest(sleeping)
            assert best is not None
            is_better = wanted is None or self.copies[best].price * _SWITCH_RATIO < self.copies[wanted].price
            return [best if is_better or wanted is None else wanted]
        # A further copy must pay for itself, comes one at a time, and never displaces a model that is busy. Otherwise
        # two overloaded models would keep taking each other's workers.
        extra = wanted or self._cheapest([view for view in sleeping if not self.copies[view].would_interrupt(ticket)])
        if extra is None or not extra.has_room(ticket):
            return awake
        delay = min(self._delay(ticket, view, num_queued / len(awake)) for view in awake)
        return [extra] if self.copies[extra].price + self._delay(ticket, extra, 0) < delay else awake

    def wait_seconds(self, views: Sequence[WorkerView]) -> tuple[float, float]:
        """The least and the expected time until one of these workers has the model awake."""
        if any(map(self.is_awake, views)):
            return 0.0, 0.0
        residency = min((self.copies[view].residency for view in views), key=lambda each: each.wait_seconds)
        return min(residency.wake_seconds, residency.wait_seconds), residency.wait_seconds

    def claim(self, view: WorkerView) -> None:
        """Expect a wake as soon as a request is sent, so that the next ones follow it before the worker reports."""
        if not self.is_awake(view):
            self.copies[view].residency = self.copies[view].residency._replace(is_wanted=True)

    def mark_spares(self, views: Sequence[WorkerView], num_queued: int, now: float) -> None:
        """Tell the workers whose copies the load does not need, so that they sleep before another model's only one."""
        awake = [view for view in views if self.is_awake(view) and not view.capacity.batch_pool]
        decayed = self._peak_sequences * math.exp((self._peak_at - now) / _PEAK_SECONDS) if self._peak_sequences else 0
        self._peak_sequences, self._peak_at = max(decayed, num_queued + sum(each.sequences for each in awake)), now
        wake_seconds = max(copy.residency.wake_seconds for copy in self.copies.values())
        spares, room = set(), 0.0
        for view in sorted(awake, key=lambda view: (view in self.copies, self._tie_break(view))):
            if room and room >= self._peak_sequences:
                spares.add(view)
            # Up to this many sequences slow each other by less than a wake would take.
            unhurried = wake_seconds / max(1e-9, self._forecast.mean_output * view.speeds.token_seconds)
            room += _SPARE_FULLNESS * max(1.0, min(view.capacity.max_num_seqs, unhurried))
        for view, copy in self.copies.items():
            if copy.is_spare != (view in spares):
                copy.is_spare = view in spares
                copy.set_spare(copy.is_spare)

    def _delay(self, ticket: Ticket, view: WorkerView, num_queued: float) -> float:
        """How much later the request would finish on this worker than if it were idle."""
        speeds = view.speeds
        for_room = 0.0 if view.has_room(ticket) else max(1, num_queued) * self._forecast.slot_seconds(view)
        slower_steps = ticket.expected_output * (view.step_seconds - speeds.step_seconds)
        return for_room + view.queued_tokens * speeds.token_seconds + slower_steps

    def _cheapest(self, views: Sequence[WorkerView]) -> WorkerView | None:
        bound = _TIE_RATIO * min((self.copies[view].price for view in views), default=0.0)
        return min((view for view in views if self.copies[view].price <= bound), key=self._tie_break, default=None)

    def _tie_break(self, view: WorkerView) -> bytes:
        return hashlib.blake2b(f"{self.name} {view.boot_id}".encode(), digest_size=8).digest()
