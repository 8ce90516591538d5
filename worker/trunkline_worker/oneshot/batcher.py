"""The dynamic batcher of one model. Each model instance is a thread that takes batches from a shared queue."""

import asyncio
import logging
import math
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.telemetry.metrics import Histogram
from trunkline_worker.oneshot.backend import OneShotModel, Tensors
from trunkline_worker.oneshot.queue import BatchQueue, Item

logger = logging.getLogger(__name__)

_WAIT_SECONDS = (0.0001, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


@dataclass(eq=False, kw_only=True)
class BatchedRequest:
    """One request's items, and their results so far. The items may run in different batches."""

    items: list[Item]
    done: asyncio.Future[None]
    outputs: dict[Item, Tensors] = field(default_factory=dict)
    started: float | None = None  # When its first batch started.
    run_seconds: float = 0.0  # The total time of the batches that it was in.
    batch_rows: int = 0  # The size of the largest of those batches.
    padding_tokens: int = 0


@dataclass(kw_only=True)
class BatcherTotals:
    """Counts since the worker started, for the metrics and Triton's statistics."""

    batch_sizes: Histogram = field(default_factory=lambda: Histogram([2**power for power in range(11)]))
    wait_seconds: Histogram = field(default_factory=lambda: Histogram(_WAIT_SECONDS))
    batches_by_size: Counter[int] = field(default_factory=Counter)
    seconds_by_size: dict[int, float] = field(default_factory=dict)
    tokens: int = 0
    padding_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class _FinishedBatch:
    items: list[Item]
    started: float
    seconds: float
    result: list[Tensors] | Exception


class Batcher:
    """The threads share the queue under a lock, and hand finished batches to the event loop, which does the rest."""

    def __init__(self, model: OneShotModel) -> None:
        self.model = model
        self.totals = BatcherTotals()
        self.queue = BatchQueue(model.limits)
        self.num_instances = sum(group.count for group in model.config.instance_group)
        self.waiting: set[BatchedRequest] = set()  # The requests that have no item in a batch yet.
        self.running_batches: set[object] = set()  # An opaque handle for each batch that is running now.
        self._requests: dict[Item, BatchedRequest] = {}
        self._changed = threading.Condition()
        self._stopping = False
        self._loop = asyncio.get_running_loop()
        for _ in range(self.num_instances):
            threading.Thread(target=self._serve, name="batcher", daemon=True).start()

    async def run(self, items: list[Item], timeout: float | None) -> BatchedRequest:
        """Queue a request's items and wait for all their outputs.

        `timeout` limits the wait for the first batch. Cancelling the call removes the items that have not started.
        """
        request = BatchedRequest(items=items, done=self._loop.create_future())
        now = time.monotonic()
        limit = self.model.config.dynamic_batching.default_queue_policy.max_queue_size
        with self._changed:
            if limit and len(self.waiting) >= limit:
                problem = f"the model's queue is full, with {limit} requests (max_queue_size)"
                raise TrunklineError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem, retry_delay=0.1)
            self.waiting.add(request)
            for item in items:
                item.arrived = now
                self._requests[item] = request
                self.queue.add(item)
            self._changed.notify()
        timer = self._loop.call_later(timeout, self._expire, request) if timeout else None
        try:
            await request.done
            return request
        finally:
            if timer is not None:
                timer.cancel()
            with self._changed:
                self._dequeue(request)
                for item in items:
                    del self._requests[item]

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def _dequeue(self, request: BatchedRequest) -> None:
        self.waiting.discard(request)
        self.queue.discard(request.items)

    def _expire(self, request: BatchedRequest) -> None:
        with self._changed:
            if request in self.waiting and not request.done.done():
                self._dequeue(request)
                problem = "the request timed out in the model's queue"
                request.done.set_exception(TrunklineError(grpc.StatusCode.DEADLINE_EXCEEDED, problem))

    def _serve(self) -> None:
        """The loop of one instance's thread."""
        self.model.set_up_thread()
        while batch := self._next_batch():
            finished = self._run_batch(batch)
            try:
                self._loop.call_soon_threadsafe(self._deliver, finished)
            except RuntimeError:  # The loop closed during the batch.
                return

    def _next_batch(self) -> list[Item]:
        """Block until a batch is ready. Returns an empty one when the batcher stops."""
        with self._changed:
            while not self._stopping:
                now = time.monotonic()
                taken = self.queue.take(now)
                if isinstance(taken, list):
                    self.waiting.difference_update(self._requests[item] for item in taken)
                    if self.queue:
                        self._changed.notify()  # Another instance may be idle.
                    return taken
                self._changed.wait(None if taken == math.inf else taken - now)
            return []

    def _run_batch(self, batch: list[Item]) -> list[_FinishedBatch]:
        """Run a batch. If the model raises, retry each half, so that only the item at fault fails."""
        result: list[Tensors] | Exception
        self.running_batches.add(handle := object())
        started = time.monotonic()
        try:
            result = self.model.backend.run([item.payload for item in batch])
        except Exception as error:
            result = error.with_traceback(None)  # The traceback would keep the batch's tensors alive.
        finally:
            self.running_batches.remove(handle)
        if isinstance(result, Exception) and len(batch) > 1:
            return self._run_batch(batch[: len(batch) // 2]) + self._run_batch(batch[len(batch) // 2 :])
        return [_FinishedBatch(items=batch, started=started, seconds=time.monotonic() - started, result=result)]

    def _deliver(self, batches: list[_FinishedBatch]) -> None:
        """Runs on the event loop."""
        for batch in batches:
            rows = sum(item.rows for item in batch.items)
            padded_length = 0 if self.model.limits.is_packed else max(item.length for item in batch.items)
            if not isinstance(batch.result, Exception):
                totals = self.totals
                totals.batch_sizes.add(rows)
                totals.batches_by_size[rows] += 1
                totals.seconds_by_size[rows] = totals.seconds_by_size.get(rows, 0.0) + batch.seconds
                totals.tokens += sum(item.rows * max(padded_length, item.length) for item in batch.items)
                totals.padding_tokens += sum(max(0, padded_length - item.length) for item in batch.items)
            for request in {self._requests[item] for item in batch.items if item in self._requests}:
                request.run_seconds += batch.seconds
                request.batch_rows = max(request.batch_rows, rows)
            self._deliver_outputs(batch, padded_length)

    def _deliver_outputs(self, batch: _FinishedBatch, padded_length: int) -> None:
        """Give each item's output to its request, and wake the requests that are now complete or have failed."""
        for index, item in enumerate(batch.items):
            if (request := self._requests.get(item)) is None or request.done.done():
                continue  # The request was cancelled, or has failed already.
            if request.started is None:
                request.started = batch.started
                self.totals.wait_seconds.add(batch.started - item.arrived)
            if isinstance(batch.result, Exception):
                request.done.set_exception(self._report_failure(batch.result))
                continue
            request.outputs[item] = batch.result[index]
            request.padding_tokens += max(0, padded_length - item.length)
            if len(request.outputs) == len(request.items):
                request.done.set_result(None)

    def _report_failure(self, error: Exception) -> TrunklineError:
        """Log a model's exception, and return the error for the client."""
        kind, last_line = type(error).__name__, str(error).strip().rpartition("\n")[2]
        logger.warning("%s raised %s on one request", self.model.config.name, kind)
        return TrunklineError(grpc.StatusCode.INTERNAL, f"the model failed on this request: {kind}: {last_line}")
