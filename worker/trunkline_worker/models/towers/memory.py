"""The memory that a vision tower takes, for a worker's start-up and for `doctor --model`."""

from dataclasses import dataclass, replace

import torch

from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.towers.network import Shape
from trunkline_worker.models.towers.operations import TorchOperations

MIN_KV_SHARE = 0.5  # By default, a tower must leave this much of the KV cache that the text model alone would get.
_MIN_IMAGE_TOKENS = 1024  # Images are not made smaller than this to save memory.
_CACHE_TOKENS, _CACHE_BYTES = 65536, 1 << 28  # By default, the cache of embeddings is the smaller of these.
_PENDING_TOKENS = 2048  # Images are fetched and decoded ahead of the tower up to this, or two of the largest.
_PASS_WIDTHS = 7  # A pass holds the states, the queries, keys and values, the heads, and two copies at its start.
_SLICE_VALUES_PER_FLOP = 4e-3  # A slice's own activations, for a width of 768. Wider towers need less.
# The processors' usual settings, which are not in config.json.
_QWEN_TOKENS, _GEMMA4_TOKENS, _IDEFICS3_TILES = 16384, 280, 17


@dataclass(frozen=True, kw_only=True)
class TowerMemory:
    shape: Shape
    num_weights: int
    image_width: int
    max_tokens: int  # Of one image.
    can_shrink: bool  # Whether `max_tokens` may be lowered.
    cache_gib: float | None = None

    @property
    def pending_tokens(self) -> int:
        return max(_PENDING_TOKENS, 2 * self.max_tokens)

    def cache_tokens(self, activation_dtype: torch.dtype) -> int:
        token_bytes = self.image_width * activation_dtype.itemsize
        if self.cache_gib is None:
            return max(self.max_tokens, min(_CACHE_TOKENS, _CACHE_BYTES // token_bytes))
        return max(self.max_tokens, int(self.cache_gib * 2**30) // token_bytes)

    def num_bytes(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> int:
        """The weights, the largest pass, the cache, and on a CPU the patches that wait for the tower."""
        shape, sizes = self.shape, TorchOperations(device, dtype)
        patches = max(sizes.pass_patches, (shape.tile_tokens or self.max_tokens) * shape.patches_per_token)
        values = patches * (_PASS_WIDTHS * shape.width + 2 * shape.patch_values)
        values += min(int(sizes.slice_flops * _SLICE_VALUES_PER_FLOP), 4 * patches * shape.inner_width)
        values += (self.cache_tokens(activation_dtype) + 2 * self.max_tokens) * self.image_width
        if device.type == "cpu":
            values += self.pending_tokens * shape.patches_per_token * shape.patch_values
        return self.num_weights * dtype.itemsize + values * activation_dtype.itemsize

    def choices(self) -> list["TowerMemory"]:
        """Return itself, and then the same tower for images of half the tokens, a quarter, and so on."""
        found = [self]
        while self.can_shrink and found[-1].max_tokens > _MIN_IMAGE_TOKENS:
            found.append(replace(self, max_tokens=max(_MIN_IMAGE_TOKENS, found[-1].max_tokens // 2)))
        return found


def estimate_tower(config: Settings, model: ModelConfig) -> TowerMemory | None:
    """From config.json alone, so it needs neither the weights nor transformers."""
    if model.images is None or not (values := config.get("vision_config", {})):
        return None
    tower, kind = Settings(values, config.source), config.get("model_type", "")
    is_qwen, is_gemma4 = kind.startswith("qwen"), kind == "gemma4"

    def size(key: str, default: int, source: Settings = tower) -> int:
        return max(1, source.get(key, default))

    width, patch, tile_tokens = size("hidden_size", 768), size("patch_size", 16), 0
    tile_patches = max(1, size("image_size", 224) // patch) ** 2
    if is_qwen:
        merged, max_tokens = size("spatial_merge_size", 2) ** 2, _QWEN_TOKENS
        head = (1 + model.images.num_deepstack) * merged * width * (merged * width + model.hidden_size)
    elif is_gemma4:
        merged, max_tokens, head = size("pooling_kernel_size", 3) ** 2, _GEMMA4_TOKENS, width * model.hidden_size
    elif kind == "gemma3":
        tile_tokens = max_tokens = size("mm_tokens_per_image", 256, config)
        merged, head = tile_patches // tile_tokens, width * model.hidden_size
    else:
        merged = size("scale_factor", 2, config) ** 2
        tile_tokens, head = tile_patches // merged, merged * width * model.hidden_size
        max_tokens = _IDEFICS3_TILES * tile_tokens
    shape = Shape(
        width=width,
        inner_width=size("intermediate_size", 3072),
        num_layers=size("depth", 27) if is_qwen else size("num_hidden_layers", 12),
        num_heads=1,
        head_dim=width,
        patch_values=3 * patch**2 * (size("temporal_patch_size", 2) if is_qwen else 1),
        patches_per_token=merged,
        tile_tokens=tile_tokens,
        is_gated=is_gemma4,
    )
    return TowerMemory(
        shape=shape,
        num_weights=shape.num_layers * (shape.qkv_flops + shape.mlp_flops) // 2 + shape.patch_values * width + head,
        image_width=model.image_width,
        max_tokens=min(max_tokens, model.max_positions),
        can_shrink=is_qwen,
    )
