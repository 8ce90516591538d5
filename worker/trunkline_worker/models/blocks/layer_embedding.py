"""Gemma 4's per-layer embeddings: each layer looks the token up again, and the residual stream gates what it finds.

out = projection(f(gate(x)) * (table[token] * sqrt(size) + norm(mixer(embedding) / sqrt(hidden size))) / sqrt(2))
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from trunkline_kernels.operands import Activation, ForwardBatch, Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.blocks.base import EMBEDDED, BlockCosts, Cache, Scratch
from trunkline_worker.models.shard import Part, Shard
from trunkline_worker.models.weights.loader import Loader, NormSpec, multiplier


@dataclass(frozen=True, kw_only=True)
class LayerEmbedding:
    table: Matrix
    mixer: Matrix
    mixer_norm: Norm
    multiplier: Norm
    gate: Matrix
    activation: Activation
    projection: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.table, self.mixer, self.gate, self.projection

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        found, product = scratch("activated", self.table.num_inputs), scratch("up", self.table.num_inputs)
        kernels.embed(batch.token_ids, self.table, found)
        kernels.linear(scratch(EMBEDDED, x.shape[1]), self.mixer, product)
        kernels.norm(product, None, self.mixer_norm, product)
        kernels.norm(found, product, self.multiplier, found)
        kernels.linear(x, self.gate, product)
        kernels.gate(product, self.activation, found, found)
        kernels.linear(found, self.projection, out)


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingSpec:
    """Every tensor-parallel rank holds the whole block."""

    hidden_size: int
    vocab_size: int
    own: Part  # This layer's columns of the table and outputs of the mixer, which are stored for all layers together.
    activation: Activation
    eps: float
    prefix: str

    def costs(self, shard: Shard) -> BlockCosts:
        weights = 3 * self.hidden_size * self.own.size
        return BlockCosts(
            stored_weights=weights,
            active_weights=weights,
            table_weights=self.vocab_size * self.own.size,
            token_flops=2 * weights,
            scratch_widths={"up": self.own.size, "activated": self.own.size, EMBEDDED: self.hidden_size},
            projections=((self.hidden_size, self.own.size),) * 3,
        )

    def cannot_split(self, tensor_size: int) -> str | None:
        return None

    def outline(self) -> Mapping[str, object]:
        return {"activation": self.activation.name}

    def load(self, loader: Loader) -> LayerEmbedding:
        size, hidden = self.own.size, Part.whole(self.hidden_size)
        # A constant factor before a norm changes only its eps, and sqrt(size) is taken out of the sum.
        norm = NormSpec("per_layer_projection_norm", self.eps * self.hidden_size, multiplier=size**-0.5)
        return LayerEmbedding(
            table=loader.columns("embed_tokens_per_layer", self.vocab_size, self.own),
            mixer=loader.linear("", ["per_layer_model_projection"], inputs=hidden, outputs=[self.own]),
            mixer_norm=loader.norm(norm, size),
            multiplier=loader.norm(multiplier((size / 2) ** 0.5), size),
            gate=loader.linear(self.prefix, ["per_layer_input_gate"], inputs=hidden, outputs=[Part.whole(size)]),
            activation=self.activation,
            projection=loader.linear(self.prefix, ["per_layer_projection"], inputs=Part.whole(size), outputs=[hidden]),
        )
