"""Multi-head latent attention (MLA), which caches one latent and one RoPE key for each token, shared by all heads.

A head's key and value are projections of the latent, and they are never computed. The key's projection is absorbed
into the query, and the value's is applied to the weighted sum of the latents.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trunkline_kernels.operands import AttentionSpec, ForwardBatch, KVLayer, Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_worker.config import StartupError
from trunkline_worker.models.blocks.base import BlockCosts, Cache, Scratch
from trunkline_worker.models.blocks.rope import Rope
from trunkline_worker.models.shard import Part, Shard
from trunkline_worker.models.weights.loader import Loader, NormSpec
from trunkline_worker.models.weights.targets import Piece, Targets, Use

_NORM_EPS = 1e-6  # Of both inner norms. As in transformers, it does not follow `rms_norm_eps`.


@dataclass(frozen=True)
class LatentCacheSpec:
    rank: int
    rope_dim: int

    @property
    def values_per_token(self) -> int:
        return self.rank + self.rope_dim

    def page_bytes(self, kernels: Kernels, dtype: torch.dtype) -> int:
        return kernels.kv_page_bytes(1, self.values_per_token, dtype, self.rank)

    def allocate(self, kernels: Kernels, dtype: torch.dtype, num_pages: int) -> KVLayer:
        return kernels.kv_layer(num_pages, 1, self.values_per_token, dtype, self.rank)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    query_down: tuple[Matrix, Norm] | None
    query: Matrix
    latent: Matrix
    key_up: Matrix  # For each head, transposed.
    attention: AttentionSpec
    value_up: Matrix  # For each head.
    output: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *(self.query_down or ())[:1], self.query, self.latent, self.key_up, self.value_up, self.output

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        assert isinstance(cache, KVLayer)
        spec = self.attention
        kernels.linear(x, self.latent, latents := scratch("latents", spec.head_dim))
        if self.query_down is not None:
            down, norm = self.query_down
            kernels.linear(x, down, x := scratch("query_latents", down.num_outputs))
            kernels.norm(x, None, norm, x)
        kernels.linear(x, self.query, queries := scratch("heads", self.query.num_outputs))
        kernels.head_linear(queries, self.key_up, absorbed := scratch("qkv", spec.query_size))
        kernels.store_latent(latents, queries, spec, batch, cache, absorbed)
        kernels.attend(absorbed, spec, batch, cache, sums := scratch("heads", spec.output_size))
        kernels.head_linear(sums, self.value_up, heads := scratch("qkv", spec.num_heads * self.value_up.num_outputs))
        kernels.linear(heads, self.output, out)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Under tensor parallelism the heads are split, and every rank computes and caches the whole latent."""

    hidden_size: int
    num_heads: int
    query_rank: int | None  # With None, the queries are one projection.
    kv_rank: int
    nope_dim: int  # The dimensions of a head's query and key that are not rotated. They come first.
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    rope_interleaved: bool  # RoPE pairs adjacent dimensions, not those of the two halves.

    # Where the weights are in the checkpoint.
    prefix: str
    has_bias: bool = False

    @property
    def latent_size(self) -> int:
        return self.kv_rank + self.rope_dim

    def heads(self, shard: Shard) -> Part:
        return shard.split(self.num_heads)

    def costs(self, shard: Shard) -> BlockCosts:
        heads, query_rank, query_dim = self.heads(shard).size, self.query_rank or 0, self.nope_dim + self.rope_dim
        query_weights = (query_rank or self.hidden_size) * query_dim
        head_weights = self.kv_rank * (self.nope_dim + self.value_dim) + self.value_dim * self.hidden_size
        weights = self.hidden_size * (query_rank + self.latent_size) + heads * (query_weights + head_weights)
        widths = {
            "latents": self.latent_size,
            "heads": heads * max(query_dim, self.kv_rank),
            "qkv": heads * max(self.latent_size, self.value_dim),
        }
        projections = (
            *[(self.hidden_size, query_rank)] * bool(query_rank),
            (query_rank or self.hidden_size, heads * query_dim),
            (self.hidden_size, self.latent_size),
            *[(self.nope_dim, self.kv_rank), (self.kv_rank, self.value_dim)] * heads,
            (heads * self.value_dim, self.hidden_size),
        )
        return BlockCosts(
            stored_weights=weights,
            active_weights=weights,
            token_flops=2 * weights,
            attention_pair_flops=2 * heads * (self.latent_size + self.kv_rank),
            scratch_widths=widths | ({"query_latents": query_rank} if query_rank else {}),
            projections=projections,
            cache=LatentCacheSpec(self.kv_rank, self.rope_dim),
        )

    def cannot_split(self, tensor_size: int) -> str | None:
        return f"{self.num_heads} heads" if self.num_heads % tensor_size else None

    def outline(self) -> Mapping[str, object]:
        return {
            "num_heads": self.num_heads,
            "scale": f"{self.scale:.4g}",
            "rope": self.rope.outline(),
            "latent": (self.nope_dim, self.rope_dim, self.rope_interleaved),
        }

    def load(self, loader: Loader) -> LatentAttention:
        hidden, query_dim = Part.whole(self.hidden_size), self.nope_dim + self.rope_dim
        linear = partial(loader.linear, self.prefix)

        def norm(name: str, width: int) -> Norm:
            return loader.norm(NormSpec(f"{self.prefix}.{name}", _NORM_EPS), width)

        query_name, query_inputs, query_down = "q_proj", hidden, None
        if self.query_rank:
            query_name, query_inputs = "q_b_proj", Part.whole(self.query_rank)
            down = linear(["q_a_proj"], inputs=hidden, outputs=[query_inputs], has_bias=self.has_bias)
            query_down = down, norm("q_a_layernorm", self.query_rank)
        queries = self._in_rope_order(loader.shard.split(self.num_heads * query_dim), query_dim)
        latents = self._in_rope_order(Part.whole(self.latent_size), self.latent_size)
        values = loader.shard.split(self.num_heads * self.value_dim)
        up = self._read_up_projection(loader)
        block = LatentAttention(
            query_down=query_down,
            query=linear([query_name], inputs=query_inputs, outputs=[queries]),
            latent=linear(["kv_a_proj_with_mqa"], inputs=hidden, outputs=[latents], has_bias=self.has_bias),
            key_up=loader.kernels.head_matrix(up[:, : self.nope_dim].mT),
            attention=AttentionSpec(
                num_heads=len(up),
                num_kv_heads=1,
                head_dim=self.latent_size,
                latent_rank=self.kv_rank,
                scale=self.scale,
                key_norm=norm("kv_a_layernorm", self.kv_rank),
                rope_table=loader.constant(self.rope, partial(self.rope.table, loader.max_model_len)),
            ),
            value_up=loader.kernels.head_matrix(up[:, self.nope_dim :]),
            output=linear(["o_proj"], inputs=values, outputs=[hidden], has_bias=self.has_bias),
        )
        if loader.targets is not None:
            self._add_up_targets(loader.targets, block, self.heads(loader.shard))
        return block

    def _add_up_targets(self, targets: Targets, block: LatentAttention, heads: Part) -> None:
        """An update of kv_b_proj is absorbed as its weight is, head by head."""
        name, size, latent = f"{self.prefix}.kv_b_proj", self.nope_dim + self.value_dim, Part.whole(self.kv_rank)

        def pieces(start: int, stop: int, use: Use) -> list[Piece]:
            rows = (
                Part(size, start, stop).inside(heads.total * size, i * size) for i in range(heads.start, heads.stop)
            )
            return [Piece(name, each, latent, use) for each in rows]

        keys, values = pieces(0, self.nope_dim, Use.TRANSPOSED), pieces(self.nope_dim, size, Use.PRODUCT)
        targets.add_heads(block.key_up, keys, self.nope_dim + self.rope_dim, self.latent_size)
        targets.add_heads(block.value_up, values, self.kv_rank, self.value_dim)

    def _in_rope_order(self, outputs: Part, head_size: int) -> Part:
        """Read interleaved RoPE dimensions as two halves. Queries and keys are reordered alike, so no score changes."""
        if not self.rope_interleaved:
            return outputs
        heads, first = torch.arange(outputs.total).view(-1, head_size), head_size - self.rope_dim
        order = torch.cat([heads[:, :first], heads[:, first::2], heads[:, first + 1 :: 2]], dim=1)
        return outputs._replace(order=order.flatten())

    def _read_up_projection(self, loader: Loader) -> Tensor:
        """This rank's heads of kv_b_proj, as [heads, nope_dim + value_dim, kv_rank].

        It is dequantized, because the keys' part is multiplied along its outputs, across the quantization groups.
        """
        name, head_size = f"{self.prefix}.kv_b_proj", self.nope_dim + self.value_dim
        rows, checkpoint, scheme = (
            loader.shard.split(self.num_heads * head_size),
            loader.checkpoint,
            loader.precision.scheme,
        )
        if scheme and (quantized := scheme.read(checkpoint, name, rows, Part.whole(self.kv_rank))) is not None:
            weight = quantized.dequantize()
        else:
            weight = checkpoint.read(f"{name}.weight", rows.total, self.kv_rank)[rows.span]
        # AutoGPTQ gives every layer a bias of zeros.
        if f"{name}.bias" in checkpoint and checkpoint.read(f"{name}.bias", rows.total).any():
            raise StartupError(f"{name}.bias is not zero, and latent attention has no such bias")
        return weight.to(loader.precision.dtype).reshape(-1, head_size, self.kv_rank)
