"""The decoder that every family loads into: an embedding, a sequence of blocks, and an output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

import torch
from torch import Tensor

from trunkline_kernels.operands import ForwardBatch, Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.blocks.base import EMBEDDED, Block, Cache, Scratch
from trunkline_worker.models.config import ModelConfig, SublayerSpec
from trunkline_worker.models.costs import ModelCosts, model_costs
from trunkline_worker.models.image_tokens import ImageTokens
from trunkline_worker.models.lora.store import AdapterStore
from trunkline_worker.models.partition import stage_layers
from trunkline_worker.models.weights.loader import NO_NORM, Loader, NormSpec, multiplier


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """residual += block(norm(residual)), after each of `post_norms` in turn."""

    norm: Norm
    block: Block
    post_norms: tuple[Norm, ...]
    residual_scalar: Norm | None
    cache_index: int  # Its own place among the sublayers, unless it shares an earlier one's KV cache.
    deepstack_index: int | None = None  # The image features that are added after it.


class Workspace:
    """Activation buffers for up to `max_tokens` tokens, reused by every layer and every step."""

    def __init__(self, model: "Decoder", max_tokens: int) -> None:
        dtype, device = model.kernels.activation_dtype, model.kernels.device
        self._buffers = {
            name: torch.empty(max_tokens, width, dtype=dtype, device=device)
            for name, width in model.costs.scratch_widths.items()
        }
        self.residual, self.hidden, self.delta = (self._buffers[name] for name in ("residual", "hidden", "delta"))

    def scratch(self, num_tokens: int) -> Scratch:
        """The blocks' buffers for one pass. A narrower block gets the start of a buffer, so rows stay contiguous."""

        @cache
        def buffer(name: str, width: int) -> Tensor:
            return self._buffers[name].view(-1)[: num_tokens * width].view(num_tokens, width)

        return buffer


class Pipeline(Protocol):
    """Carries the residual stream between pipeline stages."""

    def receive_from_previous(self, states: Tensor) -> None:
        """Does nothing on the first stage."""

    def send_to_next(self, states: Tensor) -> None:
        """Does nothing on the last stage."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A decoder, or one rank's part of it. The first pipeline stage embeds the tokens, and the last has the head."""

    config: ModelConfig
    costs: ModelCosts  # Of this rank's part.
    kernels: Kernels
    embedding: Matrix | None
    embedding_norm: Norm | None
    is_first_stage: bool
    position_embedding: Matrix | None
    sublayers: list[Sublayer]
    final_norm: Norm
    head: Matrix | None
    multimodal_rope_table: Tensor | None = None  # The attention layers' own, if this stage has any.
    pipeline: Pipeline | None = None
    adapters: AdapterStore | None = None  # With one, `kernels` add each token's LoRA adapter to the products.

    @property
    def matrices(self) -> list[Matrix]:
        matrices = [self.embedding, self.position_embedding, self.head]
        matrices += [matrix for sublayer in self.sublayers for matrix in sublayer.block.matrices]
        return list({id(each): each for each in matrices if each is not None}.values())

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self.matrices)

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[Cache],
        space: Workspace,
        page_tables: Sequence[Tensor] = (),
        images: ImageTokens | None = None,
    ) -> None:
        """Update `caches` with the batch's tokens, and leave each token's final state in `space.hidden`.

        If the blocks do not all use the batch's page table, `page_tables` has one for each. `images` is given only for
        a pass with image tokens.
        """
        kernels, count = self.kernels, len(batch.token_ids)
        residual, hidden, delta = space.residual[:count], space.hidden[:count], space.delta[:count]
        scratch = space.scratch(count)
        if self.adapters is not None:
            self.adapters.select_tokens(batch.rows)
        if images is not None:
            kernels.in_order(partial(images.replace_ids, batch.token_ids))

        # A block's output stays in `delta` until the next norm adds it to the residual, which saves a kernel.
        pending = None
        if self.is_first_stage:
            self._embed(batch, images, residual)
        if EMBEDDED in self.costs.scratch_widths:
            self._embed(batch, images, scratch(EMBEDDED, self.config.hidden_size))
        if self.position_embedding is not None:
            kernels.embed(batch.positions, self.position_embedding, delta)
            pending = delta
        for sublayer in self.sublayers:
            kernels.norm(residual, pending, sublayer.norm, hidden)
            own = replace(batch, page_table=page_tables[sublayer.cache_index]) if page_tables else batch
            sublayer.block.forward(kernels, hidden, delta, own, caches[sublayer.cache_index], scratch)
            for post_norm in sublayer.post_norms:
                kernels.norm(delta, None, post_norm, delta)
            if images is not None and sublayer.deepstack_index is not None:
                kernels.in_order(partial(images.add_deepstack, sublayer.deepstack_index, delta))
            pending = delta
            if sublayer.residual_scalar is not None:
                kernels.norm(residual, delta, sublayer.residual_scalar, residual)
                pending = None
        kernels.norm(residual, pending, self.final_norm, hidden)

    def run_stage(self, forward: Callable[[], None], space: Workspace, num_tokens: int) -> None:
        """Run a forward pass between the exchanges with the other stages, which are never part of a recording."""
        if self.pipeline is not None:
            self.pipeline.receive_from_previous(space.residual[:num_tokens])
        forward()
        if self.pipeline is not None:
            self.pipeline.send_to_next(space.residual[:num_tokens])

    def logits(self, indices: Tensor, space: Workspace, out: Tensor) -> None:
        """Compute the logits that follow the given tokens of the last forward pass."""
        assert self.head is not None
        selected = space.delta[: len(indices)]
        self.kernels.gather(space.hidden, indices, selected)
        if self.adapters is not None:
            self.adapters.select_logits(indices)
        self.kernels.linear(selected, self.head, out)
        if self.config.logit_cap is not None:
            self.kernels.soft_cap(out, self.config.logit_cap)

    def _embed(self, batch: ForwardBatch, images: ImageTokens | None, out: Tensor) -> None:
        assert self.embedding is not None
        self.kernels.embed(batch.token_ids, self.embedding, out)
        if self.embedding_norm is not None:
            self.kernels.norm(out, None, self.embedding_norm, out)
        if images is not None:  # After the norm: a tower's output is already scaled.
            self.kernels.in_order(partial(images.replace_embeddings, out))


def load_decoder(config: ModelConfig, loader: Loader) -> Decoder:
    """Read the part of the model that `loader.shard` holds."""
    shard, width = loader.shard, config.hidden_size

    specs = [(layer, spec) for layer in stage_layers(config, shard) for spec in config.layers[layer]]
    cache_indices = {layer: index for index, (layer, spec) in enumerate(specs) if spec.block.costs(shard).cache}

    def optional_norm(spec: NormSpec | None) -> Norm | None:
        return None if spec is None or spec == NO_NORM else loader.norm(spec, width)

    def load_sublayer(index: int, layer: int, spec: SublayerSpec) -> Sublayer:
        has_deepstack = config.images and layer < config.images.num_deepstack and spec is config.layers[layer][-1]
        return Sublayer(
            norm=loader.norm(spec.norm, width),
            block=spec.block.load(loader),
            post_norms=tuple(filter(None, map(optional_norm, (spec.post_norm, multiplier(spec.multiplier))))),
            residual_scalar=loader.scalar(spec.residual_scalar_name, width) if spec.residual_scalar_name else None,
            cache_index=index if spec.kv_layer is None else cache_indices[spec.kv_layer],
            deepstack_index=layer if has_deepstack else None,
        )

    has_embedding = shard.is_first or config.reuses_embedding
    embedding, head = loader.embedding_and_head(
        config.embedding_name, config.vocab_size, width, config.tied_embeddings, has_embedding
    )
    position_embedding = None
    if config.position_embedding_name and shard.is_first:
        position_embedding = loader.table(config.position_embedding_name, config.max_positions, width)
    sublayers = [load_sublayer(index, layer, spec) for index, (layer, spec) in enumerate(specs)]
    costs, rope_table = model_costs(config, shard), None
    if config.images and (rope := config.images.rope) and costs.attention:
        rope_table = loader.constant(rope, partial(rope.table, loader.max_model_len))
    return Decoder(
        config=config,
        costs=costs,
        kernels=loader.kernels,
        embedding=embedding,
        embedding_norm=optional_norm(config.embedding_norm),
        is_first_stage=shard.is_first,
        position_embedding=position_embedding,
        sublayers=sublayers,
        # An earlier stage runs the final norm only for its sum into the residual, so any norm's weights will do.
        final_norm=loader.norm(config.final_norm, width) if shard.is_last else sublayers[-1].norm,
        head=head,
        multimodal_rope_table=rope_table,
    )
