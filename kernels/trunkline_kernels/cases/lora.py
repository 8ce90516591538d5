"""The case table's LoRA products."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trunkline_kernels.cases.common import Setup
from trunkline_kernels.lora import RANK_UNIT, Factors, Lora, LoraPart, SlotGroups, padded, slot_image, slot_size

Update = tuple[float, Tensor, Tensor] | None  # The scale, A and B.


@dataclass(frozen=True, kw_only=True)
class LoraCase:
    """Slots of different ranks, beside base-model tokens. What the adapters leave of their slots is NaN.

    Slot 2 does not adapt the last of several parts. The first `run_length` tokens are adjacent ones of slot 1.
    """

    tokens: int = 7
    run_length: int = 0
    ranks: tuple[int, ...] = (16, 3, 24)
    parts: tuple[LoraPart, ...] = (LoraPart(0, 72, 0, 64), LoraPart(0, 72, 64, 24))
    is_lookup: bool = False
    is_replayed: bool = False  # It is recorded with only base-model tokens.

    def operands(self, setup: Setup) -> tuple[Tensor, Tensor, list[int], list[list[Update]]]:
        """x, the product so far, each token's slot, and each slot's updates."""
        width = max(part.input_start + part.num_inputs for part in self.parts)
        if self.is_lookup:
            x = setup.ints([(width - 1 + 13 * token) % width for token in range(self.tokens)])
        else:
            x = setup.activations(setup.normal(self.tokens, width))
        slots = [1] * self.run_length + [(1 + i) % (1 + len(self.ranks)) for i in range(self.tokens - self.run_length)]

        def update(slot: int, rank: int, part: LoraPart) -> Update:
            a = setup.normal(rank, part.num_inputs) * (1 if self.is_lookup else part.num_inputs**-0.5)
            b = setup.normal(part.num_outputs, rank)
            is_left_out = slot == 2 and part is self.parts[-1] and len(self.parts) > 1
            return None if is_left_out else ((1 + slot) * rank**-0.5, setup.weights(a), setup.weights(b))

        updates = [[update(slot, rank, part) for part in self.parts] for slot, rank in enumerate(self.ranks, start=1)]
        product = setup.normal(self.tokens, self.parts[-1].output_start + self.parts[-1].num_outputs)
        return x, setup.activations(product), slots, updates

    def store(self, setup: Setup, updates: list[list[Update]]) -> Lora:
        """The header's first entry is another matrix's."""
        dtype, max_rank = setup.weights(torch.empty(0)).dtype, padded(max(self.ranks), RANK_UNIT)
        size = slot_size([(0, 0), *((part.num_inputs, part.num_outputs) for part in self.parts)], max_rank, dtype)
        store = torch.full((len(updates), size), torch.nan, dtype=dtype)
        for slot, own in zip(store, updates, strict=True):
            factors = [each and Factors(len(each[1]), each[0], *setup.kernels.pack_lora(*each[1:])) for each in own]
            image = torch.frombuffer(bytearray(slot_image([None, *factors], dtype)), dtype=dtype)
            slot[: len(image)] = image
        return Lora(
            store=setup.place(store),
            first_entry=1,
            parts=self.parts,
            part_table=setup.ints([size for part in self.parts for size in part]),
            max_rank=max_rank,
            groups=SlotGroups.allocate(len(updates), self.tokens, setup.kernels.device),
            shrunk=setup.place(torch.full((self.tokens * len(self.parts) * max_rank,), torch.nan)),
        )

    def run(self, setup: Setup) -> Tensor:
        x, product, slots, updates = self.operands(setup)
        lora, table, keys = self.store(setup, updates), setup.ints(slots[::-1]), setup.ints(range(self.tokens)[::-1])

        def operation(out: Tensor) -> None:
            def step() -> None:
                setup.kernels.group_by_slot(table, keys, lora.groups)
                setup.kernels.add_lora(x, lora, out)

            replay: Callable[[], None] = step
            if self.is_replayed:
                kept = table.clone()
                table.zero_()
                replay = setup.kernels.record(step)
                table.copy_(kept)
            out.copy_(product)
            replay()

        return setup.output_of(operation, *product.shape)


_PLAIN = LoraCase()
LORA_CASES = (
    _PLAIN,
    LoraCase(tokens=1, ranks=(1,)),
    replace(_PLAIN, tokens=70, run_length=37, ranks=(8, 40), is_replayed=True),
    replace(_PLAIN, parts=(LoraPart(0, 1096, 0, 808),), ranks=(16, 8)),
    replace(_PLAIN, parts=(LoraPart(0, 40, 0, 21), LoraPart(0, 40, 21, 3), LoraPart(0, 40, 24, 35))),
    replace(_PLAIN, parts=tuple(LoraPart(24 * head, 16, 48 * head, 40) for head in range(3))),  # As `head_linear`'s.
    replace(_PLAIN, parts=(LoraPart(0, 53, 0, 48),), tokens=20, is_lookup=True),
    replace(_PLAIN, parts=(LoraPart(0, 37, 0, 22),)),
)
