"""Decides how many pages the KV cache gets, and so the longest context that the worker can serve."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from trunkline_kernels.driver import Gpu, Memory
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_protos.cache_shape import PLAIN, CacheShape
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.step import Chunk, NewSequence, Sampling, StepPlan, without_sampling
from trunkline_worker.models.cache_layout import CacheLayout
from trunkline_worker.models.decoder import Decoder
from trunkline_worker.models.weights.checkpoint import Gather
from trunkline_worker.runtime.gpu.buckets import bucket_sizes
from trunkline_worker.runtime.gpu.runner import GpuRunner
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.startup.device.placement import Placement
from trunkline_worker.units import gibibytes

logger = logging.getLogger(__name__)

# By default, running sequences' recurrent states take at most this much of the memory for caches. Each sequence leaves
# two or three snapshots of the same size.
_ROWS_SHARE = 0.25
_DRAFT_ROWS = 32  # Speculation helps only a few sequences at a time.
_SNAPSHOTS_PER_SEQUENCE = 4
_COSTLIEST = Sampling(temperature=1, top_k=2, top_p=0.5, repetition_penalty=2, logprobs=20, prompt_logprobs=20)
_DECODE_CONTEXT = 8192  # Enough for torch's attention to reach its limit on gathered pages.
_SHARE_OF_FREE = 0.9  # Whatever else is using the GPU may grow.
_MAX_OUTSIDE_SHARE = 0.05  # Of a GPU. Memory in use outside torch's allocator beyond this is taken to be others'.


@dataclass(frozen=True)
class CacheSize:
    num_pages: int
    max_model_len: int


def pages_ahead(limits: SchedulerConfig) -> int:
    """How far the steps in flight can reach beyond a sequence's last full page."""
    return 1 + -(-limits.max_tokens_in_flight // PAGE_SIZE)


def default_rows(wanted: int, row_bytes: int, cache_bytes: float) -> int:
    """Each running sequence has a recurrent state, so by default a batch is only as large as memory allows."""
    if not row_bytes:
        return wanted
    return max(1, min(wanted, int(cache_bytes * _ROWS_SHARE) // row_bytes - 1))  # One more row is for padding.


def count_rows(config: EngineConfig, *, wanted: int, row_bytes: int, spare_bytes: int, share: float) -> int:
    if not row_bytes:
        return wanted
    if config.max_num_seqs is None or config.is_draft:
        wanted = default_rows(min(wanted, _DRAFT_ROWS) if config.is_draft else wanted, row_bytes, spare_bytes * share)
    if (needed := (wanted + 1) * row_bytes) >= spare_bytes:
        raise StartupError(
            f"--max-num-seqs {wanted} needs {gibibytes(needed)} of recurrent state, but the weights leave "
            f"{gibibytes(spare_bytes)}"
        )
    return wanted


def size_cache(
    config: EngineConfig,
    *,
    context: int,
    limits: SchedulerConfig,
    page_bytes: int,
    spare_pages: int,
    share: float,
    shape: CacheShape = PLAIN,
) -> CacheSize:
    """By default, take `share` of the spare pages, or less if a full batch of full contexts needs less.

    A size in tokens is for all layers, as if none had a window.
    """
    context_pages, spare, ahead = -(-context // PAGE_SIZE), gibibytes(spare_pages * page_bytes), pages_ahead(limits)

    def across_layers(num_tokens: int) -> int:
        return -(-num_tokens // PAGE_SIZE) * shape.width

    if config.kv_cache_tokens is not None:
        num_pages = across_layers(config.kv_cache_tokens)
        if num_pages > spare_pages:
            raise StartupError(
                f"--kv-cache-tokens {config.kv_cache_tokens} needs {gibibytes(num_pages * page_bytes)}, but the "
                f"weights leave {spare}, enough for {spare_pages // shape.width * PAGE_SIZE} tokens"
            )
    else:
        each = across_layers(context) + _SNAPSHOTS_PER_SEQUENCE * shape.state_pages
        num_pages = min(int(spare_pages * share), limits.max_num_seqs * each)
        if config.max_kv_cache_tokens:
            num_pages = min(num_pages, across_layers(config.max_kv_cache_tokens))
        if config.max_model_len:
            num_pages = max(num_pages, min(int(shape.pages_for(context_pages, ahead)), spare_pages))
    capacity = shape.longest(num_pages, ahead) * PAGE_SIZE
    if capacity == 0:
        raise StartupError(f"the weights leave {spare} of memory, too little for a KV cache")
    if config.max_model_len and context > capacity:
        raise StartupError(f"--max-model-len {context} does not fit the KV cache, which holds {capacity} tokens")
    return CacheSize(num_pages, min(context, capacity))


def make_gpu_runner(gpu: Gpu, model: Decoder, kv_pool: KVPool, placement: Placement, max_model_len: int) -> GpuRunner:
    return GpuRunner(
        gpu,
        model,
        kv_pool,
        placement.limits,
        max_model_len,
        step_kernels=placement.step_kernels,
        is_invariant=placement.is_invariant,
    )


def measure_spare_gpu_bytes(
    placement: Placement,
    model: Decoder,
    layout: CacheLayout,
    context: int,
    share: float,
    gather: Gather,
    choose_kernels: Callable[[], bool],
) -> int:
    """Run the largest steps and capture the largest graph, and return what they leave of `share` of the GPU.

    `choose_kernels` is called once the steps have shown their shapes, and returns whether it changed a kernel.
    """
    gpu, limits = placement.gpu, placement.limits
    assert gpu is not None
    gpu.memory()  # Starts a new peak.
    kv_pool = KVPool(model.kernels, layout, num_pages=0, num_rows=limits.max_num_seqs, weights_id="")
    runner = make_gpu_runner(gpu, model, kv_pool, placement, context + 1)
    _run_largest_steps(runner, model, limits, context)
    memory, buckets = gpu.memory(), bucket_sizes(limits)
    if choose_kernels():  # Other kernels need other scratch memory.
        _run_largest_steps(runner, model, limits, context)
        memory = gpu.memory()
    graph_pool = each_graph = 0
    if all(gather(model.kernels.can_capture)):
        runner.capture(buckets[-1:])  # All graphs share one pool, which this one fills.
        captured = gpu.memory()
        graph_pool, each_graph = max(0, captured.held - memory.held), max(0, _outside(captured) - _outside(memory))
    outside = min(_outside(memory) + (1 + len(buckets)) * each_graph, int(memory.total * _MAX_OUTSIDE_SHARE))

    allowed, reachable = int(memory.total * share) - outside, memory.free + memory.held
    if reachable < allowed:
        logger.warning(
            f"--gpu-memory-utilization gives this worker {gibibytes(allowed)}, but only {gibibytes(reachable)} is free"
        )
        allowed = int(reachable * _SHARE_OF_FREE)
    return max(0, allowed - memory.peak - graph_pool)


def _outside(memory: Memory) -> int:
    """The CUDA context, NCCL's buffers, loaded kernels and graphs, but also whatever other processes use."""
    return memory.total - memory.free - memory.held


def _run_largest_steps(runner: GpuRunner, model: Decoder, limits: SchedulerConfig, context: int) -> None:
    """The longest prefill chunk at the end of the context, then the widest decode batch, all on the padding page."""
    max_tokens = limits.max_num_batched_tokens
    rows = range(1, 1 + min(limits.max_num_seqs, max_tokens))
    size, end = min(max_tokens, context), min(_DECODE_CONTEXT, context)
    sequences = tuple(NewSequence(row=row, token_ids=(0,), num_prompt_tokens=1, sampling=_COSTLIEST) for row in rows)
    prefill = Chunk(row=1, start=context - size, end=context, pages=None, samples=True, num_scored=size)
    decodes = tuple(Chunk(row=row, start=end - 1, end=end, pages=None, samples=True) for row in rows)
    for plan in (StepPlan(sequences, (prefill,)), StepPlan((), decodes)):
        runner.launch(plan if model.head else without_sampling(plan))
    runner.wait()
    runner.wait()
