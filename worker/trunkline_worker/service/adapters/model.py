"""One language model's adapters, as the event loop sees them. It holds no weights of the model's own."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.v1 import adapters_pb2, worker_pb2
from trunkline_worker.core.engine import StepReport
from trunkline_worker.core.step import PackedAdapter
from trunkline_worker.core.totals import Totals
from trunkline_worker.models.lora.files import AdapterError
from trunkline_worker.service.adapters.finder import AdapterFinder, ChangingFilesError, Content, MissingAdapterError
from trunkline_worker.service.adapters.host_cache import HostCache, Lease
from trunkline_worker.startup.loaded import AdapterSources

logger = logging.getLogger(__name__)

MAX_REPORTED_ADAPTERS = 256
_FIRST_BYTE_SECONDS = 2e-9  # Until a load has been timed.
_LIST_SECONDS = 1.0
_HASH_ATTEMPTS = 3


class Threads(NamedTuple):
    """They are apart, so that a request for a loaded adapter never waits while another one is read."""

    lookups: Executor
    hashing: Executor
    loading: Executor
    listing: Executor


class ModelAdapters:
    def __init__(self, sources: AdapterSources, threads: Threads, on_change: Callable[[], None]) -> None:
        self.read: Callable[[Path], PackedAdapter] | None = None  # None while the model is not loaded.
        self._finder = AdapterFinder(sources)
        self._threads = threads
        self._on_change = on_change
        group_limit = (sources.num_slots + sources.num_host_adapters) // 2  # Any group can still fill every slot.
        self._cache = HostCache(sources.num_host_adapters, group_limit, on_change)
        self._hashing: dict[object, asyncio.Future[Content]] = {}  # By the files' stamps.
        self._listing: asyncio.Future[adapters_pb2.ListAdaptersResponse] | None = None
        self._running: frozenset[str] = frozenset()
        self._totals = Totals()
        self._num_loads = self._num_failures = self._loaded_bytes = 0
        self._load_seconds = 0.0

    async def find(self, request: adapters_pb2.FindAdapterRequest) -> adapters_pb2.FindAdapterResponse:
        name, path = request.name, request.path
        try:
            content, num_bytes = await self._identify(name, path)
            if self._finder.names_other_model("" if path else name, content.base_model):
                raise MissingAdapterError("it is for another base model")
            if problem := self._finder.known_failure(content.digest):
                raise AdapterError(problem)
        except AdapterError as error:
            raise _request_error(name, error, if_missing=grpc.StatusCode.NOT_FOUND) from None
        digest = bytes.fromhex(content.digest)
        if request.load and self.read is not None:
            # This bypasses the cache, where it might have to wait for other adapters' requests to end.
            await self._load(worker_pb2.Adapter(name=name, path=path, digest=digest))
        return adapters_pb2.FindAdapterResponse(
            digest=digest,
            file_bytes=num_bytes,
            names_model=self._finder.names_model("" if path else name, content.base_model),
            is_module=not path and name in self._finder.sources.modules,
        )

    async def list_adapters(self) -> adapters_pb2.ListAdaptersResponse:
        """Callers share one scan of the folder, and its result is kept for a moment."""

        def scan() -> adapters_pb2.ListAdaptersResponse:
            response = adapters_pb2.ListAdaptersResponse()
            for name, names_model in self._finder.list_adapters():
                response.adapters.add(name=name, names_model=names_model)
            return response

        if self._listing is None:
            loop = asyncio.get_running_loop()
            self._listing = loop.run_in_executor(self._threads.listing, scan)
            self._listing.add_done_callback(lambda _: loop.call_later(_LIST_SECONDS, setattr, self, "_listing", None))
        return await asyncio.shield(self._listing)

    def lease(self, submit: worker_pb2.Submit) -> Lease:
        given = submit.adapter
        adapter = worker_pb2.Adapter(name=given.name, path=given.path, digest=given.digest)  # It outlives the request.
        tenant = None if submit.background else submit.tenant
        return self._cache.lease(adapter.name, adapter.digest.hex(), partial(self._load, adapter), tenant)

    def observe(self, report: StepReport) -> None:
        self._totals = report.totals
        if report.running_adapters != self._running:
            self._running = report.running_adapters
            self._on_change()

    def unload_all(self) -> None:
        """Free the host memory, because the model is no longer loaded."""
        self.read, self._running = None, frozenset()
        self._cache.evict_idle()

    def describe(self) -> adapters_pb2.HeldAdapters:
        in_use = list(self._cache.in_use.items())[:MAX_REPORTED_ADAPTERS]
        return adapters_pb2.HeldAdapters(
            num_slots=self._finder.sources.num_slots,
            loaded=[bytes.fromhex(each.digest) for each in self._cache.loaded],
            in_use=[bytes.fromhex(digest) for digest, _ in in_use],
            byte_seconds=self._load_seconds / self._loaded_bytes if self._loaded_bytes else _FIRST_BYTE_SECONDS,
            running_names=[name for digest, name in in_use if digest in self._running],
            waiting_names=[name for digest, name in in_use if digest not in self._running],
        )

    def metrics(self) -> Iterator[MetricRow]:
        loaded, totals = self._cache.loaded, self._totals
        num_waiting = len(self._cache.in_use.keys() - self._running)
        yield "lora_slots", "Maximum number of adapters in a batch.", self._finder.sources.num_slots
        yield "lora_slots_used", "Adapters in the running batch.", len(self._running)
        yield "lora_waiting_adapters", "Adapters that have requests, but none in the running batch.", num_waiting
        yield "lora_host_adapters", "Adapters in host memory.", len(loaded)
        yield "lora_host_bytes", "Size of the adapters in host memory.", sum(each.num_bytes for each in loaded)
        yield "lora_loads_total", "Adapters read from disk.", self._num_loads
        yield "lora_load_seconds_total", "Time spent reading adapters from disk.", self._load_seconds
        yield "lora_load_failures_total", "Adapters that could not be read from disk.", self._num_failures
        yield "lora_slot_loads_total", "Adapters copied from host memory into a slot.", totals.adapter_loads
        yield "lora_slot_evictions_total", "Adapters that lost their slot to another.", totals.adapter_evictions

    async def _identify(self, name: str, path: str, attempts: int = _HASH_ATTEMPTS) -> tuple[Content, int]:
        """Concurrent requests for the same files share one pass over them."""
        loop = asyncio.get_running_loop()
        files = await loop.run_in_executor(self._threads.lookups, self._finder.locate, name, path)
        if (content := self._finder.recall(files)) is not None:
            return content, files.num_bytes
        if (hashing := self._hashing.get(files.stamps)) is None:
            hashing = loop.run_in_executor(self._threads.hashing, self._finder.identify, name, path)
            hashing.add_done_callback(lambda _: self._hashing.pop(files.stamps).exception())  # Nobody may be waiting.
            self._hashing[files.stamps] = hashing
        try:
            return await asyncio.shield(hashing), files.num_bytes
        except ChangingFilesError:
            if attempts == 1:
                raise
            return await self._identify(name, path, attempts - 1)

    async def _load(self, given: worker_pb2.Adapter) -> PackedAdapter:
        def load(read: Callable[[Path], PackedAdapter]) -> tuple[PackedAdapter, float]:
            began = time.perf_counter()
            return self._finder.read(given.name, given.path, given.digest.hex(), read), time.perf_counter() - began

        if self.read is None:
            raise TrunklineError(grpc.StatusCode.UNAVAILABLE, "the model is not loaded", retry_delay=1.0)
        try:
            adapter, seconds = await asyncio.get_running_loop().run_in_executor(self._threads.loading, load, self.read)
        except AdapterError as error:
            self._num_failures += 1
            logger.warning("The adapter %a cannot be loaded: %a", given.name, str(error))
            raise _request_error(given.name, error, if_missing=grpc.StatusCode.FAILED_PRECONDITION) from None
        except Exception as error:  # Such as a lack of memory. The other requests must go on.
            self._num_failures += 1
            logger.exception("The adapter %a cannot be loaded", given.name)
            problem = f"model: the adapter {given.name!r} cannot be loaded: {type(error).__name__}"
            raise TrunklineError(grpc.StatusCode.INTERNAL, problem, "model") from None
        self._num_loads += 1
        self._load_seconds += seconds
        self._loaded_bytes += adapter.num_bytes
        return adapter


def _request_error(name: str, error: AdapterError, if_missing: grpc.StatusCode) -> TrunklineError:
    code = if_missing if isinstance(error, MissingAdapterError) else grpc.StatusCode.INVALID_ARGUMENT
    return TrunklineError(code, f"model: the adapter {name!r} cannot be used: {error}", "model")
