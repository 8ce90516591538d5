"""The candidates for a mixture of experts: our two products, and torch's grouped one."""

from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from trunkline_kernels.cuda.choices import Candidate, Trial
from trunkline_kernels.cuda.launcher import Launcher
from trunkline_kernels.cuda.matmul import trials
from trunkline_kernels.cuda.matmul.trials import Draws, MatrixShape
from trunkline_kernels.cuda.products.expert_calls import ExpertCalls, stack_experts
from trunkline_kernels.operands import Activation, ExpertBuffers, Experts, Routing
from trunkline_kernels.quantized import Code
from trunkline_kernels.reference.backend import TorchKernels

_FEW_TOKENS = 64  # Where nothing was timed, the narrow product runs up to here.
_ROUNDINGS = 8  # Two products follow each other.


@dataclass(frozen=True)
class ExpertsProblem:
    """Its candidates take an ExpertCalls, and then the arguments of `mix_experts`."""

    num_experts: int
    top_k: int
    up: MatrixShape
    down: MatrixShape
    inner: int
    operation = "mix_experts"
    sizes = trials.SIZES

    @staticmethod
    def of(experts: Experts) -> "ExpertsProblem":
        up, down = experts.ups[0], experts.downs[0]
        shapes = MatrixShape.of(up), MatrixShape.of(down)
        return ExpertsProblem(len(experts.ups), experts.routing.top_k, *shapes, down.num_inputs)

    @property
    def shape(self) -> str:
        return f"{self.top_k} of {self.num_experts}, {self.up} and {self.down}"

    def candidates(self, launcher: Launcher) -> list[Candidate]:
        codes, found = {self.up.code, self.down.code}, []
        if Code.FP4 not in codes:
            pipelined, many = partial(ExpertCalls.mix, is_pipelined=True), range(_FEW_TOKENS + 1, 1 << 62)
            found.append(Candidate(name="numba", run=pipelined, is_invariant=True, expected=many))
        found.append(Candidate(name="numba-narrow", run=ExpertCalls.mix, is_invariant=True))
        # On other cards, torch's grouped product is a loop that waits for the GPU.
        has_grouped = launcher.architecture in (90, 100) and hasattr(torch, "_grouped_mm")
        if codes == {None} and has_grouped and launcher.dtype is torch.bfloat16:
            found.append(Candidate(name="grouped_mm", run=ExpertCalls.mix_grouped, prepare=stack_experts))
        return found

    def trial(self, launcher: Launcher, size: int) -> Trial:
        experts, draws = _random_experts(launcher, self), Draws(launcher)
        x, logits = draws.normal(size, experts.ups[0].num_inputs), draws.normal(size, self.num_experts)
        reference, out = TorchKernels(x.device, x.dtype), x.new_full((size, experts.downs[0].num_outputs), torch.nan)
        widths = experts.ups[0].num_outputs, experts.downs[0].num_inputs, out.shape[1]

        def buffers(tokens: Tensor) -> ExpertBuffers:
            return ExpertBuffers(*(x.new_empty(len(tokens) * self.top_k, width) for width in widths))

        def check(_: Candidate) -> None:
            rows = trials.checked_rows(out)
            reference.mix_experts(x[rows], logits[rows], experts, buffers(rows), expected := out[rows])
            trials.check_rows(out, expected, _ROUNDINGS * torch.finfo(x.dtype).eps)

        return Trial((ExpertCalls(launcher, reference.activate), x, logits, experts, buffers(x), out), check)


@lru_cache(maxsize=1)
def _random_experts(launcher: Launcher, problem: ExpertsProblem) -> Experts:
    """Any padding of the groups counts as more inputs here, so the outputs grow to match."""
    draws, up, down = Draws(launcher), problem.up, problem.down
    shapes = (
        up._replace(num_outputs=up.num_outputs // problem.inner * down.num_columns),
        down._replace(num_outputs=up.num_columns),
    )
    ups, downs = (tuple(draws.matrix(shape) for _ in range(problem.num_experts)) for shape in shapes)
    return Experts(ups=ups, activation=Activation.SILU, downs=downs, routing=Routing(top_k=problem.top_k))
