"""A gated MLP's first product and its activation in one kernel, so that the product never leaves a core's cache."""

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import call_kernel, load, store
from trunkline_kernels.cpu.jit.types import Floats, Longs
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.cpu.rowwise import gated_value


@helper
def gate_panel(
    product: Longs, task: int, scratch: Floats, activation: int, corner: Floats, height: int, width: int
) -> None:
    """Run a product's task for a panel of the gate, and the one for the same panel of `up`, and combine them.

    `product` is an encoded call of either linear kernel with no `out`. scratch: [2, height, PANEL].
    """
    gate, up = scratch, scratch + height * PANEL
    call_kernel(product, task, gate)
    call_kernel(product, task + width // PANEL, up)
    for row in range(height):
        for i in range(0, PANEL, LANES):
            value = gated_value(load(gate + (row * PANEL + i)), load(up + (row * PANEL + i)), activation)
            store(corner + (row * width + i), value)


def multiply_and_gate(
    task: int, scratch: Floats, product: Longs, activation: int, out: Floats, num_rows: int, width: int, block_rows: int
) -> None:
    """out [rows, width] = f(gate) * up. Each task is one block of rows, and the same panel of both halves."""
    num_panels = width // PANEL
    block, panel = task // num_panels, task % num_panels
    corner, height = out + (block * block_rows * width + panel * PANEL), min(block_rows, num_rows - block * block_rows)
    gate_panel(product, 2 * block * num_panels + panel, scratch, activation, corner, height, width)
