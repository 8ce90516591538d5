"""The dynamic batching policy: which waiting items run together, and when. The caller passes in the time."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_PADDING = 0.08  # The largest fraction of a batch's tokens that may be padding.
_LOOKAHEAD = 1024  # Only this many items are considered for a batch.
_MAX_OVERTAKES = 8  # After this many batches without the oldest item, it goes first, so that it cannot starve.
_MAX_GROUPS = 16


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    max_rows: int
    max_tokens: float = math.inf  # Including padding.
    is_packed: bool = False  # The model needs no padding, so items of any length go together.
    preferred_rows: tuple[int, ...] = ()
    delay_seconds: float = 0.0  # How long the oldest item may wait for its batch to fill.


@dataclass(eq=False, slots=True, kw_only=True)
class Item:
    """The unit of batching: one text, one image, or all the tensors of one request."""

    payload: Any
    rows: int = 1
    length: int = 1  # In tokens. Unless it is packed, a batch is padded to its longest item.
    group: Hashable = None  # Items can share a batch only if this is equal, such as for equal shapes.
    tenant: str = ""
    is_background: bool = False  # It is in the batch pool, so every tenant's interactive items go first.
    priority: int = 0  # Orders the items of one tenant. A lower value runs first.
    arrived: float = 0.0


_Items = OrderedDict[Item, None]  # An ordered set. Unlike a dict, it finds its first item quickly after many removals.


class BatchQueue:
    """Tenants take turns to lead a batch, which is filled from any tenant. A padded one takes similar lengths.

    A tenant's own items are ordered by priority, then by arrival.
    """

    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        # By pool and tenant in the order of their turns, and then by priority.
        self._turns: dict[tuple[bool, str], dict[int, _Items]] = {}
        self._by_arrival = _Items()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_arrival)

    def add(self, item: Item) -> None:
        self._by_arrival[item] = None
        levels = self._turns.setdefault((item.is_background, item.tenant), {})
        levels.setdefault(item.priority, _Items())[item] = None

    def discard(self, items: list[Item]) -> None:
        for item in items:
            if item in self._by_arrival:
                levels = self._turns[key := (item.is_background, item.tenant)]
                del self._by_arrival[item], levels[item.priority][item]
                if not levels[item.priority]:
                    del levels[item.priority]
                if not levels:
                    del self._turns[key]

    def take(self, now: float) -> list[Item] | float:
        """Remove and return a batch if one is ready. Otherwise return the time at which to ask again."""
        if not self._by_arrival:
            return math.inf
        oldest = next(iter(self._by_arrival))
        candidates = list(itertools.islice(self._in_order(), _LOOKAHEAD))
        head = oldest if self._overtakes >= _MAX_OVERTAKES else candidates[0]
        deadline = oldest.arrived + self.limits.delay_seconds
        heads = {head.group: head}
        if now < deadline:  # While the first group waits to fill up, another may be ready.
            for item in candidates:
                if len(heads) < _MAX_GROUPS:
                    heads.setdefault(item.group, item)
        for each in heads.values():
            if batch := self._ready_batch(each, candidates, is_due=now >= deadline):
                self._overtakes = 0 if oldest in batch else self._overtakes + 1
                key = each.is_background, each.tenant
                self._turns[key] = self._turns.pop(key)
                self.discard(batch)
                return batch
        return deadline

    def _in_order(self) -> Iterator[Item]:
        """Yield one item of each tenant in turn, until all are done. The batch pool comes last."""
        for pool in (False, True):
            tenants = [
                itertools.chain.from_iterable([levels[priority] for priority in sorted(levels)])
                for (is_background, _), levels in self._turns.items()
                if is_background == pool
            ]
            for one_of_each in itertools.zip_longest(*tenants):
                yield from filter(None, one_of_each)

    def _ready_batch(self, head: Item, candidates: list[Item], is_due: bool) -> list[Item]:
        """As in Triton, a full batch or one of a preferred size runs at once. Any other waits until it is due."""
        batch, is_full = self._gather(head, candidates)
        sizes = list(itertools.accumulate(item.rows for item in batch))
        preferred = [index for index, size in enumerate(sizes) if size in self.limits.preferred_rows]
        if preferred and sizes[-1] < self.limits.max_rows:
            return batch[: preferred[-1] + 1]
        return batch if is_full or is_due else []

    def _gather(self, head: Item, candidates: list[Item]) -> tuple[list[Item], bool]:
        """Build a batch around `head`, adding the items closest in length first. Also returns whether it is full."""
        limits = self.limits
        others = [item for item in candidates if item.group == head.group and item is not head]
        if limits.is_packed:
            return self._pack(head, others)
        others.sort(key=lambda item: abs(math.log(item.length / head.length)))
        batch, rows, tokens, longest = [head], head.rows, head.rows * head.length, head.length
        for item in others:
            padded = (rows + item.rows) * max(longest, item.length)
            if rows + item.rows > limits.max_rows or padded > limits.max_tokens:
                return batch, True
            if tokens + item.rows * item.length >= padded * (1 - MAX_PADDING):
                batch.append(item)
                rows += item.rows
                tokens += item.rows * item.length
                longest = max(longest, item.length)
        return batch, rows >= limits.max_rows or (rows + 1) * longest > limits.max_tokens

    def _pack(self, head: Item, others: list[Item]) -> tuple[list[Item], bool]:
        """Add items in their turn, until one does not fit."""
        batch, rows, tokens = [head], head.rows, head.rows * head.length
        for item in others:
            rows, tokens = rows + item.rows, tokens + item.rows * item.length
            if rows > self.limits.max_rows or tokens > self.limits.max_tokens:
                return batch, True
            batch.append(item)
        return batch, rows >= self.limits.max_rows or tokens >= self.limits.max_tokens
