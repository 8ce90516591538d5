"""The path that every request takes, whichever front it came from: validate, tokenize, admit, run."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

import grpc
from opentelemetry.trace import Tracer

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest
from trunkline_protos.transport.limits import SMALL_BYTES
from trunkline_protos.v1.inference_pb2 import POOL_BATCH, GenerateRequest, TokenizeRequest
from trunkline_protos.v1.worker_pb2 import InferResponse
from trunkline_router.caller import Caller
from trunkline_router.config import RouterConfig
from trunkline_router.generate.images import ImageMemory, ImageReader
from trunkline_router.generate.job import GenerateJob
from trunkline_router.generate.prompt import tokenize
from trunkline_router.generate.reply_memory import MAX_ALL_REPLIES_BYTES, ReplyMemory
from trunkline_router.generate.threads import TokenizerThreads
from trunkline_router.generate.validation import cache_namespace, validate
from trunkline_router.grammar.checker import GrammarChecker
from trunkline_router.oneshot.job import OneShotJob, Send
from trunkline_router.oneshot.text_options import add_text_options, needed_features, take_text_options
from trunkline_router.oneshot.validation import check_request
from trunkline_router.scheduling.admission import RefusalError
from trunkline_router.scheduling.rate_limit import RateLimiter
from trunkline_router.scheduling.shares import SharedBytes
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.telemetry.request_log import UNREAD, ModelTotals, RequestLog, TimedResponse
from trunkline_router.telemetry.vllm_metrics import VllmMetrics
from trunkline_router.workers.adapters.directory import AdapterDirectory
from trunkline_router.workers.models import GENERATE, ServedModel
from trunkline_router.workers.registry import WorkerRegistry

# The queues limit tokens, which say little about the size of a tensor, or of fields that never reach the prompt.
MAX_GENERATE_BYTES = 512 << 20
MAX_ONE_SHOT_BYTES = 1 << 30


class Dispatcher:
    """Runs requests for the fronts, and applies the limits that span all models."""

    def __init__(self, config: RouterConfig, tracer: Tracer | None, on_change: Callable[[], None]) -> None:
        self.registry = WorkerRegistry(config, on_change)
        self.adapters = AdapterDirectory(self.registry, self.registry.adapter_links)
        self.totals = defaultdict[str, ModelTotals](ModelTotals)
        self.vllm_metrics = VllmMetrics(self.registry, self._count_open_choices) if config.vllm_metrics else None
        self.jobs: set[GenerateJob | OneShotJob] = set()
        self.draining = asyncio.Event()
        self.grammars = GrammarChecker()
        self.threads = TokenizerThreads()
        self.images = ImageReader(config, self.threads)
        self.reply_bytes = SharedBytes(MAX_ALL_REPLIES_BYTES)
        self.generate_bytes = SharedBytes(MAX_GENERATE_BYTES)
        self.one_shot_bytes = SharedBytes(MAX_ONE_SHOT_BYTES)
        self.config = config
        self._tracer = tracer
        self._limiter = RateLimiter(config.tenant_tokens_per_minute, time.monotonic)
        self._on_charge: Callable[[str, float], None] | None = None

    @contextlib.asynccontextmanager
    async def generate(
        self,
        request: GenerateRequest,
        caller: Caller,
        streaming: bool,
        memory: ReplyMemory | None = None,
    ) -> AsyncIterator[GenerateJob]:
        """Admit a generation request and yield its job. Leaving the block in any way cancels what is unfinished.

        A front passes its own `reply_memory` if the reply covers several requests, or is sent after the block.
        """
        size = request.ByteSize()
        is_counted = size > SMALL_BYTES or caller.earlier_charge  # One call may have thousands of small prompts.
        with (
            self._logged(request.model, GENERATE, "chat" if request.messages else "text_completion", caller) as log,
            _held(self.generate_bytes, caller, size, "generation") if is_counted else contextlib.nullcontext(),
            contextlib.nullcontext(memory) if memory else self.reply_memory(caller) as memory,
            self.images.memory(caller.account.tenant) as image_memory,
        ):
            job = await self._prepare(request, log, streaming, memory, image_memory)
            try:
                with self._admitted(job, job.request.model, log):
                    yield job
            finally:
                log.cached_tokens = job.output_builder.num_cached

    def share_rate_limits(self, limiter: RateLimiter, on_charge: Callable[[str, float], None]) -> None:
        """Use a limiter that also gets other processes' charges, and report this one's to `on_charge`."""
        if self.config.tenant_tokens_per_minute:
            self._limiter, self._on_charge = limiter, on_charge

    def reply_memory(self, caller: Caller) -> contextlib.AbstractContextManager[ReplyMemory]:
        """Return the account of one reply's memory, which is released at the end of a `with` block."""
        return contextlib.closing(ReplyMemory(self.reply_bytes, caller.account.tenant))

    async def infer(
        self,
        request: ModelInferRequest,
        caller: Caller,
        task: str | None = None,
        timed_response: TimedResponse | None = None,
        send: Send | None = None,
    ) -> InferResponse:
        """Run a one-shot request. If `timed_response` is given, its timings and routing fields are filled in."""
        operation = "embeddings" if task == "embed" else task or "infer"
        with self._logged(request.model_name, task, operation, caller) as log:
            model, size = self.registry.find_one_shot(request.model_name, task), request.ByteSize()
            self._limiter.check(caller.account.tenant)
            tenant, max_bytes = caller.account.tenant, self.config.max_message_bytes
            options = take_text_options(request.parameters, model, caller.account, self.config.auto_truncate)
            call = await self.threads.run_if_long(tenant, size, check_request, request, model, max_bytes)
            del request  # The call has its own copy of the tensors.
            add_text_options(call, options, model)
            if call.head.priority and self.config.scheduling_policy == "fcfs":
                raise invalid("parameters.priority", "not supported with --scheduling-policy fcfs")
            job = OneShotJob(call, model, log, send)
            job.ticket.added_parameters = needed_features(options, model)
            with _held(self.one_shot_bytes, caller, size, "one-shot"), self._admitted(job, model, log):
                reply = await job.result()
            if (size := reply.response.ByteSize()) > self.config.max_message_bytes:
                problem = f"the reply has {size} bytes, which is more than --max-message-mib allows"
                raise TrunklineError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
            log.on_one_shot_result(reply.prompt_tokens)
            if timed_response is not None:
                log.add_timings_and_routing(timed_response)
            return reply

    @property
    def longest_context(self) -> int:
        """With no model to serve it, no prompt is too long: the request then fails for the lack of a model."""
        return max((model.max_model_len for model in self.registry.revisions), default=0) or 2**32

    @property
    def is_ready(self) -> bool:
        return self.registry.is_ready and not self.draining.is_set()

    def _count_open_choices(self) -> dict[Ticket, int]:
        return {job.ticket: len(job.output_builder.open_choices) for job in self.jobs if isinstance(job, GenerateJob)}

    @contextlib.contextmanager
    def _logged(self, model: str, task: str | None, operation: str, caller: Caller) -> Iterator[RequestLog]:
        """Yield a request's log, and end it with the status code that matches how the block exits."""
        name = self.registry.served_name(model, task)
        log = RequestLog(caller, operation, name, self.totals[name], self._tracer)
        code, failure = grpc.StatusCode.INTERNAL, None
        try:
            yield log
            code = grpc.StatusCode.OK
        except TrunklineError as error:
            code, failure = error.code, error
            raise
        except (asyncio.CancelledError, GeneratorExit):
            # A client gives up slightly before the deadline that the router computed from its timeout.
            is_late = time.monotonic() > caller.deadline - 0.05
            code = grpc.StatusCode.DEADLINE_EXCEEDED if is_late else grpc.StatusCode.CANCELLED
            raise
        finally:
            log.end(code, failure)
            del failure  # Its traceback refers to this frame, so keeping it would make a reference cycle.

    def record_unparsed(self, caller: Caller, error: TrunklineError) -> None:
        """Count and log a request whose body a front could not parse."""
        RequestLog(caller, UNREAD, "", self.totals[""], self._tracer).end(error.code, error)

    def record_unidentified(self, error: TrunklineError) -> None:
        """Count a call that was rejected for its API key or headers. It has no caller, so it is not logged."""
        self.totals[""].codes[error.code.name] += 1

    async def tokenize(self, request: TokenizeRequest, caller: Caller) -> list[int]:
        model, _ = await self.adapters.find(request.model)
        with self.images.memory(tenant := caller.account.tenant) as memory:
            images = await self.images.read(request, model.image_support, "", memory)
            return (await self.threads.run(tenant, request.ByteSize(), tokenize, request, model, images.images))[0]

    def fail_all(self, error: TrunklineError) -> None:
        for job in self.jobs:
            job.fail(error)

    async def _prepare(
        self,
        request: GenerateRequest,
        log: RequestLog,
        streaming: bool,
        memory: ReplyMemory,
        image_memory: ImageMemory,
    ) -> GenerateJob:
        (model, adapter), account = await self.adapters.find(request.model), log.caller.account
        if adapter is not None:
            log.on_adapter(adapter.name, model.name, self.totals[model.name])
        if request.priority and self.config.scheduling_policy == "fcfs":
            raise invalid("priority", "not supported with --scheduling-policy fcfs")
        if not log.caller.earlier_charge:
            self._limiter.check(account.tenant)
        support = partial(model.image_support, request.pool == POOL_BATCH)
        images = await self.images.read(request, support, cache_namespace(account, request.cache_salt), image_memory)
        valid = await validate(request, model, self.threads, self.grammars, account, memory, streaming, adapter, images)
        log.on_images(valid.images.images)
        is_clients_choice = request.sampling.HasField("max_tokens")
        valid.sampling.max_tokens = model.limit_output(valid.sampling.max_tokens, is_clients_choice)
        vllm_totals = self.vllm_metrics.totals_of(model) if self.vllm_metrics else None
        log.on_validated(len(valid.prompt), valid.sampling, valid.n, vllm_totals)
        return GenerateJob(valid, log, streaming, self.config)

    @contextlib.contextmanager
    def _admitted(self, job: GenerateJob | OneShotJob, model: ServedModel, log: RequestLog) -> Iterator[None]:
        """Submit the job to its model's queue, and release everything that it holds when the block ends.

        The tenant's rate limit is charged an estimate now, and corrected to the real token count at the end.
        """
        ticket = job.ticket
        if not ticket.earlier_charge:
            # Check again, because other requests may have used up the limit while this one was being tokenized.
            self._limiter.check(ticket.tenant)
        model.balancer.submit(ticket, job)
        charge = ticket.charge
        self._charge(ticket.tenant, charge)
        self.jobs.add(job)
        log.on_queued()
        try:
            yield
        finally:
            self.jobs.remove(job)
            job.close()
            model.balancer.dispatch()
            used = ticket.used if ticket.request_id else 0
            self._charge(ticket.tenant, used - charge)

    def _charge(self, tenant: str, tokens: float) -> None:
        self._limiter.charge(tenant, tokens)
        if self._on_charge is not None:
            self._on_charge(tenant, tokens)


@contextlib.contextmanager
def _held(shared: SharedBytes, caller: Caller, size: int, kind: str) -> Iterator[None]:
    """Charge a request's bytes to its tenant for the block, or refuse the request."""
    if not shared.take(caller.account.tenant, size):
        raise RefusalError("queue_full", f"{kind} requests in flight would exceed {shared.limit >> 20} MiB", 1.0)
    try:
        yield
    finally:
        shared.release(caller.account.tenant, size)
