"""Starts the language-model engine for a decoder that embeds, reranks or classifies. It has a KV cache of its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trunkline_kernels.driver import DRIVER, Driver
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.models.families.registry import FAMILIES
from trunkline_worker.oneshot.backend import DecoderEngine, UnsupportedDecoderError
from trunkline_worker.resources import available_memory
from trunkline_worker.startup.cache.cache_plan import make_cache
from trunkline_worker.startup.plan import ModelPlan, plan_model
from trunkline_worker.startup.rank import load_rank

_MIN_CACHE_TOKENS = 16384  # By default the KV cache holds this many tokens, or the longest text if that is more,
_MEMORY_SHARE = 0.125  # but it takes no more than this share of the worker's memory.
_MAX_SEQUENCES = 32


def open_decoder(
    flags: EngineConfig, folder: Path, hub_config: Any, max_length: int, quantization: str, driver: Driver = DRIVER
) -> DecoderEngine:
    """`hub_config` is transformers'. The flags for language models do not apply."""
    config = EngineConfig(
        str(folder),
        flags.cache_dir,
        device=flags.device,
        dtype=flags.dtype,
        threads=flags.threads,
        gpu_memory_utilization=flags.gpu_memory_utilization,
        slot=flags.slot,
        quantization=quantization or None,
        kv_cache_tokens=flags.pooling_kv_cache_tokens,
        max_num_seqs=_MAX_SEQUENCES,
        disable_hybrid_kv_cache_manager=True,
        # The checkpoint may have another head than a language model's, or none.
        hf_overrides={"architectures": [FAMILIES[hub_config.model_type].architecture], "tie_word_embeddings": True},
    )
    try:
        plan = plan_model(config, driver)
        model = replace(plan.model, unused_prefixes=(*plan.model.unused_prefixes, "score."))
        plan = replace(plan, model=model, max_model_len=min(max_length, plan.max_model_len))
        affordable = int(_memory_bytes(config, plan, driver) * _MEMORY_SHARE) // _token_bytes(hub_config, flags.dtype)
        cache_tokens = max(PAGE_SIZE, min(max(_MIN_CACHE_TOKENS, max_length), affordable))
        rank = load_rank(replace(config, max_kv_cache_tokens=cache_tokens), plan, driver, None)
    except StartupError as error:
        if str(error).startswith("--kv-cache-tokens"):
            raise StartupError(str(error).replace("--", "--pooling-", 1)) from error
        raise UnsupportedDecoderError(str(error)) from error
    limits = rank.placement.limits
    return DecoderEngine(
        runner=rank.runner,
        new_scheduler=lambda: Scheduler(limits, make_cache(rank.kv_pool, limits)),
        max_length=rank.max_model_len,
        kv_cache_bytes=rank.kv_pool.num_pages * rank.page_bytes,
    )


def _memory_bytes(config: EngineConfig, plan: ModelPlan, driver: Driver) -> float:
    if plan.gpu_share is None:
        return config.slot.memory_bytes or available_memory()
    return driver.open(plan.gpu_share.index).memory().total * plan.gpu_share.fraction


def _token_bytes(config: Any, dtype_name: str) -> int:
    """The size of one token's keys and values."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dtype = config.dtype or torch.float32 if dtype_name == "auto" else getattr(torch, dtype_name)
    return int(2 * config.num_hidden_layers * config.num_key_value_heads * head_dim * dtype.itemsize)
