"""The decoder that every family loads into, written over the kernel operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trunkline_kernels.operations import ForwardBatch, Kernels, KVLayer, Matrix, Norm, Rotary
from trunkline_worker.models.config import ModelConfig


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    rotary: Rotary | None
    output: Matrix
    mlp_norm: Norm
    up: Matrix  # Gate and up together, when the MLP is gated.
    down: Matrix


class Workspace:
    """The activations of up to `num_tokens` tokens, reused by every layer and every step."""

    def __init__(self, config: ModelConfig, kernels: Kernels, num_tokens: int) -> None:
        def buffer(width: int) -> Tensor:
            return torch.empty(num_tokens, width, dtype=kernels.activation_dtype, device=kernels.device)

        self.residual = buffer(config.hidden_size)
        self.hidden = buffer(config.hidden_size)
        self.delta = buffer(config.hidden_size)
        self.qkv = buffer(config.qkv_size)
        self.heads = buffer(config.num_heads * config.head_dim)
        self.up = buffer(config.up_size)
        self.activated = buffer(config.intermediate_size)


class Relay(Protocol):
    """Between a pipeline's stages. Each call does nothing at its own end of the pipeline."""

    def receive(self, states: Tensor) -> None: ...

    def pass_on(self, states: Tensor) -> None: ...


@dataclass(frozen=True)
class Decoder:
    """Or a stage of one: only the first has the embedding, and only the last the head."""

    config: ModelConfig
    kernels: Kernels
    embedding: Matrix | None
    position_embedding: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix | None
    relay: Relay | None = None

    @property
    def matrices(self) -> list[Matrix]:
        matrices = [self.embedding, self.position_embedding, self.head]
        matrices += [each for layer in self.layers for each in (layer.qkv, layer.output, layer.up, layer.down)]
        return list({id(each): each for each in matrices if each is not None}.values())

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self.matrices)

    def forward(self, batch: ForwardBatch, caches: list[KVLayer], space: Workspace) -> None:
        """Write the batch's KV, and leave each token's final state in `space.hidden`."""
        kernels, config, count = self.kernels, self.config, len(batch.token_ids)
        residual, hidden, delta = space.residual[:count], space.hidden[:count], space.delta[:count]
        qkv, heads, up, activated = space.qkv[:count], space.heads[:count], space.up[:count], space.activated[:count]

        # A block's output stays in `delta` until the next norm adds it to the residual.
        pending = None
        if self.embedding is not None:
            kernels.embed(batch.token_ids, self.embedding, residual)
        if self.position_embedding is not None:
            kernels.embed(batch.positions, self.position_embedding, delta)
            pending = delta
        for layer, cache, scale, window in zip(
            self.layers, caches, config.attention_scales, config.windows, strict=True
        ):
            kernels.norm(residual, pending, layer.attention_norm, hidden)
            kernels.linear(hidden, layer.qkv, qkv)
            kernels.store_kv(qkv, layer.rotary, batch, cache)
            kernels.attend(qkv, batch, cache, scale, window, heads)
            kernels.linear(heads, layer.output, delta)
            kernels.norm(residual, delta, layer.mlp_norm, hidden)
            kernels.linear(hidden, layer.up, up)
            kernels.activate(up, config.activation, activated)
            kernels.linear(activated, layer.down, delta)
            pending = delta
        kernels.norm(residual, pending, self.final_norm, hidden)

    def run_stage(self, forward: Callable[[], None], space: Workspace, num_tokens: int) -> None:
        """`forward` may be a recording. The exchanges with other stages stay out of it."""
        if self.relay is not None:
            self.relay.receive(space.residual[:num_tokens])
        forward()
        if self.relay is not None:
            self.relay.pass_on(space.residual[:num_tokens])

    def logits(self, indices: Tensor, space: Workspace, out: Tensor) -> None:
        """The logits after the given tokens of the last forward pass."""
        assert self.head is not None
        selected = space.delta[: len(indices)]
        self.kernels.gather(space.hidden, indices, selected)
        self.kernels.linear(selected, self.head, out)
