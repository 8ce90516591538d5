"""Checks the kernels for quantized weights and 8-bit pages, and times them against their 16-bit counterparts."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch

from trunkline_kernels.cases.attention import PagedCase
from trunkline_kernels.cases.common import QUANTIZED_CASES
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.operands import Matrix
from trunkline_kernels.quantized import KV_LIMITS, Code, quantize
from trunkline_loadtest.gpu.engines import Chooser
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, graph_seconds, measured
from trunkline_loadtest.gpu.sections.attention import Lengths, Scene
from trunkline_loadtest.gpu.sections.kernels import agreements

_DTYPE = torch.bfloat16


def checks(plan: Plan) -> Iterator[Check]:
    sizes, gpu = plan.sizes, plan.driver.open(0)
    checked, kernels = (CudaKernels(gpu, _DTYPE, plan.cache_dir) for _ in range(2))
    width, choose = sizes.num_heads * sizes.head_dim, Chooser(plan, kernels)
    weight = torch.randn(2 * sizes.intermediate_size, width, dtype=_DTYPE, device=gpu.device)

    def beside(ours: Callable[[], float], theirs: Callable[[], float], name: str) -> Finding:
        values = {"seconds": ours(), "16_bit_seconds": theirs()}
        return measured(name, "{:.0f} us; in 16 bits, {:.0f} us".format(*(1e6 * t for t in values.values())), **values)

    @cache
    def matrix(code: Code | None) -> Matrix:
        return kernels.matrix(weight if code is None else quantize(weight, code, gpu.device))

    @cache
    def product(code: Code | None, rows: int) -> float:
        run = partial(kernels.linear, weight.new_ones(rows, width), matrix(code), weight.new_empty(rows, len(weight)))
        run()
        choose()
        return graph_seconds(gpu, kernels, run, sizes.repeats)

    def attention(dtype: torch.dtype, lengths: Lengths) -> float:
        return graph_seconds(gpu, kernels, Scene(kernels, sizes, lengths, kv_dtype=dtype).attend, sizes.repeats)

    yield from agreements(checked, QUANTIZED_CASES)
    paged = PagedCase(
        heads=sizes.num_heads, kv_heads=sizes.num_kv_heads, head_dim=sizes.head_dim, lengths=(1, 18, 70), num_cached=16
    )
    for dtype in KV_LIMITS:
        yield from agreements(checked, [paged], dtype)
    for code in (Code.INT8, Code.UINT4, Code.FP8):
        for rows in sizes.product_rows:
            timings = partial(product, code, rows), partial(product, None, rows)
            yield f"{code.name} product, {rows} rows", partial(beside, *timings)
    shapes = {"decode": [(1, sizes.decode_context)] * sizes.decode_batch, "prefill": [(sizes.prefill_tokens,) * 2]}
    for dtype in KV_LIMITS:
        for name, lengths in shapes.items():
            timings = partial(attention, dtype, lengths), partial(attention, _DTYPE, lengths)
            yield f"{name} over {dtype}", partial(beside, *timings)
