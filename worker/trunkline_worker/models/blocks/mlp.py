"""The dense feed-forward block: down(f(gate(x)) * up(x)) when it is gated, and otherwise down(f(up(x)))."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trunkline_kernels.operands import Activation, ForwardBatch, Matrix
from trunkline_kernels.operations import Kernels
from trunkline_kernels.quantized import GROUP
from trunkline_worker.models.blocks.base import BlockCosts, Cache, Scratch
from trunkline_worker.models.shard import Part, Shard
from trunkline_worker.models.weights.loader import Loader

_MIN_GROUPS_PER_RANK = 8  # With fewer, a split into whole quantization groups would be too uneven.


@dataclass(frozen=True, kw_only=True)
class Mlp:
    up: Matrix  # Gate and up stacked, when the MLP is gated.
    activation: Activation
    down: Matrix
    inner_size: int

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.up, self.down

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        up, activated = scratch("up", self.up.num_outputs), scratch("activated", self.inner_size)
        kernels.activated_linear(x, self.up, self.activation, up, activated)
        kernels.linear(activated, self.down, out)


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    hidden_size: int
    intermediate_size: int
    activation: Activation
    gated: bool = True

    # Where the weights are in the checkpoint.
    prefix: str
    up_names: tuple[str, ...] = ("gate_proj", "up_proj")  # Or one name, if they are stored fused or there is no gate.
    down_name: str = "down_proj"
    has_bias: bool = False
    transposed: bool = False  # Stored as [inputs, outputs].
    interleaved: bool = False  # The fused tensor's outputs alternate between gate and up.

    def inner(self, shard: Shard) -> Part:
        """A rank's share of the intermediate size. Whole groups, where possible, spare quantized weights padding."""
        width = self.intermediate_size
        in_groups = width % GROUP == 0 and width >= _MIN_GROUPS_PER_RANK * GROUP * shard.tensor_size
        return shard.split(width, GROUP if in_groups else 1)

    def costs(self, shard: Shard) -> BlockCosts:
        inner_size = self.inner(shard).size
        up_size = inner_size * (2 if self.gated else 1)
        weights = self.hidden_size * (up_size + inner_size)
        return BlockCosts(
            stored_weights=weights,
            active_weights=weights,
            token_flops=2 * weights,
            scratch_widths={"up": up_size, "activated": inner_size},
            projections=((self.hidden_size, inner_size),) * (3 if self.gated else 2),
        )

    def cannot_split(self, tensor_size: int) -> str | None:
        return f"an intermediate size of {self.intermediate_size}" if tensor_size > self.intermediate_size else None

    def outline(self) -> Mapping[str, object]:
        return {"activation": self.activation.name}

    def load(self, loader: Loader) -> Mlp:
        hidden = Part.whole(self.hidden_size)
        # The inner units may go in any order, so they take one that keeps the quantization groups of `down` whole.
        inner = loader.in_group_order(f"{self.prefix}.{self.down_name}", self.inner(loader.shard))
        linear = partial(loader.linear, self.prefix, has_bias=self.has_bias, transposed=self.transposed)
        up_names, outputs = self.up_names, [inner, inner] if self.gated else [inner]
        if self.interleaved:
            units = torch.arange(inner.total) if inner.order is None else inner.order
            up_names, outputs = (
                up_names * 2,
                [inner._replace(total=2 * inner.total, order=2 * units + i) for i in (0, 1)],
            )
        return Mlp(
            up=linear(up_names, inputs=hidden, outputs=outputs),
            activation=self.activation,
            down=linear([self.down_name], inputs=inner, outputs=[hidden]),
            inner_size=inner.size,
        )
