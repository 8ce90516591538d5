"""Wraps any kernels with the collectives that tensor parallelism needs, so that the model's code does not change.

Every operation is spelled out, with no `__getattr__`. A new one fails type checking until someone has decided here
whether it needs an exchange.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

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
from trunkline_kernels.operations import Kernels
from trunkline_kernels.quantized import Quantized
from trunkline_kernels.recurrent import Recurrence, StateLayer
from trunkline_worker.models.shard import GatheredMatrix, RowParallelMatrix, Shard, VocabParallelMatrix
from trunkline_worker.parallel.group import Group


def _sum_in_pairs(x: Tensor) -> Tensor:
    """Each row's sum, as [rows, 1]. On a GPU, the order in which `torch.sum` adds depends on the number of rows."""
    x = torch.nn.functional.pad(x, (0, (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]))
    while (half := x.shape[1] // 2) > 0:
        x = x[:, :half] + x[:, half:]
    return x


class ShardedKernels:
    def __init__(self, kernels: Kernels, group: Group) -> None:
        self.name, self.device, self.activation_dtype = kernels.name, kernels.device, kernels.activation_dtype
        self._kernels = kernels
        self._group = group
        self._buffers: defaultdict[str, list[Tensor]] = defaultdict(list)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        """Each rank looks up the ids in its slice of the vocabulary, and zeroes the other rows before the sum."""
        if not isinstance(table, VocabParallelMatrix):
            self._kernels.embed(ids, table, out)
            return
        own_ids = ids.new_empty(len(ids))

        def find_own() -> None:
            torch.clamp(ids - table.start, 0, table.num_outputs - 1, out=own_ids)

        def add_others() -> None:
            self._group.all_reduce(out.masked_fill_((own_ids + table.start != ids)[:, None], 0))

        self.in_order(find_own)
        self._kernels.embed(own_ids, table, out)
        self.in_order(add_others)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if isinstance(matrix, GatheredMatrix):
            own_inputs, x = x, self._buffer("inputs", x, len(x), matrix.num_inputs)
            self.in_order(partial(self._gather_columns, own_inputs, x))
        if isinstance(matrix, GatheredMatrix | VocabParallelMatrix):
            # With all the logits, every rank samples the same tokens and need not wait for rank 0 to send them.
            self._kernels.linear(x, matrix, own := self._buffer("outputs", out, len(x), matrix.num_outputs))
            self.in_order(partial(self._gather_columns, own, out))
            return
        self._kernels.linear(x, matrix, out)
        if isinstance(matrix, RowParallelMatrix):
            self.in_order(partial(self._group.all_reduce, out))

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor) -> None:
        """Every rank makes the same choices, and holds a slice of each expert's inner units."""
        self._kernels.mix_experts(x, logits, experts, buffers, out)
        if isinstance(experts.downs[0], RowParallelMatrix):
            self.in_order(partial(self._group.all_reduce, out))

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> None:
        """The norm spans all ranks' heads. Each rank has equally many, so the mean square is the mean of theirs."""
        if (size := self._group.shard.tensor_size) == 1:
            self._kernels.norm_columns(x, start, norm)
            return
        columns, squares = x[:, start : start + len(norm.weight)], self._buffer("squares", norm.weight, len(x), 1)

        def normalize() -> None:
            if self._group.is_invariant:
                torch.div(_sum_in_pairs(columns.float().square()), columns.shape[1], out=squares)
            else:
                torch.mean(columns.float().square(), dim=1, keepdim=True, out=squares)
            self._group.all_reduce(squares)
            columns.copy_(columns * (squares / size + norm.eps).rsqrt() * norm.weight)

        self.in_order(normalize)

    # These work on values that every rank has in full: the residual stream and the gathered logits.

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        self._kernels.gather(x, indices, out)

    def norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        self._kernels.norm(residual, delta, norm, out)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._kernels.soft_cap(x, cap)

    def sample(self, logits: Tensor, settings: SamplingBatch, out: Tensor) -> None:
        self._kernels.sample(logits, settings, out)

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        self._kernels.score(logits, token_ids, out)

    # These work on a rank's own heads or inner units, which do not depend on the other ranks'.

    def gate(self, x: Tensor, activation: Activation, up: Tensor, out: Tensor) -> None:
        self._kernels.gate(x, activation, up, out)

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._kernels.activate(x, activation, out)

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._kernels.head_linear(x, matrix, out)

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, product: Tensor, out: Tensor) -> None:
        self._kernels.activated_linear(x, matrix, activation, product, out)

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> None:
        self._kernels.store_kv(qkv, spec, batch, cache)

    def store_latent(
        self, latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
    ) -> None:
        self._kernels.store_latent(latents, queries, spec, batch, cache, out)

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
        self._kernels.attend(qkv, spec, batch, cache, out)

    def recur(self, x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor) -> None:
        self._kernels.recur(x, spec, batch, cache, out)

    # AdaptedKernels, which this class wraps, adds a rank's share of an adapter to a product before any exchange.

    def group_by_slot(self, table: Tensor, keys: Tensor, groups: SlotGroups) -> None:
        self._kernels.group_by_slot(table, keys, groups)

    def add_lora(self, x: Tensor, lora: Lora, out: Tensor) -> None:
        self._kernels.add_lora(x, lora, out)

    def activated_lora_linear(
        self, x: Tensor, matrix: Matrix, lora: Lora, activation: Activation, product: Tensor, out: Tensor
    ) -> None:
        self._kernels.activated_lora_linear(x, matrix, lora, activation, product, out)

    # Allocation and recording are local.

    @property
    def fallbacks(self) -> Mapping[str, str]:
        return self._kernels.fallbacks

    @property
    def can_capture(self) -> bool:
        return self._kernels.can_capture

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        return self._kernels.matrix(weight, bias)

    def head_matrix(self, weight: Tensor) -> Matrix:
        return self._kernels.head_matrix(weight)

    def lora_store(self, num_slots: int, slot_size: int, dtype: torch.dtype) -> Tensor:
        return self._kernels.lora_store(num_slots, slot_size, dtype)

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.pack_lora(a, b)

    def kv_page_bytes(self, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0) -> int:
        return self._kernels.kv_page_bytes(num_kv_heads, head_dim, dtype, latent_rank)

    def kv_layer(
        self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0
    ) -> KVLayer:
        return self._kernels.kv_layer(num_pages, num_kv_heads, head_dim, dtype, latent_rank)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return self._kernels.record(operations)

    def in_order(self, action: Callable[[], object]) -> None:
        self._kernels.in_order(action)

    def _gather_columns(self, own: Tensor, out: Tensor) -> None:
        """Put every rank's columns side by side in `out`."""
        (count, total), size = out.shape, self._group.shard.tensor_size
        if total % size == 0:
            self._group.all_gather(own, parts := self._buffer("parts", out, size, *own.shape))
            out.view(count, size, -1).copy_(parts.transpose(0, 1))
            return
        padded = torch.nn.functional.pad(own, (0, -(-total // size) - own.shape[1]))
        self._group.all_gather(padded, parts := self._buffer("parts", out, size, count, padded.shape[1]))
        for rank, values in enumerate(parts):
            part = Shard(tensor_size=size, rank=rank).split(total)
            out[:, part.span] = values[:, : part.size]

    def _buffer(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """A buffer that has become too small is replaced but never freed, since a CUDA graph may hold its address."""
        count, buffers = torch.Size(shape).numel(), self._buffers[name]
        if not buffers or len(buffers[-1]) < count:
            buffers.append(like.new_empty(1 << (count - 1).bit_length()))
        return buffers[-1][:count].view(shape)
