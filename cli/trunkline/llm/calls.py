"""Runs many gRPC calls against an `LLM`'s server. It uses no event loop, so it also works inside a notebook's."""

import heapq
import queue
import threading
import time
from collections.abc import Generator, Sequence
from typing import Any

import grpc

from trunkline.processes.temporary_server import TemporaryServer
from trunkline_protos import errors
from trunkline_protos.errors import TrunklineError

MAX_CALLS = 2048  # In flight. It fills the batches of eight workers, and lets them group prompts by prefix.
MAX_BYTES = 64 << 20  # Of the requests in flight.
PATIENCE_SECONDS = 600.0  # Refused calls are retried until nothing has succeeded for this long.


def run_calls(server: TemporaryServer, method: Any, requests: Sequence[Any]) -> Generator[tuple[int, Any], None, None]:
    """Yields each request's index, with its response or its TrunklineError, as they finish.

    A call that the server has no room or no worker for is sent again later. Closing the iterator cancels the rest.
    """
    caller = _Caller(server, method, requests)
    try:
        caller.start()
        for _ in requests:
            if isinstance(result := caller.results.get(), Exception):
                raise result
            yield result
    finally:
        caller.stop()


class _Caller(threading.Thread):
    """Makes the calls off the main thread. A KeyboardInterrupt inside gRPC would make its channel hang for good."""

    def __init__(self, server: TemporaryServer, method: Any, requests: Sequence[Any]) -> None:
        super().__init__(daemon=True)
        self.results: queue.SimpleQueue[tuple[int, Any] | Exception] = queue.SimpleQueue()
        self._server, self._method, self._requests = server, method, requests
        self._finished: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # None only wakes this thread.
        self._running: dict[int, Any] = {}
        self._retries: list[tuple[float, int]] = []  # A heap of times and indices.
        self._sizes: dict[int, int] = {}  # Of the requests that are running or await a retry.
        self._num_sent = self._num_bytes = 0
        self._progressed_at = time.monotonic()
        self._is_stopping = False

    def run(self) -> None:
        try:
            while not self._is_stopping and (self._sizes or self._num_sent < len(self._requests)):
                self._step()
        except Exception as error:
            self.results.put(error)
        finally:
            for call in self._running.values():
                call.cancel()

    def stop(self) -> None:
        self._is_stopping = True
        self._finished.put(None)
        if self.is_alive():
            self.join()

    def _step(self) -> None:
        has_room = len(self._running) < MAX_CALLS and self._num_bytes < MAX_BYTES and not self._retries
        wait = self._retries[0][0] - time.monotonic() if self._retries else None
        if wait is not None and wait <= 0:
            self._send(heapq.heappop(self._retries)[1])
        elif has_room and (index := self._num_sent) < len(self._requests):
            self._sizes[index] = self._requests[index].ByteSize()
            self._num_sent, self._num_bytes = index + 1, self._num_bytes + self._sizes[index]
            self._send(index)
        else:
            try:
                finished = self._finished.get(timeout=wait)
            except queue.Empty:
                return
            if finished is not None:
                self._finish(finished)

    def _send(self, index: int) -> None:
        finished = self._finished
        self._running[index] = self._method.future(self._requests[index], metadata=self._server.credentials.metadata)
        self._running[index].add_done_callback(lambda _: finished.put(index))

    def _finish(self, index: int) -> None:
        call, server = self._running.pop(index), self._server
        if call.code() is grpc.StatusCode.OK:
            self._progressed_at, result = time.monotonic(), call.result()
        elif not server.is_running:
            result = TrunklineError(grpc.StatusCode.UNAVAILABLE, f"the server has stopped: {server.last_log_line}")
        else:
            result = errors.from_call(call)
            is_patient = self._running or time.monotonic() - self._progressed_at < PATIENCE_SECONDS
            if result.retry_delay is not None and is_patient:
                heapq.heappush(self._retries, (time.monotonic() + min(result.retry_delay, 1.0), index))
                return
        self._num_bytes -= self._sizes.pop(index)
        self.results.put((index, result))
