"""The one way in for every front: check, tokenise, admit, run."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import grpc
from opentelemetry.trace import Tracer

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.v1.inference_pb2 import GenerateRequest, TokenizeRequest
from trunkline_router.access import Caller, Gate
from trunkline_router.admission import RefusalError
from trunkline_router.config import RouterConfig
from trunkline_router.grammar.checker import GrammarChecker
from trunkline_router.job import Job
from trunkline_router.pool import Pool
from trunkline_router.prompt import tokenize
from trunkline_router.rate_limit import RateLimiter
from trunkline_router.record import ModelTotals, Record
from trunkline_router.request import validate

MAX_TOKENISING_BYTES = 64 << 20
_LONG_TEXT_BYTES = 32 << 10


class Dispatcher:
    def __init__(self, config: RouterConfig, tracer: Tracer | None, on_change: Callable[[], None]) -> None:
        self.pool = Pool(config, on_change)
        self.totals = defaultdict[str, ModelTotals](ModelTotals)
        self.jobs: set[Job] = set()
        self.draining = asyncio.Event()
        self.grammars = GrammarChecker()
        self._config = config
        self._tracer = tracer
        self._gate = Gate(config.accounts)
        self._limiter = RateLimiter(config.tenant_tokens_per_minute, time.monotonic)
        self._tokenising_bytes = 0
        self._threads = {is_long: ThreadPoolExecutor(2) for is_long in (False, True)}

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerateRequest, caller: Caller, streaming: bool) -> AsyncIterator[Job]:
        """Run a request for as long as the block lasts. Leaving it in any way cancels what is left."""
        name = self.pool.known_name(request.model)
        record = Record(caller, name, self.totals[name], self._tracer)
        job, code, failure = None, grpc.StatusCode.INTERNAL, None
        try:
            job = await self._prepare(request, record, streaming)
            with self._admitted(job):
                record.queued()
                yield job
            code = grpc.StatusCode.OK
        except TrunklineError as error:
            code, failure = error.code, error
            raise
        except (asyncio.CancelledError, GeneratorExit):
            # A client's clock runs a little ahead of the deadline that it sent.
            is_late = time.monotonic() > caller.deadline - 0.05
            code = grpc.StatusCode.DEADLINE_EXCEEDED if is_late else grpc.StatusCode.CANCELLED
            raise
        finally:
            record.end(code, failure, job.answer.num_cached if job else 0)
            del failure  # Or its traceback, which holds this frame, would be a cycle.

    def identify(self, values_of: Callable[[str], list[str]], seconds_left: float | None) -> Caller:
        try:
            return self._gate.identify(values_of, seconds_left)
        except TrunklineError as error:
            self.totals[""].codes[error.code.name] += 1
            raise

    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        model = self.pool.find(request.model)
        with self.threads_for(request.ByteSize()) as threads:
            return await asyncio.get_running_loop().run_in_executor(threads, tokenize, request, model)

    def fail_all(self, error: TrunklineError) -> None:
        for job in self.jobs:
            job.fail(error)

    async def _prepare(self, request: GenerateRequest, record: Record, streaming: bool) -> Job:
        model, account = self.pool.find(request.model), record.caller.account
        if request.priority and self._config.scheduling_policy == "fcfs":
            raise invalid("priority", "this router runs with --scheduling-policy fcfs")
        if not record.caller.follows_tokens:
            self._limiter.check(account.tenant)
        with self.threads_for(request.ByteSize()) as threads:
            valid = await validate(request, model, threads, self.grammars, account.cache)
        record.checked(valid, is_chat=bool(request.messages))
        return Job(valid, record, streaming, self._config)

    @contextlib.contextmanager
    def threads_for(self, size: int) -> Iterator[Executor]:
        """Bounds the text that waits to be counted in tokens. Short texts never wait behind long ones."""
        if self._tokenising_bytes + size > MAX_TOKENISING_BYTES:
            raise RefusalError(
                "tokenizer_backlog", f"{MAX_TOKENISING_BYTES >> 20} MiB of text is waiting to be tokenised", 1.0
            )
        self._tokenising_bytes += size
        try:
            yield self._threads[size > _LONG_TEXT_BYTES]
        finally:
            self._tokenising_bytes -= size

    @contextlib.contextmanager
    def _admitted(self, job: Job) -> Iterator[None]:
        ticket, model = job.ticket, job.request.model
        if not ticket.follows_tokens:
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
