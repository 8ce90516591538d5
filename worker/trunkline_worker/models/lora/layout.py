"""The size of a rank's adapter store, and the description of its slots that rank 0 packs adapters by."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from trunkline_kernels.lora import RANK_UNIT, padded, slot_size
from trunkline_worker.models.costs import ModelCosts
from trunkline_worker.models.shard import Part
from trunkline_worker.models.weights.targets import Piece, Use

PlainPart = tuple[int, int, int, list[int] | None]
PlainPiece = tuple[str, PlainPart, PlainPart, int]


@dataclass(frozen=True, kw_only=True)
class LoraLimits:
    max_loras: int
    max_rank: int


def store_bytes(costs: ModelCosts, limits: LoraLimits, dtype: torch.dtype, max_tokens: int) -> int:
    """What one rank's slots and their scratch memory take, known before any weight is read."""
    slot = slot_size([shape for block in costs.projections for shape in block], limits.max_rank, dtype)
    scratch = max_tokens * max(map(len, costs.projections)) * padded(limits.max_rank, RANK_UNIT)
    return limits.max_loras * slot * dtype.itemsize + 4 * scratch


def to_plain(pieces: Sequence[Piece]) -> list[PlainPiece]:
    """Ranks exchange only plain data."""

    def plain(part: Part) -> PlainPart:
        if part.order is None:
            return part.total, part.start, part.stop, None
        return part.total, 0, part.size, part.indices.tolist()

    return [(piece.module, plain(piece.outputs), plain(piece.inputs), int(piece.use)) for piece in pieces]


def from_plain(pieces: Sequence[PlainPiece]) -> list[Piece]:
    def part(total: int, start: int, stop: int, order: list[int] | None) -> Part:
        return Part(total, start, stop, None if order is None else torch.tensor(order))

    return [Piece(module, part(*outputs), part(*inputs), Use(use)) for module, outputs, inputs, use in pieces]
