"""One request to a one-shot model, from the router's queue to its reply, including failover between workers."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from trunkline_protos import errors
from trunkline_protos.v1.worker_pb2 import InferResponse
from trunkline_router.oneshot.worker_call import WorkerCall
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView
from trunkline_router.telemetry.request_log import RequestLog
from trunkline_router.workers.connection import CRASH, DRAIN, WorkerConnection
from trunkline_router.workers.infer_stream import OnOutcome
from trunkline_router.workers.oneshot_model import ServedOneShotModel

# Starts a call of a serialized InferRequest. Its result can be awaited for the InferResponse, and cancelled.
Send = Callable[[WorkerConnection, bytes], Any]


class OneShotJob:
    """Sends the request to the worker that the balancer picks, and retries if that worker is lost."""

    def __init__(self, call: WorkerCall, model: ServedOneShotModel, log: RequestLog, send: Send | None = None) -> None:
        self._send = send or (lambda connection, data: connection.infer(data))
        caller, head = log.caller, call.head
        self.ticket = Ticket(
            hashes=[],
            prompt_tokens=head.charge,
            max_tokens=0,
            may_stop_early=False,
            tenant=caller.account.tenant,
            priority=head.priority,
            is_batch=call.is_batch,
            deadline=caller.deadline,
        )
        self._call = call
        head.priority += 2**30 * call.is_batch  # Batch requests also go last in the worker's batcher.
        head.tenant = self.ticket.tenant
        self._model = model
        self._log = log
        self._connection: WorkerConnection | None = None
        self._cancel_attempt: Callable[[], object] | None = None
        self._outcome: InferResponse | errors.TrunklineError | None = None
        self._ended = asyncio.Event()
        self._timeout, self._created = head.timeout_seconds, time.monotonic()

    async def result(self) -> InferResponse:
        """Wait for the worker's reply, or raise the request's error."""
        timer = asyncio.get_running_loop().call_later(self._timeout, self._expire) if self._timeout else None
        try:
            await self._ended.wait()
        finally:
            if timer is not None:
                timer.cancel()
        if not isinstance(self._outcome, InferResponse):
            raise self._outcome or AssertionError
        return self._outcome

    def start(self, view: WorkerView, request_id: int) -> None:
        self._connection = self._model.connections[view]
        self._connection.one_shot_jobs.add(self)
        head = self._call.head
        if self._timeout:  # Time in the router's queue counts against the timeout.
            head.timeout_seconds = max(min(self._timeout, 1e-3), self._created + self._timeout - time.monotonic())
        head.trace_headers.update(self._log.on_dispatched(self._connection.address, 0))
        on_outcome = partial(self._on_outcome, self._connection, view)
        described = self._connection.one_shot_models.get(head.request.model_name)
        if described and described.takes_stream and self._call.is_small:
            self._cancel_attempt = self._connection.infer_stream.send(self._call.serialize(), on_outcome)
        else:
            self._cancel_attempt = asyncio.create_task(self._call_alone(self._connection, on_outcome)).cancel

    def fail(self, error: errors.TrunklineError) -> None:
        self._end(error)

    def close(self) -> None:
        """Cancel the call in flight and release what the request holds. Every exit path calls this."""
        self._leave_worker()
        self._model.balancer.finish(self.ticket)

    def on_lost(self, loss: str | None) -> None:
        """Requeue the request. `loss` is None if the worker turned it away but is still there."""
        self._leave_worker()
        self._log.on_requeued(loss)
        self._model.balancer.requeue(self.ticket, crashed=loss not in (None, DRAIN))

    async def _call_alone(self, connection: WorkerConnection, on_outcome: OnOutcome) -> None:
        call = self._send(connection, self._call.serialize())
        try:
            outcome = await call
        except grpc.aio.AioRpcError as error:
            outcome = error.code(), error.details()
        finally:
            call.cancel()
        self._cancel_attempt = None
        on_outcome(outcome)

    def _on_outcome(
        self, connection: WorkerConnection, view: WorkerView, outcome: InferResponse | tuple[grpc.StatusCode, str]
    ) -> None:
        if isinstance(outcome, tuple):
            code, details = outcome
            if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                self._retry(view, DRAIN if connection.draining else CRASH)
            else:
                self._end(errors.TrunklineError(grpc.StatusCode.INTERNAL, f"the worker failed: {details}"))
        elif outcome.has_no_room:
            self._retry(view, None)
        else:
            # The charge was estimated from bytes, and some text has several times more tokens than that.
            self.ticket.prompt_tokens = max(self.ticket.prompt_tokens, outcome.prompt_tokens)
            self._end(errors.from_proto(outcome.error) if outcome.HasField("error") else outcome)

    def _expire(self) -> None:
        """Time out a request that is still in the router's queue. Once it is sent, the worker enforces the timeout."""
        if self._connection is None:
            problem = f"the request timed out after {self._timeout:g} s in the router's queue"
            self._end(errors.TrunklineError(grpc.StatusCode.DEADLINE_EXCEEDED, problem))

    def _retry(self, view: WorkerView, loss: str | None) -> None:
        view.is_rejecting = True  # The worker's next heartbeat clears this.
        self.on_lost(loss)
        self._model.balancer.dispatch()

    def _end(self, outcome: InferResponse | errors.TrunklineError) -> None:
        self._outcome = self._outcome or outcome
        self._ended.set()
        self.close()

    def _leave_worker(self) -> None:
        if self._cancel_attempt is not None:
            self._cancel_attempt()
        if self._connection is not None:
            self._connection.one_shot_jobs.remove(self)
        self._cancel_attempt = self._connection = None
