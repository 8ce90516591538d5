"""One table of test cases for every back end. The tests run it, and so does a worker's first start on a new GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Protocol

import torch
from torch import Tensor

from trunkline_kernels.operands import NO_NORMALIZING, Activation, ForwardBatch, Norm, SamplingBatch, Spans
from trunkline_kernels.operations import Kernels
from trunkline_kernels.quantized import FLOAT8, MXFP4_GROUP, NVFP4_GROUP, Code, Quantized

Step = Sequence[tuple[int, int, int]]  # Each sequence's (row, start, end).
_GUARD = 64


class MismatchError(Exception):
    pass


class Setup:
    """Makes a case's tensors for some kernels. Two setups of the same types draw the same numbers."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        self.kernels = kernels
        self.kv_dtype = kv_dtype or dtype
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def place(self, values: Tensor) -> Tensor:
        return values.to(self.kernels.device)

    def weights(self, values: Tensor) -> Tensor:
        return values.to(self._dtype)

    def activations(self, values: Tensor) -> Tensor:
        return values.to(self._dtype).to(self.kernels.device, self.kernels.activation_dtype)

    def ints(self, values: Sequence[int]) -> Tensor:
        return self.place(torch.tensor(values, dtype=torch.int32))

    def output_of(self, operation: Callable[[Tensor], None], *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """What `operation` writes between two guard regions, as float32 on the host."""
        dtype = dtype or self.kernels.activation_dtype
        blank = torch.full((math.prod(shape) + 2 * _GUARD,), math.nan if dtype.is_floating_point else -7, dtype=dtype)
        memory = self.place(blank.clone())
        operation(memory[_GUARD:-_GUARD].view(shape))
        written = memory.cpu()
        for guard in (slice(_GUARD), slice(-_GUARD, None)):
            if not torch.equal(written[guard].view(torch.uint8), blank[guard].view(torch.uint8)):
                raise MismatchError("a guard region was overwritten")
        return written[_GUARD:-_GUARD].view(shape).float()


class Case(Protocol):
    def run(self, setup: Setup) -> Tensor: ...


@dataclass(frozen=True)
class NormCase:
    width: int
    has_bias: bool
    has_delta: bool
    eps: float = 0.1

    def run(self, setup: Setup) -> Tensor:
        """Returns the updated residual and the output, stacked."""
        x, delta = (setup.activations(setup.normal(6, self.width) + mean) for mean in (3, 0))
        weight, bias = (setup.place(setup.normal(self.width)) for _ in range(2))
        norm = Norm(weight, self.eps, bias if self.has_bias else None)

        def operation(out: Tensor) -> None:
            out[0] = x
            setup.kernels.norm(out[0], delta if self.has_delta else None, norm, out[1])

        return setup.output_of(operation, 2, 6, self.width)


@dataclass(frozen=True, kw_only=True)
class ActivateCase:
    width: int
    activation: Activation
    parts: int
    spread: int

    def run(self, setup: Setup) -> Tensor:
        values = setup.normal(5, self.width * self.parts)
        values[:, : self.width] *= self.spread
        x = setup.activations(values)
        return setup.output_of(lambda out: setup.kernels.activate(x, self.activation, out), 5, self.width)


@dataclass(frozen=True)
class NormColumnsCase:
    width: int

    def run(self, setup: Setup) -> Tensor:
        x, norm = setup.activations(setup.normal(6, self.width + 40)), Norm(setup.place(setup.normal(self.width)), 0.1)
        return setup.output_of(lambda out: setup.kernels.norm_columns(out.copy_(x), 24, norm), *x.shape)


@dataclass(frozen=True)
class GateCase:
    width: int
    activation: Activation

    def run(self, setup: Setup) -> Tensor:
        x, up = (setup.activations(setup.normal(5, self.width) * 5) for _ in range(2))
        return setup.output_of(lambda out: setup.kernels.gate(x, self.activation, out.copy_(up), out), *x.shape)


@dataclass(frozen=True)
class SoftCapCase:
    width: int

    def run(self, setup: Setup) -> Tensor:
        x = setup.activations(setup.normal(4, self.width) * torch.tensor([[0.001], [1], [30], [1e4]]))
        return setup.output_of(lambda out: setup.kernels.soft_cap(out.copy_(x), 30.0), *x.shape)


@dataclass(frozen=True, kw_only=True)
class QuantizedCase:
    """A product with quantized weights. Shuffled groups are those of GPTQ's act-order.

    FP4 is NVFP4 if its groups have 16 inputs, and MXFP4 if they have 32.
    """

    code: Code
    rows: int
    inputs: int
    outputs: int
    group: int = 32
    skipped: int = 0  # The inputs of the first group that another rank holds.
    shuffled: bool = False
    has_bias: bool = False

    def operands(self, setup: Setup) -> tuple[Tensor, Quantized, Tensor | None]:
        def draw(limit: int, *shape: int) -> Tensor:
            return ((setup.normal(*shape) * 1e4).long() % limit).byte()

        codes = draw(1 << self.code.bits, self.outputs, self.inputs)
        if self.code is Code.FP8:
            codes[codes & 127 == 127] = 0  # Those are NaN.
        places = setup.normal(self.inputs).argsort() if self.shuffled else torch.arange(self.inputs)
        groups = (places + self.skipped) // self.group
        shape = self.outputs, int(groups.max()) + 1
        zeros = draw(256, *shape) if self.code in (Code.UINT8, Code.UINT4) else None
        global_scales = None
        if self.code is not Code.FP4:
            scales = setup.normal(*shape).half().float() / 1024
        elif self.group == NVFP4_GROUP:
            scales, global_scales = (setup.normal(*shape).abs() * 64).to(FLOAT8), setup.normal(self.outputs) / 4096
        else:
            scales = draw(5, *shape) + 119
        weight = Quantized(
            code=self.code, codes=codes, scales=scales, zeros=zeros, groups=groups, global_scales=global_scales
        )
        bias = setup.activations(setup.normal(self.outputs)) if self.has_bias else None
        return setup.activations(setup.normal(self.rows, self.inputs)), weight, bias

    def run(self, setup: Setup) -> Tensor:
        x, weight, bias = self.operands(setup)
        matrix = setup.kernels.matrix(weight, bias)
        return setup.output_of(lambda out: setup.kernels.linear(x, matrix, out), self.rows, self.outputs)


@dataclass(frozen=True)
class SampleCase:
    vocab_size: int

    def run(self, setup: Setup) -> Tensor:
        """Sample with each kind of cutoff and several seeds, from tied logits, and from three invalid rows."""
        cuts = [(0, 0, 1, 0), (1, 0, 1, 0), (9, 5, 1, 0), (2, 0, 0.5, 0), (3, 0, 1, 0.6), (4, 20, 0.4, 0), (9, 0, 0, 0)]
        settings = torch.tensor(cuts * 4, dtype=torch.float32)
        logits = setup.normal(len(settings), self.vocab_size) * 2
        logits[:3] = logits[:3].round().clamp(max=2)
        logits[7:14, ::3] = -math.inf
        logits[-1, -1], logits[-2, 0], logits[-3] = math.nan, math.inf, -math.inf
        temperature, top_k, top_p, min_p = setup.place(settings.T.contiguous())
        keys = (setup.normal(len(settings)).double() * 2**60).long()
        sampling = SamplingBatch(
            temperature=temperature, top_k=top_k.int(), top_p=top_p, min_p=min_p, noise_key=setup.place(keys)
        )
        placed = setup.place(logits)
        return setup.output_of(lambda out: setup.kernels.sample(placed, sampling, out), len(logits), dtype=torch.int32)


def make_batch(setup: Setup, step: Step, page_table: Tensor) -> ForwardBatch:
    positions = setup.ints([position for _, start, end in step for position in range(start, end)])
    rows = setup.ints([row for row, start, end in step for _ in range(start, end)])
    sizes = tuple(end - start for _, start, end in step)
    spans = Spans(sizes, tuple(end for _, _, end in step), setup.ints([0, *accumulate(sizes)]))
    return ForwardBatch(token_ids=positions, positions=positions, rows=rows, page_table=page_table, spans=spans)


_BOTH = (False, True)

NORM_CASES = (
    *(NormCase(width, has_bias, has_delta) for width, has_bias, has_delta in product((5, 48, 577, 4104), _BOTH, _BOTH)),
    NormCase(48, has_bias=False, has_delta=False, eps=NO_NORMALIZING),
)
ACTIVATE_CASES = tuple(
    ActivateCase(width=width, activation=activation, parts=parts, spread=spread)
    for width, activation, parts in product((83, 1032), Activation, (1, 2))
    for spread in (1, 20 if activation is Activation.SQUARED_RELU else 200)  # Larger squares would overflow float16.
)
ELEMENTWISE_CASES: tuple[NormColumnsCase | SoftCapCase | GateCase, ...] = (
    *(NormColumnsCase(width) for width in (83, 1032)),
    *(SoftCapCase(width) for width in (83, 1032)),
    *(GateCase(width, activation) for width, activation in product((83, 1032), Activation)),
)
ROWWISE_CASES: tuple[NormCase | ActivateCase | NormColumnsCase | SoftCapCase | GateCase, ...] = (
    NORM_CASES + ACTIVATE_CASES + ELEMENTWISE_CASES
)
_FP4_CASES = tuple(
    case
    for group in (NVFP4_GROUP, MXFP4_GROUP)
    for case in (
        QuantizedCase(code=Code.FP4, rows=1, inputs=64, outputs=64, group=group),
        QuantizedCase(code=Code.FP4, rows=7, inputs=48, outputs=21, group=group, has_bias=True),
        QuantizedCase(code=Code.FP4, rows=19, inputs=1120, outputs=70, group=group, has_bias=True),
        QuantizedCase(code=Code.FP4, rows=70, inputs=90, outputs=40, group=group, skipped=5),
    )
)
QUANTIZED_CASES = _FP4_CASES + tuple(
    case
    for code in (Code.INT8, Code.UINT8, Code.UINT4, Code.FP8)
    for case in (
        QuantizedCase(code=code, rows=1, inputs=64, outputs=64),
        QuantizedCase(code=code, rows=7, inputs=37, outputs=22, group=16, has_bias=True),
        QuantizedCase(code=code, rows=3, inputs=64, outputs=21),
        QuantizedCase(code=code, rows=19, inputs=1120, outputs=70, group=128, shuffled=True, has_bias=True),
        QuantizedCase(code=code, rows=90, inputs=160, outputs=48, group=160, has_bias=True),
        QuantizedCase(code=code, rows=70, inputs=96, outputs=40, group=64, shuffled=True),
        QuantizedCase(code=code, rows=2, inputs=416, outputs=34, group=192, skipped=96),
    )
)
SAMPLE_CASES = (SampleCase(53), SampleCase(1031))
