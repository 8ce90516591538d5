"""Sums the blocks' costs. Memory sizing, the metrics, the roofline and `doctor` all take their numbers from here."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from trunkline_kernels.operations import Kernels
from trunkline_kernels.recurrent import RecurrentShape
from trunkline_worker.idle_experts import NO_EXPERTS, IdleExperts
from trunkline_worker.models.blocks.base import BlockCosts, PagedCacheSpec, widest
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.partition import stage_layers
from trunkline_worker.models.shard import WHOLE, Shard
from trunkline_worker.models.weights.precision import Precision


@dataclass(frozen=True, kw_only=True)
class ModelCosts:
    """The costs of a whole model, or of one rank's part. Weights are counted in values, not bytes."""

    layer_weights: int
    active_layer_weights: int
    expert_weights: int  # Part of `layer_weights`.
    attention: tuple[BlockCosts, ...]  # The blocks that attend.
    table_weights: int  # The blocks' tables, and the embedding and the head, counted once if they are tied.
    head_weights: int
    position_weights: int
    token_flops: int
    attention_pair_flops: int
    scratch_widths: Mapping[str, int]  # The decoder's own buffers are here too.
    projections: tuple[tuple[tuple[int, int], ...], ...]  # Each block's, and then the embedding's and the head's.
    caches: tuple[PagedCacheSpec | None, ...]  # One for each block, as are the next two.
    windows: tuple[int | None, ...]
    states: tuple[RecurrentShape | None, ...]

    @property
    def sample_flops(self) -> int:
        """For each position whose logits are needed."""
        return 2 * self.head_weights

    @property
    def kv_values_per_token(self) -> int:
        return sum(cache.values_per_token for cache in self.caches if cache)

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state, which every step reads and writes."""
        return sum(4 * state.state_size for state in self.states if state)

    def weight_bytes(self, precision: Precision) -> int:
        positions = self.position_weights * precision.dtype.itemsize
        return self._bytes(precision, self.layer_weights, self.table_weights) + positions

    def step_bytes(self, precision: Precision) -> int:
        """The weights that a step of one token must read."""
        return self._bytes(precision, self.active_layer_weights, self.head_weights)

    def idle_experts(self, precision: Precision) -> IdleExperts:
        if not (total := self.expert_weights):
            return NO_EXPERTS
        idle = self.layer_weights - self.active_layer_weights
        return IdleExperts(num_bytes=precision.num_bytes(in_layers=idle, in_tables=0), chosen_share=1 - idle / total)

    def attention_flops(self, context: float) -> float:
        """For one token."""
        return sum(block.attention_pair_flops * min(context, block.window or context) for block in self.attention)

    def kv_share_read(self, context: float) -> float:
        """The share of a sequence's KV cache that is inside its layers' sliding windows."""
        sizes = [(each.cache.values_per_token, each.window) for each in self.attention if each.cache]
        return sum(size * min(1, (window or context) / context) for size, window in sizes) / max(
            1, self.kv_values_per_token
        )

    def page_bytes(self, kernels: Kernels, kv_dtype: torch.dtype) -> int:
        """One KV cache page, over all layers."""
        return sum(cache.page_bytes(kernels, kv_dtype) for cache in self.caches if cache)

    def _bytes(self, precision: Precision, in_layers: int, in_tables: int) -> int:
        in_attention = sum(block.stored_weights for block in self.attention)
        return precision.num_bytes(in_layers=in_layers, in_attention=in_attention, in_tables=in_tables)


def model_costs(config: ModelConfig, shard: Shard = WHOLE) -> ModelCosts:
    blocks = [sublayer.block.costs(shard) for index in stage_layers(config, shard) for sublayer in config.layers[index]]
    own_widths = dict.fromkeys(("residual", "hidden", "delta"), config.hidden_size)
    table = shard.split(config.vocab_size).size * config.hidden_size
    num_tables = min((shard.is_first or config.reuses_embedding) + shard.is_last, 1 if config.tied_embeddings else 2)
    table_shape = shard.split(config.vocab_size).size, config.hidden_size
    table_projections = (table_shape,) * ((shard.is_first or config.reuses_embedding) + shard.is_last)
    has_positions = shard.is_first and config.position_embedding_name is not None
    return ModelCosts(
        layer_weights=sum(block.stored_weights for block in blocks),
        active_layer_weights=sum(block.active_weights for block in blocks),
        expert_weights=sum(block.expert_weights for block in blocks),
        attention=tuple(block for block in blocks if block.attention_pair_flops),
        table_weights=num_tables * table + sum(block.table_weights for block in blocks),
        head_weights=table if shard.is_last else 0,
        position_weights=config.max_positions * config.hidden_size if has_positions else 0,
        token_flops=sum(block.token_flops for block in blocks),
        attention_pair_flops=sum(block.attention_pair_flops for block in blocks),
        scratch_widths=widest(own_widths, *(block.scratch_widths for block in blocks)),
        projections=(*(block.projections for block in blocks), table_projections),
        caches=tuple(block.cache for block in blocks),
        windows=tuple(block.window for block in blocks),
        states=tuple(block.state for block in blocks),
    )
