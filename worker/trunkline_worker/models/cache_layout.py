"""Lays out every kind of cache in one pool of equal pages, so that they share one memory budget.

A page has one row in each of several slabs. In most models a slab is simply one layer's KV. With sliding windows, the
layers are split into groups that each fill the slabs once: group 0 has the layers that keep every page, and the others
have the windowed ones. A sequence takes a page for each group, and so can give the windowed ones back. A snapshot of
recurrent state is copied into as many whole pages as it needs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from trunkline_kernels.operands import PAGE_SIZE
from trunkline_kernels.operations import Kernels
from trunkline_kernels.recurrent import RecurrentShape
from trunkline_protos.cache_shape import CacheShape
from trunkline_worker.models.blocks.base import PagedCacheSpec
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.costs import ModelCosts, model_costs
from trunkline_worker.models.shard import Shard

_MAX_WINDOW_GROUPS = 16
_MAX_PADDING = 1.25  # Every page is kept instead if groups would make a short sequence this much larger.
_PAGES_PER_STATE = 256  # For a model with no attention, whose pages hold only snapshots.
_ALIGNMENT = 64


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a layer's KV is. A slab's row has room for `ratio` such layers, and this one is at `offset` among them."""

    spec: PagedCacheSpec
    slab: int
    group: int = 0
    ratio: int = 1
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """One rank's layout. All ranks of a worker have the same `shape`."""

    shape: CacheShape
    dtype: torch.dtype
    places: tuple[Place | None, ...]  # One for each block, as is `states`.
    states: tuple[RecurrentShape | None, ...]
    max_pending: int  # How many tokens' inputs a row holds beyond its state.
    page_bytes: int
    filler_bytes: int  # The part of a page that is in no slab, and only makes room for snapshots.
    pending_bytes: int  # For each row.

    @property
    def snapshot_pages(self) -> int:
        """How many of a snapshot's pages this rank writes."""
        return -(-_state_bytes(self.states) // max(1, self.page_bytes))

    @property
    def row_bytes(self) -> int:
        """What each of the batch's rows takes outside the pages."""
        return self.snapshot_pages * self.page_bytes + self.pending_bytes


def state_floats(state: RecurrentShape) -> int:
    return _aligned(4 * state.state_size) // 4


def plan_layout(
    model: ModelConfig, shard: Shard, kernels: Kernels, dtype: torch.dtype, *, context: int = 0, max_pending: int = 1
) -> CacheLayout:
    """Windows give back pages only if they are shorter than `context`. With the default, every page is kept."""
    stages = [model_costs(model, replace(shard, rank=stage * shard.tensor_size)) for stage in range(shard.num_stages)]
    own, whole = model_costs(model, shard), model_costs(model, Shard(tensor_size=shard.tensor_size))
    packer = _Packer(kernels, dtype, whole, context)
    state_bytes = sum(_state_bytes(stage.states) for stage in stages)
    kv_bytes = sum(packer.page_bytes(packer.place(stage)) for stage in stages)
    state_pages = -(-state_bytes // kv_bytes) if kv_bytes else _PAGES_PER_STATE
    places = packer.place(own)
    own_kv_bytes = packer.page_bytes(places)
    # A pipeline stage may have more than its share of the recurrent layers.
    needed = -(-_state_bytes(own.states) // max(1, state_pages))
    filler_bytes = _aligned(max(0, needed - own_kv_bytes, not own_kv_bytes))
    inputs = sum(state.input_size for state in own.states if state)
    return CacheLayout(
        shape=CacheShape(window_span=packer.window_span, window_pages=packer.num_groups, state_pages=state_pages),
        dtype=dtype,
        places=places,
        states=own.states,
        max_pending=max_pending,
        page_bytes=own_kv_bytes + filler_bytes,
        filler_bytes=filler_bytes,
        pending_bytes=inputs * max_pending * kernels.activation_dtype.itemsize,
    )


class _Packer:
    """Assigns layers to slabs and groups. The whole model decides how many groups there are."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, whole: ModelCosts, context: int) -> None:
        self._kernels, self._dtype, self._context = kernels, dtype, context
        self.num_groups = self.window_span = 0
        windows = [window for window in whole.windows if self._slides(window)]
        if not windows:
            return
        self._row_bytes = math.lcm(*(self._data_bytes(spec) for spec in whole.caches if spec))
        num_kept, num_sliding = (len(self._rows(whole, slides)) for slides in (False, True))
        num_slabs = max(num_kept, -(-num_sliding // _MAX_WINDOW_GROUPS))
        num_groups = -(-num_sliding // num_slabs)
        plain_bytes = sum(self._data_bytes(spec) for spec in whole.caches if spec)
        if (1 + num_groups) * num_slabs * self._row_bytes <= _MAX_PADDING * plain_bytes:
            self.num_groups, self.window_span = num_groups, -(-(max(filter(None, windows)) - 1) // PAGE_SIZE)

    def place(self, costs: ModelCosts) -> tuple[Place | None, ...]:
        if not self.num_groups:
            return tuple(Place(spec=spec, slab=index) if spec else None for index, spec in enumerate(costs.caches))
        kept, sliding = self._rows(costs, slides=False), self._rows(costs, slides=True)
        num_slabs = max(len(kept), -(-len(sliding) // self.num_groups))
        places: list[Place | None] = [None] * len(costs.caches)
        for position, (spec, blocks) in (*enumerate(kept), *enumerate(sliding, num_slabs)):
            (group, slab), ratio = divmod(position, num_slabs), self._row_bytes // self._data_bytes(spec)
            for offset, index in enumerate(blocks):
                places[index] = Place(spec=spec, slab=slab, group=group, ratio=ratio, offset=offset)
        return tuple(places)

    def page_bytes(self, places: Sequence[Place | None]) -> int:
        """Layers of different shapes share a slab's keys and values, but not its scales."""
        ratios = {(place.slab, place.spec): place.ratio for place in places if place}
        data = {slab: ratio * self._data_bytes(spec) for (slab, spec), ratio in ratios.items()}
        scales = (
            ratio * (spec.page_bytes(self._kernels, self._dtype) - self._data_bytes(spec))
            for (_, spec), ratio in ratios.items()
        )
        return sum(data.values()) + sum(scales)

    def _rows(self, costs: ModelCosts, slides: bool) -> list[tuple[PagedCacheSpec, list[int]]]:
        """Split the blocks of one kind into sets that each have one shape, and fill one row of a slab."""
        by_spec: defaultdict[PagedCacheSpec, list[int]] = defaultdict(list)
        for index, (spec, window) in enumerate(zip(costs.caches, costs.windows, strict=True)):
            if spec and self._slides(window) == slides:
                by_spec[spec].append(index)
        rows = []
        for spec, blocks in by_spec.items():
            ratio = self._row_bytes // self._data_bytes(spec)
            rows += [(spec, blocks[first : first + ratio]) for first in range(0, len(blocks), ratio)]
        return rows

    def _slides(self, window: int | None) -> bool:
        return window is not None and window < self._context

    def _data_bytes(self, spec: PagedCacheSpec) -> int:
        """A page without its scales, which float32 never has."""
        return spec.page_bytes(self._kernels, torch.float32) // 4 * self._dtype.itemsize


def _state_bytes(states: Sequence[RecurrentShape | None]) -> int:
    return sum(4 * state_floats(state) for state in states if state)


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // _ALIGNMENT) * _ALIGNMENT
