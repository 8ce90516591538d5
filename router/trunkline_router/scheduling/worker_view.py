"""One worker as a router sees it: its last load report, plus the requests sent to it since."""

import itertools
import zlib
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from trunkline_protos.cache_shape import PLAIN, CacheShape
from trunkline_protos.cache_tiers import TierHit
from trunkline_protos.load import Load, Speeds
from trunkline_router.scheduling.prefix_index import PrefixIndex
from trunkline_router.scheduling.ticket import Ticket


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """A worker's fixed limits."""

    max_num_seqs: int
    max_model_len: int
    num_pages: int
    page_size: int
    batch_pool: bool = False
    shape: CacheShape = PLAIN
    added_parameters: frozenset[str] = frozenset()

    def pages_for(self, num_tokens: float) -> float:
        """The pages that one sequence holds, counted across all layers as `num_pages` is."""
        return self.shape.pages_for(num_tokens / self.page_size) / self.shape.width


@dataclass(frozen=True, slots=True, kw_only=True)
class _PendingLoad:
    """The load of a request that was sent to the worker but is not in its reports yet."""

    sequences: int
    pages: int
    context_tokens: int
    queued_tokens: int
    is_batch: bool
    tenant: str


class WorkerView:
    """The estimated load and prefix cache of one worker.

    A worker's reports cover the requests of all routers. This router adds its own requests on top until a report
    acknowledges them, so that a burst does not all go to one worker.
    """

    def __init__(self, boot_id: str, capacity: Capacity, speeds: Speeds) -> None:
        self.boot_id = boot_id
        self.salt = zlib.crc32(boot_id.encode())
        self.capacity = capacity
        self.index = PrefixIndex(capacity.shape)
        self.tickets: dict[int, Ticket] = {}  # By request id.
        self.reported_suspect = False
        self.is_rejecting = False  # It rejected a request, and has not reported its load since.
        self._own_suspects: set[Ticket] = set()
        self._tenant_sequences: Counter[str] = Counter()  # This router's interactive sequences on the worker.
        self._sent_sequences: dict[Ticket, int] = {}
        self._request_ids = itertools.count(1)
        self._pending: dict[int, _PendingLoad] = {}
        self._prefilling: set[Ticket] = set()
        self.report(Load(), speeds, 0)

    def report(self, load: Load, speeds: Speeds, acknowledged: int, except_for: Container[int] = ()) -> None:
        """Take a new load report, which includes this router's requests up to the id `acknowledged`."""
        self._load = load
        self.speeds = speeds
        self.is_rejecting = False
        self.sequences = load.running_sequences + load.waiting_sequences
        self.pages = load.used_pages + load.waiting_pages
        self._is_backed_up = load.waiting_sequences > load.background_sequences
        self.evictable_pages = load.evictable_pages
        self.context_tokens = load.context_tokens
        self.queued_tokens = load.queued_tokens
        self.batch_sequences = load.background_sequences
        self.batch_pages = load.background_pages
        self._pending = {key: each for key, each in self._pending.items() if key > acknowledged or key in except_for}
        for pending in self._pending.values():
            self._apply(pending, 1)
        self._update_step_seconds()

    @property
    def load(self) -> Load:
        """The worker's last report, without the requests sent since."""
        return self._load

    def may_run(self, ticket: Ticket) -> bool:
        """Whether the request suits this worker's context length, release and pool, regardless of its load."""
        fits = ticket.prompt_tokens + ticket.max_tokens <= self.capacity.max_model_len
        obeys = ticket.added_parameters <= self.capacity.added_parameters
        obeys &= ticket.adapter is None or self.boot_id not in ticket.adapter.lacking
        return fits and obeys and (ticket.is_batch or not self.capacity.batch_pool)

    def has_room(self, ticket: Ticket) -> bool:
        """Whether the worker has a free sequence slot and enough KV pages for the request now.

        Batch requests do not count against an interactive one, which can preempt them. An idle worker takes any
        request.
        """
        if self.is_rejecting or (ticket.record.losses and self._has_other_suspect(ticket)):
            return False
        sequences, pages, capacity = self.sequences, self.pages, self.capacity
        if not ticket.is_batch:
            sequences, pages = sequences - self.batch_sequences, pages - self.batch_pages
        needed = pages + ticket.sequences + capacity.pages_for(ticket.prompt_tokens + ticket.generated_tokens)
        needed += sequences * capacity.pages_for(ticket.growth_tokens)
        allowed = 1 - ticket.headroom
        # One free slot is enough for any n, because the worker queues the other choices. Other routers could keep the
        # KV cache full forever, so an overdue request is sent anyway and waits in the worker's queue, which cannot
        # starve it.
        return sequences == 0 or (
            sequences < capacity.max_num_seqs * allowed
            and (
                needed <= capacity.num_pages * allowed
                or (ticket.is_overdue and not self._is_backed_up and not self._pending)
            )
        )

    @property
    def has_surplus(self) -> bool:
        """Whether some tenant has more than one sequence here, without which none could be asked to give way."""
        return self._load.largest_tenant_surplus > 0

    def owes_share(self, ticket: Ticket) -> bool:
        """Whether another tenant holds so much of this worker that it must make room for the request."""
        load = self._load
        if not self.has_surplus or ticket.tenant == load.largest_tenant or ticket.is_batch:
            return False
        if self.is_rejecting or self._has_other_suspect(ticket):
            return False
        held, other_weight = self._tenant_sequences[ticket.tenant], load.largest_tenant_weight
        fair_slots = self.capacity.max_num_seqs * ticket.weight / (ticket.weight + other_weight)
        taken = sum(each.tenant not in (ticket.tenant, load.largest_tenant) for each in self._pending.values())
        surplus = load.largest_tenant_surplus - taken
        return held + 1 <= max(1, fair_slots) and (held + 1) / ticket.weight <= surplus / other_weight

    def will_owe_share(self, ticket: Ticket) -> bool:
        """Whether a newcomer will be owed a slot, once the worker has reported what another tenant has just sent."""
        held = self._tenant_sequences
        return not held[ticket.tenant] and any(held[each.tenant] > 1 for each in self._pending.values())

    def tier_hit(self, ticket: Ticket) -> TierHit | None:
        """The part of the prompt that the worker would load from host memory or disk, if any."""
        load = self._load
        if not load.host_page_seconds:
            return None
        prefix, page_size = self.index.prefix(ticket.hashes), self.capacity.page_size
        hit = prefix.best_hit(self.speeds, page_size, load.host_page_seconds, load.disk_page_seconds)
        is_useful = hit is not None and hit.saved_seconds >= 0 and hit.depth > self.index.match(ticket.hashes[::-1])
        return hit if is_useful else None

    def cached_tokens(self, ticket: Ticket) -> int:
        """The prompt tokens that the worker would not compute, whichever tier they come from."""
        hit = self.tier_hit(ticket)
        return (hit.depth if hit else self.index.match(ticket.hashes[::-1])) * self.capacity.page_size

    def seconds_saved_by_tiers(self, ticket: Ticket) -> float:
        """A prefill delays the worker's whole batch, and a load delays only this request."""
        hit = self.tier_hit(ticket)
        return hit.compute_seconds * (1 + self.sequences) - hit.load_seconds if hit else 0.0

    def assign(self, ticket: Ticket) -> None:
        """Add a request to the worker's load, give it a request id, and expect its prompt in the worker's cache."""
        cached = self.cached_tokens(ticket)
        ticket.request_id, ticket.predicted_cached_tokens = next(self._request_ids), cached
        context = ticket.sequences * ticket.prompt_tokens + ticket.generated_tokens
        queued = 0 if ticket.is_batch else ticket.prompt_tokens + ticket.generated_tokens - cached
        # Cached pages count too: unless a running request holds them, the worker reports them as available.
        pages = int(self.capacity.pages_for(ticket.prompt_tokens + ticket.generated_tokens)) + ticket.sequences
        pending = _PendingLoad(
            sequences=ticket.sequences,
            pages=pages,
            context_tokens=context,
            queued_tokens=queued,
            is_batch=ticket.is_batch,
            tenant=ticket.tenant,
        )
        self.tickets[ticket.request_id], self._pending[ticket.request_id] = ticket, pending
        if ticket.is_suspect:
            self._own_suspects.add(ticket)
        self._sent_sequences[ticket] = 0 if ticket.is_batch else ticket.sequences
        self._tenant_sequences[ticket.tenant] += self._sent_sequences[ticket]
        self._apply(pending, 1)
        self._update_step_seconds()
        self._prefilling.add(ticket)
        self.index.add_pending(ticket.hashes)

    def prefilled(self, ticket: Ticket) -> None:
        """Stop assuming that the prompt is cached, because by now the worker has reported those pages itself."""
        if ticket in self._prefilling:
            self._prefilling.remove(ticket)
            self.index.remove_pending(ticket.hashes)

    def release(self, ticket: Ticket) -> None:
        """Remove a request that has finished or is moving to another worker."""
        self.prefilled(ticket)
        del self.tickets[ticket.request_id]
        self._own_suspects.discard(ticket)
        self._tenant_sequences[ticket.tenant] -= self._sent_sequences.pop(ticket)
        if not self._tenant_sequences[ticket.tenant]:
            del self._tenant_sequences[ticket.tenant]
        if pending := self._pending.pop(ticket.request_id, None):
            self._apply(pending, -1)
            self._update_step_seconds()

    def _has_other_suspect(self, ticket: Ticket) -> bool:
        return ticket.is_suspect and (self.reported_suspect or any(each.is_suspect for each in self._own_suspects))

    def _apply(self, pending: _PendingLoad, sign: int) -> None:
        self.sequences += sign * pending.sequences
        self.pages += sign * pending.pages
        self.context_tokens += sign * pending.context_tokens
        self.queued_tokens += sign * pending.queued_tokens
        if pending.is_batch:
            self.batch_sequences += sign * pending.sequences
            self.batch_pages += sign * pending.pages

    def _update_step_seconds(self) -> None:
        self.step_seconds = self.speeds.step_seconds + self.speeds.decode_seconds(self.sequences, self.context_tokens)
