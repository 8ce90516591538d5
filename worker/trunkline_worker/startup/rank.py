"""Loads one process's part of a model. Without tensor or pipeline parallelism, that is all of it.

`load_rank` lists the steps in order. Every rank of a worker takes them together.
"""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from trunkline_kernels.driver import Driver
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.step import Chunk, NewSequence, Runner, Sampling, StepPlan, without_sampling
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.decoder import Decoder, load_decoder
from trunkline_worker.models.lora.layout import LoraLimits
from trunkline_worker.models.partition import stage_layers
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.weights.checkpoint import Checkpoint, Gather
from trunkline_worker.models.weights.loader import Loader
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.targets import Targets
from trunkline_worker.parallel.group import RANK_PROTOCOL_VERSION, Group
from trunkline_worker.parallel.sharded_kernels import ShardedKernels
from trunkline_worker.runtime.cpu.runner import CpuRunner
from trunkline_worker.runtime.gpu.buckets import bucket_sizes
from trunkline_worker.runtime.kv_pool import PADDING_PAGE, KVPool
from trunkline_worker.startup.cache.cache_plan import fit_cache, plan_cache
from trunkline_worker.startup.cache.kv_size import make_gpu_runner, measure_spare_gpu_bytes
from trunkline_worker.startup.cache.tiers import RankTiers, open_tiers, reserve_host_memory
from trunkline_worker.startup.device.kernel_choices import describe_choices, settle_choices
from trunkline_worker.startup.device.peaks import find_peaks
from trunkline_worker.startup.device.placement import Placement, place
from trunkline_worker.startup.images import TowerPlan, fit_beside_tower
from trunkline_worker.startup.lora.adapters import adapted_revision, memory_beside_host_copies
from trunkline_worker.startup.lora.lora_store import lora_limits, make_reader, memory_beside_store, with_store
from trunkline_worker.startup.plan import ModelPlan
from trunkline_worker.telemetry.hardware import Peaks
from trunkline_worker.units import gibibytes

if TYPE_CHECKING:
    from trunkline_worker.runtime.lora.reader import AdapterReader

logger = logging.getLogger(__name__)

Connect = Callable[[Shard, bool], Group]  # Joins the other ranks. It is told whether they are on GPUs.


@dataclass(frozen=True, kw_only=True)
class LoadedRank:
    decoder: Decoder
    kv_pool: KVPool
    runner: Runner
    tiers: RankTiers | None
    tower: TowerPlan | None  # Given if the KV cache has left room for it.
    group: Group | None
    placement: Placement
    precision: Precision
    max_model_len: int
    revision: str
    # These cover all ranks together.
    page_bytes: int
    state_bytes: int
    weight_bytes: int
    peaks: Peaks
    kernel_fallback: str
    kernel_choices: tuple[str, ...]
    looks_up_drafts: bool  # The runner can make drafts by itself, and move chunks back after rejected ones.
    adapters: "AdapterReader | None"  # With LoRA.


def load_rank(
    config: EngineConfig, plan: ModelPlan, driver: Driver, connect: Connect | None, tower: TowerPlan | None = None
) -> LoadedRank:
    config = reserve_host_memory(config)

    # 1. Download the checkpoint and read its headers.
    skips = plan.scheme.skips if plan.scheme else None
    files = plan.source.weight_files(plan.model.unused_prefixes)
    checkpoint = Checkpoint(files, skips, takes_samples=plan.shard.tensor_rank == 0, is_quiet=config.is_wake)

    # 2. Join the other ranks, if there are any.
    group = connect(plan.shard, plan.gpu_share is not None) if connect else None
    gather: Gather = group.gather if group else lambda own: [own]

    # 3. Choose the kernels and types. A GPU checks its kernels at the first start.
    placement = place(config, plan, driver, checkpoint.dtype)
    precision = Precision(placement.dtype, plan.quantization, plan.scheme)
    if dots := placement.dots:
        precision = replace(precision, may_rotate=bool(dots.int8), in_int16=bool(dots.int16))
    lora = lora_limits(config)
    spare_bytes = memory_beside_store(lora, plan, placement, _memory_beside_weights(plan, placement, precision))
    spare_bytes = memory_beside_host_copies(config, plan, placement, spare_bytes)
    if not config.is_wake:
        logger.info("Preparing the kernels; a first start compiles them")
    peaks = find_peaks(config, placement, precision)  # Before the weights, so that its buffer never adds to them.
    if group is not None:
        _check_ranks_agree(config, plan, placement, checkpoint, gather)
        if not all(gather(placement.step_kernels is not None)):  # All must edit their logits to the same bits.
            placement = replace(placement, step_kernels=None)
        if placement.gpu is not None:
            group.choose_all_reduce(placement.gpu.device, placement.dtype, is_invariant=placement.is_invariant)

    with _explaining_out_of_memory(placement):
        # 4. Load the weights and size the KV cache. A CPU knows its spare memory already; a GPU has to measure it.
        layout, placement = plan_cache(config, plan, placement, spare_bytes, gather)
        num_rows = placement.limits.max_num_seqs
        state_bytes = (1 + num_rows) * layout.row_bytes
        fit = partial(fit_cache, config, plan, placement, layout, gather=gather)
        if placement.gpu is None or plan.gpu_share is None:
            size, tower = fit_beside_tower(fit, spare_bytes - state_bytes, tower, placement, gather)
            decoder = _load_weights(plan, placement, precision, checkpoint, size.max_model_len, group, gather, lora)
        else:
            context, share = plan.max_model_len, plan.gpu_share.fraction
            decoder = _load_weights(plan, placement, precision, checkpoint, context, group, gather, lora)
            choose = partial(settle_choices, config, driver, placement, gather)
            spare_bytes = measure_spare_gpu_bytes(placement, decoder, layout, context, share, gather, choose)
            if config.gpu_cache_bytes and not config.is_draft:
                spare_bytes = config.gpu_cache_bytes + (tower.num_bytes(placement) if tower else 0)
            size, tower = fit_beside_tower(fit, spare_bytes, tower, placement, gather)
        revision = adapted_revision(checkpoint.revision(plan.model.outline(), gather), config)
        if placement.is_invariant:
            revision = _invariant_revision(revision, plan, placement, gather)

        # 5. Allocate the KV cache and make the runner, which captures CUDA graphs on a GPU.
        weights_id = repr((revision, precision, plan.shard)) + (tower.digest if tower else "")
        kv_pool = KVPool(decoder.kernels, layout, num_pages=size.num_pages, num_rows=num_rows, weights_id=weights_id)
        runner = make_runner(decoder, kv_pool, placement, size.max_model_len, gather)

        # 6. Run one token through every kernel, so that no request waits for a compiler.
        _warm_up(runner, plan.shard, gather)

    # 7. Say which operations had no kernel, and add up the ranks.
    return LoadedRank(
        decoder=decoder,
        kv_pool=kv_pool,
        runner=runner,
        tiers=open_tiers(config, plan, placement, kv_pool, driver, gather),
        tower=tower,
        group=group,
        placement=placement,
        precision=precision,
        max_model_len=size.max_model_len,
        revision=revision,
        page_bytes=sum(gather(kv_pool.page_bytes)),
        state_bytes=sum(gather(state_bytes)),
        weight_bytes=sum(gather(decoder.num_bytes)),
        peaks=Peaks(
            bytes_per_second=_sum_if_known(gather(peaks.bytes_per_second)),
            flops_per_second=_sum_if_known(gather(peaks.flops_per_second)),
        ),
        kernel_fallback=_report_fallbacks(config, placement, gather),
        kernel_choices=describe_choices(placement, gather),
        looks_up_drafts=all(gather(_can_look_up_drafts(placement))),
        adapters=make_reader(decoder, lora, placement, partial(Checkpoint, files, skips, takes_samples=False), gather),
    )


def make_runner(decoder: Decoder, kv_pool: KVPool, placement: Placement, max_model_len: int, gather: Gather) -> Runner:
    if placement.gpu is None:
        return CpuRunner(decoder, kv_pool, placement.limits, max_model_len)
    runner = make_gpu_runner(placement.gpu, decoder, kv_pool, placement, max_model_len)
    if all(gather(decoder.kernels.can_capture)):  # Ranks must agree, because a graph pads the batch.
        runner.capture(bucket_sizes(placement.limits))
    return runner


def _can_look_up_drafts(placement: Placement) -> bool:
    """Only the GPU then knows the positions, so no operation may read them on the host, and one stage must see them."""
    return placement.step_kernels is not None and placement.kernels.can_capture and placement.limits.num_stages == 1


def _invariant_revision(revision: str, plan: ModelPlan, placement: Placement, gather: Gather) -> str:
    """Add all else that decides the bits, so that routers never move a stream to a worker that would change them."""
    assert placement.gpu is not None
    cards = gather((placement.gpu.card.name, placement.gpu.card.num_multiprocessors))
    types = str(placement.dtype), str(placement.kv_dtype), plan.quantization
    described = json.dumps([revision, "batch-invariant", sorted(set(cards)), types, plan.shard.tensor_size])
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _memory_beside_weights(plan: ModelPlan, placement: Placement, precision: Precision) -> int:
    needed, available = model_costs(plan.model, plan.shard).weight_bytes(precision), placement.memory_bytes
    if needed >= available:
        raise StartupError(f"the weights need {gibibytes(needed)}; {gibibytes(available)} is available")
    return available - needed


def _check_ranks_agree(
    config: EngineConfig, plan: ModelPlan, placement: Placement, checkpoint: Checkpoint, gather: Gather
) -> None:
    overrides = json.dumps(config.hf_overrides, sort_keys=True) if config.hf_overrides else ""
    must_match = {
        "model or Trunkline release": (
            checkpoint.fingerprint(),
            plan.model.outline() + overrides,
            RANK_PROTOCOL_VERSION,
        ),
        "types": (str(placement.dtype), str(placement.kv_dtype), plan.quantization),
        "limits or parallel sizes": (*astuple(placement.limits), config.max_model_len, config.kv_cache_tokens),
        "cache settings": (config.disable_hybrid_kv_cache_manager, bool(config.speculative)),
        "LoRA settings": repr(lora_limits(config)),
        "--batch-invariant": placement.is_invariant,
        "kernels": placement.kernels.name,  # Every rank of the last stage samples, and all must draw the same token.
    }
    for subject, own in must_match.items():
        if len(values := set(gather(own))) > 1:
            detail = f": {' and '.join(sorted(values))}" if subject == "kernels" else ""
            raise StartupError(f"the ranks of this worker differ in their {subject}{detail}")


@contextlib.contextmanager
def _explaining_out_of_memory(placement: Placement) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        flags = "--max-model-len, --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization"
        raise StartupError(f"{placement.kernels.device} ran out of memory while starting; lower {flags}") from error


def _load_weights(
    plan: ModelPlan,
    placement: Placement,
    precision: Precision,
    checkpoint: Checkpoint,
    max_model_len: int,
    group: Group | None,
    gather: Gather,
    lora: LoraLimits | None,
) -> Decoder:
    kernels = placement.kernels if group is None else ShardedKernels(placement.kernels, group)
    loader = Loader(
        checkpoint=checkpoint, kernels=kernels, precision=precision, max_model_len=max_model_len, shard=plan.shard
    )
    loader = replace(loader, targets=Targets()) if lora else loader
    serving_threads = torch.get_num_threads()
    # Packing and quantizing run in torch, except that a kernel packs int16, and torch's threads would spin against it.
    torch.set_num_threads(1 if precision.in_int16 and not precision.quantization else placement.threads)
    decoder = replace(load_decoder(plan.model, loader), pipeline=group)
    torch.set_num_threads(serving_threads)
    checkpoint.finish(gather, plan.model.unused_prefixes)
    if plan.scheme and not any(gather(any(matrix.coding for matrix in decoder.matrices))):
        raise StartupError("config.json has a quantization_config, but no layer of the checkpoint is quantized")
    if lora and loader.targets:
        decoder = with_store(decoder, loader.targets, lora, placement, group)
    if group is not None:
        layers = stage_layers(plan.model, plan.shard)
        held = f"layers {layers[0]} to {layers[-1]} and {decoder.num_bytes / 1e6:,.1f} MB"
        logger.info("Rank %d of %d holds %s of weights on %s", plan.shard.rank, group.size, held, kernels.device)
    return decoder


def _warm_up(runner: Runner, shard: Shard, gather: Gather) -> None:
    sequence = NewSequence(row=0, token_ids=(0,), num_prompt_tokens=1, sampling=Sampling(temperature=1.0, logprobs=1))
    step = StepPlan((sequence,), (Chunk(row=0, start=0, end=1, pages=(PADDING_PAGE,), samples=True),))
    runner.launch(step if shard.is_last else without_sampling(step))
    if any(gather(runner.wait().chunks[0].invalid_logits)):
        raise StartupError("the model gives NaN or infinite logits; check its weights, or try --dtype float32")


def _report_fallbacks(config: EngineConfig, placement: Placement, gather: Gather) -> str:
    """What `ListModels` shows as `kernel_fallback`. It is empty if every operation has its kernel."""
    if whole_device := max(gather(placement.kernel_fallback)):
        return str(whole_device)
    reasons = {name: reason for each in gather(dict(placement.kernels.fallbacks)) for name, reason in each.items()}
    summary = "; ".join(f"{name}: {reason}" for name, reason in sorted(reasons.items()))
    if summary and config.kernels == "numba":
        raise StartupError(f"--kernels numba: {summary}")
    if summary:
        no_graphs = "" if placement.kernels.can_capture else ". Steps run without CUDA graphs"
        logger.warning("These operations run on the slower torch reference: %s%s", summary, no_graphs)
    return summary


def _sum_if_known(rates: list[float | None]) -> float | None:
    known = [rate for rate in rates if rate is not None]
    return sum(known) if len(known) == len(rates) else None
