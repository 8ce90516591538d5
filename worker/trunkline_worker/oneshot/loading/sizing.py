"""Checks a model's batching settings, and chooses its batch size by timing it if none was given."""

import logging
import math
import time

from trunkline_protos.kserve.kserve_pb2 import ModelConfig
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.backend import Backend
from trunkline_worker.oneshot.backends.tensor import OutputMismatchError
from trunkline_worker.oneshot.queue import BatchLimits

logger = logging.getLogger(__name__)

MAX_INSTANCES = 64
MAX_DELAY_MICROSECONDS = 60_000_000
_LARGEST_ROWS = 256
_UNMEASURED_ROWS, _UNMEASURED_SECONDS = 8, 0.01  # Assumed for a model that cannot be timed.
_LONG_TOKENS = 4096  # A slow model's batch takes no more, unless it is one text, so that it never seems to hang.
_BATCH_SECONDS = 0.15  # A longer batch adds little throughput, and delays the requests that arrive during it.


def check_settings(config: ModelConfig) -> None:
    """Fill in Triton's defaults, and raise StartupError for a setting that is out of range."""
    batching = config.dynamic_batching
    if not config.instance_group:
        config.instance_group.add()
    for group in config.instance_group:
        group.count = group.count or 1
    if batching.priority_levels and not batching.default_priority_level:
        batching.default_priority_level = batching.priority_levels
    if problem := _find_problem(config):
        raise StartupError(f"{config.name}: {problem}")


def _find_problem(config: ModelConfig) -> str | None:
    batching, counts = config.dynamic_batching, [group.count for group in config.instance_group]
    if config.max_batch_size < 0:
        return "max_batch_size is negative"
    if min(counts) < 1 or sum(counts) > MAX_INSTANCES:
        return f"it must have 1 to {MAX_INSTANCES} instances"
    if any(not 1 <= size <= config.max_batch_size for size in batching.preferred_batch_size):
        return "each preferred_batch_size must be between 1 and max_batch_size"
    if batching.default_priority_level > batching.priority_levels:
        return "default_priority_level is greater than priority_levels"
    if batching.priority_levels > 2**30:
        return "priority_levels is greater than 2^30"
    if batching.max_queue_delay_microseconds > MAX_DELAY_MICROSECONDS:
        return "max_queue_delay_microseconds is longer than a minute"
    return None


def measure(backend: Backend, config: ModelConfig, has_batch_size: bool, max_length: int) -> tuple[BatchLimits, float]:
    """Return a model's batch limits, and its seconds per row in a full batch.

    If `max_batch_size` was not given, the batch is doubled until it takes too long, and the result is written to the
    config. Running the largest batch also allocates its memory before a language model's KV cache is sized.
    """
    batching = config.dynamic_batching
    max_rows = max(1, config.max_batch_size) if has_batch_size else _LARGEST_ROWS
    rows, seconds, length = 1, math.inf, 1
    try:
        sample = backend.sample()
        length = sample.length
        backend.run([sample.payload])
        while True:
            started = time.perf_counter()
            backend.run([sample.payload] * rows)
            seconds = time.perf_counter() - started
            if rows == max_rows or (not has_batch_size and seconds > _BATCH_SECONDS and rows >= _UNMEASURED_ROWS):
                break
            rows = max_rows if has_batch_size else 2 * rows
    except OutputMismatchError as error:
        raise StartupError(f"{config.name}: {error}") from None
    except Exception as error:  # A model may need meaningful inputs, such as indices that are in range.
        logger.warning("%s could not be timed on sample inputs: %s", config.name, " ".join(str(error).split())[-200:])
        rows = max_rows if has_batch_size else max(_UNMEASURED_ROWS if seconds == math.inf else 1, rows // 2)
        seconds = rows * _UNMEASURED_SECONDS
    row_seconds, tokens = seconds / rows, math.inf
    if max_length:  # A text model's batches are limited by tokens, so that they can hold more short texts.
        tokens = rows * max_length if has_batch_size else max(rows * length, min(max_length, _LONG_TOKENS))
        rows = rows if has_batch_size else _LARGEST_ROWS
    if not has_batch_size:
        config.max_batch_size = rows = max([rows, *batching.preferred_batch_size])
    return batch_limits(config, rows, tokens, getattr(backend, "is_packed", False)), row_seconds


def batch_limits(config: ModelConfig, rows: int, tokens: float = math.inf, is_packed: bool = False) -> BatchLimits:
    return BatchLimits(
        max_rows=rows,
        max_tokens=tokens,
        is_packed=is_packed,
        preferred_rows=tuple(config.dynamic_batching.preferred_batch_size),
        delay_seconds=config.dynamic_batching.max_queue_delay_microseconds / 1e6,
    )
