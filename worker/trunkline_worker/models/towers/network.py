"""A vision transformer's forward pass, as a generator that pauses every few milliseconds.

It yields the FLOPs of each slice before it runs it, so the caller can stop at a budget and go on in the next step.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trunkline_worker.models.towers.operations import Operations

_ROW_MULTIPLE = 32
_QUERY_MULTIPLE = 256  # The CPU's attention takes queries in blocks of this many.


class Tile(NamedTuple):
    """Patches that attend to each other: an image, or one tile of an image that is split."""

    patches: Tensor  # [rows * columns, the values of a patch]
    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a tower's time and memory depend on. It needs no weights."""

    width: int
    inner_width: int
    num_layers: int
    num_heads: int
    head_dim: int
    patch_values: int
    patches_per_token: int
    tile_tokens: int = 0  # 0 if images are not split.
    is_gated: bool = False

    @property
    def qkv_flops(self) -> int:
        """For one patch in one layer."""
        return 6 * self.width * self.num_heads * self.head_dim

    @property
    def mlp_flops(self) -> int:
        """For one patch in one layer, with the attention's output."""
        return 2 * self.width * (self.num_heads * self.head_dim + (2 + self.is_gated) * self.inner_width)

    def flops(self, num_tokens: int) -> int:
        """Return the work of the layers for one image."""
        seen = (self.tile_tokens or num_tokens) * self.patches_per_token
        each = self.qkv_flops + self.mlp_flops + 4 * seen * self.num_heads * self.head_dim
        return self.num_layers * num_tokens * self.patches_per_token * each


class Layer(Protocol):
    def project(self, x: Tensor, rope: Tensor | None) -> Tensor:
        """Return the queries, keys and values of some patches, as [patches, 3, heads, dim]."""

    def finish(self, x: Tensor, heads: Tensor) -> None:
        """Add the attention's output and the MLP's to `x`."""


class Head(NamedTuple):
    """Turns the states of patches into embeddings."""

    group: Callable[[Tensor, Tile], Tensor]  # Gives a row for each of a tile's tokens.
    project: Callable[[Tensor], Tensor]  # Works on each of those rows alone.
    flops: int  # For one row.


@dataclass(frozen=True, kw_only=True)
class Network:
    operations: Operations
    shape: Shape
    embed: Callable[[Tensor], Tensor]
    place: Callable[[Tile], Tensor]  # Gives the position embeddings.
    rope: Callable[[Tile], Tensor] | None = None  # Gives what the layers take as `rope`, with a row for each patch.
    layers: Sequence[Layer]
    head: Head
    taps: Mapping[int, Head] = field(default_factory=dict)  # More features, from the states after these layers.

    def forward(self, tiles: Sequence[Tile]) -> Generator[float, None, list[Tensor]]:
        """Return each tile's embeddings, with the taps' features as further columns."""
        operations, shape, lengths = self.operations, self.shape, [len(tile.patches) for tile in tiles]
        count = sum(lengths)
        x = torch.cat([self.place(tile) for tile in tiles]).to(operations.dtype)
        patches = torch.cat([tile.patches.to(operations.device, operations.dtype) for tile in tiles])
        rope = torch.cat([self.rope(tile) for tile in tiles]) if self.rope else None
        for rows, flops in self._slices(count, 2 * shape.patch_values * shape.width):
            yield flops
            x[rows] += self.embed(patches[rows])
        del patches
        qkv = x.new_empty(shape.num_heads, count, 3, shape.head_dim)
        heads = x.new_empty(count, shape.num_heads, shape.head_dim)
        tapped = {}
        for index, layer in enumerate(self.layers):
            for rows, flops in self._slices(count, shape.qkv_flops):
                yield flops
                qkv[:, rows] = layer.project(x[rows], None if rope is None else rope[rows]).permute(2, 0, 1, 3)
            for own, out in zip(qkv.split_with_sizes(lengths, 1), heads.split_with_sizes(lengths), strict=True):
                yield from self._attend(own, out)
            for rows, flops in self._slices(count, shape.mlp_flops):
                yield flops
                layer.finish(x[rows], heads[rows].flatten(1))
            if index in self.taps:
                tapped[index] = yield from self._read_out(self.taps[index], x, tiles)
        features = [(yield from self._read_out(self.head, x, tiles))]
        features += [tapped[index] for index in self.taps if index in tapped]
        return list(torch.cat(features, 1).split_with_sizes([each // shape.patches_per_token for each in lengths]))

    def _slices(self, count: int, row_flops: int, multiple: int = _ROW_MULTIPLE) -> Iterator[tuple[slice, float]]:
        size = max(1, int(self.operations.slice_flops / row_flops) // multiple) * multiple
        for start in range(0, count, size):
            yield slice(start, start + size), min(size, count - start) * row_flops

    def _attend(self, qkv: Tensor, out: Tensor) -> Iterator[float]:
        """A slice is some heads, or in a large image, some queries of one head."""
        num_heads, count, _, head_dim = qkv.shape
        query_flops = 4 * count * head_dim
        for some, flops in self._slices(num_heads, count * query_flops, 1):
            is_small = flops <= self.operations.slice_flops
            parts = [(slice(None), flops)] if is_small else self._slices(count, query_flops, _QUERY_MULTIPLE)
            for queries, part_flops in parts:
                yield part_flops
                out[queries, some] = self.operations.attend(qkv[some], queries).transpose(0, 1)

    def _read_out(self, head: Head, x: Tensor, tiles: Sequence[Tile]) -> Generator[float, None, Tensor]:
        states = x.split_with_sizes([len(tile.patches) for tile in tiles])
        grouped = torch.cat([head.group(own, tile) for own, tile in zip(states, tiles, strict=True)])
        parts = []
        for rows, flops in self._slices(len(grouped), head.flops):
            yield flops
            parts.append(head.project(grouped[rows]))
        return torch.cat(parts)
