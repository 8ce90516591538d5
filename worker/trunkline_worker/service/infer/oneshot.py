"""Serves `Infer` calls: decodes a request, queues it for its one-shot model's batcher, and encodes the response."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence

import grpc
from opentelemetry.trace import Tracer

from trunkline_protos.errors import TrunklineError
from trunkline_protos.heap import LARGE_REQUEST_BYTES, release_free_memory
from trunkline_protos.kserve import kserve_pb2
from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.telemetry.spans import PhaseSpans, parent_from
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.oneshot.backend import CACHED_TOKEN_COUNT, OneShotModel
from trunkline_worker.oneshot.batcher import BatchedRequest, Batcher
from trunkline_worker.oneshot.preprocessing import Preprocessor
from trunkline_worker.oneshot.queue import Item
from trunkline_worker.resources import count_threads
from trunkline_worker.service.infer import tensors

_MAX_INLINE_ITEMS = 16  # A text model's response up to this size is encoded on the event loop. Others use a thread.
_MAX_INLINE_BYTES = 1024  # Texts up to this size are tokenized on the event loop, in less time than a thread takes.
_BACKGROUND_PRIORITY = 2**29  # Routers add 2**30 to the priority of a request in the batch pool.
_DECAY = 0.98  # Each request multiplies the weight of earlier ones in the speed estimate by this.


class _ServedVersion:
    """One version of a model, with its batcher, its statistics and its load."""

    def __init__(self, model: OneShotModel) -> None:
        self.batcher = Batcher(model)
        self.statistics = kserve_pb2.ModelStatistics(name=model.config.name, version=str(model.version))
        # Each model has its own threads, so that slow preprocessing for one does not delay the others.
        self.preprocessor = Preprocessor(count_threads())
        self.held_tokens = 0  # What the routers charged for the unfinished requests.
        self.cached_tokens = 0
        self.recent_seconds = 0.0
        self.recent_tokens = 0.0

    def observe_speed(self, request: BatchedRequest, charged_tokens: int) -> None:
        """Update the running time per charged token, from a request's share of the batches that it ran in."""
        num_rows = sum(item.rows for item in request.items)
        share = min(1.0, num_rows / request.batch_rows) / self.batcher.num_instances
        self.recent_seconds = self.recent_seconds * _DECAY + request.run_seconds * share
        self.recent_tokens = self.recent_tokens * _DECAY + charged_tokens


class OneShotService:
    """All of a worker's one-shot models. Only the event loop calls it."""

    def __init__(self, tracer: Tracer | None) -> None:
        self.num_requests = 0
        self._tracer = tracer
        self._served: dict[str, dict[int, _ServedVersion]] = {}  # By name, then by version in ascending order.

    def start(self, models: Iterable[OneShotModel]) -> None:
        for model in sorted(models, key=lambda model: model.version):
            self._served.setdefault(model.config.name, {})[model.version] = _ServedVersion(model)

    def stop(self) -> None:
        for served in self._all_versions():
            served.batcher.stop()

    @property
    def gpu_uuid(self) -> str:
        """The UUID of the worker's GPU if any model is on it, or else an empty string."""
        return max((served.batcher.model.gpu_uuid for served in self._all_versions()), default="")

    @property
    def running_batches(self) -> set[object]:
        """An opaque handle for each batch that is running now, by which the watchdog notices a hang."""
        return {batch for served in self._all_versions() for batch in tuple(served.batcher.running_batches)}

    def describe(self) -> Iterator[worker_pb2.OneShotModel]:
        """Describe each model to a router that has just connected."""
        for versions in self._served.values():
            models = [served.batcher.model for served in versions.values()]
            latest = models[-1]
            yield worker_pb2.OneShotModel(
                task=latest.task,
                revision=" ".join(model.revision for model in models),
                canonical_revision=" ".join(model.canonical_revision for model in models),
                versions={model.version: model.config for model in models},
                max_length=latest.max_length,
                takes_stream=latest.takes_text,
                device=latest.device,
                row_seconds=latest.row_seconds,
                aliases=latest.aliases,
                text=latest.text_info,
            )

    def loads(self) -> dict[str, worker_pb2.OneShotLoad]:
        """Return each model's backlog and speed, summed over its versions, for the routers' load balancing."""
        loads = {}
        for name, versions in self._served.items():
            seconds = sum(served.recent_seconds for served in versions.values())
            tokens = sum(served.recent_tokens for served in versions.values())
            loads[name] = worker_pb2.OneShotLoad(
                held_tokens=sum(served.held_tokens for served in versions.values()),
                token_seconds=seconds / tokens if tokens else None,
            )
        return loads

    def statistics(self) -> Iterator[kserve_pb2.ModelStatistics]:
        """Yield each version's statistics, as Triton's statistics extension defines them."""
        for served in self._all_versions():
            statistics, totals = served.statistics, served.batcher.totals
            statistics.execution_count = totals.batches_by_size.total()
            statistics.inference_count = round(totals.batch_sizes.sum)
            del statistics.batch_stats[:]
            for size, count in sorted(totals.batches_by_size.items()):
                batch_stats = statistics.batch_stats.add(batch_size=size)
                _add_duration(batch_stats.compute_infer, totals.seconds_by_size[size], count)
            yield statistics

    def metrics(self) -> dict[str, list[MetricRow]]:
        return {name: list(_metric_rows(list(versions.values()))) for name, versions in self._served.items()}

    async def infer(self, call: worker_pb2.InferRequest) -> worker_pb2.InferResponse:
        """Answer one request, and account for it in the load, the statistics and the trace."""
        request, arrived = call.request, time.monotonic()
        if (served := self._served.get(request.model_name, {}).get(int(request.model_version))) is None:
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, "model: this worker does not serve that model", "model")
        phases = None
        if self._tracer and call.trace_headers:
            phases = PhaseSpans(self._tracer, parent_from(dict(call.trace_headers)))
        self.num_requests += 1
        served.held_tokens += call.charge
        durations = served.statistics.inference_stats
        try:
            response = await _run_request(served, call, phases)
            _add_duration(durations.success, time.monotonic() - arrived)
            served.statistics.last_inference = round(time.time() * 1000)
            return response
        except BaseException:
            _add_duration(durations.fail, time.monotonic() - arrived)
            raise
        finally:
            self.num_requests -= 1
            served.held_tokens -= call.charge
            if phases is not None:
                phases.end()

    def _all_versions(self) -> Iterator[_ServedVersion]:
        return (served for versions in self._served.values() for served in versions.values())


async def _run_request(
    served: _ServedVersion, call: worker_pb2.InferRequest, phases: PhaseSpans | None
) -> worker_pb2.InferResponse:
    """Preprocess, wait for the batcher, and encode the outputs."""
    model = served.batcher.model
    began = time.monotonic()
    if phases is not None:
        phases.begin("prepare")
    num_bytes = 0

    def prepare() -> Iterable[Item]:
        nonlocal num_bytes
        inputs = tensors.read_inputs(call.request)
        num_bytes = sum(len(text) for each in inputs.values() for text in each.flat) if model.takes_text else 0
        return model.prepare(inputs, call)

    if model.takes_text and _is_tiny(call, model.max_length):
        items = served.preprocessor.collect_now(prepare)
    else:
        items = await served.preprocessor.collect(call.tenant, prepare)
    if is_large := num_bytes > LARGE_REQUEST_BYTES:
        # Receiving and decoding made several copies of the texts. The model's thread could not reuse their memory.
        await served.preprocessor.run(call.tenant, release_free_memory)
    for item in items:
        item.tenant, item.priority = call.tenant, call.priority
        item.is_background = call.priority >= _BACKGROUND_PRIORITY

    if phases is not None:
        phases.begin("worker queue")
    batched = await served.batcher.run(items, call.timeout_seconds or None)
    assert batched.started is not None
    finished = time.monotonic()
    wait_seconds = batched.started - items[0].arrived
    if phases is not None:
        phases.begin("batch", time.time_ns() - round((finished - batched.started) * 1e9))

    def encode() -> kserve_pb2.ModelInferResponse:
        parts = [batched.outputs[item] for item in items]
        return tensors.write_outputs(call.request, parts, model, call.max_response_bytes or math.inf)

    is_small = model.takes_text and len(items) <= _MAX_INLINE_ITEMS
    is_small = is_small and not any(output.parameters for output in call.request.outputs)
    response = encode() if is_small else await served.preprocessor.run(call.tenant, encode)
    if is_large:
        await served.preprocessor.run(call.tenant, release_free_memory)

    durations = served.statistics.inference_stats
    _add_duration(durations.compute_input, items[0].arrived - began)
    _add_duration(durations.queue, wait_seconds)
    _add_duration(durations.compute_infer, batched.run_seconds)
    _add_duration(durations.compute_output, time.monotonic() - finished)
    served.observe_speed(batched, call.charge)
    prompt_tokens = sum(item.length for item in items) if model.takes_text else 0
    reply = worker_pb2.InferResponse(response=response, prompt_tokens=prompt_tokens)
    if model.text_info is not None:
        reply.cached_tokens = sum(
            each[CACHED_TOKEN_COUNT].item() for each in batched.outputs.values() if CACHED_TOKEN_COUNT in each
        )
        served.cached_tokens += reply.cached_tokens
    reply.batching.wait_seconds = wait_seconds
    reply.batching.size = batched.batch_rows
    reply.batching.padding_tokens = batched.padding_tokens
    return reply


def _is_tiny(call: worker_pb2.InferRequest, max_length: int) -> bool:
    """Measuring a large request would copy it, so the charge goes first: below its cap, it is size / 4."""
    rows = call.request.inputs[0].shape[0]
    is_short = rows <= _MAX_INLINE_ITEMS and call.charge < min(_MAX_INLINE_BYTES // 4, rows * max_length)
    repeated = (rows - 1) * len(call.text_options.instruction)  # It is tokenized again with each text.
    return is_short and call.ByteSize() + repeated <= _MAX_INLINE_BYTES


def _add_duration(duration: kserve_pb2.StatisticDuration, seconds: float, count: int = 1) -> None:
    duration.count += count
    duration.ns += round(seconds * 1e9)


def _metric_rows(versions: Sequence[_ServedVersion]) -> Iterator[MetricRow]:
    """Yield one model's metrics, summed over its versions."""
    batchers = [served.batcher for served in versions]
    totals = [batcher.totals for batcher in batchers]
    sizes = totals[0].batch_sizes.plus(each.batch_sizes for each in totals[1:])
    waits = totals[0].wait_seconds.plus(each.wait_seconds for each in totals[1:])
    busy_seconds = sum(sum(each.seconds_by_size.values()) for each in totals)
    yield "batcher_batch_size", "Rows in each batch.", sizes
    yield "batcher_wait_seconds", "Time that a request waited in the queue for its first batch.", waits
    yield "batcher_waiting", "Requests in the batcher's queue.", sum(len(each.waiting) for each in batchers)
    yield "batcher_busy_seconds_total", "Time spent running batches.", busy_seconds
    prepare_seconds = sum(served.preprocessor.busy_seconds for served in versions)
    yield "batcher_prepare_seconds_total", "Thread time spent on tokenizing, decoding and encoding.", prepare_seconds
    if batchers[0].model.takes_text:
        yield "batcher_tokens_total", "Tokens computed, including padding.", sum(each.tokens for each in totals)
        yield "batcher_padding_tokens_total", "Padding tokens computed.", sum(each.padding_tokens for each in totals)
        cached_tokens = sum(served.cached_tokens for served in versions)
        yield "batcher_cached_tokens_total", "Tokens that a decoder took from its prefix cache.", cached_tokens
