"""Plans one model's cache from its flags, so that all ranks agree on its layout, its rows and its pages."""

from dataclasses import replace

from trunkline_kernels.operands import PAGE_SIZE
from trunkline_worker.config import EngineConfig
from trunkline_worker.core.cache.hybrid import HybridCache
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.speculative.speculation import MAX_DRAFTS
from trunkline_worker.models.cache_layout import CacheLayout, plan_layout
from trunkline_worker.models.weights.checkpoint import Gather
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.startup.cache.kv_size import CacheSize, count_rows, pages_ahead, size_cache
from trunkline_worker.startup.device.placement import Placement
from trunkline_worker.startup.plan import ModelPlan

_HOST_CACHE_SHARE = 0.5  # By default, a CPU worker's KV cache takes this much of the memory that the weights leave.


def plan_cache(
    config: EngineConfig, plan: ModelPlan, placement: Placement, spare_bytes: int, gather: Gather
) -> tuple[CacheLayout, Placement]:
    """Also returns the placement with as many rows as there is room for."""
    layout = plan_layout(
        plan.model,
        plan.shard,
        placement.kernels,
        placement.kv_dtype,
        context=0 if config.disable_hybrid_kv_cache_manager or config.is_draft else plan.max_model_len,
        max_pending=1 + MAX_DRAFTS * bool(config.speculative or config.is_draft),
    )
    wanted, share = placement.limits.max_num_seqs, _share(placement)
    num_rows = count_rows(config, wanted=wanted, row_bytes=layout.row_bytes, spare_bytes=spare_bytes, share=share)
    return layout, replace(placement, limits=replace(placement.limits, max_num_seqs=min(gather(num_rows))))


def fit_cache(
    config: EngineConfig, plan: ModelPlan, placement: Placement, layout: CacheLayout, spare_bytes: int, gather: Gather
) -> CacheSize:
    return size_cache(
        config,
        context=plan.max_model_len,
        limits=placement.limits,
        page_bytes=layout.page_bytes,
        spare_pages=min(gather(spare_bytes // layout.page_bytes)),  # All ranks use the same page ids.
        share=_share(placement),
        shape=layout.shape,
    )


def make_cache(kv_pool: KVPool, limits: SchedulerConfig) -> KVCache:
    layout = kv_pool.layout
    if not layout.shape.is_hybrid:
        return KVCache(kv_pool.num_pages, PAGE_SIZE)
    ahead = pages_ahead(limits)
    return HybridCache(kv_pool.num_pages, PAGE_SIZE, layout.shape, pages_ahead=ahead, max_pending=layout.max_pending)


def _share(placement: Placement) -> float:
    return 1.0 if placement.gpu else _HOST_CACHE_SHARE
