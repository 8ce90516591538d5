"""Tests the PTX primitives against plain arithmetic. The report keeps each lane's values, as golden vectors."""

from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import HALVES, Compiler, Variant
from trunkline_kernels.cuda.jit.primitives import VECTOR, WARP, Floats, Halves, advance, f32
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, verdict

_TILE_BYTES = 16 * 16 * 2


def probe_products(tiles: Halves, out: Floats) -> None:
    """tiles: a and b, [2, 16, 16]. b's last row is zero-filled. out: [2, lanes, 8], of a @ b.T and of a @ b."""
    lane, sums = ptx.thread_index(), ptx.registers(16)
    a, b = ptx.shared_memory(), ptx.shared_memory() + _TILE_BYTES
    ptx.copy_async(a + 16 * lane, tiles, VECTOR * lane, True)
    ptx.copy_async(b + 16 * lane, tiles, VECTOR * (WARP + lane), lane < WARP - 2)
    ptx.wait_for_copies()
    ptx.barrier()
    for i in range(16):
        sums[i] = f32(1)
    down_first = (lane & 15) * 32 + (lane & 16)
    across_first = ((lane & 7) + (lane >> 4) * 8) * 32 + (lane & 8) * 2
    left = ptx.load_matrices(a + down_first)
    ptx.multiply(tiles, left, ptx.load_matrices(b + across_first), sums)
    ptx.multiply(tiles, left, ptx.load_matrices_transposed(b + down_first), advance(sums, 8))
    for i in range(16):
        out[((i >> 3) * WARP + lane) * 8 + (i & 7)] = sums[i]


def probe_lanes(halves: Halves, out: Floats) -> None:
    """halves: [lanes, 8], tripled in place. out: [lanes, 5], functions of each lane's first value."""
    lane, values = ptx.thread_index(), ptx.registers(VECTOR)
    ptx.load_vector(halves, VECTOR * lane, values)
    own, x = advance(out, 5 * lane), values[0]
    own[0], own[1], own[2], own[3] = ptx.exp2(x), ptx.log2(x), ptx.reciprocal(x), ptx.reciprocal_sqrt(x)
    own[4] = ptx.shuffle_xor(x, 5)
    for i in range(VECTOR):
        values[i] *= f32(3)
    ptx.store_vector(halves, VECTOR * lane, values)


def checks(plan: Plan) -> list[Check]:
    gpu, compiler = plan.driver.open(0), Compiler(plan.cache_dir)
    generator = torch.Generator().manual_seed(0)

    def launch(variant: Variant, halves: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
        assert gpu.card.architecture is not None, "the kernels need an NVIDIA GPU"
        placed, out = halves.to(gpu.device, copy=True), torch.zeros(shape, device=gpu.device)
        gpu.load(compiler.binary(variant, gpu.card.architecture))((1, 1, 1), WARP, (placed, out))
        return placed.cpu(), out.cpu()

    def products(dtype: torch.dtype, name: str) -> Finding:
        tiles = torch.randint(-8, 9, (2, 16, 16), generator=generator).to(dtype)  # Small integers multiply exactly.
        _, sums = launch(
            Variant(kernel=probe_products, half=HALVES[dtype], shared_bytes=2 * _TILE_BYTES), tiles, 2, WARP, 8
        )
        a, b = tiles.float()
        b[-1] = 0
        lane, i = torch.arange(WARP)[:, None], torch.arange(8)
        rows, columns = lane // 4 + 8 * (i // 2 % 2), 2 * (lane % 4) + i % 2 + 8 * (i // 4)
        wrong = int((sums != 1 + torch.stack([a @ b.T, a @ b])[:, rows, columns]).sum())
        return verdict(name, not wrong, f"{wrong} sums are wrong", tiles=tiles.tolist(), sums=sums.tolist())

    def lanes(dtype: torch.dtype, name: str) -> Finding:
        halves = (2 + 5 * torch.rand(WARP, VECTOR, generator=generator)).to(dtype)
        tripled, out = launch(Variant(kernel=probe_lanes, half=HALVES[dtype]), halves, WARP, 5)
        x = halves[:, 0].float()
        expected = torch.stack([x.exp2(), x.log2(), 1 / x, x.rsqrt(), x[torch.arange(WARP) ^ 5]], dim=1)
        wrong = int((~out.isclose(expected, rtol=1e-5)).sum() + (tripled != (halves.float() * 3).to(dtype)).sum())
        return verdict(name, not wrong, f"{wrong} values are wrong", inputs=x.tolist(), outputs=out.tolist())

    card = {**asdict(gpu.card), "driver": gpu.driver_version()}
    summary = ", ".join(f"{key} {value}" for key, value in card.items())
    probes = {"cp.async, ldmatrix and mma": products, "vectors, rounding, shuffles and functions": lanes}
    return [
        ("card", lambda name: Finding(name=name, status="measured", summary=summary, values=card)),
        *((f"{name}, {dtype}", partial(probe, dtype)) for name, probe in probes.items() for dtype in HALVES),
    ]
