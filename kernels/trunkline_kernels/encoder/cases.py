"""Test cases for the encoder operations. The tests run them, and so does an encoder's first start on a new GPU."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from trunkline_kernels.cases.common import Case, MismatchError, NormCase, Setup
from trunkline_kernels.encoder.operations import UNLIMITED_REACH, BidirectionalSpec, EncoderKernels, TextBounds
from trunkline_kernels.encoder.reference import TorchEncoderKernels

_ROUNDINGS = 4  # The error allowed, in units of the type's epsilon times a row's largest value.
_FLOAT32_EPSILON = 2e-6  # Sums in another order differ by more than one rounding.


@dataclass(frozen=True, kw_only=True)
class BidirectionalCase:
    """It is recorded on texts of one token each, and replayed on these, as a served pass is."""

    head_dim: int
    heads: int = 2
    lengths: tuple[int, ...] = (3, 70, 1, 17)
    reach: int = UNLIMITED_REACH
    rotated: bool = False
    has_bias: bool = False

    def run(self, setup: Setup) -> Tensor:
        kernels, count, longest = cast(EncoderKernels, setup.kernels), sum(self.lengths), max(self.lengths)
        angles = setup.normal(longest, self.head_dim // 2) * 3
        spec = BidirectionalSpec(
            num_heads=self.heads,
            head_dim=self.head_dim,
            reach=self.reach,
            rope_table=setup.place(torch.cat([angles.cos(), angles.sin()], dim=1)) if self.rotated else None,
            position_bias=setup.place(setup.normal(self.heads, 2 * longest - 1)) if self.has_bias else None,
        )
        values, lengths = setup.activations(setup.normal(count, 3 * spec.width)), torch.tensor(self.lengths)
        qkv, ends = values.clone(), lengths.cumsum(0)
        texts = TextBounds(setup.ints(range(count)), setup.ints(range(1, count + 1)))

        def operation(out: Tensor) -> None:
            replay = kernels.record(lambda: kernels.attend_bidirectional(qkv, spec, texts, out))
            qkv.copy_(values)
            texts.starts.copy_((ends - lengths).repeat_interleave(lengths))
            texts.ends.copy_(ends.repeat_interleave(lengths))
            replay()

        return setup.output_of(operation, count, spec.width)


@dataclass(frozen=True, kw_only=True)
class GeluCase:
    width: int
    parts: int  # 2 for a gated MLP.

    def run(self, setup: Setup) -> Tensor:
        kernels, outputs = cast(EncoderKernels, setup.kernels), self.width * self.parts
        matrix = kernels.matrix(setup.weights(setup.normal(outputs, 16) / 2), setup.weights(setup.normal(outputs)))
        x, product = setup.activations(setup.normal(11, 16)), setup.activations(torch.zeros(11, outputs))
        return setup.output_of(lambda out: kernels.gelu_linear(x, matrix, product, out), 11, self.width)


def cases_for(head_dim: int) -> list[Case]:
    """Every option of every kernel that an encoder with this head size launches, apart from quantized products."""
    return [
        BidirectionalCase(head_dim=head_dim),
        BidirectionalCase(head_dim=head_dim, has_bias=True),
        BidirectionalCase(head_dim=head_dim, lengths=(5, 140), reach=9, rotated=True),
        *(GeluCase(width=width, parts=parts) for width in (40, 96) for parts in (1, 2)),
        NormCase(384, has_bias=True, has_delta=True),
    ]


def compare(kernels: EncoderKernels, case: Case) -> None:
    """Raise MismatchError unless the kernels agree with the reference on the host."""
    dtype = kernels.activation_dtype
    expected = case.run(Setup(TorchEncoderKernels(torch.device("cpu"), torch.float32), dtype))
    allowed = _ROUNDINGS * max(torch.finfo(dtype).eps, _FLOAT32_EPSILON) * expected.abs().amax(dim=-1, keepdim=True)
    error = float(((case.run(Setup(kernels, dtype)) - expected).abs() / allowed).max())
    if not error <= 1:
        raise MismatchError(f"{case}: the error is {error:.3g} times what is allowed")
