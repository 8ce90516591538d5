"""A worker's self-check, for one type and head size."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from trunkline_kernels.cases.common import Case
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare, context_cases, latent_cases, model_cases
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, verdict

_LATENT_DIM, _LATENT_RANK = 576, 512  # DeepSeek-V3's.


def agreements(kernels: CudaKernels, cases: Iterable[Case], kv_dtype: torch.dtype | None = None) -> list[Check]:
    def one(case: Case, name: str) -> Finding:
        error = compare(kernels, case, kv_dtype)
        return verdict(name, True, f"{error:.0%} of the allowed error", error=error)

    return [(f"{case} over {kv_dtype}" if kv_dtype else str(case), partial(one, case)) for case in cases]


def checks(plan: Plan, dtype: torch.dtype, head_dim: int) -> Iterator[Check]:
    torch.set_num_threads(1)
    sizes, make_kernels = plan.sizes, partial(CudaKernels, plan.driver.open(0), dtype, plan.cache_dir)
    cases = model_cases(
        dtype=dtype,
        kv_dtype=dtype,
        num_heads=sizes.num_heads,
        num_kv_heads=sizes.num_kv_heads,
        head_dim=head_dim,
        vocab_size=sizes.vocab_size,
    )
    contexts = partial(
        context_cases,
        dtype=dtype,
        kv_dtype=dtype,
        heads=sizes.num_heads,
        kv_heads=sizes.num_kv_heads,
        head_dim=head_dim,
        rank=0,
    )
    yield from agreements(make_kernels(), [*cases, *contexts(is_invariant=False)])
    if head_dim == sizes.head_dim:
        yield from agreements(make_kernels(batch_invariant=True), contexts(is_invariant=True))


def latent_checks(plan: Plan) -> list[Check]:
    torch.set_num_threads(1)
    dtype, num_heads = plan.sizes.dtypes[0], plan.sizes.num_heads
    cases = latent_cases(dtype=dtype, kv_dtype=dtype, num_heads=num_heads, head_dim=_LATENT_DIM, rank=_LATENT_RANK)
    return agreements(CudaKernels(plan.driver.open(0), dtype, plan.cache_dir), cases)
