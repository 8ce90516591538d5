"""The case table's mixtures of experts."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from trunkline_kernels.cases.common import QuantizedCase, Setup
from trunkline_kernels.operands import Activation, ExpertBuffers, Experts, Matrix, Routing
from trunkline_kernels.quantized import Code


@dataclass(frozen=True, kw_only=True)
class ExpertsCase:
    """The logits have ties, and favor expert 1. The last of several is never chosen, and its bias, if any, is NaN."""

    tokens: int = 5
    hidden: int = 96
    inner: int = 64
    experts: int = 6
    top_k: int = 2
    num_groups: int = 1
    top_groups: int = 1
    is_gated: bool = True
    activation: Activation = Activation.SILU
    code: Code | None = None
    group: int = 32
    shuffled: bool = False  # Each matrix has its own act-order.
    is_sharded: bool = False  # Each expert's groups are cut at another place, so their padding and sizes differ.
    has_bias: bool = False
    is_sigmoid: bool = False
    renormalizes: bool = True
    has_scales: bool = False
    is_replayed: bool = False  # It is recorded with other logits, and so with other experts.

    def operands(self, setup: Setup) -> tuple[Tensor, Tensor, Experts, ExpertBuffers]:
        logits = (setup.normal(self.tokens, self.experts) * 4).round() / 4
        if self.experts > 1:
            logits[:, 1] += 2
            logits[:, -1] = -30
        choice_bias = setup.normal(self.experts) * 0.3
        choice_bias[-1] = -9
        routing = Routing(
            top_k=self.top_k,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            is_sigmoid=self.is_sigmoid,
            renormalizes=self.renormalizes,
            choice_bias=setup.place(choice_bias) if self.is_sigmoid and self.experts > 1 else None,
            scales=setup.place(setup.normal(self.experts)) if self.has_scales else None,
        )
        up_size = 2 * self.inner if self.is_gated else self.inner
        experts = Experts(
            ups=tuple(self._matrix(setup, index, up_size, self.hidden) for index in range(self.experts)),
            activation=self.activation,
            downs=tuple(self._matrix(setup, index, self.hidden, self.inner) for index in range(self.experts)),
            routing=routing,
        )
        widths, rows = (up_size, self.inner, self.hidden), self.tokens * self.top_k
        buffers = ExpertBuffers(*(setup.activations(torch.full((rows, width), math.nan)) for width in widths))
        return setup.activations(setup.normal(self.tokens, self.hidden)), setup.activations(logits), experts, buffers

    def run(self, setup: Setup) -> Tensor:
        x, logits, experts, buffers = self.operands(setup)

        def replayed(out: Tensor) -> None:
            recorded = torch.zeros_like(logits)
            replay = setup.kernels.record(lambda: setup.kernels.mix_experts(x, recorded, experts, buffers, out))
            recorded.copy_(logits)
            replay()

        direct = partial(setup.kernels.mix_experts, x, logits, experts, buffers)
        return setup.output_of(replayed if self.is_replayed else direct, self.tokens, self.hidden)

    def _matrix(self, setup: Setup, index: int, outputs: int, inputs: int) -> Matrix:
        bias = setup.normal(outputs) + (math.nan if 0 < index == self.experts - 1 else 0)
        rounded_bias = setup.activations(bias) if self.has_bias else None
        if self.code is None:
            return setup.kernels.matrix(setup.weights(setup.normal(outputs, inputs) * 3 * inputs**-0.5), rounded_bias)
        case = QuantizedCase(
            code=self.code,
            rows=1,
            inputs=inputs,
            outputs=outputs,
            group=self.group,
            skipped=16 * index % self.group if self.is_sharded else 0,
            shuffled=self.shuffled,
        )
        return setup.kernels.matrix(case.operands(setup)[1], rounded_bias)


_PLAIN = ExpertsCase()
_UNGATED = ExpertsCase(is_gated=False, activation=Activation.SQUARED_RELU, is_sigmoid=True)
_MANY = ExpertsCase(tokens=2, hidden=32, inner=16, experts=512)
EXPERT_CASES = (
    _PLAIN,
    replace(_PLAIN, tokens=1, experts=70, top_k=8, renormalizes=False),
    replace(_PLAIN, tokens=3, hidden=1096, inner=8, is_replayed=True),
    replace(_PLAIN, tokens=40, activation=Activation.CLAMPED_SWIGLU, has_bias=True),
    replace(_PLAIN, inner=40, hidden=72, top_k=3, is_sigmoid=True, has_scales=True, activation=Activation.GELU_TANH),
    replace(_PLAIN, inner=21, hidden=37, top_k=1, has_bias=True),
    replace(_PLAIN, activation=Activation.SQUARED_RELU),
    replace(_UNGATED, has_bias=True),
    replace(_PLAIN, tokens=19, experts=1, top_k=1, is_sigmoid=True, renormalizes=False),  # Qwen's shared expert.
    replace(_MANY, experts=256, top_k=8, num_groups=8, top_groups=4, is_sigmoid=True),  # DeepSeek-V3's routing.
    replace(_MANY, top_k=10),
    replace(_MANY, top_k=22, is_sigmoid=True, is_gated=False, activation=Activation.SQUARED_RELU),
    replace(_UNGATED, code=Code.UINT4, experts=15, top_k=3, num_groups=5, top_groups=2),
    *(replace(_PLAIN, code=code, tokens=19, has_bias=True) for code in Code),
    replace(_PLAIN, code=Code.FP4, group=16, tokens=19, inner=48),
    replace(_PLAIN, code=Code.UINT4, hidden=256, inner=80, group=128, shuffled=True),
    replace(_PLAIN, code=Code.UINT4, hidden=128, group=64, top_k=4, is_sharded=True),
)
