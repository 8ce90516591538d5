"""Gemma 4's tower. An image keeps its shape, and squares of patches are averaged into tokens."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trunkline_kernels.operands import Norm
from trunkline_protos.images import layout
from trunkline_protos.images.layout import ImageLayout
from trunkline_worker.config import StartupError
from trunkline_worker.models.towers.family import TowerFamily
from trunkline_worker.models.towers.layers import is_exact_gelu, rope_of, rotate, squares
from trunkline_worker.models.towers.network import Head, Network, Shape, Tile
from trunkline_worker.models.towers.operations import Operations
from trunkline_worker.models.towers.weights import TowerWeights

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class _Layer:
    operations: Operations
    shape: Shape
    qkv: tuple[Linear, ...]
    qkv_norms: tuple[Norm, ...]
    output: Linear
    gate: Linear
    up: Linear
    down: Linear
    norms: tuple[Norm, ...]  # Before and after the attention, and before and after the MLP.

    def project(self, x: Tensor, rope: Tensor | None) -> Tensor:
        assert rope is not None
        operations, shape, count = self.operations, self.shape, len(x)
        normed, parts = operations.norm(x, self.norms[0]), []
        for linear, norm in zip(self.qkv, self.qkv_norms, strict=True):
            heads = operations.norm(linear(normed).view(count, -1, shape.head_dim), norm)
            parts.append(heads.repeat_interleave(shape.num_heads // heads.shape[1], 1))
        qkv = torch.stack(parts, 1)
        by_axis = qkv.view(count, 3, shape.num_heads, 2, -1)[:, :2]  # Each half of a head rotates with one axis.
        by_axis.copy_(rotate(by_axis, *rope[:, :, None, None].unbind(1)))
        return qkv

    def finish(self, x: Tensor, heads: Tensor) -> None:
        operations = self.operations
        x += operations.norm(self.output(heads), self.norms[1])
        normed = operations.norm(x, self.norms[2])
        x += operations.norm(self.down(operations.gelu(self.gate(normed)) * self.up(normed)), self.norms[3])


def _describe(config: Any, processor: Any) -> tuple[ImageLayout, Shape]:
    tower = config.vision_config
    if is_exact_gelu(tower.hidden_activation):
        raise StartupError("its activation is gelu, and only gelu_pytorch_tanh is supported")
    described = ImageLayout(
        family=layout.GEMMA4,
        token_id=config.image_token_id,
        start_token_id=config.boi_token_id,
        end_token_id=config.eoi_token_id,
        cell_pixels=tower.patch_size * tower.pooling_kernel_size,
        tokens=processor.max_soft_tokens,
    )
    return described, Shape(
        width=tower.hidden_size,
        inner_width=tower.intermediate_size,
        num_layers=tower.num_hidden_layers,
        num_heads=tower.num_attention_heads,
        head_dim=tower.head_dim,
        patch_values=3 * tower.patch_size**2,
        patches_per_token=tower.pooling_kernel_size**2,
        is_gated=True,
    )


def _tiles(config: Any, arrays: Mapping[str, Any]) -> list[Tile]:
    """The processor pads the patches, which are in row order, to the most that an image may have."""
    columns, rows = (arrays["image_position_ids"][0].max(0) + 1).tolist()
    if max(rows, columns) > config.vision_config.position_embedding_size:
        raise ValueError("it is too thin for the model's position embeddings")
    return [Tile(2 * (torch.from_numpy(arrays["pixel_values"][0, : rows * columns]) - 0.5), rows, columns)]


def _load_layer(name: str, tower: Any, shape: Shape, weights: TowerWeights) -> _Layer:
    operations, width, eps = weights.operations, shape.width, tower.rms_norm_eps

    def load(module: str, outputs: int, inputs: int) -> Linear:
        matrix = weights.matrix(f"{name}.{module}.linear", outputs=outputs, inputs=inputs)
        if not tower.use_clipped_linears:
            return lambda x: operations.linear(x, matrix)
        before, after = (
            [float(weights.read(f"{name}.{module}.{side}_{bound}")) for bound in ("min", "max")]
            for side in ("input", "output")
        )
        return lambda x: operations.linear(x.clamp(*before), matrix).clamp_(*after)

    query_width, kv_width = shape.num_heads * shape.head_dim, tower.num_key_value_heads * shape.head_dim
    query_norm, key_norm = (weights.rms_norm(f"{name}.self_attn.{each}_norm", shape.head_dim, eps) for each in "qk")
    query_norm.weight.mul_(math.sqrt(shape.head_dim))  # This model does not scale its scores, and `attend` does.
    places = "input", "post_attention", "pre_feedforward", "post_feedforward"
    return _Layer(
        operations=operations,
        shape=shape,
        qkv=tuple(load(f"self_attn.{each}_proj", query_width if each == "q" else kv_width, width) for each in "qkv"),
        qkv_norms=(query_norm, key_norm, weights.rms_norm(None, shape.head_dim, eps)),
        output=load("self_attn.o_proj", width, query_width),
        gate=load("mlp.gate_proj", shape.inner_width, width),
        up=load("mlp.up_proj", shape.inner_width, width),
        down=load("mlp.down_proj", width, shape.inner_width),
        norms=tuple(weights.rms_norm(f"{name}.{place}_layernorm", width, eps) for place in places),
    )


def _load(config: Any, shape: Shape, weights: TowerWeights) -> Network:
    tower, operations, width = config.vision_config, weights.operations, shape.width
    embedding = weights.matrix("patch_embedder.input_proj", outputs=width, inputs=shape.patch_values)
    table = weights.read("patch_embedder.position_embedding_table", 2, tower.position_embedding_size, width)
    table = table.to(operations.device, copy=True)
    matrix = weights.matrix("embed_vision.embedding_projection", outputs=config.text_config.hidden_size, inputs=width)
    norm = weights.rms_norm(None, width, tower.rms_norm_eps)
    standard = [weights.floats(name, width) for name in ("std_bias", "std_scale")] if tower.standardize else None

    def place(tile: Tile) -> Tensor:
        return (table[0, : tile.columns].float() + table[1, : tile.rows, None]).flatten(0, 1)

    def rope(tile: Tile) -> Tensor:
        axes = (torch.arange(count, device=operations.device) for count in (tile.rows, tile.columns))
        return rope_of(torch.cartesian_prod(*axes).flip(1), shape.head_dim, tower.rope_parameters["rope_theta"])

    def pool(x: Tensor, tile: Tile) -> Tensor:
        pooled = squares(x, tile, tower.pooling_kernel_size).float().mean(1) * math.sqrt(width)
        return operations.norm((pooled - standard[0]) * standard[1] if standard else pooled, norm).to(x.dtype)

    return Network(
        operations=operations,
        shape=shape,
        embed=lambda patches: operations.linear(patches, embedding),
        place=place,
        rope=rope,
        layers=[_load_layer(f"encoder.layers.{index}", tower, shape, weights) for index in range(shape.num_layers)],
        head=Head(group=pool, project=lambda x: operations.linear(x, matrix), flops=2 * width * matrix.num_outputs),
    )


GEMMA4 = TowerFamily(processor="Gemma4ImageProcessor", describe=_describe, tiles=_tiles, load=_load)
