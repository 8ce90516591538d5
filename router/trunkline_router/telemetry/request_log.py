"""Records each request in the metrics, in its trace and in one log line. No prompt or output text is recorded."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import grpc
from opentelemetry.trace import SpanKind, StatusCode, Tracer, format_trace_id, set_span_in_context

from trunkline_protos.images.prompt import PromptImage
from trunkline_protos.telemetry.metrics import Histogram
from trunkline_protos.telemetry.spans import PhaseSpans, headers_of, parent_from
from trunkline_protos.v1.inference_pb2 import (
    ClassifyResponse,
    EmbedResponse,
    GenerateResponse,
    RerankResponse,
    SamplingParams,
    ScoreResponse,
)
from trunkline_router.caller import Caller
from trunkline_router.scheduling.admission import REASONS, RefusalError
from trunkline_router.telemetry.vllm_totals import VllmRequest, VllmTotals
from trunkline_router.workers.connection import LOSSES

logger = logging.getLogger("trunkline_router.requests")

TimedResponse = GenerateResponse | EmbedResponse | RerankResponse | ScoreResponse | ClassifyResponse

UNREAD = "unread request"  # In place of the operation, for a body that could not be parsed.

_USUAL_CODES = (
    "OK",
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "INTERNAL",
    "INVALID_ARGUMENT",
    "RESOURCE_EXHAUSTED",
    "UNAVAILABLE",
)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ModelTotals:
    """One model's counters and histograms. Label values start at zero, so that rate() sees their first event."""

    def __init__(self) -> None:
        self.codes = Counter(dict.fromkeys(_USUAL_CODES, 0))
        self.refusals = dict.fromkeys(REASONS, 0)
        self.moves = dict.fromkeys(LOSSES, 0)
        self.queue_seconds, self.first_token_seconds, self.total_seconds = (Histogram(_SECONDS) for _ in range(3))
        self.inter_token_seconds = Histogram(_TOKEN_SECONDS)
        self.prompt_tokens = self.generated_tokens = self.cached_tokens = self.predicted_tokens = 0
        self.budgets_reached = 0
        self.images = self.image_tokens = self.images_sent = self.image_bytes_sent = 0


class RequestLog:
    """Follows one request from its arrival to `end`. The dispatcher and the job call it at each stage."""

    def __init__(self, caller: Caller, operation: str, model: str, totals: ModelTotals, tracer: Tracer | None) -> None:
        """`operation` is OpenTelemetry's name for the kind of request, where it has one, such as `chat`."""
        self.caller = caller
        self.cached_tokens = 0
        self.vllm: VllmRequest | None = None
        self._model = model
        self._adapter: str | None = None
        self._totals = totals
        self._arrived = time.monotonic()
        self._queue_seconds = 0.0
        self._first_token_seconds: float | None = None
        self._last_tokens: dict[int, float] = {}  # The time of each choice's latest token.
        self._worker = ""
        self._is_admitted = False
        self._moves = self._predicted = self._prompt_tokens = self._generated_tokens = 0
        self._phases = None
        if tracer is not None:
            self._span = tracer.start_span(
                f"{operation} {model}".strip(),
                parent_from(caller.trace_headers),
                SpanKind.SERVER,
                None if operation == UNREAD else {"gen_ai.operation.name": operation},
            )
            self._phases = PhaseSpans(tracer, set_span_in_context(self._span))
            self._phases.begin("admission")

    def on_adapter(self, name: str, model: str, totals: ModelTotals) -> None:
        """Count the request under the adapter's base model, because there is no limit to adapters' names."""
        self._adapter, self._model, self._totals = name, model, totals

    def on_validated(self, prompt_tokens: int, sampling: SamplingParams, n: int, vllm: VllmTotals | None) -> None:
        self._prompt_tokens = prompt_tokens
        if vllm is not None:
            self.vllm = VllmRequest(
                vllm, arrived_at=self._arrived, prompt_tokens=prompt_tokens, max_tokens=sampling.max_tokens, n=n
            )
        if self._phases is not None:
            settings = {name: getattr(sampling, name) for name in ("max_tokens", "temperature", "top_p")}
            self._span.set_attributes({f"gen_ai.request.{name}": value for name, value in settings.items()})

    def on_images(self, images: Iterable[PromptImage]) -> None:
        for image in images:
            self._totals.images += 1
            self._totals.image_tokens += image.num_tokens

    def on_image_sent(self, size: int) -> None:
        self._totals.images_sent += 1
        self._totals.image_bytes_sent += size

    def on_queued(self) -> None:
        self._is_admitted = True
        if self._phases is not None and self._phases.name == "admission":  # It may have been sent to a worker already.
            self._phases.begin("queue")

    def on_dispatched(self, worker: str, predicted_cached_tokens: int) -> Mapping[str, str]:
        """Note that the request was sent to a worker. Returns the headers that add the worker's spans to the trace."""
        self._worker = worker
        if self.vllm is not None:
            self.vllm.on_dispatched()
        if self._first_token_seconds is None:
            self._queue_seconds, self._predicted = time.monotonic() - self._arrived, predicted_cached_tokens
        if self._phases is None:
            return {}
        self.on_queued()
        span = self._phases.begin("routing", kind=SpanKind.CLIENT)
        span.set_attributes({"trunkline.worker": worker, "trunkline.predicted_cached_tokens": predicted_cached_tokens})
        return headers_of(span)

    def on_requeued(self, loss: str | None) -> None:
        """Note that the request is back in the queue. `loss` is None if its worker rejected it but is still there."""
        if loss is not None:
            self._moves += 1
            self._totals.moves[loss] += 1
        if self._phases is not None:
            self._phases.begin("queue").set_attribute("trunkline.after", loss or "refusal")

    def on_tokens(self, choice: int, count: int) -> None:
        """Note `count` new tokens of a choice, for TTFT and inter-token latency. This runs on every step."""
        now, totals = time.monotonic(), self._totals
        if self._first_token_seconds is None:
            self._first_token_seconds = now - self._arrived
            totals.first_token_seconds.add(self._first_token_seconds)
            totals.queue_seconds.add(self._queue_seconds)
        if count and choice in self._last_tokens:
            totals.inter_token_seconds.add((now - self._last_tokens[choice]) / count, count)
        elif count > 1:  # They arrived with the choice's first token.
            totals.inter_token_seconds.add(0.0, count - 1)
        self._last_tokens[choice] = now
        self._generated_tokens += count
        totals.generated_tokens += count

    def on_thinking_budget_reached(self) -> None:
        self._totals.budgets_reached += 1

    def on_one_shot_result(self, prompt_tokens: int) -> None:
        """Note a one-shot model's reply, which counts as the request's first token."""
        self._prompt_tokens = prompt_tokens
        self.on_tokens(0, 0)

    def add_timings_and_routing(self, response: TimedResponse) -> None:
        """Fill in the `timings` and `routing` fields of the request's last response."""
        timings, routing = response.timings, response.routing
        timings.queue_seconds, timings.first_token_seconds = self._queue_seconds, self._first_token_seconds or 0.0
        timings.total_seconds = time.monotonic() - self._arrived
        routing.worker, routing.predicted_cached_tokens, routing.moves = self._worker, self._predicted, self._moves
        routing.request_id = self.caller.request_id

    def end(self, code: grpc.StatusCode, error: BaseException | None) -> None:
        """Update the metrics, end the trace and write the log line."""
        totals, seconds, is_ok = self._totals, time.monotonic() - self._arrived, code is grpc.StatusCode.OK
        totals.codes[code.name] += 1
        if reason := error.reason if isinstance(error, RefusalError) else None:
            totals.refusals[reason] += 1
        if self._first_token_seconds is None and self._is_admitted:
            # Count its wait anyway, or the percentiles would improve when clients give up on the slowest requests.
            totals.first_token_seconds.add(seconds)
            totals.queue_seconds.add(self._queue_seconds if self._worker else seconds)
        if self.vllm is not None and self._worker and code is grpc.StatusCode.INTERNAL:
            self.vllm.on_failed()
        if is_ok:
            totals.total_seconds.add(seconds)
        cached_tokens = 0 if self._first_token_seconds is None else self.cached_tokens
        if self._first_token_seconds is not None:
            totals.prompt_tokens += self._prompt_tokens
            totals.cached_tokens += cached_tokens
            totals.predicted_tokens += self._predicted
        if self._phases is not None:
            self._end_trace(self._phases, code, cached_tokens)
        if logger.isEnabledFor(logging.INFO):
            logger.info("Request ended", extra={"fields": self._fields(code, reason, cached_tokens, seconds)})

    def _end_trace(self, phases: PhaseSpans, code: grpc.StatusCode, cached_tokens: int) -> None:
        phases.end()
        attributes: dict[str, Any] = {
            "gen_ai.provider.name": "trunkline",
            "gen_ai.request.model": self._adapter or self._model,
            "gen_ai.usage.input_tokens": self._prompt_tokens,
            "gen_ai.usage.output_tokens": self._generated_tokens,
            "gen_ai.usage.cache_read.input_tokens": cached_tokens,
            "trunkline.request_id": self.caller.request_id,
            "trunkline.tenant": self.caller.account.tenant,
        }
        if code is not grpc.StatusCode.OK:
            attributes["error.type"] = code.name
            self._span.set_status(StatusCode.ERROR)
        self._span.set_attributes(attributes)
        self._span.end()

    def _fields(self, code: grpc.StatusCode, reason: str | None, cached_tokens: int, seconds: float) -> dict[str, Any]:
        """Return the log line's fields. The error message is left out, because it may quote the request."""
        return {
            "request_id": self.caller.request_id,
            "trace_id": self._phases and format_trace_id(self._span.get_span_context().trace_id),
            "tenant": self.caller.account.tenant,
            "model": self._model,
            **({"adapter": self._adapter} if self._adapter else {}),
            "code": code.name,
            "refusal": reason,
            "worker": self._worker,
            "moves": self._moves,
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": cached_tokens,
            "completion_tokens": self._generated_tokens,
            "first_token_seconds": self._first_token_seconds and round(self._first_token_seconds, 4),
            "total_seconds": round(seconds, 4),
        }
