"""Admission control: decides on arrival whether a request can be served in time, or should be retried later."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import grpc

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_router.config import AdmissionConfig
from trunkline_router.scheduling.fair_queue import FairQueue
from trunkline_router.scheduling.forecast import Forecast
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView

REASONS = ("queue_full", "queue_wait", "deadline", "rate_limit", "tokenizer_backlog", "no_worker")
_MIN_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 60.0
_EPSILON = 1e-9


class RefusalError(TrunklineError):
    """The router has no capacity for a request now. `reason` is one of REASONS, and labels the refusal metric."""

    def __init__(self, reason: str, message: str, retry_delay: float) -> None:
        code = grpc.StatusCode.UNAVAILABLE if reason == "no_worker" else grpc.StatusCode.RESOURCE_EXHAUSTED
        super().__init__(code, message, retry_delay=min(max(retry_delay, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS))
        self.reason = reason


class WakeWait(NamedTuple):
    """How long a request waits for its model to wake."""

    least_seconds: float = 0.0
    expected_seconds: float = 0.0


_AWAKE = WakeWait()


def admit(
    ticket: Ticket,
    views: Sequence[WorkerView],
    queue: FairQueue,
    config: AdmissionConfig,
    forecast: Forecast,
    now: float,
    wake: WakeWait = _AWAKE,
) -> None:
    """Raise if the request would overfill the queue, wait too long or miss its deadline.

    If it has to queue, this also sets its `service_seconds`. A wake counts towards the wait in the queue, but does not
    keep out a request that can be sent at once: the model wakes only if some request gets through.
    """
    wait = 0.0
    has_room = any(view.has_room(ticket) or view.owes_share(ticket) for view in views)
    if queue or not has_room:
        ticket.service_seconds = _service_seconds(ticket, views)
        tokens_ahead, seconds_ahead = queue.ahead_of(ticket)
        share = queue.likely_share(ticket.tenant)
        first_slot = 1 / sum(1 / forecast.slot_seconds(view) for view in views)
        backlog = (seconds_ahead + ticket.service_seconds * (1 - share)) / share if queue else 0.0
        if tokens_ahead or not has_room:
            wait = max(backlog + first_slot, forecast.seconds_until_ended(backlog / ticket.service_seconds, views, now))

        # The queue may grow to twice its limit for a request whose tenant is within its fair share, counting only what
        # is ahead of it. One tenant's flood then keeps out neither other tenants nor its own higher priorities.
        limit, total = config.max_queued_tokens, queue.tokens + queue.tokens_elsewhere + ticket.charge
        is_within_share = tokens_ahead + ticket.charge <= limit * queue.fair_share(ticket.tenant)
        if total > (2 * limit if is_within_share else limit):
            if ticket.earlier_charge and ticket.earlier_charge + ticket.charge > limit:
                raise invalid(
                    "prompt", f"these prompts can never fit the queue (--max-queued-tokens {limit}); send fewer"
                )
            problem = (
                f"the queue holds {total - ticket.charge:.0f} tokens, and this request needs {ticket.charge:.0f} more"
            )
            raise RefusalError("queue_full", f"{problem} (--max-queued-tokens {limit})", wait * (total - limit) / total)
        whole_wait, max_wait = wait + wake.expected_seconds, config.max_queue_seconds
        is_too_long = not ticket.is_batch and not ticket.earlier_charge and queue and whole_wait > max_wait
        if is_too_long and (tokens_ahead or not any(view.will_owe_share(ticket) for view in views)):
            problem = f"the request would wait about {whole_wait:.3g} s (--max-queue-seconds {max_wait:g})"
            raise RefusalError("queue_wait", problem, whole_wait - max_wait)

    wait += wake.least_seconds
    if ticket.deadline < math.inf and (needed := wait + _best_case_seconds(ticket, views)) > ticket.deadline - now:
        problem = (
            f"the request needs about {needed:.3g} s, but its deadline is in {max(0, ticket.deadline - now):.3g} s"
        )
        if wake.least_seconds:
            problem += f"; its model is asleep, and takes {wake.least_seconds:.3g} s to wake"
        raise RefusalError("deadline", problem, wait)


def _service_seconds(ticket: Ticket, views: Sequence[WorkerView]) -> float:
    """Estimate the request's share of the fleet's time, when all workers are busy."""
    prompt, output = ticket.prompt_tokens, ticket.expected_output
    uncached = prompt - max(view.cached_tokens(ticket) for view in views)
    # An image in the cached part of the prompt is not encoded again.
    image_tokens = ticket.image_charge * uncached / max(1, prompt)
    rate = 0.0
    for view in views:
        speeds = view.speeds
        each_step = speeds.step_seconds / max(1, view.sequences) + speeds.decode_seconds(1, prompt + output / 2)
        prefill = speeds.prefill_seconds(uncached, prompt) + image_tokens * speeds.token_seconds
        rate += 1 / max(_EPSILON, prefill + ticket.sequences * output * each_step)
    return 1 / rate


def _best_case_seconds(ticket: Ticket, views: Sequence[WorkerView]) -> float:
    """Estimate the request's latency on its best worker. One that may stop early is assumed to need one token."""
    prompt = ticket.prompt_tokens
    steps = 1 if ticket.may_stop_early else ticket.max_tokens

    def seconds(view: WorkerView) -> float:
        speeds, uncached = view.speeds, prompt - view.cached_tokens(ticket)
        return (
            view.queued_tokens * speeds.token_seconds
            + speeds.prefill_seconds(uncached, prompt)
            + steps * view.step_seconds
        )

    return min(map(seconds, views))
