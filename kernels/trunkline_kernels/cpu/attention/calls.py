"""Allocates KV pages for the CPU kernels, and plans the kernel calls that write and read them."""

import torch
from torch import Tensor

from trunkline_kernels.cpu import attention_spec, rowwise
from trunkline_kernels.cpu.arguments import checked, ints, optional, pointer_type
from trunkline_kernels.cpu.attention import latent_attention, paged
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.cpu.jit.compiler import Compiler
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.memory import Arena
from trunkline_kernels.cpu.jit.thread_pool import Argument, KernelCall
from trunkline_kernels.cpu.products import fixed_point
from trunkline_kernels.operands import PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer
from trunkline_kernels.quantized import KV_LIMITS

_KV_LIMITS = {**KV_LIMITS, torch.int16: fixed_point.NORM}  # The types of pages that have scales.


def _padded_dims(head_dim: int, is_latent: bool) -> tuple[int, int]:
    """The sizes of a key and of a value in a page."""
    return (latent_attention.padded_dim(head_dim), 0) if is_latent else (paged.padded_head_dim(head_dim),) * 2


def page_bytes(num_kv_heads: int, head_dim: int, dtype: torch.dtype, is_latent: bool) -> int:
    head_bytes = sum(_padded_dims(head_dim, is_latent)) * dtype.itemsize + 8 * (dtype in _KV_LIMITS)
    return PAGE_SIZE * num_kv_heads * head_bytes


class AttentionCalls:
    def __init__(self, compiler: Compiler, arena: Arena, dots: Dots, num_threads: int) -> None:
        self._address, self._arena, self._dots, self._num_threads = compiler.address, arena, dots, num_threads
        self._packed_specs: dict[tuple[AttentionSpec, int], Tensor] = {}

    def allocate(
        self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, is_latent: bool
    ) -> KVLayer:
        if is_latent and dtype is torch.int16:
            raise ValueError("latent pages cannot be int16")
        (key_dim, value_dim), zeros = _padded_dims(head_dim, is_latent), self._arena.zeros
        keys = zeros((num_pages, num_kv_heads, key_dim, PAGE_SIZE), dtype)
        values = zeros((num_pages, num_kv_heads, PAGE_SIZE, value_dim), dtype)
        scales = zeros((num_pages, num_kv_heads, 2, PAGE_SIZE), torch.float32) if dtype in _KV_LIMITS else None
        return KVLayer(keys=keys, values=values, num_kv_heads=num_kv_heads, head_dim=head_dim, scales=scales)

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> KernelCall:
        leading = self._leading_arguments(qkv, spec, batch, cache, spec.num_kv_heads)
        shifts = None if batch.rope_shifts is None else ints(batch.rope_shifts, len(qkv))
        angles = optional(batch.rope_angles, len(qkv), spec.rotary_dim)
        return KernelCall(
            address=self._address(rowwise.store_kv, pointer_type(cache.keys, self._dots)),
            num_tasks=len(qkv),
            arguments=(*leading, _KV_LIMITS.get(cache.keys.dtype), shifts, angles),
            scratch_floats=LANES,
        )

    def store_latent(
        self, latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
    ) -> KernelCall:
        count, query_dim = len(out), max(queries.shape[1] // spec.num_heads, spec.rotary_dim)
        inputs = checked(latents, count, spec.head_dim), checked(queries, count, spec.num_heads * query_dim), query_dim
        return KernelCall(
            address=self._address(latent_attention.store_latent, pointer_type(cache.keys, self._dots)),
            num_tasks=count,
            arguments=(*self._leading_arguments(out, spec, batch, cache, 1), _KV_LIMITS.get(cache.keys.dtype), *inputs),
            scratch_floats=LANES + spec.head_dim,
        )

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> KernelCall:
        kernel = paged.attend_in_int16 if cache.keys.dtype is torch.int16 else paged.attend
        num_groups = spec.num_kv_heads
        if spec.latent_rank:
            kernel = paged.attend_latent
            num_groups = latent_attention.count_head_groups(spec.num_heads, len(qkv), self._num_threads)
        group, num_tasks = spec.num_heads // num_groups, len(qkv) * num_groups
        arguments = (
            *self._leading_arguments(qkv, spec, batch, cache, num_groups),
            len(qkv),
            paged.tokens_per_task(group),
            paged.sequences_per_task(group, num_tasks, self._num_threads),
            checked(out, len(qkv), spec.output_size),
            None if batch.lookahead is None else ints(batch.lookahead, len(qkv)),
        )
        return KernelCall(
            address=self._address(kernel, pointer_type(cache.keys, self._dots)),
            num_tasks=num_tasks,
            arguments=arguments,
            scratch_floats=paged.scratch_floats(group, cache.keys.shape[2], is_latent=spec.latent_rank > 0),
        )

    def _leading_arguments(
        self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, num_groups: int
    ) -> tuple[Argument, ...]:
        """A task takes one of `num_groups` groups of heads, which the kernels count as KV heads."""
        key_dim, value_dim = _padded_dims(spec.head_dim, spec.latent_rank > 0)
        if (cache.num_kv_heads, cache.head_dim, cache.values.shape[3]) != (spec.num_kv_heads, spec.head_dim, value_dim):
            raise ValueError(f"expected pages of {spec.num_kv_heads} KV heads of size {spec.head_dim}")
        if (spec, num_groups) not in self._packed_specs:
            if spec.rope_table is not None:
                checked(spec.rope_table, len(spec.rope_table), min(spec.rotary_dim, spec.head_dim))
            for norm in filter(None, (spec.query_norm, spec.key_norm, spec.value_norm)):
                checked(norm.weight, spec.value_dim)
            optional(spec.sinks, spec.num_heads)
            if spec.query_scales is not None:
                checked(spec.query_scales, len(spec.query_scales))
            self._packed_specs[spec, num_groups] = attention_spec.pack(spec, key_dim, num_groups)
        return (
            checked(qkv, len(qkv), spec.qkv_size),
            ints(batch.positions, len(qkv)),
            ints(batch.rows, len(qkv)),
            ints(batch.page_table, *batch.page_table.shape),
            batch.page_table.shape[1],
            cache.keys,
            cache.values,
            cache.scales,
            self._packed_specs[spec, num_groups],
        )
