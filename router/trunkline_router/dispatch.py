"""The one way in for every front: check, tokenise, admit, run."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import grpc

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.v1.inference_pb2 import GenerateRequest, TokenizeRequest
from trunkline_protos.wire import TENANT_KEY
from trunkline_router.admission import refusal
from trunkline_router.catalog import ServedModel
from trunkline_router.config import ANY_TENANT, RouterConfig
from trunkline_router.grammar.checker import GrammarChecker
from trunkline_router.job import Caller, Job
from trunkline_router.metrics import RouterMetrics
from trunkline_router.pool import Pool
from trunkline_router.prompt import tokenize
from trunkline_router.rate_limit import RateLimiter
from trunkline_router.request import validate

MAX_TENANT_CHARS = 128
MAX_TOKENISING_BYTES = 64 << 20
_LONG_TEXT_BYTES = 32 << 10


def identify(tenants: list[str], seconds_left: float | None) -> Caller:
    """From a call's values for TENANT_KEY, and its deadline."""
    if len(tenants) > 1 or any(len(tenant) > MAX_TENANT_CHARS or tenant == ANY_TENANT for tenant in tenants):
        raise invalid(TENANT_KEY, f"give one name of up to {MAX_TENANT_CHARS} characters, other than {ANY_TENANT}")
    return Caller(tenants[0] if tenants else "", math.inf if seconds_left is None else time.monotonic() + seconds_left)


class Dispatcher:
    def __init__(self, config: RouterConfig, metrics: RouterMetrics, on_change: Callable[[], None]) -> None:
        self.pool = Pool(config, on_change)
        self.jobs: set[Job] = set()
        self.draining = asyncio.Event()
        self.grammars = GrammarChecker()
        self._config = config
        self._metrics = metrics
        self._limiter = RateLimiter(config.tenant_tokens_per_minute, time.monotonic)
        self._tokenising_bytes = 0
        self._threads = {is_long: ThreadPoolExecutor(2) for is_long in (False, True)}

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerateRequest, caller: Caller, streaming: bool) -> AsyncIterator[Job]:
        """Run a request for as long as the block lasts. Leaving it in any way cancels what is left."""
        arrived, name, code = time.monotonic(), "", grpc.StatusCode.INTERNAL
        try:
            model = self.pool.find(request.model)
            name = model.name
            job = await self._prepare(request, model, caller, streaming, arrived)
            with self._admitted(job):
                yield job
            code = grpc.StatusCode.OK
            self._metrics.observe(name, job.first_token_seconds, time.monotonic() - arrived)
        except TrunklineError as error:
            code = error.code
            raise
        except (asyncio.CancelledError, GeneratorExit):
            # A client's clock runs a little ahead of the deadline that it sent.
            is_late = time.monotonic() > caller.deadline - 0.05
            code = grpc.StatusCode.DEADLINE_EXCEEDED if is_late else grpc.StatusCode.CANCELLED
            raise
        finally:
            self._metrics.count(name, code)

    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        model = self.pool.find(request.model)
        with self._tokenising(request.ByteSize()) as threads:
            return await asyncio.get_running_loop().run_in_executor(threads, tokenize, request, model)

    def fail_all(self, error: TrunklineError) -> None:
        for job in self.jobs:
            job.fail(error)

    async def _prepare(
        self, request: GenerateRequest, model: ServedModel, caller: Caller, streaming: bool, arrived: float
    ) -> Job:
        if request.priority and self._config.scheduling_policy == "fcfs":
            raise invalid("priority", "this router runs with --scheduling-policy fcfs")
        self._limiter.check(caller.tenant)
        with self._tokenising(request.ByteSize()) as threads:
            return Job(await validate(request, model, threads, self.grammars), caller, streaming, arrived, self._config)

    @contextlib.contextmanager
    def _tokenising(self, size: int) -> Iterator[Executor]:
        """Bounds the text that waits to be counted in tokens. Short texts never wait behind long ones."""
        if self._tokenising_bytes + size > MAX_TOKENISING_BYTES:
            raise refusal(f"{MAX_TOKENISING_BYTES >> 20} MiB of text is waiting to be tokenised", 1.0)
        self._tokenising_bytes += size
        try:
            yield self._threads[size > _LONG_TEXT_BYTES]
        finally:
            self._tokenising_bytes -= size

    @contextlib.contextmanager
    def _admitted(self, job: Job) -> Iterator[None]:
        ticket, model = job.ticket, job.request.model
        self._limiter.check(ticket.tenant)  # Again: others may have been charged while this one was tokenised.
        model.balancer.submit(ticket)
        charge = ticket.charge
        self._limiter.charge(ticket.tenant, charge)
        self.jobs.add(job)
        try:
            yield
        finally:
            self.jobs.remove(job)
            job.close()
            model.balancer.dispatch()
            used = ticket.prompt_tokens + ticket.generated_tokens if ticket.request_id else 0
            self._limiter.charge(ticket.tenant, used - charge)
            self._metrics.count_moves(model.name, job.moves)
