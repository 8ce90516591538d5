"""Launches the kernels that touch the KV cache. No launch depends on the lengths of the batch's sequences."""

import math

import torch
from torch import Tensor

from trunkline_kernels.cuda.attention.planner import UNLIMITED, Planner, window_of
from trunkline_kernels.cuda.attention.results import MERGED_COLUMNS
from trunkline_kernels.cuda.attention.variants import attention_variants
from trunkline_kernels.cuda.attention.varlen import Kinds
from trunkline_kernels.cuda.jit.primitives import VECTOR, WARP
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.driver import Argument
from trunkline_kernels.operands import PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer
from trunkline_kernels.quantized import FLOAT8

_MERGE_BLOCKS = 16  # For each multiprocessor. Beyond this, a token's blocks are fewer and each does more.


class PagedAttention:
    """For one head size and one type of page."""

    def __init__(self, launcher: Launcher, head_dim: int, kv_dtype: torch.dtype, latent_rank: int) -> None:
        self._launcher, self._head_dim, self._kv_dtype = launcher, head_dim, kv_dtype
        is_quantized = kv_dtype is not launcher.dtype
        self._variants = attention_variants(
            launcher.dtype, head_dim, is_quantized, latent_rank, launcher.batch_invariant
        )
        launcher.load(self._variants.all())
        self.planner = Planner(launcher, self._variants)

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> None:
        launcher, head_dim, variant = self._launcher, self._head_dim, self._variants.store_kv
        table, scales = spec.rope_table, spec.query_scales
        angles = None if table is None else launcher.floats(table, len(table), spec.rotary_dim)
        query_scales = None if scales is None else launcher.checked(scales, torch.float32, len(scales))
        norms = spec.query_norm, spec.key_norm, spec.value_norm
        weights = [launcher.floats(norm.weight if norm else None, head_dim) for norm in norms]
        epsilons = [float(norm.eps if norm else 0) for norm in norms]
        lane_bits = (head_dim // (2 * VECTOR) - 1).bit_length()
        shifts = None if batch.rope_shifts is None else launcher.checked(batch.rope_shifts, torch.int32, len(qkv))
        own_angles = launcher.floats(batch.rope_angles, len(qkv), spec.rotary_dim)
        options = angles, spec.rotary_dim, shifts, own_angles, query_scales, *weights, *epsilons
        arguments = *self._leading_arguments(qkv, spec, batch, cache), *options, head_dim, lane_bits
        num_threads = (spec.qkv_size // head_dim) << lane_bits
        launcher.launch(variant, (len(qkv), ceil_div(num_threads, variant.threads), 1), arguments)

    def store_latent(
        self, latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
    ) -> None:
        assert spec.rope_table is not None
        assert spec.key_norm is not None
        launcher, variant, count, rope_dim = self._launcher, self._variants.store_kv, len(out), spec.rotary_dim
        *places, keys, _, scales, is_fp8, _, _ = self._leading_arguments(out, spec, batch, cache)
        query_dim = max(queries.shape[1] // spec.num_heads, rope_dim)
        lane_bits = (rope_dim // (2 * VECTOR) - 1).bit_length()
        inputs = (
            launcher.vectors(latents, count, spec.head_dim),
            launcher.vectors(queries.view(-1, query_dim), count * spec.num_heads, query_dim),
            query_dim,
            launcher.floats(spec.rope_table, len(spec.rope_table), rope_dim),
            launcher.floats(spec.key_norm.weight, spec.latent_rank),
            float(spec.key_norm.eps),
        )
        arguments = *places, keys, scales, is_fp8, *inputs, spec.latent_rank, rope_dim, lane_bits
        num_threads = WARP + ((spec.num_heads + 1) << lane_bits)
        launcher.launch(variant, (count, ceil_div(num_threads, variant.threads), 1), arguments)

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
        self.attend_up_to(UNLIMITED, qkv, spec, batch, cache, out)

    def attend_up_to(
        self,
        max_size: int,
        qkv: Tensor,
        spec: AttentionSpec,
        batch: ForwardBatch,
        cache: KVLayer,
        out: Tensor,
        on_torch: Kinds = Kinds.NONE,
    ) -> None:
        """The outputs of a sequence with more than `max_size` tokens are left alone. varlen.py explains `on_torch`."""
        launcher, variants, count = self._launcher, self._variants, len(qkv)
        if batch.spans is None or spec.scale <= 0:
            raise ValueError("attention on a GPU needs spans, and a positive scale")
        queries, qkv_heads, _, _, *pages = self._leading_arguments(qkv, spec, batch, cache)
        sinks = None if spec.sinks is None else launcher.checked(spec.sinks, torch.float32, spec.num_heads)
        out = launcher.vectors(out, count, spec.output_size)
        lookahead = None if batch.lookahead is None else launcher.checked(batch.lookahead, torch.int32, count)
        plan = self.planner.plan(spec, batch, max_size, on_torch)
        inputs = queries, qkv_heads, *pages, spec.scale * math.log2(math.e), window_of(spec), lookahead
        results = plan.slots, plan.partials, plan.statistics, sinks, out

        for variant, tasks in ((variants.decode, plan.decode_tasks), (variants.prefill, plan.prefill_tasks)):
            if len(tasks):
                launcher.launch(variant, (len(tasks) * spec.num_kv_heads, 1, 1), (*inputs, tasks, *results))
        columns = variants.merge.threads * MERGED_COLUMNS
        most_blocks = _MERGE_BLOCKS * launcher.gpu.card.num_multiprocessors
        chunks = min(ceil_div(spec.output_size, columns), ceil_div(most_blocks, count))
        arguments = *results, spec.num_heads, spec.value_dim, chunks * columns
        launcher.launch(variants.merge, (count, chunks, 1), arguments, threads=spec.output_size // MERGED_COLUMNS)
        if plan.gathering:
            plan.gathering.attend(launcher, qkv, spec, cache, out)

    def _leading_arguments(
        self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer
    ) -> tuple[Argument, ...]:
        launcher, count, table = self._launcher, len(qkv), batch.page_table
        pages_shape = len(cache.keys), PAGE_SIZE, spec.num_kv_heads, spec.head_dim
        return (
            launcher.vectors(qkv, count, spec.qkv_size),
            spec.qkv_size // spec.head_dim,
            launcher.checked(batch.positions, torch.int32, count),
            launcher.checked(batch.rows, torch.int32, count),
            launcher.checked(table, torch.int32, *table.shape),
            table.shape[1],
            launcher.vectors(cache.keys, *pages_shape, dtype=self._kv_dtype),
            None if spec.latent_rank else launcher.vectors(cache.values, *pages_shape, dtype=self._kv_dtype),
            cache.scales,
            int(self._kv_dtype is FLOAT8),
            spec.num_kv_heads,
            spec.num_heads // spec.num_kv_heads,
        )
