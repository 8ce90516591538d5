"""The threads that decode, tokenize and encode for one model, shared fairly between tenants."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from trunkline_worker.oneshot.queue import Item

_T = TypeVar("_T")
_TURN_SECONDS = 0.02  # A request gives up its thread after the first item that ends later than this.


class Preprocessor:
    """Requests use the threads in short turns, and no tenant can hold all of them. Only the event loop calls it."""

    def __init__(self, threads_per_tenant: int) -> None:
        self.busy_seconds = 0.0
        self._threads_per_tenant = threads_per_tenant
        self._threads = ThreadPoolExecutor(threads_per_tenant + 1, "prepare")
        self._shares = WeakValueDictionary[str, asyncio.Semaphore]()

    async def run(self, tenant: str, work: Callable[[], _T]) -> _T:
        """Run `work` on a thread. If the call is cancelled before the work starts, it never does."""
        loop = asyncio.get_running_loop()
        share = self._shares.setdefault(tenant, asyncio.Semaphore(self._threads_per_tenant))
        await share.acquire()
        seconds = 0.0

        def timed() -> _T:
            nonlocal seconds
            started = time.monotonic()
            try:
                return work()
            finally:
                seconds = time.monotonic() - started

        def release() -> None:
            self.busy_seconds += seconds
            share.release()

        # The share is held until the thread is free, even if the request is cancelled sooner.
        future = self._threads.submit(timed)
        future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(release))
        return await asyncio.wrap_future(future)

    def collect_now(self, prepare: Callable[[], Iterable[Item]]) -> list[Item]:
        """As `collect`, on the event loop, for work that is known to be short."""
        started = time.monotonic()
        try:
            return list(prepare())
        finally:
            self.busy_seconds += time.monotonic() - started

    async def collect(self, tenant: str, prepare: Callable[[], Iterable[Item]]) -> list[Item]:
        """Return all the items that `prepare` yields. Cancelling the call stops the work after the current turn."""
        items: list[Item] = []
        pending: Iterator[Item] | None = None

        def take_turn() -> bool:
            nonlocal pending
            ends = time.monotonic() + _TURN_SECONDS
            pending = pending or iter(prepare())
            for item in pending:
                items.append(item)
                if time.monotonic() >= ends:
                    return True
            return False

        while await self.run(tenant, take_turn):
            pass
        return items
