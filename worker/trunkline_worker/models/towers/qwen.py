"""The tower of Qwen3-VL and Qwen3.5. An image keeps its shape, and its patches come in the squares that are merged."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_protos.images import layout
from trunkline_protos.images.layout import ImageLayout
from trunkline_worker.models.towers.family import TowerFamily
from trunkline_worker.models.towers.layers import PlainLayer, is_exact_gelu, rope_of, squares
from trunkline_worker.models.towers.network import Head, Network, Shape, Tile
from trunkline_worker.models.towers.weights import TowerWeights

_EPS = 1e-6


def _describe(config: Any, processor: Any) -> tuple[ImageLayout, Shape]:
    tower = config.vision_config
    described = ImageLayout(
        family=layout.QWEN3_VL,
        token_id=config.image_token_id,
        start_token_id=config.vision_start_token_id,
        end_token_id=config.vision_end_token_id,
        cell_pixels=tower.patch_size * tower.spatial_merge_size,
        min_pixels=processor.size["shortest_edge"],
        max_pixels=processor.size["longest_edge"],
    )
    return described, Shape(
        width=tower.hidden_size,
        inner_width=tower.intermediate_size,
        num_layers=tower.depth,
        num_heads=tower.num_heads,
        head_dim=tower.hidden_size // tower.num_heads,
        patch_values=3 * tower.temporal_patch_size * tower.patch_size**2,
        patches_per_token=tower.spatial_merge_size**2,
    )


def _tiles(config: Any, arrays: Mapping[str, Any]) -> list[Tile]:
    ((_, rows, columns),) = arrays["image_grid_thw"].tolist()
    return [Tile(torch.from_numpy(arrays["pixel_values"]), rows, columns)]


def _load(config: Any, shape: Shape, weights: TowerWeights) -> Network:
    tower, operations, width = config.vision_config, weights.operations, shape.width
    side, merged_width = math.isqrt(tower.num_position_embeddings), shape.patches_per_token * width
    table = weights.floats("pos_embed.weight", side * side, width).view(1, side, side, width).permute(0, 3, 1, 2)
    theta = (getattr(tower, "rope_parameters", None) or {}).get("rope_theta", 10000.0)

    def in_patch_order(x: Tensor, tile: Tile) -> Tensor:
        return squares(x, tile, tower.spatial_merge_size).flatten(0, 1)

    def place(tile: Tile) -> Tensor:
        stretched = functional.interpolate(table, (tile.rows, tile.columns), mode="bilinear", align_corners=True)
        return in_patch_order(stretched.permute(0, 2, 3, 1).reshape(-1, width), tile)

    def rope(tile: Tile) -> Tensor:
        axes = (torch.arange(count, device=operations.device) for count in (tile.rows, tile.columns))
        return rope_of(in_patch_order(torch.cartesian_prod(*axes), tile), shape.head_dim, theta)

    def load_layer(name: str) -> PlainLayer:
        return PlainLayer(
            operations=operations,
            shape=shape,
            attention_norm=weights.layer_norm(f"{name}.norm1", width, _EPS),
            qkv=weights.matrix(f"{name}.attn.qkv", outputs=3 * width, inputs=width),
            output=weights.matrix(f"{name}.attn.proj", outputs=width, inputs=width),
            mlp_norm=weights.layer_norm(f"{name}.norm2", width, _EPS),
            up=weights.matrix(f"{name}.mlp.linear_fc1", outputs=shape.inner_width, inputs=width),
            down=weights.matrix(f"{name}.mlp.linear_fc2", outputs=width, inputs=shape.inner_width),
            is_exact_gelu=is_exact_gelu(tower.hidden_act),
        )

    def load_merger(name: str, norm_width: int) -> Head:
        norm = weights.layer_norm(f"{name}.norm", norm_width, _EPS)
        up = weights.matrix(f"{name}.linear_fc1", outputs=merged_width, inputs=merged_width)
        down = weights.matrix(f"{name}.linear_fc2", outputs=config.text_config.hidden_size, inputs=merged_width)

        def project(x: Tensor) -> Tensor:
            normed = operations.norm(x.view(-1, norm_width), norm).view(x.shape)
            return operations.linear(operations.gelu_linear(normed, up, is_exact=True), down)

        flops = 2 * merged_width * (merged_width + down.num_outputs)
        return Head(group=lambda x, tile: x.view(-1, merged_width), project=project, flops=flops)

    embedding = weights.matrix("patch_embed.proj", outputs=width, inputs=shape.patch_values)
    tapped = tower.deepstack_visual_indexes if config.model_type.startswith("qwen3_vl") else []
    return Network(
        operations=operations,
        shape=shape,
        embed=partial(operations.linear, matrix=embedding),
        place=place,
        rope=rope,
        layers=[load_layer(f"blocks.{index}") for index in range(shape.num_layers)],
        head=load_merger("merger", width),
        taps={
            each: load_merger(f"deepstack_merger_list.{tapped.index(each)}", merged_width) for each in sorted(tapped)
        },
    )


QWEN = TowerFamily(processor="Qwen2VLImageProcessor", describe=_describe, tiles=_tiles, load=_load)
