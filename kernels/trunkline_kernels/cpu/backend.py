"""The operations as calls of the Numba kernels."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from trunkline_kernels.cpu import rowwise, sampling
from trunkline_kernels.cpu.arguments import checked, ints, optional
from trunkline_kernels.cpu.attention.calls import AttentionCalls, page_bytes
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.cpu.jit.compiler import shared_compiler
from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET, LANES
from trunkline_kernels.cpu.jit.memory import Arena
from trunkline_kernels.cpu.jit.thread_pool import Argument, KernelCall, Program, ThreadPool
from trunkline_kernels.cpu.products import linear, lora_calls
from trunkline_kernels.cpu.products.expert_calls import ExpertCalls
from trunkline_kernels.cpu.products.matrices import Matrices
from trunkline_kernels.cpu.recurrent_calls import RecurrentCalls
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

# A smaller product stays in cache anyway, and a call of its own reads each adapter's B as one stream.
_MIN_FUSED_LORA_ROWS = 65


class UnsupportedCpuError(Exception):
    pass


class CpuKernels:
    """Activations are float32. Products convert weights and KV to float32, unless `dots` has a better instruction."""

    def __init__(self, num_threads: int, cache_dir: Path, dots: Dots | None = None) -> None:
        """Kernels with the same `dots` can share their matrices."""
        if INSTRUCTION_SET is None:
            raise UnsupportedCpuError("the Numba kernels need AVX2 with FMA and F16C, AVX-512 or NEON")
        self.dots = dots or Dots()
        used = [f"{name} dot" for name, dot in vars(self.dots).items() if dot]
        self.name = f"numba ({', '.join([INSTRUCTION_SET, *used])})"
        self.device = torch.device("cpu")
        self.activation_dtype = torch.float32
        self._compiler = shared_compiler(cache_dir)
        self._thread_pool = ThreadPool(self._compiler, num_threads)
        self._num_threads = num_threads
        self._arena = Arena()
        self._matrices = Matrices(self._compiler, self._arena, self.dots, num_threads, self._run)
        self._attention = AttentionCalls(self._compiler, self._arena, self.dots, num_threads)
        self._experts = ExpertCalls(self._compiler, self._matrices)
        self._lora = lora_calls.LoraCalls(self._compiler)
        self._recurrent = RecurrentCalls(self._compiler, num_threads)
        self._recording: list[KernelCall | Callable[[], object]] | None = None

    @property
    def fallbacks(self) -> Mapping[str, str]:
        return {}

    @property
    def can_capture(self) -> bool:
        return True

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        return self._matrices.pack(weight, bias)

    def head_matrix(self, weight: Tensor) -> Matrix:
        return self._matrices.pack_heads(weight)

    def lora_store(self, num_slots: int, slot_size: int, dtype: torch.dtype) -> Tensor:
        return self._arena.zeros((num_slots, slot_size), dtype)

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return lora_calls.pack(a, b)

    def kv_page_bytes(self, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0) -> int:
        return page_bytes(num_kv_heads, head_dim, dtype, is_latent=latent_rank > 0)

    def kv_layer(
        self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0
    ) -> KVLayer:
        return self._attention.allocate(num_pages, num_kv_heads, head_dim, dtype, is_latent=latent_rank > 0)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        recording = self._recording = list[KernelCall | Callable[[], object]]()
        try:
            operations()
        finally:
            self._recording = None
        parts: list[Any] = []
        for is_kernel, run in groupby(recording, key=lambda each: isinstance(each, KernelCall)):
            steps = list(run)
            parts += [partial(self._thread_pool.run, Program(cast(list[KernelCall], steps)))] if is_kernel else steps

        def replay() -> None:
            for part in parts:
                part()

        return replay

    def in_order(self, action: Callable[[], object]) -> None:
        if self._recording is None:
            action()
        else:
            self._recording.append(action)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        self._run(self._matrices.embed(ids, table, out))

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        count, width = out.shape
        arguments = checked(x, len(x), width), ints(indices, count), checked(out, count, width), width
        self._call(rowwise.gather, count, arguments)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._run(*self._matrices.linear(x, matrix, out))

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._run(self._matrices.head_linear(x, matrix, out))

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, product: Tensor, out: Tensor) -> None:
        width = out.shape[1]
        if (
            matrix.num_outputs == 2 * width
            and width % linear.PANEL == 0
            and not self._matrices.is_single_row(x, matrix)
        ):
            self._run(*self._matrices.gated_linear(x, matrix, activation, out))
        else:
            self.linear(x, matrix, product)
            self.activate(product, activation, out)

    def norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        count, width = out.shape
        inputs = checked(residual, count, width), optional(delta, count, width)
        parameters = checked(norm.weight, width), optional(norm.bias, width), float(norm.eps)
        self._call(rowwise.norm, count, (*inputs, *parameters, checked(out, count, width), width, width))

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> None:
        columns = checked(x, *x.shape)[:, start : start + len(norm.weight)]
        parameters = checked(norm.weight, columns.shape[1]), None, float(norm.eps)
        self._call(rowwise.norm, len(x), (columns, None, *parameters, columns, columns.shape[1], x.shape[1]))

    def gate(self, x: Tensor, activation: Activation, up: Tensor, out: Tensor) -> None:
        count, width = out.shape
        x, up, out = (checked(each, count, width) for each in (x, up, out))
        self._call(rowwise.activate, count, (x, up, int(activation), out, width, width))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._call(rowwise.soft_cap, -(-x.numel() // rowwise.CAP_CHUNK), (checked(x, *x.shape), x.numel(), float(cap)))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        count, width = out.shape
        stride, up = (width, None) if x.shape[1] == width else (2 * width, x[:, width:])
        arguments = checked(x, count, stride), up, int(activation), checked(out, count, width), stride, width
        self._call(rowwise.activate, count, arguments)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor) -> None:
        self._run(*self._experts.plan(x, logits, experts, buffers, out))

    def group_by_slot(self, table: Tensor, keys: Tensor, groups: SlotGroups) -> None:
        self._run(self._lora.group(table, keys, groups))

    def add_lora(self, x: Tensor, lora: Lora, out: Tensor) -> None:
        lora.check(x, out)
        self._run(self._lora.shrink(x, lora), self._lora.expand(lora, out, len(x)))

    def activated_lora_linear(
        self, x: Tensor, matrix: Matrix, lora: Lora, activation: Activation, product: Tensor, out: Tensor
    ) -> None:
        if len(x) >= _MIN_FUSED_LORA_ROWS and lora_calls.can_expand_in_product(lora, out.shape[1]):
            lora.check(x, product)
            wrap = partial(self._lora.expand_in_product, lora, len(x))
            self._run(self._lora.shrink(x, lora), *self._matrices.gated_linear(x, matrix, activation, out, wrap))
        else:
            self.linear(x, matrix, product)
            self.add_lora(x, lora, product)
            self.activate(product, activation, out)

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> None:
        self._run(self._attention.store_kv(qkv, spec, batch, cache))

    def store_latent(
        self, latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
    ) -> None:
        self._run(self._attention.store_latent(latents, queries, spec, batch, cache, out))

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
        self._run(self._attention.attend(qkv, spec, batch, cache, out))

    def recur(self, x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor) -> None:
        self._run(*self._recurrent.plan(x, spec, batch, cache, out))

    def sample(self, logits: Tensor, settings: SamplingBatch, out: Tensor) -> None:
        count, vocab_size = logits.shape
        arguments = (
            checked(logits, count, vocab_size),
            vocab_size,
            checked(settings.temperature, count),
            ints(settings.top_k, count),
            checked(settings.top_p, count),
            checked(settings.min_p, count),
            checked(settings.noise_key, count, dtype=torch.int64),
            ints(out, count),
        )
        self._call(sampling.sample, count, arguments, scratch_floats=vocab_size + LANES)

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        count, vocab_size = logits.shape
        num_top = out.top_ids.shape[1]
        inputs = checked(logits, count, vocab_size), vocab_size, ints(token_ids, count)
        top = ints(out.top_ids, count, num_top), checked(out.top_logprobs, count, num_top)
        self._call(sampling.score, count, (*inputs, checked(out.logprobs, count), *top, num_top))

    def _call(
        self, kernel: Callable[..., None], num_tasks: int, arguments: tuple[Argument, ...], scratch_floats: int = 0
    ) -> None:
        address = self._compiler.address(kernel)
        self._run(KernelCall(address=address, num_tasks=num_tasks, arguments=arguments, scratch_floats=scratch_floats))

    def _run(self, *calls: KernelCall) -> None:
        if self._recording is None:
            self._thread_pool.run(Program(list(calls)))
        else:
            self._recording += calls
