"""The towers of SmolVLM, Idefics3 and Gemma 3. Each is SigLIP on square tiles, with its own head."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trunkline_kernels.operands import Norm
from trunkline_protos.images import layout
from trunkline_protos.images.layout import ImageLayout
from trunkline_worker.config import StartupError
from trunkline_worker.models.towers.family import TowerFamily
from trunkline_worker.models.towers.layers import PlainLayer, is_exact_gelu, squares
from trunkline_worker.models.towers.network import Head, Network, Shape, Tile
from trunkline_worker.models.towers.weights import TowerWeights


def _shape(tower: Any, patches_per_token: int, tile_tokens: int) -> Shape:
    return Shape(
        width=tower.hidden_size,
        inner_width=tower.intermediate_size,
        num_layers=tower.num_hidden_layers,
        num_heads=tower.num_attention_heads,
        head_dim=tower.hidden_size // tower.num_attention_heads,
        patch_values=3 * tower.patch_size**2,
        patches_per_token=patches_per_token,
        tile_tokens=tile_tokens,
    )


def _describe_idefics3(config: Any, processor: Any) -> tuple[ImageLayout, Shape]:
    tile_pixels = processor.max_image_size["longest_edge"]
    tokens = (tile_pixels // config.vision_config.patch_size // config.scale_factor) ** 2
    described = ImageLayout(
        family=layout.IDEFICS3,
        token_id=config.image_token_id,
        cell_pixels=tile_pixels,
        tokens=tokens,
        longest_edge=processor.size["longest_edge"],
        splits=processor.do_image_splitting,
    )
    return described, _shape(config.vision_config, config.scale_factor**2, tokens)


def _describe_gemma3(config: Any, processor: Any) -> tuple[ImageLayout, Shape]:
    if getattr(processor, "do_pan_and_scan", None):
        raise StartupError("its image processor sets do_pan_and_scan, which is not supported")
    tower, tokens = config.vision_config, config.mm_tokens_per_image
    described = ImageLayout(
        family=layout.GEMMA3,
        token_id=config.image_token_index,
        start_token_id=config.boi_token_index,
        end_token_id=config.eoi_token_index,
        tokens=tokens,
    )
    return described, _shape(tower, (tower.image_size // tower.patch_size) ** 2 // tokens, tokens)


def _tiles(config: Any, arrays: Mapping[str, Any]) -> list[Tile]:
    pixels, size = torch.from_numpy(arrays["pixel_values"]), config.vision_config.patch_size
    # [tiles, channels, rows, columns, size, size]
    cut = pixels.reshape(-1, *pixels.shape[-3:]).unfold(2, size, size).unfold(3, size, size)
    return [Tile(each.permute(1, 2, 0, 3, 4).reshape(-1, 3 * size**2), *each.shape[1:3]) for each in cut]


def _load_idefics3(config: Any, shape: Shape, weights: TowerWeights) -> Network:
    operations, inputs = weights.operations, shape.patches_per_token * shape.width
    matrix = weights.matrix("connector.modality_projection.proj", outputs=config.text_config.hidden_size, inputs=inputs)
    norm = weights.layer_norm("post_layernorm", shape.width, config.vision_config.layer_norm_eps)
    head = Head(
        group=lambda x, tile: squares(operations.norm(x, norm), tile, config.scale_factor).flatten(1),
        project=partial(operations.linear, matrix=matrix),
        flops=2 * inputs * matrix.num_outputs,
    )
    return _load(config.vision_config, shape, weights, head, buckets_positions=True)


def _load_gemma3(config: Any, shape: Shape, weights: TowerWeights) -> Network:
    operations, eps, outputs = weights.operations, config.vision_config.layer_norm_eps, config.text_config.hidden_size
    weight = weights.read("multi_modal_projector.mm_input_projection_weight", shape.width, outputs)
    matrix, last_norm = operations.matrix(weight.T, None), weights.layer_norm("post_layernorm", shape.width, eps)
    norm = Norm(1 + weights.floats("multi_modal_projector.mm_soft_emb_norm.weight", shape.width), eps)
    head = Head(
        group=lambda x, tile: squares(operations.norm(x, last_norm), tile, math.isqrt(shape.patches_per_token)).mean(1),
        project=lambda x: operations.linear(operations.norm(x, norm), matrix),
        flops=2 * shape.width * outputs,
    )
    return _load(config.vision_config, shape, weights, head, buckets_positions=False)


def _load(tower: Any, shape: Shape, weights: TowerWeights, head: Head, *, buckets_positions: bool) -> Network:
    operations, width, side = weights.operations, shape.width, tower.image_size // tower.patch_size
    table = weights.floats("embeddings.position_embedding.weight", side * side, width)

    def place(tile: Tile) -> Tensor:
        if not buckets_positions:
            return table
        # Idefics3 finds a patch's place from its fraction of the tile. The rounding in float32 is part of the model.
        fractions = torch.arange(tile.rows) * (1.0 / torch.tensor(tile.rows))
        places = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
        return table[(places[:, None] * side + places).flatten().to(table.device)]

    def load_layer(name: str) -> PlainLayer:
        return PlainLayer(
            operations=operations,
            shape=shape,
            attention_norm=weights.layer_norm(f"{name}.layer_norm1", width, tower.layer_norm_eps),
            qkv=weights.matrix(*(f"{name}.self_attn.{each}_proj" for each in "qkv"), outputs=3 * width, inputs=width),
            output=weights.matrix(f"{name}.self_attn.out_proj", outputs=width, inputs=width),
            mlp_norm=weights.layer_norm(f"{name}.layer_norm2", width, tower.layer_norm_eps),
            up=weights.matrix(f"{name}.mlp.fc1", outputs=shape.inner_width, inputs=width),
            down=weights.matrix(f"{name}.mlp.fc2", outputs=width, inputs=shape.inner_width),
            is_exact_gelu=is_exact_gelu(tower.hidden_act),
        )

    embedding = weights.matrix("embeddings.patch_embedding", outputs=width, inputs=shape.patch_values)
    return Network(
        operations=operations,
        shape=shape,
        embed=partial(operations.linear, matrix=embedding),
        place=place,
        layers=[load_layer(f"encoder.layers.{index}") for index in range(shape.num_layers)],
        head=head,
    )


IDEFICS3 = TowerFamily(
    processor="Idefics3ImageProcessor", describe=_describe_idefics3, tiles=_tiles, load=_load_idefics3
)
GEMMA3 = TowerFamily(processor="Gemma3ImageProcessor", describe=_describe_gemma3, tiles=_tiles, load=_load_gemma3)
