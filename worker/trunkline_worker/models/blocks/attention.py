"""Causal self-attention over the paged KV cache, with grouped queries, RoPE, QK norm and a sliding window."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial

import torch
from torch import Tensor

from trunkline_kernels.operands import Activation, AttentionSpec, ForwardBatch, KVLayer, Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.blocks.base import BlockCosts, Cache, KVCacheSpec, Scratch
from trunkline_worker.models.blocks.rope import QueryScaling, Rope
from trunkline_worker.models.shard import Part, Shard
from trunkline_worker.models.weights.loader import Loader, NormSpec


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    qkv: Matrix
    wide_norms: tuple[tuple[int, Norm], ...]  # Norms across all heads, each with its first column.
    attention: AttentionSpec
    gate: Matrix | None
    output: Matrix
    sees_whole_images: bool = False

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(filter(None, (self.qkv, self.gate, self.output)))

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        assert isinstance(cache, KVLayer)
        qkv, heads = scratch("qkv", self.attention.qkv_size), scratch("heads", self.attention.query_size)
        kernels.linear(x, self.qkv, qkv)
        for start, norm in self.wide_norms:
            kernels.norm_columns(qkv, start, norm)
        if batch.lookahead is not None and not self.sees_whole_images:
            batch = replace(batch, lookahead=None)
        kernels.store_kv(qkv, self.attention, batch, cache)
        kernels.attend(qkv, self.attention, batch, cache, heads)
        if self.gate is not None:
            kernels.linear(x, self.gate, gates := scratch("qkv", self.attention.query_size))
            kernels.gate(gates, Activation.SIGMOID, heads, heads)
        kernels.linear(heads, self.output, out)


@dataclass(frozen=True, kw_only=True)
class SelfAttentionSpec:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    rope: Rope | None = None
    query_scaling: QueryScaling | None = None
    shares_kv: bool = False  # It has only queries. Its `SublayerSpec` says whose KV cache it reads.
    sees_whole_images: bool = False  # Attention is bidirectional inside an image.

    # Where the weights are in the checkpoint.
    prefix: str
    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # Or one name, if the three are stored fused.
    output_name: str = "o_proj"
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    norms_span_heads: bool = False  # The query and key norms take all heads together, not each by itself.
    sinks_name: str | None = None
    # The sigmoid of this projection multiplies the heads' outputs. If it is the queries' projection, each head's gates
    # follow its queries.
    gate_name: str | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    transposed: bool = False  # Stored as [inputs, outputs].

    def queries(self, shard: Shard) -> Part:
        return shard.split(self.num_heads * self.head_dim)

    def keys(self, shard: Shard) -> Part:
        """With fewer KV heads than ranks, each KV head is copied to all the ranks whose queries use it."""
        start = shard.split(self.num_kv_heads).start * self.head_dim
        size = max(1, self.num_kv_heads // shard.tensor_size) * self.head_dim
        return Part(self.num_kv_heads * self.head_dim, start, start + size)

    def costs(self, shard: Shard) -> BlockCosts:
        query_size, key_size = self.queries(shard).size, 0 if self.shares_kv else self.keys(shard).size
        weights = self.hidden_size * ((3 if self.gate_name else 2) * query_size + 2 * key_size)
        widths = [query_size] * (3 if self.gate_name else 2) + [key_size] * (0 if self.shares_kv else 2)
        return BlockCosts(
            stored_weights=weights,
            active_weights=weights,
            token_flops=2 * weights,
            attention_pair_flops=4 * query_size,
            window=self.window,
            scratch_widths={"qkv": query_size + 2 * key_size, "heads": query_size},
            projections=tuple((self.hidden_size, width) for width in widths),
            cache=None if self.shares_kv else KVCacheSpec(key_size // self.head_dim, self.head_dim),
        )

    def cannot_split(self, tensor_size: int) -> str | None:
        kv_heads_fit = self.num_kv_heads % tensor_size == 0 or tensor_size % self.num_kv_heads == 0
        if self.num_heads % tensor_size == 0 and kv_heads_fit:
            return None
        return f"{self.num_heads} heads and {self.num_kv_heads} KV heads"

    def outline(self) -> Mapping[str, object]:
        return {
            "num_heads": self.num_heads,
            "num_kv_heads": self.num_kv_heads,
            "window": self.window,
            "scale": f"{self.scale:.4g}",
            "rope": self.rope and self.rope.outline(),
        } | ({"query_scaling": astuple(self.query_scaling)} if self.query_scaling else {})

    def load(self, loader: Loader) -> SelfAttention:
        hidden, queries, keys = Part.whole(self.hidden_size), self.queries(loader.shard), self.keys(loader.shard)

        def by_position(source: Rope | QueryScaling | None) -> Tensor | None:
            return loader.constant(source, partial(source.table, loader.max_model_len)) if source else None

        def head_norm(spec: NormSpec | None) -> Norm | None:
            return loader.norm(spec, self.head_dim) if spec and not self.norms_span_heads else None

        sinks = loader.shard.split(self.num_heads)
        attention = AttentionSpec(
            num_heads=queries.size // self.head_dim,
            num_kv_heads=keys.size // self.head_dim,
            head_dim=self.head_dim,
            scale=self.scale,
            window=self.window,
            rope_table=by_position(self.rope),
            query_scales=by_position(self.query_scaling),
            query_norm=head_norm(self.query_norm),
            key_norm=head_norm(self.key_norm),
            value_norm=head_norm(self.value_norm),
            sinks=loader.vector(f"{self.prefix}.{self.sinks_name}", sinks) if self.sinks_name else None,
            shares_kv=self.shares_kv,
        )
        norms = [(0, self.query_norm, queries), (queries.size, self.key_norm, keys)] if self.norms_span_heads else []
        stored_queries, gates, is_fused = queries, queries, self.gate_name == self.qkv_names[0]
        if is_fused:
            rows = torch.arange(2 * queries.total).view(self.num_heads, 2, self.head_dim)
            stored_queries, gates = (queries._replace(total=rows.numel(), order=rows[:, i].flatten()) for i in (0, 1))
        outputs = [stored_queries] if self.shares_kv else [stored_queries, keys, keys]
        linear = partial(loader.linear, self.prefix, transposed=self.transposed)
        gate = partial(linear, inputs=hidden, outputs=[gates], has_bias=is_fused and self.qkv_bias)
        return SelfAttention(
            qkv=linear(self.qkv_names[: len(outputs)], inputs=hidden, outputs=outputs, has_bias=self.qkv_bias),
            wide_norms=tuple((start, loader.norm(spec, part)) for start, spec, part in norms if spec),
            attention=attention,
            gate=gate([self.gate_name]) if self.gate_name else None,
            output=linear([self.output_name], inputs=queries, outputs=[hidden], has_bias=self.output_bias),
            sees_whole_images=self.sees_whole_images,
        )
