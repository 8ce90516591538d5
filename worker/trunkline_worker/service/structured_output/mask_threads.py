"""Computes grammar masks off the engine's thread, so that a slow mask delays only its own request.

A typical mask takes 0.1 ms, but one call for an ambiguous grammar can take over a second, and cannot be interrupted.
So a step waits for its masks only up to a deadline, and not at all for requests that have been slow. A sequence whose
mask is late sits out until the mask is ready.
"""

import contextlib
import logging
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import cast

from trunkline_worker.core.masks import MaskRequest
from trunkline_worker.service.structured_output.matchers import RequestGrammar, SequenceGrammar
from trunkline_worker.service.structured_output.thinking import ThinkingLimit

logger = logging.getLogger(__name__)

STEP_WAIT_SECONDS = 0.025
_QUICK_THREADS = 4  # One does a step's masks. The others take over when it is caught in a slow mask.
_QUICK_THREADS_PER_TENANT = 2
# For this long after a tenant has had a slow request, its new ones count as slow for their first masks. Otherwise
# each new request could hold up steps before it is found out.
PROBATION_SECONDS = 10.0
PROBATION_MASKS = 64


@dataclass(slots=True)
class _Job:
    grammar: SequenceGrammar
    wanted: MaskRequest
    masks: list[bytes] | None = None


class MaskThreads:
    """`compute` is the scheduler's `ComputeMasks`. Any thread calls `on_late_mask` when a late mask is ready."""

    def __init__(self, on_late_mask: Callable[[], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._on_late_mask = on_late_mask
        self._quick_threads = ThreadPoolExecutor(_QUICK_THREADS, "quick-masks")
        self._quick_jobs: deque[_Job] = deque()
        self._step_is_waiting = False
        # Slow requests share one thread, so that together they take at most one core from the model.
        self._slow_thread = ThreadPoolExecutor(1, "slow-masks")
        self._slow_jobs: dict[str, deque[_Job]] = {}  # By tenant, in the order of their turns.
        self._slow_at = OrderedDict[str, float]()  # When each tenant last had a slow request, oldest first.
        self._quick_tenants = Counter[str]()  # The quick threads that each tenant is using.
        self._lock = threading.Lock()

    def compute(self, requests: list[MaskRequest]) -> list[list[bytes] | None]:
        """A thinking budget's masks are always quick, so they are computed here."""
        others = iter(self._compute_on_threads([each for each in requests if not _is_budget(each)]))
        return [each.compute() if _is_budget(each) else next(others) for each in requests]

    def _compute_on_threads(self, requests: list[MaskRequest]) -> list[list[bytes] | None]:
        jobs, quick = [_Job(cast(SequenceGrammar, each.grammar), each) for each in requests], []
        for job in jobs:
            grammar = job.grammar
            if grammar.is_busy:  # It was preempted and admitted again while its mask was late.
                continue
            if grammar.has_mask(job.wanted.token_ids):
                job.masks = [grammar.mask(job.wanted.token_ids)]
                continue
            grammar.is_busy = True
            if grammar.request.is_new:
                self._begin(grammar.request)
            if grammar.request.is_slow:
                self._queue_slow(job)
            else:
                quick.append(job)
        if quick:
            self._quick_jobs.extend(quick)
            self._step_is_waiting = True
            if wait([self._quick_threads.submit(self._run_quick)], STEP_WAIT_SECONDS).not_done:
                self._quick_threads.submit(self._run_quick)
            self._step_is_waiting = False
        return [None if job.grammar.is_busy else job.masks for job in jobs]

    def _begin(self, request: RequestGrammar) -> None:
        with self._lock:
            while self._slow_at and self._clock() - next(iter(self._slow_at.values())) > PROBATION_SECONDS:
                self._slow_at.popitem(last=False)
            request.is_new, request.probation_masks = False, PROBATION_MASKS * (request.tenant in self._slow_at)

    def _take_quick_thread(self, tenant: str) -> bool:
        with self._lock:
            has_room = self._quick_tenants[tenant] < _QUICK_THREADS_PER_TENANT
            self._quick_tenants[tenant] += has_room
            return has_room

    def _run_quick(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last job at any moment.
            while True:
                job = self._quick_jobs.popleft()
                request = job.grammar.request
                if request.is_slow or request.lock.locked() or not self._take_quick_thread(request.tenant):
                    self._queue_slow(job)
                    continue
                self._run(job)
                with self._lock:
                    self._quick_tenants -= Counter([request.tenant])
                if not self._step_is_waiting:
                    self._on_late_mask()

    def _queue_slow(self, job: _Job) -> None:
        with self._lock:
            self._slow_jobs.setdefault(job.grammar.request.tenant, deque()).append(job)
        self._slow_thread.submit(self._run_slow)

    def _run_slow(self) -> None:
        with self._lock:
            tenant = next(iter(self._slow_jobs))
            jobs = self._slow_jobs.pop(tenant)
            job = jobs.popleft()
            if jobs:
                self._slow_jobs[tenant] = jobs
        self._run(job)
        self._on_late_mask()

    def _run(self, job: _Job) -> None:
        grammar, request = job.grammar, job.grammar.request
        try:
            with request.lock:
                job.masks = None if grammar.is_closed else job.wanted.compute()
        except BaseException:  # A Rust panic does not derive from Exception.
            logger.exception("A grammar mask could not be computed")
            request.failed = True
        if request.is_in_debt:
            with self._lock:
                self._slow_at[request.tenant] = self._clock()
                self._slow_at.move_to_end(request.tenant)
        grammar.is_busy = False


def _is_budget(request: MaskRequest) -> bool:
    return isinstance(request.grammar, ThinkingLimit)
