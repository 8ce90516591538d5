"""The queue of waiting requests, ordered so that each tenant gets its weighted share of tokens."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from trunkline_router.config import ANY_TENANT
from trunkline_router.scheduling.ticket import Ticket

_MAX_OVERTAKES = 8
_HEADROOM = 0.3  # As a fraction of the running load that belongs to other tenants.
_USAGE_WINDOW = 200  # The number of started requests over which a tenant's recent usage decays.

Backlog = dict[str, dict[int, tuple[int, float, float]]]  # Each tenant's `_Tenant.backlog`.

_by_arrival = attrgetter("order")
_by_priority = attrgetter("priority", "order")


@dataclass(eq=False, kw_only=True)
class _Tenant:
    """One tenant's queued and running requests, and its usage."""

    weight: float
    virtual_time: float = 0.0  # Tokens served divided by weight. The tenant with the lowest goes next.
    running: int = 0  # The total charge of its running requests.
    recent: float = 0.0  # Its decayed token usage, as of the time when `recent_at` requests had started.
    recent_at: int = 0
    overtakes: int = 0
    by_arrival: list[Ticket] = field(default_factory=list)
    by_priority: list[Ticket] = field(default_factory=list)
    # For each priority: the number of queued requests, their tokens and their service seconds.
    backlog: dict[int, tuple[int, float, float]] = field(default_factory=dict)
    charged: dict[Ticket, float] = field(default_factory=dict)  # Every admitted request, queued or running.

    def in_order(self) -> Iterator[Ticket]:
        """Yield queued requests by priority. The oldest goes first once overtaken a few times, so none starves."""
        overdue = self.by_arrival[:1] if self.overtakes >= _MAX_OVERTAKES else []
        return chain(overdue, (ticket for ticket in self.by_priority if ticket not in overdue))


class FairQueue:
    """Start-time fair queueing. A tenant is tracked only while it has requests, so it earns no credit while idle."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.tokens = 0.0
        self.elsewhere: Sequence[Backlog] = ()  # What waits in the server's other router processes.
        self._weights = weights
        self._tenants: dict[str, _Tenant] = {}
        self._total_weight = 0.0
        self._queued: dict[Ticket, float] = {}  # Each ticket's charge at the time that it was queued.
        self._backlogged: dict[_Tenant, None] = {}
        self._virtual_time = 0.0
        self._running = 0
        self._recent = 0.0
        self._num_started = 0

    def __len__(self) -> int:
        return len(self._queued)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._queued)

    @property
    def num_tenants(self) -> int:
        return len(self._tenants)

    @property
    def num_backlogged(self) -> int:
        """The number of tenants that have a request waiting."""
        return len(self._backlogged)

    @property
    def backlog(self) -> Backlog:
        return {name: dict(tenant.backlog) for name, tenant in self._tenants.items() if tenant.backlog}

    @property
    def tokens_elsewhere(self) -> float:
        return sum(row[1] for backlog in self.elsewhere for rows in backlog.values() for row in rows.values())

    def ahead_of(self, ticket: Ticket) -> tuple[float, float]:
        """Return the tokens and service seconds of the same tenant's requests that would start before this one."""
        tenant = self._tenants.get(ticket.tenant)
        backlogs = [tenant.backlog if tenant else {}, *(each.get(ticket.tenant, {}) for each in self.elsewhere)]
        rows = [row for backlog in backlogs for priority, row in backlog.items() if priority <= ticket.priority]
        return sum(row[1] for row in rows), sum(row[2] for row in rows)

    def fair_share(self, name: str) -> float:
        """Return the tenant's weight as a fraction of the weights of all active tenants."""
        weight = self.weight(name)
        return weight / (self._total_weight + (0 if name in self._tenants else weight))

    def likely_share(self, name: str) -> float:
        """Return the tenant's fair share, or its share of recent tokens if other tenants have left it more."""
        tenant = self._tenants.get(name)
        used = self._recent_of(tenant) / self._recent if tenant and self._recent else 0.0
        return min(1.0, max(self.fair_share(name), used))

    def headroom(self, name: str) -> float:
        """Return the fraction of each worker that the tenant must leave free.

        It is 0 unless the tenant is over its fair share. The free room lets other tenants start without waiting.
        """
        tenant = self._tenants.get(name)
        held = tenant.running / self._running if tenant and self._running > 0 else 0.0
        return max(0.0, 1 - held) * _HEADROOM if held > self.fair_share(name) else 0.0

    def push(self, ticket: Ticket) -> None:
        if (tenant := self._tenants.get(ticket.tenant)) is None:
            tenant = self._tenants[ticket.tenant] = _Tenant(weight=self.weight(ticket.tenant))
            self._total_weight += tenant.weight
        if tenant not in self._backlogged:
            self._backlogged[tenant] = None
            tenant.virtual_time = max(tenant.virtual_time, self._virtual_time)
        tenant.charged.setdefault(ticket, 0.0)
        insort(tenant.by_arrival, ticket, key=_by_arrival)
        insort(tenant.by_priority, ticket, key=_by_priority)
        self._queued[ticket] = ticket.charge
        self._update_backlog(tenant, ticket, 1)

    def first(self, count: int) -> Iterator[Ticket]:
        """Yield up to `count` tickets in the order in which they would start. Stop iterating if the queue changes."""
        tenants = heapq.nsmallest(count, self._backlogged, key=attrgetter("virtual_time"))
        heap = [(tenant.virtual_time, index, tenant.weight, tenant.in_order()) for index, tenant in enumerate(tenants)]
        while heap and count > 0:
            virtual_time, index, weight, tickets = heapq.heappop(heap)
            if (ticket := next(tickets, None)) is not None:
                count -= 1
                yield ticket
                heapq.heappush(heap, (virtual_time + ticket.charge / weight, index, weight, tickets))

    def start(self, ticket: Ticket) -> None:
        """Dequeue the request and charge its tenant. A request that is requeued is not charged again."""
        tenant = self._tenants[ticket.tenant]
        oldest = tenant.by_arrival[0]
        tenant.overtakes = 0 if ticket is oldest else tenant.overtakes + (ticket.priority < oldest.priority)
        self._dequeue(tenant, ticket)
        if not tenant.charged[ticket]:
            charge = tenant.charged[ticket] = ticket.charge
            self._virtual_time = max(self._virtual_time, tenant.virtual_time)
            tenant.virtual_time += charge / tenant.weight
            self._add_running(tenant, charge)
            self._num_started += 1
            self._recent = self._recent * (1 - 1 / _USAGE_WINDOW) + charge
            tenant.recent, tenant.recent_at = self._recent_of(tenant) + charge, self._num_started

    def finish(self, ticket: Ticket) -> None:
        """Remove the request and correct its charge to the real token count. Calling it again does nothing."""
        tenant = self._tenants.get(ticket.tenant)
        if tenant is None or ticket not in tenant.charged:
            return
        if ticket in self._queued:
            self._dequeue(tenant, ticket)
        if charge := tenant.charged.pop(ticket):
            self._add_running(tenant, -charge)
            tenant.virtual_time += (ticket.used - charge) / tenant.weight
        if not tenant.charged:
            del self._tenants[ticket.tenant]
            self._total_weight = self._total_weight - tenant.weight if self._tenants else 0.0

    def _add_running(self, tenant: _Tenant, charge: float) -> None:
        tenant.running += round(charge)
        self._running += round(charge)

    def weight(self, name: str) -> float:
        return self._weights.get(name, self._weights.get(ANY_TENANT, 1.0))

    def _recent_of(self, tenant: _Tenant) -> float:
        return tenant.recent * (1 - 1 / _USAGE_WINDOW) ** (self._num_started - tenant.recent_at)

    def _dequeue(self, tenant: _Tenant, ticket: Ticket) -> None:
        del tenant.by_arrival[bisect_left(tenant.by_arrival, ticket.order, key=_by_arrival)]
        del tenant.by_priority[bisect_left(tenant.by_priority, _by_priority(ticket), key=_by_priority)]
        self._update_backlog(tenant, ticket, -1)
        del self._queued[ticket]
        if not tenant.by_arrival:
            del self._backlogged[tenant]
        if not self._queued:
            self.tokens = 0.0  # Discard accumulated rounding errors.

    def _update_backlog(self, tenant: _Tenant, ticket: Ticket, sign: int) -> None:
        charge = sign * self._queued[ticket]
        self.tokens += charge
        count, tokens, seconds = tenant.backlog.pop(ticket.priority, (0, 0.0, 0.0))
        if count + sign:
            tenant.backlog[ticket.priority] = count + sign, tokens + charge, seconds + sign * ticket.service_seconds
