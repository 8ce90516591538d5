"""LoRA in plain torch. The factors are A [rank, inputs] and B [outputs, rank], padded with zeros."""

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.lora import ALIGNMENT, ENTRY_INTS, RANK_UNIT, Lora, padded


def pack_lora(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    more_ranks = -len(a) % RANK_UNIT
    a = functional.pad(a, (0, -a.shape[1] % ALIGNMENT, 0, more_ranks))
    return a.flatten(), functional.pad(b, (0, more_ranks, 0, -len(b) % ALIGNMENT)).flatten()


def add_lora(x: Tensor, lora: Lora, out: Tensor) -> None:
    """On a GPU, this waits to learn which slots the batch uses."""
    slots = lora.groups.slots[: len(x)]
    for slot in set(slots.tolist()) - {0}:
        (tokens,), values = torch.where(slots == slot), lora.store[slot - 1]
        header = values.view(torch.int32)[lora.first_entry * ENTRY_INTS :][: len(lora.parts) * ENTRY_INTS]
        entries, scales = header.view(-1, ENTRY_INTS).tolist(), header.view(torch.float32)[1::ENTRY_INTS].tolist()
        own = x[tokens]
        for part, (rank, _, a_start, b_start), scale in zip(lora.parts, entries, scales, strict=True):
            if not rank:
                continue
            depth = padded(rank, RANK_UNIT)
            a = _factor(values, a_start, depth, padded(part.num_inputs, ALIGNMENT))[:, : part.num_inputs]
            b = _factor(values, b_start, part.num_outputs, depth)
            shrunk = a.T[own] if x.ndim == 1 else own.narrow(1, part.input_start, part.num_inputs).float() @ a.T
            columns = out.narrow(1, part.output_start, part.num_outputs)
            columns[tokens] = (columns[tokens] + scale * shrunk @ b.T).to(out.dtype)


def _factor(values: Tensor, start: int, height: int, width: int) -> Tensor:
    return values[start * ALIGNMENT :][: height * width].view(height, width).float()
