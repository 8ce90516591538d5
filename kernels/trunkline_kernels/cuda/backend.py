"""The operations on an NVIDIA GPU. Each launches its CUDA kernel, or falls back to torch if support.py refuses it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trunkline_kernels.cuda import sampling, support, variants
from trunkline_kernels.cuda.attention.library import ChosenAttention
from trunkline_kernels.cuda.jit.primitives import VECTOR
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.lora.calls import add_lora, group_by_slot, lora_refusal
from trunkline_kernels.cuda.products.calls import Products
from trunkline_kernels.cuda.recurrent.calls import RecurrentCalls, recurrent_refusal
from trunkline_kernels.cuda.step.calls import CudaStepKernels
from trunkline_kernels.driver import Gpu
from trunkline_kernels.fallback import Fallback
from trunkline_kernels.lora import Lora, SlotGroups
from trunkline_kernels.operands import (
    Activation,
    AttentionSpec,
    ExpertBuffers,
    Experts,
    ForwardBatch,
    KVLayer,
    Matrix,
    Norm,
    SamplingBatch,
    Scores,
)
from trunkline_kernels.quantized import Quantized
from trunkline_kernels.recurrent import Recurrence, StateLayer
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_kernels.step import StepKernels

# The reference operations that never wait for the GPU, and whose shapes depend only on the batch size.
_CAPTURABLE_FALLBACKS = {"activate", "gate", "norm", "norm_columns", "sample", "soft_cap", "store_kv", "store_latent"}
_CAPTURABLE_FALLBACKS |= {"step_kernels"}  # They run outside the graphs.


class CudaKernels:
    """The reference can read the weights and pages, so any one operation can run on the reference.

    Unquantized lookups and logprobs always do. A kernel is loaded by its first launch, at the latest.
    """

    def __init__(self, gpu: Gpu, dtype: torch.dtype, cache_dir: Path, *, batch_invariant: bool = False) -> None:
        if reason := support.dtype_refusal(dtype):
            raise ValueError(reason)
        self.name = f"numba (sm_{gpu.card.architecture})"
        self.device, self.activation_dtype = gpu.device, dtype
        self._torch, self._fallback = TorchKernels(gpu.device, dtype), Fallback(self.in_order)
        self._launcher = Launcher(gpu, dtype, cache_dir, batch_invariant=batch_invariant)
        self.faults: dict[str, str] = {}  # What `disable` was given.
        self._products = Products(self._launcher, self._torch, self._fallback, lambda *args: self.activate(*args))
        self._recurrent = RecurrentCalls(self._launcher)
        self._norm, self._activate = variants.norm_variant(dtype), variants.activate_variant(dtype)
        self._soft_cap = variants.soft_cap_variant(dtype)
        self._attention: dict[tuple[torch.dtype, int, int], ChosenAttention] = {}  # By KV type, head size, latent rank.

    def disable(self, faults: Mapping[str, str]) -> None:
        """Stop using kernels, each for a reason. A name is an operation, or a candidate such as "linear/numba"."""
        for name, reason in faults.items():
            self.faults[name], self._launcher.is_lazy = reason, True
            self._launcher.choices.disable(name)
            if "/" not in name:
                setattr(self, name, partial(self._fallback.run, reason, getattr(self._torch, name)))

    @property
    def launcher(self) -> Launcher:
        return self._launcher

    @property
    def fallbacks(self) -> Mapping[str, str]:
        return self._fallback.reasons

    @property
    def can_capture(self) -> bool:
        disabled = {name for name in self.faults if "/" not in name}
        return self.fallbacks.keys() | disabled <= _CAPTURABLE_FALLBACKS

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        return self._products.matrix(weight, bias)

    def head_matrix(self, weight: Tensor) -> Matrix:
        return self._torch.head_matrix(weight)

    def lora_store(self, num_slots: int, slot_size: int, dtype: torch.dtype) -> Tensor:
        return self._torch.lora_store(num_slots, slot_size, dtype)

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return self._torch.pack_lora(a, b)

    def kv_page_bytes(self, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0) -> int:
        return self._torch.kv_page_bytes(num_kv_heads, head_dim, dtype, latent_rank)

    def kv_layer(
        self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0
    ) -> KVLayer:
        key = dtype, head_dim, latent_rank
        if key not in self._attention and not support.attention_refusal(self.activation_dtype, *key):
            self._attention[key] = ChosenAttention(self._launcher, head_dim, dtype, latent_rank)
        return self._torch.kv_layer(num_pages, num_kv_heads, head_dim, dtype, latent_rank)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Runs the operations once first: cuBLAS sets itself up on first use, which a capture forbids."""
        with ExitStack() as stack:
            for attention in self._attention.values():
                stack.enter_context(attention.recording())
            operations()
            return self._launcher.gpu.capture(operations)

    def step_kernels(self) -> StepKernels | None:
        """None once they are disabled."""
        return CudaStepKernels(self._launcher)

    def in_order(self, action: Callable[[], object]) -> None:
        action()  # A graph captures torch's launches along with ours.

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        self._products.embed(ids, table, out)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        self._torch.gather(x, indices, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._products.linear(x, matrix, out)

    def norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        if reason := support.width_refusal(out.shape[1]):
            self._fallback.run(reason, self._torch.norm, residual, delta, norm, out)
        else:
            self._launch_norm(residual, delta, norm, out, start=0, width=out.shape[1])

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> None:
        width = len(norm.weight)
        if not 0 <= start <= x.shape[1] - width:
            raise ValueError(f"expected {width} columns from {start} on, in rows of {x.shape[1]}")
        if reason := support.width_refusal(width, start, x.shape[1]):
            self._fallback.run(reason, self._torch.norm_columns, x, start, norm)
        else:
            self._launch_norm(x, None, norm, x, start=start, width=width)

    def gate(self, x: Tensor, activation: Activation, up: Tensor, out: Tensor) -> None:
        if reason := support.width_refusal(out.shape[1]):
            self._fallback.run(reason, self._torch.gate, x, activation, up, out)
        else:
            x, up = self._launcher.vectors(x, *out.shape), self._launcher.vectors(up, *out.shape)
            self._launch_activate(x, activation, up, out)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        (count, width), launcher = x.shape, self._launcher
        if reason := support.width_refusal(width):
            self._fallback.run(reason, self._torch.soft_cap, x, cap)
            return
        grid = count, ceil_div(width // VECTOR, self._soft_cap.threads), 1
        launcher.launch(self._soft_cap, grid, (launcher.vectors(x, count, width), float(cap), width))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        count, width = out.shape
        if reason := support.width_refusal(width):
            self._fallback.run(reason, self._torch.activate, x, activation, out)
            return
        is_gated = x.shape[1] != width
        x = self._launcher.vectors(x, count, 2 * width if is_gated else width)
        self._launch_activate(x, activation, x if is_gated else None, out)

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._products.head_linear(x, matrix, out)

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, product: Tensor, out: Tensor) -> None:
        self.linear(x, matrix, product)
        self.activate(product, activation, out)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor) -> None:
        self._products.mix_experts(x, logits, experts, buffers, out)

    def group_by_slot(self, table: Tensor, keys: Tensor, groups: SlotGroups) -> None:
        group_by_slot(self._launcher, table, keys, groups)

    def add_lora(self, x: Tensor, lora: Lora, out: Tensor) -> None:
        if reason := lora_refusal(x, lora):
            self._fallback.run(reason, self._torch.add_lora, x, lora, out)
        else:
            add_lora(self._launcher, x, lora, out)

    def activated_lora_linear(
        self, x: Tensor, matrix: Matrix, lora: Lora, activation: Activation, product: Tensor, out: Tensor
    ) -> None:
        self.linear(x, matrix, product)
        self.add_lora(x, lora, product)
        self.activate(product, activation, out)

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> None:
        if reason := support.store_kv_refusal(self.activation_dtype, cache.keys.dtype, spec.head_dim, spec.rotary_dim):
            self._fallback.run(reason, self._torch.store_kv, qkv, spec, batch, cache)
        else:
            self._attention[cache.keys.dtype, spec.head_dim, 0].store_kv(qkv, spec, batch, cache)

    def store_latent(
        self, latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
    ) -> None:
        key = cache.keys.dtype, spec.head_dim, spec.latent_rank
        reason = support.attention_refusal(self.activation_dtype, *key)
        if reason := reason or support.width_refusal(queries.shape[1] // spec.num_heads):
            self._fallback.run(reason, self._torch.store_latent, latents, queries, spec, batch, cache, out)
        else:
            self._attention[key].store_latent(latents, queries, spec, batch, cache, out)

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
        key = cache.keys.dtype, spec.head_dim, spec.latent_rank
        if reason := support.attention_refusal(self.activation_dtype, *key):
            self._fallback.run(reason, self._torch.attend, qkv, spec, batch, cache, out)
        else:
            self._attention[key].attend(qkv, spec, batch, cache, out)

    def recur(self, x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor) -> None:
        if reason := recurrent_refusal(spec.shape):
            self._fallback.run(reason, self._torch.recur, x, spec, batch, cache, out)
        else:
            self._recurrent.recur(x, spec, batch, cache, out)

    def sample(self, logits: Tensor, settings: SamplingBatch, out: Tensor) -> None:
        (count, vocab_size), checked = logits.shape, self._launcher.checked
        if reason := support.sample_refusal(vocab_size):
            self._fallback.run(reason, self._torch.sample, logits, settings, out)
            return
        arguments = (
            checked(logits, torch.float32, count, vocab_size),
            vocab_size,
            checked(settings.temperature, torch.float32, count),
            checked(settings.top_k, torch.int32, count),
            checked(settings.top_p, torch.float32, count),
            checked(settings.min_p, torch.float32, count),
            checked(settings.noise_key, torch.int64, count),
            checked(out, torch.int32, count),
        )
        self._launcher.launch(variants.SAMPLE, (count, 1, 1), arguments, ceil_div(vocab_size, 2 * sampling.LOADS))

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        self._torch.score(logits, token_ids, out)

    def _launch_norm(
        self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor, *, start: int, width: int
    ) -> None:
        (count, row_size), launcher = out.shape, self._launcher
        arguments = (
            launcher.vectors(residual, count, row_size),
            None if delta is None else launcher.vectors(delta, count, row_size),
            launcher.floats(norm.weight, width),
            launcher.floats(norm.bias, width),
            float(norm.eps),
            launcher.vectors(out, count, row_size),
            row_size,
            start,
            width,
        )
        launcher.launch(self._norm, (count, 1, 1), arguments, threads=width // VECTOR)

    def _launch_activate(self, x: Tensor, activation: Activation, up: Tensor | None, out: Tensor) -> None:
        (count, width), launcher = out.shape, self._launcher
        grid = count, ceil_div(width // VECTOR, self._activate.threads), 1
        arguments = x, int(activation), up, launcher.vectors(out, count, width), x.shape[1], width
        launcher.launch(self._activate, grid, arguments)
