"""Admits requests, queues them, and binds each to a worker only when one has room."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import GenerateRequest
from trunkline_router import policy
from trunkline_router.config import RouterConfig
from trunkline_router.job import Job
from trunkline_router.metrics import RouterMetrics
from trunkline_router.pool import Pool
from trunkline_router.request import check_sampling, validate

_RETRY_SECONDS = 1.0


@dataclass
class _Queue:
    jobs: dict[Job, None] = field(default_factory=dict)
    num_unbound: int = 0  # Choices admitted and not yet on a worker: queued, or still being tokenised.


class Dispatcher:
    def __init__(self, config: RouterConfig, metrics: RouterMetrics, on_change: Callable[[], None]) -> None:
        self.pool = Pool(config, self._on_pool_change)
        self.queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self._config = config
        self._metrics = metrics
        self._on_change = on_change

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerateRequest, streaming: bool) -> AsyncIterator[Job]:
        """Run a request for as long as the block lasts. Leaving it in any way cancels what is left."""
        arrived, name, code = time.monotonic(), "", grpc.StatusCode.INTERNAL
        try:
            name = self.pool.find(request.model).name
            job = await self._enqueue(request, name, streaming, arrived)
            try:
                self._bind(name)
                yield job
            finally:
                self._dequeue(name, job)
                job.close()
            code = grpc.StatusCode.OK
            self._metrics.observe(name, job.first_token_seconds, time.monotonic() - arrived)
        except TrunklineError as error:
            code = error.code
            raise
        except (asyncio.CancelledError, GeneratorExit):
            code = grpc.StatusCode.CANCELLED
            raise
        finally:
            self._metrics.count(name, code)

    async def _enqueue(self, request: GenerateRequest, name: str, streaming: bool, arrived: float) -> Job:
        model, queue = self.pool.models[name], self.queues[name]
        params = check_sampling(request, model)
        count = params.n
        self._admit(name, count)
        queue.num_unbound += count
        try:
            job = Job(
                await validate(request, params, model), streaming, arrived, self._config, lambda: self._bind(name)
            )
        except BaseException:
            queue.num_unbound -= count
            raise
        queue.jobs[job] = None
        return job

    def _admit(self, name: str, count: int) -> None:
        views, unbound = [link.view for link in self.pool.links[name]], self.queues[name].num_unbound
        if unbound == 0 and any(view.has_room(count) for view in views):
            return
        if unbound + count > sum(view.free_slots for view in views) + self._config.max_queued_requests:
            message = f"the queue for {name} is full (--max-queued-requests {self._config.max_queued_requests})"
            raise TrunklineError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_delay=_RETRY_SECONDS)

    def _dequeue(self, name: str, job: Job) -> None:
        queue = self.queues[name]
        if job in queue.jobs:
            del queue.jobs[job]
            queue.num_unbound -= job.request.n
            self._bind(name)

    def _bind(self, name: str) -> None:
        queue = self.queues[name]
        while queue.jobs:
            job = next(iter(queue.jobs))
            request = job.request
            links = {link.view: link for link in self.pool.links[name] if link.view.has_room(request.n)}
            if self.pool.links[name] and not links:
                return
            del queue.jobs[job]
            queue.num_unbound -= request.n
            if links:
                view, num_uncached = policy.choose(
                    list(links), job.hashes, len(request.prompt), request.model.page_size
                )
                job.start(links[view], num_uncached)
            else:
                job.on_lost(
                    TrunklineError(grpc.StatusCode.UNAVAILABLE, "no worker is left", retry_delay=_RETRY_SECONDS)
                )

    def _on_pool_change(self) -> None:
        for name in list(self.queues):
            self._bind(name)
        self._on_change()
