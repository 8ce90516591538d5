"""The attention kernels that can be compiled, each with its tiles, block size and shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from trunkline_kernels.cuda.attention import flash, kernels, kv_store, plan, results
from trunkline_kernels.cuda.jit import reductions
from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.jit.primitives import WARP
from trunkline_kernels.operands import PAGE_SIZE

HEAD_DIMS = range(32, 512 + 1, 16)
LATENT_ROPE_DIMS = range(16, 64 + 1, 16)  # A latent itself may have any of HEAD_DIMS.
# Query rows in a prefill block and in each of its warps, and keys in its tile, for head sizes up to each of these. Each
# fits the 99 KiB of shared memory that sm_86 and sm_89 give a block.
_PREFILL_TILES = {64: (128, 32, 64), 128: (128, 32, 32), 256: (64, 16, 32), 576: (32, 16, 16)}
PLAN_ATTENTION = Variant(kernel=plan.plan_attention, threads=256, shared_bytes=reductions.SHARED_BYTES)


@dataclass(frozen=True, kw_only=True)
class AttentionVariants:
    """The kernels for one type, head size and kind of KV page."""

    decode: Variant
    merge: Variant
    prefill: Variant
    store_kv: Variant
    prefill_rows: int  # The query rows of one block.
    prefill_keys: int  # The keys of its tile.

    def all(self) -> list[Variant]:
        return [PLAN_ATTENTION, self.decode, self.merge, self.prefill, self.store_kv]


@cache
def attention_variants(
    dtype: torch.dtype, head_dim: int, quantized_kv: bool = False, latent_rank: int = 0, is_invariant: bool = False
) -> AttentionVariants:
    half, value_dim = HALVES[dtype], latent_rank or head_dim
    size = f"{latent_rank}+{head_dim - latent_rank}" if latent_rank else str(head_dim)
    prefill_rows, warp_rows, prefill_keys = next(tile for limit, tile in _PREFILL_TILES.items() if head_dim <= limit)

    def shaped(kernel: Callable[..., None], rows: int, warp_rows: int, tile_keys: int, min_blocks: int) -> Variant:
        warps = flash.count_warps(value_dim, rows, warp_rows)
        return Variant(
            kernel=kernel,
            half=half,
            constants=(head_dim, value_dim, int(quantized_kv), int(is_invariant), warps, rows, warp_rows, tile_keys),
            threads=warps * WARP,
            shared_bytes=flash.shared_bytes(head_dim, value_dim, rows, tile_keys),
            min_blocks=min_blocks,
            label=size + "-kv8" * quantized_kv + "-invariant" * is_invariant,
        )

    # The softmax is rescaled after each tile, so equal bits need equal tiles.
    decode_keys = prefill_keys if is_invariant else PAGE_SIZE
    return AttentionVariants(
        decode=shaped(kernels.decode, plan.DECODE_ROWS, flash.BAND, decode_keys, min_blocks=1),
        merge=Variant(kernel=results.merge, half=half, threads=128),
        prefill=shaped(kernels.prefill, prefill_rows, warp_rows, prefill_keys, min_blocks=2),
        store_kv=Variant(kernel=kv_store.store_latent if latent_rank else kv_store.store_kv, half=half, threads=128),
        prefill_rows=prefill_rows,
        prefill_keys=prefill_keys,
    )
