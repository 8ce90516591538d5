"""A worker's self-check, for one type and head size."""

from collections.abc import Iterable
from functools import partial

import torch

from trunkline_kernels.cases import Case
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare, model_cases
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, verdict


def agreements(kernels: CudaKernels, cases: Iterable[Case], kv_dtype: torch.dtype | None = None) -> list[Check]:
    def one(case: Case, name: str) -> Finding:
        error = compare(kernels, case, kv_dtype)
        return verdict(name, True, f"{error:.0%} of the allowed error", error=error)

    return [(f"{case} over {kv_dtype}" if kv_dtype else str(case), partial(one, case)) for case in cases]


def checks(plan: Plan, dtype: torch.dtype, head_dim: int) -> list[Check]:
    torch.set_num_threads(1)
    kernels = CudaKernels(plan.driver.open(0), dtype, plan.cache_dir)

    cases = model_cases(
        dtype=dtype,
        kv_dtype=dtype,
        num_heads=plan.sizes.num_heads,
        num_kv_heads=plan.sizes.num_kv_heads,
        head_dim=head_dim,
        vocab_size=plan.sizes.vocab_size,
    )
    return agreements(kernels, cases)
