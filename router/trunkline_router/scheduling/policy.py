"""Routing policies, which choose the worker for a request."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Protocol

from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView

_TIE_RATIO = 1.02  # Costs within this ratio are a tie, because measured speeds are noisy.
# Tokens recomputed for each token evicted. Not all are needed again, but those that are evict others in turn.
_EVICTION_PENALTY = 2.0
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class Policy(Protocol):
    """A routing policy. Add one to POLICIES to offer it in --routing-policy."""

    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        """Choose among the workers in `waits`, which gives the estimated seconds until each has room.

        At least one wait is 0. Choosing a full worker keeps the request in the queue.
        """


class LeastCost:
    """Prefix-aware routing: minimizes the total delay, in seconds, to this request and the worker's other requests.

    It needs no threshold. A hot prefix spills over to another worker once waiting for its cache costs more than
    recomputing it.
    """

    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        reversed_hashes, prompt = ticket.hashes[::-1], ticket.prompt_tokens
        sequences, output = ticket.sequences, ticket.expected_output
        context = sequences * (prompt + output / 2)
        mean_batch = 1 + sum([view.sequences for view in waits]) / len(waits)

        # The part of the cost that does not depend on the prefix cache. Longer steps also slow the worker's other
        # sequences, which on average have half of their output left.
        lower_bounds = {
            view: wait
            + view.queued_tokens * view.speeds.token_seconds
            + output * (view.step_seconds + view.speeds.decode_seconds(sequences, context) * (1 + view.sequences / 2))
            for view, wait in waits.items()
        }
        adapter_delays = {view: _adapter_delay(ticket, view) for view in waits} if ticket.adapter else {}
        for view, delay in adapter_delays.items():
            lower_bounds[view] += delay
        bound, candidates = math.inf, []
        for view in sorted(lower_bounds, key=lower_bounds.__getitem__):
            if lower_bounds[view] > bound:
                break  # No cache hit can make up the difference, so a large fleet needs few lookups.
            speeds, capacity, matched = view.speeds, view.capacity, view.index.match(reversed_hashes)
            uncached = prompt - matched * capacity.page_size
            free_tokens = max(0, capacity.num_pages - view.pages - view.evictable_pages) * capacity.page_size
            evicted = max(0, uncached + sequences * output - free_tokens)
            # Prefill stalls a whole batch: this worker's now, and some worker's later to recompute what is evicted.
            cost = lower_bounds[view] + speeds.prefill_seconds(uncached, prompt) * (1 + view.sequences)
            cost += _EVICTION_PENALTY * evicted * speeds.token_seconds * mean_batch
            cost -= view.seconds_saved_by_tiers(ticket)
            bound = min(bound, cost * _TIE_RATIO)
            candidates.append((view, cost, matched))

        # Break ties with a rendezvous hash of the first page, so that all routers send a new prefix to one worker.
        key = int.from_bytes(ticket.hashes[0][:8]) if ticket.hashes else ticket.order
        if ticket.adapter is not None:  # An adapter's requests stay together, whatever their prompts.
            key = int.from_bytes(ticket.adapter.digest[:8])
        tied = {
            view: (matched, -waits[view], -adapter_delays.get(view, 0), (key ^ view.salt) * _HASH_MULTIPLIER % 2**64)
            for view, cost, matched in candidates
            if cost <= bound
        }
        return max(tied, key=tied.__getitem__)


def _adapter_delay(ticket: Ticket, view: WorkerView) -> float:
    """The seconds that the worker needs to load the request's LoRA adapter, and to free a slot for it."""
    assert ticket.adapter is not None
    sent = {each.adapter.digest for each in view.tickets.values() if each.adapter is not None}
    return ticket.adapter.delay(view.boot_id, sent, request_seconds=ticket.expected_output * view.step_seconds)


class RoundRobin:
    """Takes turns among the workers that have room."""

    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        views = [view for view, wait in waits.items() if not wait]
        return views[next(self._turns) % len(views)]


class LeastLoad:
    """Chooses the worker with the fewest sequences among those that have room."""

    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        return min(waits, key=lambda view: (waits[view] > 0, view.sequences))


POLICIES: Mapping[str, Callable[[], Policy]] = {"cost": LeastCost, "round-robin": RoundRobin, "least-load": LeastLoad}
