"""One generation request, from the router's queue to its last token, including failover between workers."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

import grpc

from trunkline_protos import errors
from trunkline_protos.hashes import page_hashes, root_hash
from trunkline_protos.images.messages import image_to_proto
from trunkline_protos.v1 import worker_pb2
from trunkline_protos.v1.inference_pb2 import FINISH_REASON_LENGTH, GenerateResponse
from trunkline_router.config import RouterConfig
from trunkline_router.generate.images import image_charge
from trunkline_router.generate.output import OutputBuilder, TextDelta
from trunkline_router.generate.thinking_budget import was_reached
from trunkline_router.generate.validation import ValidatedRequest
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView
from trunkline_router.telemetry.request_log import RequestLog
from trunkline_router.workers.adapters.directory import FoundAdapter
from trunkline_router.workers.connection import DRAIN, WorkerConnection


class TextSink(Protocol):
    """A stream that can be written to without waiting, which saves waking its handler for every token."""

    def is_writable(self) -> bool: ...

    def write(self, taken: TextDelta | GenerateResponse) -> None: ...


class GenerateJob:
    """Connects a worker's outputs to the client's handler.

    The worker connection pushes outputs in and never blocks. The handler takes them out with `next` at its own pace. If
    it falls too far behind, the request is paused on the worker.
    """

    def __init__(self, request: ValidatedRequest, log: RequestLog, streaming: bool, config: RouterConfig) -> None:
        sampling, model = request.sampling, request.model
        self.request = request
        self.output_builder = OutputBuilder(request)
        self.sink: TextSink | None = None  # While `next` waits, it gets what `OutputBuilder.take_text` returns.
        self._adapter = request.adapter
        self.ticket = Ticket(
            hashes=self._page_hashes(),
            prompt_tokens=len(request.prompt),
            image_charge=image_charge(request.images.images),
            max_tokens=sampling.max_tokens,
            sequences=request.n,
            may_stop_early=bool(request.detokenizer_options.stops or sampling.stop_token_ids),
            tenant=log.caller.account.tenant,
            priority=request.priority,
            is_batch=request.is_batch,
            added_parameters=request.added_parameters,
            adapter=request.adapter.wanted if request.adapter else None,
            deadline=log.caller.deadline,
            earlier_charge=log.caller.earlier_charge,
        )
        self._balancer = model.balancer
        self._streaming = streaming
        self._log = log
        self._config = config
        self._connection: WorkerConnection | None = None
        self._is_prefilling = False
        self._stall_timer: asyncio.TimerHandle | None = None  # Set while paused.
        self._error: errors.TrunklineError | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None  # Set while the handler waits for output.
        self._is_push_due = False

    @property
    def is_finished(self) -> bool:
        """Whether the last response has been taken."""
        return not (self.output_builder.open_choices or self.output_builder.unread_choices)

    async def next(self) -> GenerateResponse:
        """Wait for new output and return all of it. Without streaming, wait for the complete response.

        The last response is the one with `usage`. A stream gets the tokens generated before an error, then the error.
        """
        builder = self.output_builder
        while builder.open_choices and not (self._streaming and builder.unread_choices):
            if self._error is not None:
                try:
                    raise self._error
                finally:
                    self._error = None  # Its traceback refers to this job, and the cycle would keep the reply alive.
            self._waiter = self._loop.create_future()
            await self._waiter
        response = builder.take()
        if not builder.open_choices:
            self._log.add_timings_and_routing(response)
        elif self._stall_timer is not None:
            self._stop_stall_timer()
            self._send(resume=worker_pb2.Resume())
        if builder.has_prompt_logprobs and response.prompt_logprobs:
            await builder.add_prompt_texts(response)
        return response

    def start(self, view: WorkerView, request_id: int) -> None:
        """Submit the unfinished choices to a worker, with their tokens so far, so that any worker can resume them."""
        request, ticket = self.request, self.ticket
        submit = worker_pb2.Submit(
            prompt_token_ids=request.prompt,
            sampling=request.sampling,
            priority=ticket.priority,
            background=ticket.is_batch,
            tenant=ticket.tenant,
            tenant_weight=ticket.weight,
            suspect=ticket.is_suspect,
            cache_namespace=request.cache_namespace,
            grammar=request.grammar,
            bad_words=[worker_pb2.BadWord(token_ids=word) for word in request.bad_words],
            adapter=self._adapter.to_proto() if self._adapter else None,
            images=map(image_to_proto, request.images.images),
        )
        for index in self.output_builder.open_choices:
            submit.choices.add(index=index, token_ids=self.output_builder.token_ids[index])
        if self.output_builder.has_prompt_logprobs:
            submit.sampling.ClearField("prompt_logprobs")
        self._connection, self._is_prefilling = request.model.connections[view], True
        self._connection.receivers[request_id] = self
        submit.trace_headers.update(self._log.on_dispatched(self._connection.address, ticket.predicted_cached_tokens))
        self._send(submit=submit)

    def fail(self, error: errors.TrunklineError) -> None:
        self._error = error
        self._wake()
        self.close()

    def close(self) -> None:
        """Cancel the request on its worker and release what it holds. Every exit path calls this, some twice."""
        if self.output_builder.open_choices:
            self._send(cancel=worker_pb2.Cancel())
        self._leave_worker()
        self._balancer.finish(self.ticket)

    def on_output(self, connection: WorkerConnection, output: worker_pb2.Output) -> None:
        builder, index = self.output_builder, output.choice
        if output.HasField("error"):
            self._on_error(connection, errors.from_proto(output.error))
        elif output.wanted_images:
            self._send_images(connection, output.wanted_images)
        elif (choice := builder.open_choices.get(index)) is not None:
            if self._is_prefilling:
                self._is_prefilling = False
                connection.view.prefilled(self.ticket)
            try:
                count = builder.add(output)
            except errors.TrunklineError as error:  # The reply has no room for it.
                self.fail(error.with_traceback(None))
                return
            self._log.on_tokens(index, count)
            if (vllm := self._log.vllm) is not None:
                vllm.on_output(index, count, output.cached_tokens, choice.finish_reason)
            self.ticket.generated_tokens = builder.num_tokens
            if choice.finish_reason:
                self._end_choice(output)
            if self.sink is not None:
                if not self._is_push_due:  # The rest of the worker's message may have more for this request.
                    self._is_push_due = True
                    self._loop.call_soon(self._push, self.sink)
            elif self._streaming or not builder.open_choices:
                self._wake()
            if self._streaming and builder.num_unread_tokens > self._config.max_unread_tokens:
                self._pause()

    def on_lost(self, loss: str) -> None:
        """Requeue the request, because its worker crashed, froze or drained."""
        self._log.on_requeued(loss)
        self._requeue(loss != DRAIN and self._stall_timer is None)  # A paused request cannot have caused the crash.

    def _push(self, sink: TextSink) -> None:
        """Write the unread output straight to the sink if the handler is only waiting, and else leave it to `next`."""
        self._is_push_due = False
        is_idle = self._waiter is not None and not self._waiter.done() and self._stall_timer is None
        if is_idle and sink.is_writable() and (taken := self.output_builder.take_text()):
            sink.write(taken)
        else:
            self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.cancelled():
            waiter.set_result(None)

    def _on_error(self, connection: WorkerConnection, error: errors.TrunklineError) -> None:
        """Fail the request, unless the error has a retry delay, which means that another worker may take it."""
        if error.code is grpc.StatusCode.FAILED_PRECONDITION and self._adapter is not None:
            self._on_adapter_lacking(connection, self._adapter)
        elif error.retry_delay is None:
            self.fail(error)
        else:
            connection.view.is_rejecting = True
            self._log.on_requeued(None)
            self._requeue(crashed=False)

    def _on_adapter_lacking(self, connection: WorkerConnection, adapter: FoundAdapter) -> None:
        """Look for a worker that has the content that the request began with. It never goes on with any other."""
        adapter.wanted.lacking.add(connection.view.boot_id)
        if any(view.may_run(self.ticket) for view in self._balancer.views):
            self._log.on_requeued(None)
            self._requeue(crashed=False)
        else:
            problem = f"the adapter {adapter.name!r} was replaced or removed, and no worker has what it was before"
            self.fail(errors.TrunklineError(grpc.StatusCode.UNAVAILABLE, f"model: {problem}", "model", 0.0))

    def _page_hashes(self) -> list[bytes]:
        """Prompt logprobs need the whole prompt computed. Otherwise only its last token must be."""
        request, digest = self.request, self._adapter.wanted.digest if self._adapter else b""
        reusable = [] if request.sampling.HasField("prompt_logprobs") else request.prompt[:-1]
        root = root_hash(request.model.name, request.cache_namespace, digest)
        return page_hashes(root, reusable, request.model.page_size, request.images.images)

    def _send_images(self, connection: WorkerConnection, digests: Iterable[bytes]) -> None:
        def on_failure(problem: str) -> None:
            message = f"an image could not be sent to the worker: {problem}"
            self.fail(errors.TrunklineError(grpc.StatusCode.UNAVAILABLE, message, retry_delay=1.0))

        for digest in digests:
            data = self.request.images.files.get(digest)
            if data and connection.image_sender.send(self.ticket.request_id, digest, data, on_failure):
                self._log.on_image_sent(len(data))

    def _requeue(self, crashed: bool) -> None:
        self._leave_worker()
        self.ticket.sequences = len(self.output_builder.open_choices)
        self._balancer.requeue(self.ticket, crashed)

    def _end_choice(self, output: worker_pb2.Output) -> None:
        token_ids, grammar = self.output_builder.token_ids[output.choice], self.request.grammar
        stopped = output.finish_reason != FINISH_REASON_LENGTH
        self._balancer.forecast.observe(self.ticket, len(token_ids), stopped=stopped)
        budget = grammar.thinking_budget if grammar and grammar.HasField("thinking_budget") else None
        if budget and was_reached(budget, token_ids, self.request.model.tokenizer.pieces):
            self._log.on_thinking_budget_reached()
        if not output.finish_reason:  # The router ended it at a stop string or a tool call, so tell the worker.
            self._send(cancel=worker_pb2.Cancel(choice=output.choice))
        if not self.output_builder.open_choices:
            self.close()

    def _pause(self) -> None:
        """Pause generation for a slow client, and fail the request if the client does not resume reading in time."""
        if self._connection is not None and self._stall_timer is None:
            seconds = self._config.stall_seconds
            error = errors.TrunklineError(grpc.StatusCode.ABORTED, f"the client read nothing for {seconds:g} s")
            self._stall_timer = self._loop.call_later(seconds, self.fail, error)
            self._send(pause=worker_pb2.Pause())

    def _stop_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
            self._stall_timer = None

    def _leave_worker(self) -> None:
        self._stop_stall_timer()
        if self._connection is not None:
            del self._connection.receivers[self.ticket.request_id]
            self._connection.image_sender.forget(self.ticket.request_id)
            self._connection = None

    def _send(self, **action: object) -> None:
        if self._connection is not None:
            self._connection.send(self.ticket.request_id, action)
