"""The exact GELU, applied to each panel of a product while that is still in a core's cache."""

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import call_kernel, fma, load, splat
from trunkline_kernels.cpu.jit.types import Floats, Longs, Vector
from trunkline_kernels.cpu.jit.vectors import exp, load_up_to, maximum, store_up_to
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.encoder.operations import TAIL_SERIES, TAIL_SLOPE


@helper
def gelu(x: Vector) -> Vector:
    size = maximum(x, 0.0 - x)
    t = 1.0 / fma(size, splat(TAIL_SLOPE), splat(1.0))
    series = fma(t, splat(TAIL_SERIES[4]), splat(TAIL_SERIES[3]))
    series = fma(t, series, splat(TAIL_SERIES[2]))
    series = fma(t, series, splat(TAIL_SERIES[1]))
    series = fma(t, series, splat(TAIL_SERIES[0]))
    return maximum(x, splat(0.0)) - size * t * series * exp(x * x * -0.5)


def multiply_and_gelu(
    task: int, scratch: Floats, product: Longs, out: Floats, num_rows: int, width: int, block_rows: int
) -> None:
    """out [rows, width] = gelu(product). `product` is an encoded call of either linear kernel with no `out`."""
    num_panels = (width + PANEL - 1) // PANEL
    first_row, column = task // num_panels * block_rows, task % num_panels * PANEL
    call_kernel(product, task, scratch)
    for row in range(min(block_rows, num_rows - first_row)):
        for i in range(0, PANEL, LANES):
            target = out + ((first_row + row) * width + column + i)
            store_up_to(target, width - column - i, gelu(load(scratch + (row * PANEL + i))))


def gated_gelu(task: int, scratch: Floats, x: Floats, out: Floats, width: int) -> None:
    """out [tokens, width] = gelu(gate) * up, where x is [gate, up]. Each task is one token."""
    gate = x + 2 * task * width
    for i in range(0, width, LANES):
        value = gelu(load_up_to(gate + i, width - i, 0.0)) * load_up_to(gate + (width + i), width - i, 0.0)
        store_up_to(out + (task * width + i), width - i, value)
