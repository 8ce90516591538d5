"""A request as admission control and load balancing see it: sizes and hashes, without its text or its stream."""

import math
from dataclasses import dataclass, field

from trunkline_router.scheduling.adapters import WantedAdapter
from trunkline_router.scheduling.blame import Record


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket:
    """One request's scheduling state. Tickets compare by identity."""

    hashes: list[bytes]  # One for each page of the prompt that may come from the prefix cache.
    prompt_tokens: int
    max_tokens: int
    image_charge: int = 0  # The work on its images before their prefill, in tokens.
    sequences: int = 1  # The number of unfinished choices.
    may_stop_early: bool = True  # False if it always runs to max_tokens.
    tenant: str = ""
    priority: int = 0
    is_batch: bool = False  # It is in the batch pool, and yields to interactive requests.
    added_parameters: frozenset[str] = frozenset()  # Those that it sets and that older workers would ignore.
    adapter: WantedAdapter | None = None
    deadline: float = math.inf
    earlier_charge: float = 0.0  # The charge of the earlier prompts of the same call, which were already admitted.

    # Updated by the request's handler.
    generated_tokens: int = 0

    # Updated by the balancer.
    order: int = 0  # Its position in the order of arrival.
    expected_output: float = 0.0  # Expected output tokens for each choice.
    growth_tokens: float = 0.0  # How much each of a worker's sequences is assumed to grow, when checking for room.
    headroom: float = 0.0  # The fraction of each worker that it must leave free for other tenants.
    service_seconds: float = 0.0  # How long it delays the requests behind it in the queue.
    passed_over_at: float | None = None  # When it began to wait for a full worker instead of taking a free one.
    blocked_at: float | None = None  # When it was first at the head of the queue with no room on any worker.
    is_overdue: bool = False  # It has been blocked for so long that it may wait for KV pages on a worker instead.
    weight: float = 1.0  # Its tenant's.
    record: Record = field(default_factory=Record)
    wake_errors: dict[str, str] = field(default_factory=dict)  # Why its model did not wake, by the worker's boot id.
    request_id: int = 0  # Its id on its worker's stream. 0 until it is first sent.
    predicted_cached_tokens: int = 0

    @property
    def charge(self) -> float:
        """The request's estimated size in tokens, which queue limits, fair shares and rate limits count."""
        return self.prompt_tokens + self.image_charge + self.sequences * self.expected_output

    @property
    def used(self) -> int:
        """What the charge is corrected to when the request ends."""
        return self.prompt_tokens + self.image_charge + self.generated_tokens

    @property
    def is_suspect(self) -> bool:
        return self.record.is_suspect(self.generated_tokens)
