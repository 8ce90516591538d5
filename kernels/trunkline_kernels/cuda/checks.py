"""Compares the CUDA kernels, and graph replay, with the reference on the host."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trunkline_kernels.cases import common as cases
from trunkline_kernels.cases.attention import ATTENTION_CASES, ROTARY_CASES, PagedCase, all_options_case
from trunkline_kernels.cases.common import Case, MismatchError, QuantizedCase, SampleCase, Setup
from trunkline_kernels.cases.contexts import ContextCase
from trunkline_kernels.cases.experts import EXPERT_CASES, ExpertsCase
from trunkline_kernels.cases.latent import HEAD_LINEAR_CASES, LatentCase
from trunkline_kernels.cases.lora import LORA_CASES, LoraCase
from trunkline_kernels.cases.recurrent import RecurrentCase, cases_for_shape
from trunkline_kernels.cuda.matmul.trials import FP8_INPUT_ERROR
from trunkline_kernels.cuda.products.calls import FEW_ROWS
from trunkline_kernels.cuda.recurrent.calls import recurrent_refusal
from trunkline_kernels.cuda.step.checks import StepCase
from trunkline_kernels.cuda.support import attention_refusal, store_kv_refusal, width_refusal
from trunkline_kernels.operands import Activation, AttentionSpec, Norm
from trunkline_kernels.operations import Kernels
from trunkline_kernels.quantized import Code
from trunkline_kernels.recurrent import RecurrentShape
from trunkline_kernels.reference.backend import TorchKernels

_ROUNDINGS = 4  # The error allowed, in units of the type's epsilon times a row's largest value.


@dataclass(frozen=True)
class ReplayCase:
    """A decode step recorded on padding, then replayed as two sequences grow over a page's edge."""

    head_dim: int

    def run(self, setup: Setup) -> Tensor:
        kernels, width = setup.kernels, 4 * self.head_dim
        page_table = setup.ints([0, 0, 4, 1, 2, 3]).view(3, 2)
        cache = kernels.kv_layer(5, 1, self.head_dim, setup.kv_dtype)
        for pages in (cache.keys, cache.values):
            pages.copy_(setup.activations(setup.normal(*pages.shape)))
        batch = cases.make_batch(setup, [(0, 0, 1)] * 3, page_table)
        if not kernels.can_capture:
            batch = replace(batch, spans=None)  # The reference records nothing, and finds the lengths each time.
        x, hidden, qkv, heads, out = (
            setup.activations(torch.ones(3, size)) for size in (width, width, width, width // 2, width // 4)
        )
        matrix = kernels.matrix(setup.activations(setup.normal(width, width) * width**-0.5))
        sinks = setup.place(setup.normal(2))
        spec = AttentionSpec(num_heads=2, num_kv_heads=1, head_dim=self.head_dim, scale=0.05, sinks=sinks)
        norm = Norm(setup.place(torch.ones(width)), 1e-5)

        def step() -> None:
            kernels.norm(x, None, norm, hidden)
            kernels.linear(hidden, matrix, qkv)
            kernels.store_kv(qkv, spec, batch, cache)
            kernels.attend(qkv, spec, batch, cache, heads)
            kernels.activate(heads, Activation.SILU, out)

        replay, outputs = kernels.record(step), []
        batch.rows.copy_(setup.ints([1, 2, 0]))
        for position in (15, 16, 17):
            x.copy_(setup.activations(setup.normal(3, width)))
            batch.positions.copy_(setup.ints([position, position - 9, 0]))
            replay()
            outputs.append(torch.cat([heads, out], dim=1).float().cpu())
        return torch.cat(outputs)


def _paged_cases(head_dim: int) -> list[PagedCase]:
    """The table's attention cases of this head size that have CUDA kernels."""
    return [
        case
        for case in (*ATTENTION_CASES, *ROTARY_CASES)
        if case.head_dim == head_dim
        and not store_kv_refusal(torch.bfloat16, torch.bfloat16, head_dim, case.rotary_dim or 0)
    ]


def cases_for(head_dim: int) -> list[Case]:
    """The cases of the table that have CUDA kernels at this head size."""
    return [*_rowwise_cases(), *_paged_cases(head_dim), *cases.SAMPLE_CASES, ReplayCase(head_dim)]


def model_cases(
    *, dtype: torch.dtype, kv_dtype: torch.dtype, num_heads: int, num_kv_heads: int, head_dim: int, vocab_size: int
) -> list[Case]:
    """The table and a model's own shapes, leaving out attention if it will run on the reference anyway."""
    if attention_refusal(dtype, kv_dtype, head_dim):
        return [*_rowwise_cases(), *cases.SAMPLE_CASES, SampleCase(vocab_size), StepCase()]
    own = PagedCase(
        heads=num_heads,
        kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=round(2 * head_dim**-0.5, 2),  # Larger scores would turn the rounding of the queries into a mismatch.
        rotated=True,
        lengths=(1, 18, 70),
        num_cached=16,
    )
    found = [*cases_for(head_dim), own, all_options_case(head_dim), SampleCase(vocab_size), StepCase()]
    if kv_dtype is not dtype:
        found = [
            _for_8_bit_pages(case) if isinstance(case, PagedCase) else case
            for case in found
            if not isinstance(case, ReplayCase)
        ]
    return list(dict.fromkeys(found))


def latent_cases(*, dtype: torch.dtype, kv_dtype: torch.dtype, num_heads: int, head_dim: int, rank: int) -> list[Case]:
    """Latent attention in a model's own shape, unless it will run on the reference anyway."""
    if attention_refusal(dtype, kv_dtype, head_dim, rank):
        return []
    own = LatentCase(
        heads=num_heads, rank=rank, rope_dim=head_dim - rank, lengths=(1, 18, 40), is_exact=kv_dtype is not dtype
    )
    return [*HEAD_LINEAR_CASES, own]


def context_cases(
    *,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    rank: int,
    is_invariant: bool,
) -> list[ContextCase]:
    """Split and shared contexts in a model's own shape, unless attention will run on the reference anyway."""
    case = ContextCase(heads=heads, kv_heads=kv_heads, head_dim=head_dim, latent_rank=rank, is_invariant=is_invariant)
    return [] if attention_refusal(dtype, kv_dtype, head_dim, rank) else [case]


def recurrent_cases(shape: RecurrentShape) -> list[RecurrentCase]:
    """A recurrent layer in a model's own shape, unless it will run on the reference anyway."""
    return [] if recurrent_refusal(shape) else cases_for_shape(shape)


def expert_cases(*, is_quantized: bool) -> list[ExpertsCase]:
    """The table's mixtures of experts that have CUDA kernels. Only a quantized model needs the quantized ones."""
    supported = (case for case in EXPERT_CASES if not width_refusal(case.hidden, case.inner))
    return [case for case in supported if is_quantized or case.code is None]


def lora_cases() -> list[LoraCase]:
    """The table's LoRA products that have CUDA kernels."""
    return [case for case in LORA_CASES if case.is_lookup or not width_refusal(case.parts[0].num_inputs)]


def _for_8_bit_pages(case: PagedCase) -> PagedCase:
    """Store keys and values unchanged. A computed one may differ in its last bit, and so by a whole 8-bit step."""
    return replace(case, rotated=False, rotary_dim=None, normed=False, has_extras=False)


def _rowwise_cases() -> list[Case]:
    return [case for case in cases.ROWWISE_CASES if not width_refusal(case.width)]


def compare(kernels: Kernels, case: Case, kv_dtype: torch.dtype | None = None) -> float:
    """Return the worst row's error as a share of what is allowed, or raise MismatchError."""
    dtype = kernels.activation_dtype
    expected = case.run(Setup(TorchKernels(torch.device("cpu"), torch.float32), dtype, kv_dtype))
    found = case.run(Setup(kernels, dtype, kv_dtype))
    if isinstance(case, SampleCase):
        if not torch.equal(found, expected):
            raise MismatchError(f"{case}: {int((found != expected).sum())} of {len(found)} tokens differ")
        return 0.0
    roundings = 2 * _ROUNDINGS if isinstance(case, ReplayCase) else _ROUNDINGS  # It chains five operations.
    allowed = roundings * torch.finfo(dtype).eps * expected.abs().amax(dim=-1, keepdim=True)
    if isinstance(case, QuantizedCase) and case.code is Code.FP8 and case.rows > FEW_ROWS:
        allowed = FP8_INPUT_ERROR * expected.abs().amax(dim=-1, keepdim=True)
    error = float(((found - expected).abs() / allowed).max())
    if not error <= 1:
        raise MismatchError(f"{case}: the error is {error:.3g} times what is allowed")
    return error
