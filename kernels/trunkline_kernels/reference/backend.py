"""The torch reference's back end, with every operation that is short enough to define in place."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.lora import Lora, SlotGroups
from trunkline_kernels.operands import (
    INVALID_TOKEN,
    NOISE_MULTIPLIERS,
    NOISE_STRIDE,
    PAGE_SIZE,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionSpec,
    ExpertBuffers,
    Experts,
    ForwardBatch,
    KVLayer,
    Matrix,
    Norm,
    Routing,
    SamplingBatch,
    Scores,
)
from trunkline_kernels.packing import pack_codes, unpack_codes
from trunkline_kernels.quantized import GROUP, KV_LIMITS, Coding, Quantized, align, scale_values
from trunkline_kernels.recurrent import Recurrence, StateLayer
from trunkline_kernels.reference import attention, recurrent
from trunkline_kernels.reference.lora import add_lora, pack_lora

_DEQUANTIZED_WEIGHTS = 1 << 24  # The most weights of a matrix that are dequantized at a time.
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
    Activation.CLAMPED_SWIGLU: lambda x: functional.silu(x.clamp(max=SWIGLU_LIMIT) * SWIGLU_ALPHA) / SWIGLU_ALPHA,
    Activation.SQUARED_RELU: lambda x: x.relu().square(),
}


class TorchKernels:
    """Weights and activations share one type. Quantized weights are [outputs, inputs], packed by `pack_codes`.

    Pages are [pages, PAGE_SIZE, kv_heads, head_dim], and the scales of 8-bit ones [pages, PAGE_SIZE, kv_heads, 2].
    """

    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = dtype

    @property
    def fallbacks(self) -> Mapping[str, str]:
        return {}

    @property
    def can_capture(self) -> bool:
        return False  # Attention's tensors are as long as the longest context.

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        def place(part: Tensor, dtype: torch.dtype | None = None) -> Tensor:
            return part.to(self.device, dtype, copy=True).contiguous()

        (num_outputs, num_inputs), bias = weight.shape, None if bias is None else place(bias, self.activation_dtype)
        if isinstance(weight, Tensor):
            return Matrix(
                data=place(weight, self.activation_dtype), bias=bias, num_outputs=num_outputs, num_inputs=num_inputs
            )
        codes, coding = align(weight)
        zeros, global_scales, order = (
            None if part is None else place(part) for part in (coding.zeros, coding.global_scales, coding.order)
        )
        data = place(pack_codes(codes, coding.code))
        placed = replace(coding, scales=place(coding.scales), zeros=zeros, global_scales=global_scales, order=order)
        return Matrix(data=data, bias=bias, num_outputs=num_outputs, num_inputs=num_inputs, coding=placed)

    def head_matrix(self, weight: Tensor) -> Matrix:
        data = weight.to(self.device, self.activation_dtype, copy=True).contiguous()
        return Matrix(data=data, bias=None, num_outputs=weight.shape[1], num_inputs=weight.shape[2])

    def lora_store(self, num_slots: int, slot_size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(num_slots, slot_size, dtype=dtype, device=self.device)

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return pack_lora(a, b)

    def kv_page_bytes(self, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0) -> int:
        width = head_dim if latent_rank else 2 * head_dim
        return PAGE_SIZE * num_kv_heads * (width * dtype.itemsize + 8 * (dtype in KV_LIMITS))

    def kv_layer(
        self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0
    ) -> KVLayer:
        keys = torch.empty(num_pages, PAGE_SIZE, num_kv_heads, head_dim, dtype=dtype, device=self.device)
        values = keys.new_empty(*keys.shape[:3], 0 if latent_rank else head_dim)
        scales = keys.new_empty(*keys.shape[:3], 2, dtype=torch.float32) if dtype in KV_LIMITS else None
        return KVLayer(keys=keys, values=values, num_kv_heads=num_kv_heads, head_dim=head_dim, scales=scales)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def step_kernels(self) -> None:
        """There are none, so a GPU's runner uses torch for their work."""

    def in_order(self, action: Callable[[], object]) -> None:
        action()

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        if table.coding is None:
            self.gather(table.data, ids, out)
        else:
            out.copy_(_dequantize(table.data, table.coding, ids)[:, : table.num_inputs])

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, indices, out=out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if matrix.coding is not None:
            x, count = in_column_order(x, matrix.coding), max(1, _DEQUANTIZED_WEIGHTS // matrix.num_inputs)
            for rows in (slice(first, first + count) for first in range(0, matrix.num_outputs, count)):
                weight = _dequantize(matrix.data, matrix.coding, rows).to(x.dtype)
                out[:, rows] = functional.linear(x, weight, None if matrix.bias is None else matrix.bias[rows])
        elif matrix.bias is None:
            torch.mm(x, matrix.data.T, out=out)
        else:
            torch.addmm(matrix.bias, x, matrix.data.T, out=out)

    def norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        if delta is not None:
            residual += delta
        out.copy_(attention.normalize(residual, norm))

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> None:
        columns = x[:, start : start + len(norm.weight)]
        columns.copy_(attention.normalize(columns, norm))

    def gate(self, x: Tensor, activation: Activation, up: Tensor, out: Tensor) -> None:
        if activation is Activation.CLAMPED_SWIGLU:
            up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        out.copy_(_ACTIVATIONS[activation](x) * up)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        values = x.float()
        x.copy_((values / cap).tanh_().mul_(cap).add_(values * 0))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        if x.shape == out.shape:
            out.copy_(_ACTIVATIONS[activation](x))
        else:
            self.gate(x[:, : out.shape[1]], activation, x[:, out.shape[1] :], out)

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        inputs, outputs = (each.view(len(x), len(matrix.data), -1).transpose(0, 1) for each in (x, out))
        torch.bmm(inputs[..., : matrix.num_inputs], matrix.data.mT, out=outputs[..., : matrix.num_outputs])

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, product: Tensor, out: Tensor) -> None:
        self.linear(x, matrix, product)
        self.activate(product, activation, out)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor) -> None:
        """On a GPU, this waits to learn which experts were chosen."""
        chosen, weights = route(logits, experts.routing)
        outputs = buffers.outputs.view(*chosen.shape, -1)
        for expert in set(chosen.flatten().tolist()):
            tokens, choices = torch.where(chosen == expert)
            product, activated = buffers.product[: len(tokens)], buffers.activated[: len(tokens)]
            self.activated_linear(x[tokens], experts.ups[expert], experts.activation, product, activated)
            self.linear(activated, experts.downs[expert], result := out[: len(tokens)])
            outputs[tokens, choices] = result
        out.copy_((outputs * weights[..., None]).sum(dim=1))

    def group_by_slot(self, table: Tensor, keys: Tensor, groups: SlotGroups) -> None:
        self.gather(table, keys, groups.slots[: len(keys)])

    def add_lora(self, x: Tensor, lora: Lora, out: Tensor) -> None:
        add_lora(x, lora, out)

    def activated_lora_linear(
        self, x: Tensor, matrix: Matrix, lora: Lora, activation: Activation, product: Tensor, out: Tensor
    ) -> None:
        self.linear(x, matrix, product)
        self.add_lora(x, lora, product)
        self.activate(product, activation, out)

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> None:
        attention.store_kv(qkv, spec, batch, cache)

    def store_latent(
        self, latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
    ) -> None:
        attention.store_latent(latents, queries, spec, batch, cache, out)

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
        attention.attend(qkv, spec, batch, cache, out)

    def recur(self, x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor) -> None:
        recurrent.recur(x, spec, batch, cache, out)

    def sample(self, logits: Tensor, settings: SamplingBatch, out: Tensor) -> None:
        best, greedy = logits.max(dim=1, keepdim=True)
        tokens = greedy[:, 0]
        if not settings.all_greedy:
            weights = ((logits - best) / settings.temperature[:, None]).exp()
            race = weights / _noise(settings.noise_key, logits.shape[1])
            race.masked_fill_(weights < _cutoff(weights, settings), -1)
            tokens = torch.where(settings.temperature > 0, race.argmax(dim=1), tokens)
        out.copy_(torch.where(best[:, 0].isfinite(), tokens, INVALID_TOKEN))

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        logprobs = logits.log_softmax(dim=1)
        out.logprobs.copy_(logprobs.gather(1, token_ids[:, None].long())[:, 0])
        top = logprobs.topk(out.top_ids.shape[1], dim=1)
        out.top_ids.copy_(top.indices)
        out.top_logprobs.copy_(top.values)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both [tokens, top_k]."""
    ranking = logits = logits.float()
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(dim=1)
    if routing.choice_bias is not None:
        ranking = scores + routing.choice_bias
    if routing.num_groups > 1:
        groups = ranking.view(len(ranking), routing.num_groups, -1)
        by_rank = groups.topk(2, dim=2).values.sum(dim=2).argsort(dim=1, descending=True, stable=True)
        ranking = groups.masked_fill((by_rank.argsort(dim=1) >= routing.top_groups)[..., None], -torch.inf).flatten(1)
    chosen = ranking.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, chosen) + (logits * 0).sum(dim=1, keepdim=True)
    if routing.renormalizes:
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    return chosen, weights if routing.scales is None else weights * routing.scales[chosen]


def in_column_order(x: Tensor, coding: Coding) -> Tensor:
    """Reorder and pad the inputs to match the columns of a quantized matrix."""
    return x if coding.order is None else functional.pad(x, (0, 1)).index_select(1, coding.order)


def _dequantize(data: Tensor, coding: Coding, rows: slice | Tensor) -> Tensor:
    codes = unpack_codes(data[rows], coding.code)
    run = min(coding.group, GROUP)
    runs = coding.code.values(codes).view(len(codes), -1, run)

    def for_each_run(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(coding.group // run, dim=1)[:, : runs.shape[1], None]

    if coding.zeros is not None:
        runs -= for_each_run(coding.zeros[rows])
    scales = scale_values(coding.scales[rows], None if coding.global_scales is None else coding.global_scales[rows])
    return runs.mul_(for_each_run(scales * coding.unit)).flatten(1)


def _cutoff(weights: Tensor, settings: SamplingBatch) -> Tensor:
    """The smallest weight in each row that passes top-k, top-p and min-p. The best token's weight is 1."""
    vocab_size = weights.shape[1]
    ranked = weights.sort(dim=1, descending=True).values
    top_k = torch.where(settings.top_k > 0, settings.top_k.clamp(max=vocab_size), vocab_size)
    by_count = ranked.gather(1, top_k[:, None].long() - 1)
    mass = ranked.masked_fill(ranked < by_count, 0).cumsum(dim=1)
    top_p = settings.top_p[:, None]
    by_mass = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True))
    return by_count.maximum(by_mass.masked_fill(top_p >= 1, 0)).maximum(settings.min_p[:, None])


def _noise(keys: Tensor, vocab_size: int) -> Tensor:
    """Exponential noise [rows, vocab]. torch has no unsigned 64-bit maths, so shifts mask off the sign."""

    def signed(value: int) -> int:
        return value - (1 << 64)

    def shift(value: Tensor, bits: int) -> Tensor:
        return (value >> bits) & ((1 << (64 - bits)) - 1)

    state = keys[:, None] + torch.arange(vocab_size, device=keys.device) * signed(NOISE_STRIDE)
    state = (state ^ shift(state, 30)) * signed(NOISE_MULTIPLIERS[0])
    state = (state ^ shift(state, 27)) * signed(NOISE_MULTIPLIERS[1])
    uniform = (shift(state, 32).float() + 0.5) * 2.0**-32
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))
