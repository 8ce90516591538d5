"""The sequences of one pool, interactive or batch, and how its tenants share the rows and the KV cache."""

import heapq
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline_worker.core.scheduling.running import RunningSequence
from trunkline_worker.core.scheduling.waiting import WaitingQueue, arrival_order
from trunkline_worker.core.sequence import Sequence


@dataclass(eq=False, slots=True, kw_only=True)
class _Tenant:
    name: str
    weight: float
    queue: WaitingQueue
    running: dict[int, RunningSequence] = field(default_factory=dict)

    def row_share(self, change: int = 0) -> float:
        return (len(self.running) + change) / self.weight

    def page_share(self, change: int = 0) -> float:
        return (sum(len(each.table.pages) for each in self.running.values()) + change) / self.weight

    def next_victim(self) -> RunningSequence:
        """Return the sequence with the worst priority, and then the newest. The oldest one goes last of all."""
        by_age = sorted(self.running.values(), key=lambda each: arrival_order(each.sequence))
        return max(reversed(by_age[1:] or by_age), key=lambda each: each.sequence.priority)


class LargestTenant(NamedTuple):
    """The tenant with the most sequences for its weight. worker.proto describes the fields, in `Load`."""

    name: str = ""
    weight: float = 0.0
    surplus: int = 0


class Pool:
    """Shares by sequence: the tenant that runs the fewest for its weight goes next, and may displace the largest.

    A lone tenant can use everything. Priorities order only the sequences of one tenant.
    """

    def __init__(self, page_size: int) -> None:
        self.num_running = 0
        self.waiting: dict[int, Sequence] = {}
        self._page_size = page_size
        self._tenants: dict[str, _Tenant] = {}

    @property
    def queues(self) -> list[WaitingQueue]:
        return [tenant.queue for tenant in self._tenants.values() if tenant.queue]

    @property
    def is_shared(self) -> bool:
        return len(self._tenants) > 1

    def enqueue(self, sequence: Sequence) -> None:
        if (tenant := self._tenants.get(sequence.tenant)) is None:
            tenant = _Tenant(name=sequence.tenant, weight=sequence.weight, queue=WaitingQueue(self._page_size))
            self._tenants[sequence.tenant] = tenant
        tenant.queue.add(sequence)
        self.waiting[sequence.id] = sequence

    def dequeue(self, sequence_id: int) -> Sequence | None:
        """Remove a waiting sequence, and return it if there was one."""
        if sequence := self.waiting.pop(sequence_id, None):
            tenant = self._tenants[sequence.tenant]
            tenant.queue.remove(sequence_id)
            self._forget_if_idle(tenant)
        return sequence

    def start(self, running: RunningSequence) -> None:
        """Move a sequence from waiting to running."""
        sequence = self.waiting.pop(running.sequence.id)
        tenant = self._tenants[sequence.tenant]
        tenant.queue.admit(sequence)
        tenant.running[sequence.id] = running
        self.num_running += 1

    def stop(self, running: RunningSequence) -> None:
        tenant = self._tenants[running.sequence.tenant]
        del tenant.running[running.sequence.id]
        self.num_running -= 1
        self._forget_if_idle(tenant)

    def candidates(self, count_cached_pages: Callable[[Sequence], int], skipped: Container[str]) -> Iterator[Sequence]:
        """Yield waiting sequences in their order of admission. The caller may start each before it takes the next."""
        tenants = [tenant for tenant in self._tenants.values() if tenant.queue and tenant.name not in skipped]
        heap = [(tenant.row_share(), arrival_order(tenant.queue.oldest), i) for i, tenant in enumerate(tenants)]
        heapq.heapify(heap)
        ranked: dict[int, Iterator[Sequence]] = {}
        while heap:
            _, age, index = heapq.heappop(heap)
            tenant = tenants[index]
            if index not in ranked:
                ranked[index] = iter(tenant.queue.ranked(count_cached_pages))
            if (sequence := next(ranked[index], None)) is not None:
                yield sequence
                heapq.heappush(heap, (tenant.row_share(), age, index))

    def victim(self) -> RunningSequence:
        """Choose a running sequence to preempt for its pages, from the tenant that holds the most.

        The pool's oldest sequence is spared unless it is the only one, so that some sequence always finishes.
        """
        tenants = [tenant for tenant in self._tenants.values() if tenant.running]
        if len(tenants) > 1:
            everyone = (each for tenant in tenants for each in tenant.running.values())
            oldest = min(everyone, key=lambda each: arrival_order(each.sequence))
            tenants = [tenant for tenant in tenants if tenant.next_victim() is not oldest]
        return max(tenants, key=_Tenant.page_share).next_victim()

    def displaced_by(self, sequence: Sequence, lacks_pages: bool) -> RunningSequence | None:
        """Return another tenant's sequence that must give up its row or its pages to this waiting one, if any must.

        That tenant is left with at least the share that the newcomer's tenant gets, so it cannot take them back.
        """
        own = self._tenants[sequence.tenant]
        others = [tenant for tenant in self._tenants.values() if tenant is not own and len(tenant.running) > 1]
        if not others:
            return None
        if lacks_pages:
            largest = max(others, key=_Tenant.page_share)
            victim, needed = largest.next_victim(), -(-len(sequence.token_ids) // self._page_size)
            return victim if largest.page_share(-len(victim.table.pages)) >= own.page_share(needed) else None
        largest = max(others, key=lambda tenant: tenant.row_share(-1))
        return largest.next_victim() if largest.row_share(-1) >= own.row_share(1) else None

    def largest_tenant(self) -> LargestTenant:
        if not self._tenants:
            return LargestTenant()
        largest = max(self._tenants.values(), key=lambda tenant: tenant.row_share(len(tenant.queue)))
        num_owed = sum(not tenant.running for tenant in self._tenants.values() if tenant is not largest)
        surplus = len(largest.running) + len(largest.queue) - 1 - num_owed
        return LargestTenant(largest.name, largest.weight, max(0, surplus))

    def _forget_if_idle(self, tenant: _Tenant) -> None:
        if not tenant.running and not tenant.queue:
            del self._tenants[tenant.name]
