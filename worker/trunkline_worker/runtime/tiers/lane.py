"""A thread that runs jobs in order. Unlike a thread pool's, it cannot keep the process alive on a disk that hangs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue

Outcome = tuple[int, float]  # The entries that a job copied, and its seconds.


class Lane:
    def __init__(self, name: str, chore: Callable[[], None] | None = None, period: float = 0) -> None:
        """`chore` runs between jobs, every `period` seconds."""
        self._jobs: SimpleQueue[tuple[Callable[[], int], Future[Outcome]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(chore, period), name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], int]) -> Future[Outcome]:
        future = Future[Outcome]()
        self._jobs.put((job, future))
        return future

    def close(self, seconds: float | None) -> None:
        """End the thread after its jobs, and wait up to `seconds` for that."""
        self._jobs.put(None)
        self._thread.join(seconds)

    def _run(self, chore: Callable[[], None] | None, period: float) -> None:
        due = time.monotonic() + period
        while True:
            if chore is not None and time.monotonic() >= due:
                chore()
                due = time.monotonic() + period
            try:
                item = self._jobs.get(timeout=None if chore is None else max(0, due - time.monotonic()))
            except Empty:
                continue
            if item is None:
                return
            (job, future), began = item, time.perf_counter()
            try:
                future.set_result((job(), time.perf_counter() - began))
            except Exception as error:
                future.set_exception(error)
