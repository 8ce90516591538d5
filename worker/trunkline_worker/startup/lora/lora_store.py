"""Gives a rank's decoder its LoRA slots, and makes the reader that packs adapters for all the ranks."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.decoder import Decoder
from trunkline_worker.models.lora.layout import LoraLimits, from_plain, store_bytes, to_plain
from trunkline_worker.models.lora.store import AdapterStore
from trunkline_worker.models.weights.checkpoint import Gather, Weights
from trunkline_worker.models.weights.targets import Targets
from trunkline_worker.parallel.group import Group
from trunkline_worker.parallel.sharded_kernels import ShardedKernels
from trunkline_worker.startup.device.placement import Placement
from trunkline_worker.startup.plan import ModelPlan
from trunkline_worker.units import gibibytes

if TYPE_CHECKING:
    from trunkline_worker.runtime.lora.reader import AdapterReader


def lora_limits(config: EngineConfig) -> LoraLimits | None:
    """A draft model runs without adapters: its tokens are only proposals."""
    if not config.num_lora_slots or config.is_draft:
        return None
    return LoraLimits(max_loras=config.num_lora_slots, max_rank=config.max_lora_rank)


def memory_beside_store(limits: LoraLimits | None, plan: ModelPlan, placement: Placement, spare_bytes: int) -> int:
    if limits is None:
        return spare_bytes
    costs, max_tokens = model_costs(plan.model, plan.shard), placement.limits.max_num_batched_tokens
    if (needed := store_bytes(costs, limits, placement.dtype, max_tokens)) >= spare_bytes:
        raise StartupError(
            f"--max-loras {limits.max_loras} with --max-lora-rank {limits.max_rank} needs {gibibytes(needed)}, but the "
            f"weights leave {gibibytes(spare_bytes)}"
        )
    return spare_bytes - needed


def with_store(
    decoder: Decoder, targets: Targets, limits: LoraLimits, placement: Placement, group: Group | None
) -> Decoder:
    store = AdapterStore(
        placement.kernels,
        targets,
        limits,
        placement.dtype,
        rank=0 if group is None else group.shard.rank,
        num_rows=placement.limits.max_num_seqs,
        max_tokens=placement.limits.max_num_batched_tokens,
    )
    # An update is linear, so a rank adds its share before the exchange, and LoRA needs no exchange of its own.
    return replace(decoder, kernels=ShardedKernels(store.kernels, group) if group else store.kernels, adapters=store)


def make_reader(
    decoder: Decoder, limits: LoraLimits | None, placement: Placement, open_base: Callable[[], Weights], gather: Gather
) -> "AdapterReader | None":
    """Every rank must call it."""
    if limits is None or decoder.adapters is None:
        return None
    # It needs packages that a machine which only runs the GPU check may lack.
    from trunkline_worker.runtime.lora.reader import AdapterReader

    return AdapterReader(
        layouts=[from_plain(each) for each in gather(to_plain(decoder.adapters.pieces))],
        kernels=placement.kernels,
        dtype=placement.dtype,
        max_rank=limits.max_rank,
        store_bytes=sum(gather(decoder.adapters.num_bytes)),
        is_tied=decoder.config.tied_embeddings,
        open_base=open_base,
    )
