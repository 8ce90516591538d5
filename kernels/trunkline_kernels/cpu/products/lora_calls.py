"""Packs LoRA's factors for the CPU kernels, and plans their calls."""

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.cpu.arguments import checked, ints, pointer_type
from trunkline_kernels.cpu.jit.compiler import Compiler
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.thread_pool import Argument, KernelCall
from trunkline_kernels.cpu.products import lora as kernels
from trunkline_kernels.cpu.products.linear import PANEL, TILE_ROWS, fill_panels
from trunkline_kernels.cpu.products.matrices import ProductCall
from trunkline_kernels.lora import ENTRY_INTS, LORA_TILE, Lora, SlotGroups


def pack(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    blocks = functional.pad(a, (0, 0, 0, -len(a) % LANES)).reshape(-1, LANES, a.shape[1]).mT
    fill_panels(panels := b.new_empty(-(-len(b) // PANEL), b.shape[1], PANEL), b)
    return blocks.flatten(), panels.flatten()


def can_expand_in_product(lora: Lora, width: int) -> bool:
    """Whether the parts are the two halves of a gated product, each of whole panels."""
    return width % PANEL == 0 and [part[2:] for part in lora.parts] == [(0, width), (width, width)]


class LoraCalls:
    def __init__(self, compiler: Compiler) -> None:
        self._address = compiler.address

    def group(self, table: Tensor, keys: Tensor, groups: SlotGroups) -> KernelCall:
        count = len(keys)
        inputs = ints(table, len(table)), ints(keys, count), count, groups.num_slots
        outputs = ints(groups.slots[:count], count), groups.order, groups.places, groups.tiles
        arguments = *inputs, *outputs, _count_tiles(count, groups)
        return KernelCall(address=self._address(kernels.group), num_tasks=1, arguments=arguments)

    def shrink(self, x: Tensor, lora: Lora) -> KernelCall:
        inputs = (None, 0, ints(x, len(x))) if x.ndim == 1 else (checked(x, *x.shape), x.shape[1], None)
        return KernelCall(
            address=self._address(kernels.shrink, pointer_type(lora.store)),
            num_tasks=_count_tiles(len(x), lora.groups) * len(lora.parts),
            arguments=(*_tiles(lora), *_store(lora), *inputs),
            scratch_floats=2 * TILE_ROWS * LANES + LORA_TILE * inputs[1],
        )

    def expand(self, lora: Lora, out: Tensor, count: int) -> KernelCall:
        num_blocks = -(-max(part.num_outputs for part in lora.parts) // kernels.TASK_COLUMNS)
        return KernelCall(
            address=self._address(kernels.expand, pointer_type(lora.store)),
            num_tasks=_count_tiles(count, lora.groups) * len(lora.parts) * num_blocks,
            arguments=(*_tiles(lora), *_store(lora), checked(out, count, out.shape[1]), out.shape[1], num_blocks),
            scratch_floats=LORA_TILE * kernels.TASK_COLUMNS,
        )

    def expand_in_product(self, lora: Lora, count: int, paired: ProductCall) -> ProductCall:
        """A call that stands in for a paired product, and gives the bits that `expand` would give after it."""
        shape = count, paired.block_rows, lora.parts[0].num_outputs // PANEL
        address = self._address(kernels.multiply_and_expand, pointer_type(lora.store))
        return paired.wrapped_in(address, *shape, lora.groups.slots, lora.groups.places, *_store(lora))


def _tiles(lora: Lora) -> tuple[Argument, ...]:
    return lora.groups.tiles, lora.groups.order, lora.part_table, len(lora.parts)


def _store(lora: Lora) -> tuple[Argument, ...]:
    headers = lora.store.view(torch.int32)
    entries = headers[:, lora.first_entry * ENTRY_INTS :]
    return entries, headers.shape[1], lora.store, lora.store.shape[1], lora.shrunk, lora.max_rank


def _count_tiles(num_tokens: int, groups: SlotGroups) -> int:
    """The most that any assignment of slots needs."""
    return min(num_tokens, (num_tokens + groups.num_slots * (LORA_TILE - 1)) // LORA_TILE)
