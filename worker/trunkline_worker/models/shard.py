"""One process's position under tensor and pipeline parallelism, and the slices of a tensor that follow from it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline_kernels.operands import Matrix


class Part(NamedTuple):
    """The range start..stop of a dimension of size `total`. With `order`, it is that range of the listed indices."""

    total: int
    start: int
    stop: int
    order: Tensor | None = None

    @classmethod
    def whole(cls, total: int) -> "Part":
        return cls(total, 0, total)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> slice | Tensor:
        """What to index a tensor with."""
        return slice(self.start, self.stop) if self.order is None else self.indices

    @property
    def indices(self) -> Tensor:
        return torch.arange(self.start, self.stop) if self.order is None else self.order[self.start : self.stop]

    def inside(self, total: int, offset: int) -> "Part":
        """The same elements, when this dimension begins at `offset` of a larger one."""
        if self.order is None:
            return Part(total, self.start + offset, self.stop + offset)
        return self._replace(total=total, order=self.order + offset)


class RowParallelMatrix(Matrix):
    """Holds a slice of the inputs, so its product must be summed over the stage's ranks."""


class GatheredMatrix(Matrix):
    """Replaces a RowParallelMatrix whose inputs cannot be split. It holds all inputs and a slice of the outputs.

    The ranks gather its inputs before the product, and its outputs after it.
    """


@dataclass(frozen=True, kw_only=True)
class VocabParallelMatrix(Matrix):
    """Holds a slice of the vocabulary, from token id `start`."""

    start: int


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The default is a single process that holds the whole model."""

    tensor_size: int = 1
    num_stages: int = 1
    rank: int = 0  # A stage's ranks are adjacent, so that they share a machine.
    # The bytes of an embedding or head weight over the bytes of a layer weight. Stages are balanced by bytes.
    table_ratio: float = 1

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.num_stages - 1

    def split(self, total: int, unit: int = 1) -> Part:
        """This rank's share of a dimension under tensor parallelism, in multiples of `unit`."""
        start, stop = (
            total // unit * rank // self.tensor_size * unit for rank in (self.tensor_rank, self.tensor_rank + 1)
        )
        return Part(total, start, stop)


WHOLE = Shard()
