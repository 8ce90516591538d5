"""Runs many gRPC calls against an `LLM`'s server. It uses no event loop, so it also works inside a notebook's."""

import heapq
import queue
import time
from collections.abc import Callable, Generator, Sequence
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
    finished: queue.SimpleQueue[int] = queue.SimpleQueue()
    running: dict[int, Any] = {}
    retries: list[tuple[float, int]] = []  # A heap of times and indices.
    num_sent = num_bytes = 0
    progressed_at = time.monotonic()

    def send(index: int) -> None:
        running[index] = method.future(requests[index], metadata=server.credentials.metadata)
        running[index].add_done_callback(_notifier(finished, index))

    try:
        while running or retries or num_sent < len(requests):
            while retries and retries[0][0] <= time.monotonic():
                send(heapq.heappop(retries)[1])
            while num_sent < len(requests) and len(running) < MAX_CALLS and num_bytes < MAX_BYTES and not retries:
                send(num_sent)
                num_bytes += requests[num_sent].ByteSize()
                num_sent += 1
            try:
                index = finished.get(timeout=max(0, retries[0][0] - time.monotonic()) if retries else None)
            except queue.Empty:
                continue
            call = running.pop(index)
            if call.code() is grpc.StatusCode.OK:
                progressed_at, result = time.monotonic(), call.result()
            elif not server.is_running:
                result = TrunklineError(grpc.StatusCode.UNAVAILABLE, f"the server has stopped: {server.last_log_line}")
            else:
                result = errors.from_call(call)
                is_patient = running or time.monotonic() - progressed_at < PATIENCE_SECONDS
                if result.retry_delay is not None and is_patient:
                    heapq.heappush(retries, (time.monotonic() + min(result.retry_delay, 1.0), index))
                    continue
            num_bytes -= requests[index].ByteSize()
            yield index, result
    finally:
        for call in running.values():
            call.cancel()


def _notifier(finished: "queue.SimpleQueue[int]", index: int) -> Callable[[object], None]:
    return lambda _: finished.put(index)
