"""What every block provides. A spec describes a block without its weights, and loads into the block itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trunkline_kernels.operands import ForwardBatch, KVLayer, Matrix
from trunkline_kernels.operations import Kernels
from trunkline_kernels.recurrent import RecurrentShape, StateLayer
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.weights.loader import Loader

EMBEDDED = "embedded"  # If a block lists this scratch buffer, the decoder keeps the tokens' embeddings in it.

Cache = KVLayer | StateLayer | None  # What a block keeps between steps.


class PagedCacheSpec(Protocol):
    """What a block keeps for each token. It must be hashable."""

    @property
    def values_per_token(self) -> int: ...

    def page_bytes(self, kernels: Kernels, dtype: torch.dtype) -> int: ...

    def allocate(self, kernels: Kernels, dtype: torch.dtype, num_pages: int) -> KVLayer: ...


@dataclass(frozen=True)
class KVCacheSpec:
    """A key and a value for each head."""

    num_kv_heads: int
    head_dim: int

    @property
    def values_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim

    def page_bytes(self, kernels: Kernels, dtype: torch.dtype) -> int:
        return kernels.kv_page_bytes(self.num_kv_heads, self.head_dim, dtype)

    def allocate(self, kernels: Kernels, dtype: torch.dtype, num_pages: int) -> KVLayer:
        return kernels.kv_layer(num_pages, self.num_kv_heads, self.head_dim, dtype)


@dataclass(frozen=True, kw_only=True)
class BlockCosts:
    """What one rank's part of a block takes in memory and arithmetic. Biases and norms are too small to count."""

    stored_weights: int
    active_weights: int  # Those that one token reads. A mixture of experts reads fewer than it stores.
    expert_weights: int = 0  # The part of `stored_weights` that is in such experts.
    table_weights: int = 0  # More, in lookup tables. They have the embedding's type, and a token reads one row.
    token_flops: int
    attention_pair_flops: int = 0  # More for each position that a token attends to.
    window: int | None = None  # The most positions that it attends to.
    scratch_widths: Mapping[str, int]  # Values a token in each named buffer. Blocks share the buffers of one name.
    projections: tuple[tuple[int, int], ...] = ()  # The inputs and outputs of each part that LoRA can adapt.
    cache: PagedCacheSpec | None = None
    state: RecurrentShape | None = None  # If it keeps a recurrent state for each sequence instead.


def widest(*scratch_widths: Mapping[str, int]) -> dict[str, int]:
    """The buffers that serve all of these blocks."""
    return {name: max(each.get(name, 0) for each in scratch_widths) for name in set().union(*scratch_widths)}


class Scratch(Protocol):
    def __call__(self, name: str, width: int, /) -> Tensor:
        """A [tokens, width] buffer for this pass. The block's `scratch_widths` must list it."""


class Block(Protocol):
    @property
    def matrices(self) -> tuple[Matrix, ...]: ...

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        """Write the block's output for `x` to `out`. Both are [tokens, hidden size].

        All arithmetic must go through `kernels`. A pass is recorded once and then replayed, and a replay on a CPU
        does not repeat plain torch calls.
        """


class BlockSpec(Protocol):
    def costs(self, shard: Shard) -> BlockCosts: ...

    def cannot_split(self, tensor_size: int) -> str | None:
        """The sizes that this many tensor-parallel ranks cannot divide, such as "9 heads". None if they can."""

    def outline(self) -> Mapping[str, object]:
        """The settings that change the output and that no weight's shape shows. They go into the model's revision."""

    def load(self, loader: Loader) -> Block:
        """Read the part of the weights that `loader.shard` holds."""
