"""From a model's name to an engine that is ready to run."""

import logging
from functools import partial

from trunkline_kernels.driver import DRIVER, Driver
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_worker.config import EngineConfig
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.pacing import PrefillLimiter
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.weights.hub import log_commit
from trunkline_worker.models.weights.overrides import unread_overrides
from trunkline_worker.parallel.runner import GroupRunner, follow
from trunkline_worker.resources import available_memory
from trunkline_worker.startup.cache.cache_plan import make_cache
from trunkline_worker.startup.cache.tiers import with_tiers
from trunkline_worker.startup.defaults import read_defaults, served_revision
from trunkline_worker.startup.device.placement import dtype_name
from trunkline_worker.startup.draft import load_draft, make_speculator
from trunkline_worker.startup.images import add_tower, plan_tower
from trunkline_worker.startup.loaded import LoadedModel, RequestDefaults
from trunkline_worker.startup.lora.adapters import add_adapters, find_sources, tokenizer_files_of, with_base_model
from trunkline_worker.startup.plan import ModelPlan, plan_model
from trunkline_worker.startup.rank import Connect, LoadedRank, load_rank
from trunkline_worker.telemetry.hardware import Costs
from trunkline_worker.units import gibibytes

logger = logging.getLogger(__name__)

_CPU_STREAM_DELAY_MS = 25
_MIN_SNAPSHOTS = 8


def load_model(config: EngineConfig, driver: Driver = DRIVER, connect: Connect | None = None) -> LoadedModel:
    """Start-up in a worker's only process, or in its rank 0."""
    # Read the small files first, so that a model that cannot be served is refused before its weights are downloaded.
    config = with_base_model(config)
    plan, adapter_sources = plan_model(config, driver), find_sources(config)
    log_commit(config.model, plan.source.folder, config.hub)
    tokenizer_files, defaults = tokenizer_files_of(config, plan.source), read_defaults(config, plan.source)
    eos_token_ids = sorted({*plan.source.eos_token_ids(), *defaults.eos_token_ids})
    if unread := unread_overrides(plan.source.config, config.hf_overrides or {}):
        logger.warning("--hf-overrides: this model does not read %s", ", ".join(unread))

    # A draft model loads before the target, whose KV cache takes the memory that is left.
    draft = load_draft(config, plan.source, partial(load_model, driver=driver))
    if draft is not None and plan.gpu_share is None:
        taken = draft.weight_bytes + draft.kv_cache_bytes + draft.state_bytes
        config = config.with_memory(max(1, (config.slot.memory_bytes or available_memory()) - taken))

    # Kernels, weights, KV cache, runner and warm-up.
    rank = load_rank(config, plan, driver, connect, plan_tower(config, plan))

    # The scheduler and its options.
    scheduler = Scheduler(rank.placement.limits, make_cache(rank.kv_pool, rank.placement.limits))
    engine = Engine(scheduler, rank.runner if rank.group is None else GroupRunner(rank.runner, rank.group))
    engine = with_tiers(engine, rank.kv_pool, rank.tiers, rank.group)
    scheduler = engine.scheduler
    loaded = _describe(config, plan, rank, engine, tokenizer_files, eos_token_ids, defaults)
    if rank.adapters is not None:
        loaded = add_adapters(loaded, config, adapter_sources, rank.adapters.read)
    if rank.tower is not None:
        loaded = add_tower(loaded, config, rank.tower, rank.placement)
    if config.itl_p95:
        scheduler.prefill_limiter = PrefillLimiter(config.itl_p95)
    if config.speculative:
        scheduler.speculator = make_speculator(loaded, draft, can_look_up=rank.looks_up_drafts)
    if not config.is_wake:
        _log_loaded(config, plan, loaded)
    return loaded


def serve_rank(config: EngineConfig, connect: Connect, driver: Driver = DRIVER) -> None:
    """Start-up in any other rank, which then runs the steps that rank 0 sends."""
    config = with_base_model(config)
    rank = load_rank(config, plan_model(config, driver), driver, connect)
    assert rank.group is not None
    follow(rank.runner, rank.group, rank.tiers.copier if rank.tiers else None)


def _describe(
    config: EngineConfig,
    plan: ModelPlan,
    rank: LoadedRank,
    engine: Engine,
    tokenizer_files: dict[str, bytes],
    eos_token_ids: list[int],
    defaults: RequestDefaults,
) -> LoadedModel:
    placement, costs = rank.placement, model_costs(plan.model)
    name, *aliases = config.served_model_name or [config.model]
    return LoadedModel(
        engine=engine,
        name=name,
        aliases=tuple(aliases),
        defaults=defaults,
        enable_prefix_caching=config.enable_prefix_caching,
        max_model_len=rank.max_model_len,
        max_num_seqs=placement.limits.max_num_seqs,
        vocab_size=plan.model.vocab_size,
        eos_token_ids=[token for token in eos_token_ids if token < plan.model.vocab_size],
        tokenizer_files=tokenizer_files,
        device=str(placement.kernels.device),
        kernels=placement.kernels.name,
        dtype=dtype_name(placement.dtype),
        kv_cache_dtype=dtype_name(placement.kv_dtype),
        threads=placement.threads,
        revision=served_revision(rank.revision, config, defaults),
        kernel_fallback=rank.kernel_fallback,
        kernel_choices=rank.kernel_choices,
        max_stream_delay=_max_stream_delay_ms(config, plan) / 1000,
        costs=Costs(
            step_bytes=costs.step_bytes(rank.precision),
            idle_experts=costs.idle_experts(rank.precision),
            kv_token_bytes=rank.page_bytes * rank.kv_pool.layout.shape.width // PAGE_SIZE,
            state_bytes=costs.state_bytes,
            token_flops=costs.token_flops,
            sample_flops=costs.sample_flops,
            attention_pair_flops=costs.attention_pair_flops,
        ),
        peaks=rank.peaks,
        gpu_uuid=placement.gpu.card.uuid if placement.gpu else "",
        quantization=plan.quantization,
        speculative=config.speculative or "",
        weight_bytes=rank.weight_bytes,
        state_bytes=rank.state_bytes,
        tensor_parallel_size=config.tensor_parallel_size,
        folder=plan.source.folder,
        decoder=rank.decoder,
        kv_pool=rank.kv_pool,
    )


def _max_stream_delay_ms(config: EngineConfig, plan: ModelPlan) -> int:
    """On a CPU, every message takes a core from the kernels."""
    if config.max_stream_delay_ms is not None:
        return config.max_stream_delay_ms
    return _CPU_STREAM_DELAY_MS if plan.gpu_share is None and not config.itl_p95 else 0


def _log_loaded(config: EngineConfig, plan: ModelPlan, model: LoadedModel) -> None:
    if model.max_model_len < plan.max_model_len:
        logger.warning(
            "The model has %d positions, but the KV cache holds only %d", plan.max_model_len, model.max_model_len
        )
    if plan.model.long_context:
        logger.info(
            "Using LongRoPE's short factors. --max-model-len above %d, up to %d, selects the long ones",
            plan.model.max_positions,
            plan.model.long_context.max_positions,
        )
    elif plan.is_long_context:
        logger.info("Using LongRoPE's long factors, for short prompts too, because of --max-model-len")
    weights = f"{model.dtype} with {model.quantization} weights" if model.quantization else model.dtype
    name = f"the draft model {model.name}" if config.is_draft else model.name
    logger.info(
        f"Loaded {name}: device {model.device}, kernels {model.kernels}, threads {model.threads}, "
        f"dtype {weights} ({gibibytes(model.weight_bytes)}), context limit {model.max_model_len}, KV capacity "
        f"{model.kv_cache_tokens} tokens ({model.kv_cache_dtype}, {gibibytes(model.kv_cache_bytes)})"
    )
    cache = model.engine.scheduler.cache
    if cache.shape.state_pages:
        logger.info(
            f"Recurrent state takes {gibibytes(model.state_bytes)} for {model.max_num_seqs} running sequences. One "
            f"snapshot takes {model.costs.state_bytes / 1e6:,.1f} MB, or {cache.shape.state_pages * PAGE_SIZE} tokens "
            "of the KV cache"
        )
        if (
            cache.num_pages < _MIN_SNAPSHOTS * cache.shape.state_pages
            and model.max_num_seqs > 1
            and not config.is_draft
            and config.enable_prefix_caching
        ):
            logger.warning("The KV cache has room for few snapshots, so few prefixes will hit; raise --kv-cache-tokens")
    if cache.shape.window_pages:
        count = int(cache.num_pages // cache.shape.pages_for(-(-model.max_model_len // PAGE_SIZE)))
        logger.info(
            "Sliding windows give back old pages, so the KV cache holds %d sequences at the context limit", count
        )
