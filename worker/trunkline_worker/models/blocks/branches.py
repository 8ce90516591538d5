"""Two blocks side by side, such as a dense MLP and a mixture of experts. Their outputs are added."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from trunkline_kernels.operands import ForwardBatch, Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.blocks.base import Block, BlockCosts, BlockSpec, Cache, Scratch, widest
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.weights.loader import NO_NORM, Loader, NormSpec


@dataclass(frozen=True)
class Branch:
    norm: Norm | None
    block: Block
    post_norm: Norm | None


@dataclass(frozen=True)
class Branches:
    branches: tuple[Branch, ...]
    identity: Norm

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(matrix for branch in self.branches for matrix in branch.block.matrices)

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        normed, second = scratch("branch_inputs", x.shape[1]), scratch("branch_outputs", x.shape[1])
        for branch, result in zip(self.branches, (out, second), strict=True):
            if branch.norm:
                kernels.norm(x, None, branch.norm, normed)
            branch.block.forward(kernels, normed if branch.norm else x, result, batch, None, scratch)
            if branch.post_norm:
                kernels.norm(result, None, branch.post_norm, result)
        kernels.norm(out, second, self.identity, out)


@dataclass(frozen=True)
class BranchSpec:
    """post_norm(block(norm(x))). The block has no KV cache."""

    block: BlockSpec
    norm: NormSpec | None = None
    post_norm: NormSpec | None = None


@dataclass(frozen=True)
class BranchesSpec:
    hidden_size: int
    branches: tuple[BranchSpec, BranchSpec]

    def costs(self, shard: Shard) -> BlockCosts:
        parts = [branch.block.costs(shard) for branch in self.branches]
        own_widths = dict.fromkeys(("branch_inputs", "branch_outputs"), self.hidden_size)
        return BlockCosts(
            stored_weights=sum(part.stored_weights for part in parts),
            active_weights=sum(part.active_weights for part in parts),
            expert_weights=sum(part.expert_weights for part in parts),
            token_flops=sum(part.token_flops for part in parts),
            scratch_widths=widest(own_widths, *(part.scratch_widths for part in parts)),
            projections=tuple(shape for part in parts for shape in part.projections),
        )

    def cannot_split(self, tensor_size: int) -> str | None:
        return next(filter(None, (branch.block.cannot_split(tensor_size) for branch in self.branches)), None)

    def outline(self) -> Mapping[str, object]:
        return {"branches": tuple(tuple(branch.block.outline().items()) for branch in self.branches)}

    def load(self, loader: Loader) -> Branches:
        def norm(spec: NormSpec | None) -> Norm | None:
            return loader.norm(spec, self.hidden_size) if spec else None

        branches = (Branch(norm(each.norm), each.block.load(loader), norm(each.post_norm)) for each in self.branches)
        return Branches(tuple(branches), loader.norm(NO_NORM, self.hidden_size))
