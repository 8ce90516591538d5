"""Chooses a worker for a request."""

import itertools
from collections.abc import Callable, Mapping
from typing import Protocol

from trunkline_router.ticket import Ticket
from trunkline_router.view import WorkerView

_NOISE = 1.02  # Costs this close are equal: measured speeds never are.
# Tokens computed again for each one evicted. Not all are wanted again, but those that are evict others in turn.
_RECOMPUTED = 2.0
_MIX = 0x9E3779B97F4A7C15


class Policy(Protocol):
    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        """`waits` has the seconds until each worker has room, and at least one is 0. Choosing a full one waits."""


class LeastCost:
    """The least total delay, in seconds, to this request and to the worker's others.

    There is no threshold: a hot prefix spills over once staying with it costs more than computing it again.
    """

    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        last_first, prompt, output = ticket.hashes[::-1], ticket.prompt_tokens, ticket.expected_output
        output_tokens = ticket.sequences * output
        context = ticket.sequences * (prompt + output / 2)
        mean_batch = 1 + sum(view.sequences for view in waits) / len(waits)
        costs = []
        for view, wait in waits.items():
            speeds, capacity, others = view.speeds, view.capacity, view.sequences
            uncached = prompt - view.index.match(last_first) * capacity.page_size
            free_tokens = (capacity.num_pages - view.pages - view.evictable_pages) * capacity.page_size
            evicted = max(0, uncached + output_tokens - max(0, free_tokens))
            # Prefill holds up the whole batch. A longer step slows the others for the half that they have left.
            prefill = speeds.prefill_seconds(uncached, prompt) * (1 + others)
            decode = output * (view.step_seconds + speeds.decode_seconds(ticket.sequences, context) * (1 + others / 2))
            tokens = view.queued_tokens + _RECOMPUTED * evicted * mean_batch
            costs.append(wait + tokens * speeds.token_seconds + prefill + decode)

        bound = min(costs) * _NOISE
        tied = [view for view, cost in zip(waits, costs, strict=True) if cost <= bound]
        # A rendezvous hash of the first page, so that separate routers send a new prefix to the same worker.
        key = int.from_bytes(ticket.hashes[0][:8]) if ticket.hashes else ticket.order
        return max(
            tied, key=lambda view: (view.index.match(last_first), -waits[view], (key ^ view.salt) * _MIX % 2**64)
        )


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        views = [view for view, wait in waits.items() if not wait]
        return views[next(self._turns) % len(views)]


class LeastLoad:
    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        return min(waits, key=lambda view: (waits[view] > 0, view.sequences))


POLICIES: Mapping[str, Callable[[], Policy]] = {"cost": LeastCost, "round-robin": RoundRobin, "least-load": LeastLoad}
