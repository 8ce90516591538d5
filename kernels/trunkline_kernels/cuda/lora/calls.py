"""Launches LoRA's kernels: two for a matrix, however many tokens and adapters a batch has."""

from functools import cache

import torch
from torch import Tensor

from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.jit.primitives import WARP
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.lora import kernels
from trunkline_kernels.cuda.matmul.experts import count_tiles
from trunkline_kernels.cuda.products.variants import SORT_CHOICES
from trunkline_kernels.cuda.support import width_refusal
from trunkline_kernels.lora import ALIGNMENT, LORA_TILE_BITS, RANK_UNIT, Lora, SlotGroups


@cache
def lora_variants(dtype: torch.dtype) -> tuple[Variant, Variant, Variant]:
    half, threads = HALVES[dtype], kernels.SHRINK_WARPS * WARP
    return (
        Variant(kernel=kernels.lora_shrink, half=half, threads=threads, shared_bytes=kernels.SHRINK_SHARED_BYTES),
        Variant(kernel=kernels.lora_look_up, half=half, threads=kernels.TILE_SUMS),
        Variant(kernel=kernels.lora_expand, half=half, threads=kernels.EXPAND_WARPS * WARP),
    )


def lora_refusal(x: Tensor, lora: Lora) -> str | None:
    return None if x.ndim == 1 else width_refusal(x.shape[1], *(size for part in lora.parts for size in part[:2]))


def group_by_slot(launcher: Launcher, table: Tensor, keys: Tensor, groups: SlotGroups) -> None:
    """Slots are sorted as experts are. The base model's tokens get tiles too, which the products skip."""
    torch.index_select(table, 0, keys, out=groups.slots[: len(keys)])
    arguments = groups.slots, len(keys), LORA_TILE_BITS, groups.order, groups.tiles
    launcher.launch(SORT_CHOICES, (1 + groups.num_slots, 1, 1), arguments)


def add_lora(launcher: Launcher, x: Tensor, lora: Lora, out: Tensor) -> None:
    lora.check(x, out)
    count, groups, num_parts = len(x), lora.groups, len(lora.parts)
    shrink, look_up, expand = lora_variants(launcher.dtype)
    store = launcher.vectors(lora.store, groups.num_slots, lora.store.shape[1])
    shared = (
        *(groups.tiles, groups.order, lora.part_table, num_parts),
        *(store, store.shape[1] // ALIGNMENT, lora.first_entry, lora.shrunk, lora.max_rank),
    )
    num_tiles = count_tiles(count, 1 + groups.num_slots, LORA_TILE_BITS)
    grid = num_tiles, num_parts, lora.max_rank // RANK_UNIT
    if x.ndim == 1:
        launcher.launch(look_up, grid, (*shared, launcher.checked(x, torch.int32, count)))
    else:
        launcher.launch(shrink, grid, (*shared, launcher.vectors(x, *x.shape), x.shape[1]))

    width, widest = out.shape[1], max(part.num_outputs for part in lora.parts)
    is_aligned = not (out.data_ptr() % 16 or width_refusal(width, *(size for part in lora.parts for size in part[2:])))
    grid = num_tiles, num_parts, ceil_div(widest, kernels.EXPAND_WARPS * kernels.WARP_COLUMNS)
    launcher.launch(
        expand, grid, (*shared, launcher.checked(out, launcher.dtype, count, width), width, int(is_aligned))
    )
