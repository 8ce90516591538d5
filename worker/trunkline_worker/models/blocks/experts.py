"""A mixture of experts: a router sends each token through a few of many MLPs, and weighs their outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trunkline_kernels.operands import ExpertBuffers, Experts, ForwardBatch, Matrix, Norm, Routing
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.blocks.base import BlockCosts, Cache, Scratch
from trunkline_worker.models.blocks.mlp import Mlp, MlpSpec
from trunkline_worker.models.shard import Part, Shard
from trunkline_worker.models.weights.loader import Loader, NormSpec
from trunkline_worker.models.weights.stacked import StackedExpert, StackedLayout


@dataclass(frozen=True, kw_only=True)
class Moe:
    router_norm: Norm | None
    router: Matrix
    input_norm: Norm | None
    experts: Experts
    latent: tuple[Matrix, Matrix] | None  # Into the experts' narrower space, and back.

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.router, *self.experts.ups, *self.experts.downs, *(self.latent or ())

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        def normed(norm: Norm | None) -> Tensor:
            if norm is None:
                return x
            kernels.norm(x, None, norm, result := scratch("expert_inputs", x.shape[1]))
            return result

        def by_choice(name: str, width: int) -> Tensor:
            return scratch(name, self.experts.routing.top_k * width).view(-1, width)

        logits, inner_size = scratch("router", self.router.num_outputs), self.experts.downs[0].num_inputs
        kernels.linear(normed(self.router_norm), self.router, logits)
        width = self.experts.ups[0].num_inputs
        buffers = ExpertBuffers(
            product=by_choice("up", self.experts.ups[0].num_outputs),
            activated=by_choice("activated", inner_size),
            outputs=by_choice("expert_outputs", width),
        )
        if self.latent is None:
            kernels.mix_experts(normed(self.input_norm), logits, self.experts, buffers, out)
            return
        inputs, mixed = scratch("latent_inputs", width), scratch("latent_outputs", width)
        kernels.linear(normed(self.input_norm), self.latent[0], inputs)
        kernels.mix_experts(inputs, logits, self.experts, buffers, mixed)
        kernels.linear(mixed, self.latent[1], out)


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Projections around experts that are narrower than the model. Every rank holds both whole."""

    hidden_size: int  # The model's.
    input_name: str
    output_name: str
    has_bias: bool = False

    def load(self, loader: Loader, latent_size: int) -> tuple[Matrix, Matrix]:
        hidden, latent = Part.whole(self.hidden_size), Part.whole(latent_size)
        return (
            loader.linear("", [self.input_name], inputs=hidden, outputs=[latent], has_bias=self.has_bias),
            loader.linear("", [self.output_name], inputs=latent, outputs=[hidden], has_bias=self.has_bias),
        )


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """Under tensor parallelism, every rank holds the whole router and a slice of each expert's inner units."""

    expert: MlpSpec  # Expert i is stored under `{prefix}.{i}`, unless the checkpoint is stacked.
    num_experts: int
    top_k: int
    num_groups: int = 1
    top_groups: int = 1
    is_sigmoid: bool = False
    renormalizes: bool = True
    multiplier: float = 1
    latent: LatentSpec | None = None

    # Where the weights are in the checkpoint.
    stacked: StackedLayout
    is_plain_mlp: bool = False  # There is one expert, and it is stored under its prefix alone.
    router_name: str
    router_bias: bool = False
    choice_bias_name: str | None = None
    expert_scales_name: str | None = None
    router_norm: NormSpec | None = None
    input_norm: NormSpec | None = None

    @property
    def hidden_size(self) -> int:
        return (self.latent or self.expert).hidden_size

    def costs(self, shard: Shard) -> BlockCosts:
        one, hidden_size, width = self.expert.costs(shard), self.hidden_size, self.expert.hidden_size
        dense_weights = hidden_size * (self.num_experts + (2 * width if self.latent else 0))
        widths = {name: self.top_k * size for name, size in one.scratch_widths.items()}
        widths |= {"router": self.num_experts, "expert_outputs": self.top_k * width}
        if self.latent:
            widths |= {"latent_inputs": width, "latent_outputs": width}
        return BlockCosts(
            stored_weights=dense_weights + self.num_experts * one.stored_weights,
            active_weights=dense_weights + self.top_k * one.active_weights,
            expert_weights=self.num_experts * one.stored_weights if self.num_experts > 1 else 0,
            token_flops=2 * dense_weights + self.top_k * one.token_flops,
            scratch_widths=widths | ({"expert_inputs": hidden_size} if self.router_norm or self.input_norm else {}),
            projections=((hidden_size, self.num_experts), *[(hidden_size, width)] * (2 if self.latent else 0)),
        )

    def cannot_split(self, tensor_size: int) -> str | None:
        return self.expert.cannot_split(tensor_size)

    def outline(self) -> Mapping[str, object]:
        routing = self.top_k, self.is_sigmoid, self.renormalizes, f"{self.multiplier:.4g}"
        groups = {"expert_groups": (self.num_groups, self.top_groups)} if self.num_groups > 1 else {}
        return {**self.expert.outline(), "routing": routing, **groups}

    def load(self, loader: Loader) -> Moe:
        hidden_size, all_experts = self.hidden_size, Part.whole(self.num_experts)
        scales = torch.full((self.num_experts,), float(self.multiplier), device=loader.kernels.device)
        if self.expert_scales_name:
            scales *= loader.vector(self.expert_scales_name, all_experts)
        routing = Routing(
            top_k=self.top_k,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            is_sigmoid=self.is_sigmoid,
            renormalizes=self.renormalizes,
            choice_bias=loader.vector(self.choice_bias_name, all_experts) if self.choice_bias_name else None,
            scales=scales,
        )
        unadapted = replace(loader, targets=None)  # `mix_experts` applies no LoRA.
        mlps = [self._load_expert(unadapted, index) for index in range(self.num_experts)]
        return Moe(
            router_norm=loader.norm(self.router_norm, hidden_size) if self.router_norm else None,
            router=loader.router(self.router_name, self.num_experts, hidden_size, self.router_bias),
            input_norm=loader.norm(self.input_norm, hidden_size) if self.input_norm else None,
            experts=Experts(
                ups=tuple(mlp.up for mlp in mlps),
                activation=self.expert.activation,
                downs=tuple(mlp.down for mlp in mlps),
                routing=routing,
            ),
            latent=self.latent.load(loader, self.expert.hidden_size) if self.latent else None,
        )

    def _load_expert(self, loader: Loader, index: int) -> Mlp:
        if self.is_plain_mlp:
            return self.expert.load(loader)
        stacked, view = self.stacked, StackedExpert(loader.checkpoint, index, self.num_experts)
        if not view.has_layer(f"{stacked.prefix}.{stacked.down_name}"):
            return replace(self.expert, prefix=f"{self.expert.prefix}.{index}").load(loader)
        spec = replace(
            self.expert,
            prefix=stacked.prefix,
            up_names=(stacked.up_name,),
            down_name=stacked.down_name,
            # Ungated experts can be square, which hides a transposition. None is published transposed.
            transposed=self.expert.gated and view.is_transposed(stacked, self.expert.hidden_size),
            interleaved=stacked.interleaved,
        )
        return spec.load(replace(loader, checkpoint=view))
