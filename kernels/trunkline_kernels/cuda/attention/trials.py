"""Random attention in a model's shape, for checking and timing the candidates."""

import torch

from trunkline_kernels.cases.common import MismatchError, Setup, make_batch
from trunkline_kernels.cases.contexts import pad_batch
from trunkline_kernels.cuda.choices import Candidate, Trial
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.matmul.trials import Draws
from trunkline_kernels.operands import PAGE_SIZE, AttentionSpec
from trunkline_kernels.reference.attention import attend
from trunkline_kernels.reference.backend import TorchKernels

_ROUNDINGS = 4  # The error allowed, in units of the type's epsilon times a row's largest value.


def attention_trial(
    launcher: Launcher, heads: tuple[int, int, int], contexts: list[tuple[int, int]], num_empty: int = 0
) -> Trial:
    """Its arguments are those of `attend`.

    `heads` has the query heads, the KV heads and their size. `contexts` has each sequence's cached and new tokens.
    """
    device, dtype, draws = launcher.gpu.device, launcher.dtype, Draws(launcher)
    reference = TorchKernels(device, dtype)
    spec = AttentionSpec(num_heads=heads[0], num_kv_heads=heads[1], head_dim=heads[2], scale=heads[2] ** -0.5)
    width = ceil_div(max(map(sum, contexts)), PAGE_SIZE)
    shape = len(contexts) * width, PAGE_SIZE, *heads[1:]
    cache = reference.kv_layer(shape[0], heads[1], heads[2], dtype)
    for pages in (cache.keys, cache.values):
        pages.copy_(draws.normal(*shape))
    table = torch.randperm(shape[0], generator=torch.Generator().manual_seed(0)).int().view(-1, width).to(device)
    step = [(row, cached, cached + size) for row, (cached, size) in enumerate(contexts)]
    batch = pad_batch(make_batch(Setup(reference, dtype), step, table), 0, num_empty)
    qkv = draws.normal(len(batch.rows), spec.qkv_size)
    out = qkv.new_full((len(qkv), spec.output_size), torch.nan)

    def check(_: Candidate) -> None:
        attend(qkv.float(), spec, batch, cache, expected := torch.empty_like(out).float())
        allowed = _ROUNDINGS * torch.finfo(dtype).eps * expected.abs().amax(dim=1, keepdim=True)
        if not (error := float(((out - expected).abs() / allowed).max())) <= 1:
            raise MismatchError(f"the error is {error:.3g} times what is allowed")

    return Trial((qkv, spec, batch, cache, out), check)
