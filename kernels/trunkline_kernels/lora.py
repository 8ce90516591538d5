"""The data of `add_lora`: a store of adapters in slots, and the tokens of a batch grouped by slot.

A slot is one flat run of memory, so one copy loads an adapter. It starts with a header that has an entry for each part
of each matrix of the model, and the factors follow. Kernels read ranks and places from the header, so a recording stays
valid whatever is loaded, and an adapter costs only what its own ranks and targets need.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LORA_TILE_BITS = 4
LORA_TILE = 1 << LORA_TILE_BITS  # Tokens of one slot that a task takes together.
TILE_INTS = 3  # A tile's slot, its first place in `order`, and its number of tokens.
# A header entry has the rank, which is 0 for a part that is not adapted, the bits of the float32 scale, and where A and
# B start, in units of ALIGNMENT.
ENTRY_INTS = 4
RANK_UNIT = 16  # Kernels may pad a rank to a multiple of this,
ALIGNMENT = 32  # and inputs and outputs to a multiple of this.


class LoraPart(NamedTuple):
    """Columns of a product's input and output that have their own factors, such as the keys of a stacked QKV."""

    input_start: int
    num_inputs: int
    output_start: int
    num_outputs: int


PART_INTS = len(LoraPart._fields)


class Factors(NamedTuple):
    """A part's update is scale * B @ A. The factors are flat, from `Kernels.pack_lora`."""

    rank: int
    scale: float
    a: Tensor
    b: Tensor


@dataclass(frozen=True, kw_only=True)
class SlotGroups:
    """What `group_by_slot` leaves for `add_lora`, all int32. The kernels choose the order of the tiles."""

    num_slots: int  # Of adapters. They are numbered from 1.
    slots: Tensor  # [max tokens]: each token's slot, or 0 for the base model
    order: Tensor  # [max tokens]: the tokens, by slot
    places: Tensor  # [max tokens]: each token's place in `order`, for kernels that need it
    tiles: Tensor  # [max tiles, TILE_INTS]

    @classmethod
    def allocate(cls, num_slots: int, max_tokens: int, device: torch.device) -> "SlotGroups":
        slots, order, places = (torch.zeros(max_tokens, dtype=torch.int32, device=device) for _ in range(3))
        tiles = torch.zeros(max_tokens // LORA_TILE + num_slots + 2, TILE_INTS, dtype=torch.int32, device=device)
        return cls(num_slots=num_slots, slots=slots, order=order, places=places, tiles=tiles)


@dataclass(frozen=True, kw_only=True, eq=False)
class Lora:
    """One matrix's share of a store."""

    store: Tensor  # [slots, slot size], in the weights' type. Slot 1 is row 0.
    first_entry: int  # Its parts have consecutive entries in the header.
    parts: tuple[LoraPart, ...]
    part_table: Tensor  # int32 [parts, PART_INTS]: the same, for kernels
    max_rank: int  # A multiple of RANK_UNIT.
    groups: SlotGroups
    shrunk: Tensor  # float32 scratch, of at least tokens * parts * max_rank

    def check(self, x: Tensor, out: Tensor) -> None:
        """Kernels take raw pointers, so they cannot check these bounds themselves."""
        inputs = max(part.input_start + part.num_inputs for part in self.parts)
        outputs = max(part.output_start + part.num_outputs for part in self.parts)
        has_room = len(x) <= len(self.groups.slots) and len(x) * len(self.parts) * self.max_rank <= len(self.shrunk)
        if not has_room or outputs > out.shape[1] or (x.ndim == 2 and inputs > x.shape[1]):
            raise ValueError(f"expected room for the LoRA parts in {tuple(x.shape)} and {tuple(out.shape)}")


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def slot_size(shapes: Sequence[tuple[int, int]], max_rank: int, dtype: torch.dtype) -> int:
    """The values in a slot whose parts have these numbers of inputs and outputs."""
    widths = sum(padded(inputs, ALIGNMENT) + padded(outputs, ALIGNMENT) for inputs, outputs in shapes)
    return _header_size(len(shapes), dtype) + padded(max_rank, RANK_UNIT) * widths


def slot_image(entries: Sequence[Factors | None], dtype: torch.dtype) -> bytes:
    """The start of a slot that holds these factors, with None for a part that is not adapted."""
    end = _header_size(len(entries), dtype)
    header = np.zeros(end * dtype.itemsize // 4, np.int32)
    pieces: list[memoryview | bytes] = [header.data]
    for entry, factors in zip(header.reshape(-1, ENTRY_INTS), entries, strict=False):
        if factors is not None:
            entry[:2] = factors.rank, np.float32(factors.scale).view(np.int32)
            for index, factor in enumerate((factors.a, factors.b), start=2):
                entry[index], size = end // ALIGNMENT, padded(len(factor), ALIGNMENT)
                pieces += [factor.view(torch.uint8).numpy().data, bytes((size - len(factor)) * dtype.itemsize)]
                end += size
    return b"".join(pieces)


def _header_size(num_entries: int, dtype: torch.dtype) -> int:
    return padded(num_entries * ENTRY_INTS * 4 // dtype.itemsize, ALIGNMENT)
