"""Owns the cache's tensors. core/cache decides what each page is used for; this file holds the bytes."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trunkline_kernels.operands import KVLayer
from trunkline_kernels.operations import Kernels
from trunkline_kernels.recurrent import StateLayer
from trunkline_worker.models.blocks.base import Cache, PagedCacheSpec
from trunkline_worker.models.cache_layout import CacheLayout, Place, state_floats

PADDING_PAGE = 0  # Padding tokens and warm-up steps write here. It belongs to no sequence.


class KVPool:
    """One rank's pages 1 to `num_pages`, and the recurrent state of its rows 1 to `num_rows`.

    `weights_id` must name all that decides the cached values apart from the kernels and the layout: the model's
    revision, the types of its weights, and the shard.
    """

    def __init__(
        self, kernels: Kernels, layout: CacheLayout, *, num_pages: int, num_rows: int, weights_id: str
    ) -> None:
        self.layout, self.num_pages, self.page_bytes = layout, num_pages, layout.page_bytes
        self._kernels = kernels
        self._slabs: dict[int, dict[PagedCacheSpec, KVLayer]] = {}
        self._tensors = [torch.empty(1 + num_pages, layout.filler_bytes, dtype=torch.uint8, device=kernels.device)]
        # A row is a whole number of pages long, so that a snapshot is one copy for each tensor.
        row_floats = layout.snapshot_pages * layout.page_bytes // 4
        self._states = torch.empty(1 + num_rows, row_floats, dtype=torch.float32, device=kernels.device)
        self.caches: list[Cache] = [  # One for each block, as `Decoder.forward` takes them.
            self._kv_layer(place) if place else state
            for place, state in zip(layout.places, self._state_layers(), strict=True)
        ]
        tensors = [tensor for tensor in self._tensors if tensor.numel()]
        # Every back end's layout has the page as its first dimension, so a page is one row of each of these.
        self.page_rows = [tensor.view(torch.uint8).view(1 + num_pages, -1) for tensor in tensors]
        for rows in self.page_rows:
            rows[PADDING_PAGE].zero_()

        shapes = [tuple(tensor.shape[1:]) for tensor in tensors]
        described = repr((weights_id, kernels.name, str(layout.dtype), shapes, layout.shape))
        # A page's hash covers only its tokens and the model's name. Pages that leave the process need this too.
        self.layout_digest = hashlib.sha256(described.encode()).hexdigest()[:32]

    def read_pages(self, page_ids: Sequence[int]) -> Tensor:
        """Copy pages out as uint8 [pages, page_bytes], on the pool's device. The copy follows all launched steps."""
        return self.gather_pages(self._indices(page_ids))

    def write_pages(self, page_ids: Sequence[int], data: Tensor) -> None:
        """Overwrite pages with what `read_pages` gave in a pool of the same `layout_digest`."""
        if data.dtype is not torch.uint8 or data.shape != (len(page_ids), self.page_bytes):
            expected = [len(page_ids), self.page_bytes]
            raise ValueError(f"expected uint8 {expected}, got {data.dtype} {list(data.shape)}")
        if len(set(page_ids)) < len(page_ids):
            raise ValueError("a page is listed twice")
        indices = self._indices(page_ids)
        self.scatter_pages(indices, data.to(indices.device))

    def gather_pages(self, page_ids: Tensor) -> Tensor:
        """`read_pages` for int64 ids that are on the device. It checks nothing, and the host does not wait."""
        return torch.cat([rows.index_select(0, page_ids) for rows in self.page_rows], dim=1)

    def scatter_pages(self, page_ids: Tensor, data: Tensor) -> None:
        """The same for `write_pages`."""
        parts = torch.split(data, [rows.shape[1] for rows in self.page_rows], dim=1)
        for rows, part in zip(self.page_rows, parts, strict=True):
            rows.index_copy_(0, page_ids, part)

    def save_state(self, row: int, page_ids: Tensor) -> None:
        """Copy a row's state into a snapshot's pages, whose int64 ids are on the device."""
        for pages, part in self._state_parts(row):
            pages.index_copy_(0, page_ids[: len(part)], part)

    def restore_state(self, row: int, page_ids: Tensor) -> None:
        for pages, part in self._state_parts(row):
            torch.index_select(pages, 0, page_ids[: len(part)], out=part)

    def snapshot_tensors(self) -> tuple[list[Tensor], Tensor]:
        """Each tensor's pages, and the rows' states, all as rows of int64. Wide elements copy faster."""
        return [rows.view(torch.int64) for rows in self.page_rows], self._states.view(torch.int64)

    def _state_parts(self, row: int) -> list[tuple[Tensor, Tensor]]:
        """Each tensor's pages, with the part of a row's state that goes in them."""
        if not (count := self.layout.snapshot_pages):
            return []
        tensors, states = self.snapshot_tensors()
        parts = torch.split(states[row], [count * each.shape[1] for each in tensors])
        return [(pages, part.view(count, -1)) for pages, part in zip(tensors, parts, strict=True)]

    def _state_layers(self) -> list[StateLayer | None]:
        layers: list[StateLayer | None] = []
        start = 0
        for shape in self.layout.states:
            if shape is None:
                layers.append(None)
                continue
            size = len(self._states), self.layout.max_pending, shape.input_size
            pending = self._states.new_empty(size, dtype=self._kernels.activation_dtype)
            layers.append(StateLayer(state=self._states[:, start : start + shape.state_size], pending=pending))
            start += state_floats(shape)
        return layers

    def _kv_layer(self, place: Place) -> KVLayer:
        """The layer's page p is page p * ratio + offset of its slab, so it gets a view that starts at its offset."""
        views = self._slabs.setdefault(place.slab, {})
        if place.spec not in views:
            views[place.spec] = self._view_of_slab(place, next(iter(views.values()), None))
        whole, own = views[place.spec], slice(place.offset, None)
        scales = None if whole.scales is None else whole.scales[own]
        return replace(whole, keys=whole.keys[own], values=whole.values[own], scales=scales)

    def _view_of_slab(self, place: Place, slab: KVLayer | None) -> KVLayer:
        """Allocate a slab, or view its keys and values in another layer's shape."""
        count = (1 + self.num_pages) * place.ratio
        layer = place.spec.allocate(self._kernels, self.layout.dtype, count if slab is None else 1)
        if slab is None:
            self._tensors += layer.keys, layer.values
        else:
            layer = replace(
                layer,
                keys=slab.keys.view(count, *layer.keys.shape[1:]),
                values=slab.values.view(count, *layer.values.shape[1:]),
                scales=None if layer.scales is None else layer.scales.new_empty(count, *layer.scales.shape[1:]),
            )
        self._tensors += [] if layer.scales is None else [layer.scales]
        return layer

    def _indices(self, page_ids: Sequence[int]) -> Tensor:
        for page in page_ids:
            if not PADDING_PAGE < page <= self.num_pages:
                raise ValueError(f"page {page} is not between 1 and {self.num_pages}")
        return torch.tensor(page_ids, dtype=torch.int64, device=self.page_rows[0].device)
