"""Describes a language model's present state: its prefix cache for a router, and its engine for the metrics."""

from collections.abc import Iterable, Iterator

from trunkline_protos.load import Load
from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.core.totals import Totals
from trunkline_worker.startup.loaded import LoadedModel
from trunkline_worker.telemetry.metrics import EngineSnapshot
from trunkline_worker.telemetry.utilization import UtilizationTracker

_HASHES_PER_MESSAGE = 8192


def cache_snapshot(page_hashes: Iterable[bytes]) -> Iterator[worker_pb2.WorkerMessage]:
    """Yield the messages from which a router rebuilds its prefix index. An empty cache has one too."""
    hashes = list(page_hashes)
    for start in range(0, len(hashes) or 1, _HASHES_PER_MESSAGE):
        end = start + _HASHES_PER_MESSAGE
        snapshot = worker_pb2.Snapshot(page_hashes=hashes[start:end], last=end >= len(hashes))
        yield worker_pb2.WorkerMessage(snapshot=snapshot)


def engine_snapshot(
    model: LoadedModel,
    load: Load,
    totals: Totals,
    utilization: UtilizationTracker,
    step_age_seconds: float,
    image_rows: list[MetricRow],
) -> EngineSnapshot:
    scheduler = model.engine.scheduler
    return EngineSnapshot(
        model_name=model.name,
        config=scheduler.config,
        num_ranks=model.tensor_parallel_size * scheduler.config.num_stages,
        num_pages=model.kv_cache_tokens // scheduler.cache.page_size,
        kv_cache_tokens=model.kv_cache_tokens,
        kv_cache_bytes=model.kv_cache_bytes,
        state_bytes=model.state_bytes,
        weight_bytes=model.weight_bytes,
        has_kernel_fallback=bool(model.kernel_fallback),
        peaks=model.peaks,
        load=load,
        totals=totals,
        utilization=utilization,
        step_age_seconds=step_age_seconds,
        image_rows=image_rows,
    )
