"""Every kernel that is compiled, with its block size and shared memory."""

from dataclasses import dataclass

import torch

from trunkline_kernels.cuda import attention, flash, reductions, rowwise, vocabulary
from trunkline_kernels.cuda.compiler import Variant
from trunkline_kernels.cuda.primitives import WARP
from trunkline_kernels.operations import PAGE_SIZE

HALVES = {torch.bfloat16: "bf16", torch.float16: "f16"}
# Warps in a prefill block and keys in its tile. Each fits the 99 KiB of shared memory that sm_89 gives a block.
_PREFILL_TILES = {64: (8, 64), 128: (8, 32), 256: (4, 32)}
HEAD_DIMS = tuple(_PREFILL_TILES)


@dataclass(frozen=True)
class Variants:
    """What one model needs."""

    decode: Variant
    merge: Variant
    prefill: Variant
    store_kv: Variant
    norm: Variant
    activate: Variant
    sample: Variant

    @classmethod
    def of(cls, dtype: torch.dtype, head_dim: int) -> "Variants":
        half, (warps, tile_keys) = HALVES[dtype], _PREFILL_TILES[head_dim]
        tiling = head_dim, warps, tile_keys
        return cls(
            decode=Variant(attention.decode, half, (head_dim,), WARP, flash.shared_bytes(head_dim, 1, PAGE_SIZE)),
            merge=Variant(attention.merge, half, threads=max(HEAD_DIMS) // 2),
            prefill=Variant(attention.prefill, half, tiling, warps * WARP, flash.shared_bytes(*tiling), 2),
            store_kv=Variant(rowwise.store_kv, half, threads=128),
            norm=Variant(rowwise.norm, half, threads=512, shared_bytes=reductions.SHARED_BYTES),
            activate=Variant(rowwise.activate, half, threads=128),
            sample=Variant(vocabulary.sample, shared_bytes=reductions.SHARED_BYTES),
        )

    def all(self) -> list[Variant]:
        return list(vars(self).values())


def every_variant() -> list[Variant]:
    sets = [Variants.of(dtype, head_dim) for dtype in HALVES for head_dim in HEAD_DIMS]
    return list(dict.fromkeys(variant for each in sets for variant in each.all()))
