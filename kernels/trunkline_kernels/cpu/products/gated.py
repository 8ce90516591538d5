"""A gated MLP's first product and its activation in one kernel, so that the product never leaves a core's cache.

A paired product is a call whose task takes one block of rows and the same panel of `gate` and of `up`. It leaves both
results in scratch as [2, height, PANEL], where the last block's height may be less than `block_rows`.
"""

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import call_kernel, load, store
from trunkline_kernels.cpu.jit.types import Floats, Longs
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.cpu.rowwise import gated_value

NO_ACTIVATION = -1


@helper
def multiply_pair(product: Longs, task: int, scratch: Floats, height: int, num_panels: int) -> None:
    """Run a product's task for a panel of `gate`, and then the one for the same panel of `up`.

    `product` is an encoded call with a task for each panel and no `out`. Each half has `num_panels`.
    """
    call_kernel(product, task, scratch)
    call_kernel(product, task + num_panels, scratch + height * PANEL)


@helper
def gate_pair(pair: Floats, activation: int, corner: Floats, height: int, width: int) -> None:
    """Write f(gate) * up of `pair` [2, height, PANEL] to one panel of a matrix that has `width` columns."""
    up = pair + height * PANEL
    for row in range(height):
        for i in range(0, PANEL, LANES):
            value = gated_value(load(pair + (row * PANEL + i)), load(up + (row * PANEL + i)), activation)
            store(corner + (row * width + i), value)


def multiply_in_pairs(
    task: int, scratch: Floats, product: Longs, num_rows: int, block_rows: int, num_panels: int
) -> None:
    """Make a paired product from an ordinary one, by running two of its tasks in each task here."""
    block, panel = divmod(task, num_panels)
    height = min(block_rows, num_rows - block * block_rows)
    multiply_pair(product, 2 * block * num_panels + panel, scratch, height, num_panels)


def multiply_and_gate(
    task: int, scratch: Floats, paired: Longs, activation: int, out: Floats, num_rows: int, width: int, block_rows: int
) -> None:
    """out [rows, width] = f(gate) * up, from the encoded call of a paired product."""
    block, panel = divmod(task, width // PANEL)
    corner, height = out + (block * block_rows * width + panel * PANEL), min(block_rows, num_rows - block * block_rows)
    call_kernel(paired, task, scratch)
    gate_pair(scratch, activation, corner, height, width)
