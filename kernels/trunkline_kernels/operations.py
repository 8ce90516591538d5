"""The operations that models are written in. operands.py has the data that they take."""

from collections.abc import Callable, Mapping
from typing import Protocol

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
from trunkline_kernels.quantized import Quantized
from trunkline_kernels.recurrent import Recurrence, StateLayer


class Kernels(Protocol):
    """One implementation of the operations.

    Tensors are contiguous. Operations write into tensors that the caller owns, so that a pass can be
    recorded once and replayed with new contents.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype

    @property
    def fallbacks(self) -> Mapping[str, str]:
        """The operations that have run on the torch reference for want of a kernel, each with the reason."""

    @property
    def can_capture(self) -> bool:
        """Whether a recording stays valid when the sequences' lengths change. Ask after a forward pass."""

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        """Pack an [outputs, inputs] weight on the device, keeping its type. A quantized embedding must be INT8."""

    def head_matrix(self, weight: Tensor) -> Matrix:
        """Pack a [heads, outputs, inputs] weight for `head_linear`."""

    def lora_store(self, num_slots: int, slot_size: int, dtype: torch.dtype) -> Tensor:
        """Allocate adapter slots [slots, slot size]. They are zeros, which adapt nothing."""

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Lay out LoRA's A [rank, inputs] and B [outputs, rank] as two vectors on the host. Any thread may call it."""

    def kv_page_bytes(self, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0) -> int:
        """The size of one page of one layer, keys and values together."""

    def kv_layer(
        self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, latent_rank: int = 0
    ) -> KVLayer:
        """Allocate one layer's pages."""

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a cheaper way to repeat `operations`, such as a CUDA graph. It must only call these kernels."""

    def in_order(self, action: Callable[[], object]) -> None:
        """Run other work in its turn among the operations, also when they are replayed. It must not wait for a GPU."""

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        """out[i] = table[ids[i]]"""

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        """out[i] = x[indices[i]]"""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ weight.T + bias"""

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out[:, h, :outputs] = x[:, h, :inputs] @ weight[h].T, where both are viewed as [tokens, heads, -1]."""

    def norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        """residual += delta; out = norm(residual). `out` may be `residual`."""

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> None:
        """Apply an RMSNorm in place to as many of x's columns as it has weights, from `start`."""

    def gate(self, x: Tensor, activation: Activation, up: Tensor, out: Tensor) -> None:
        """out = f(x) * up. `out` may be either input."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap). An infinity becomes NaN, so that an overflow is never sampled from."""

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        """out = f(x), or f(gate) * up when x is [gate, up], twice as wide as out."""

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, product: Tensor, out: Tensor) -> None:
        """`linear` into `product`, then `activate`. Kernels that do both at once leave `product` unwritten."""

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts, buffers: ExpertBuffers, out: Tensor) -> None:
        """out[i] = the weighted sum of the experts that logits[i] chooses, each applied to x[i].

        Only the chosen experts are read. A row with a logit that is not finite gives NaN, and affects no other row.
        """

    def group_by_slot(self, table: Tensor, keys: Tensor, groups: SlotGroups) -> None:
        """Give token i the adapter slot table[keys[i]], and group the tokens for `add_lora`."""

    def add_lora(self, x: Tensor, lora: Lora, out: Tensor) -> None:
        """out[i] += scale * B @ A @ x[i] for each part, from token i's slot. A token of slot 0 is not touched.

        For an embedding, x is int32 ids, which stand for one-hot rows.
        """

    def activated_lora_linear(
        self, x: Tensor, matrix: Matrix, lora: Lora, activation: Activation, product: Tensor, out: Tensor
    ) -> None:
        """`activated_linear`, with `add_lora` on the product before it is activated."""

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> None:
        """Apply the norms and RoPE to qkv [tokens, q + k + v]. Queries change in place; keys and values go to pages."""

    def store_latent(
        self, latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
    ) -> None:
        """`store_kv` for latent attention: apply the norm and RoPE to latents [tokens, head_dim], and cache them.

        The last `rotary_dim` columns of each head of `queries` are rotated into the same columns of `out`, which
        `attend` then takes as its qkv.
        """

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
        """out = causal attention of the queries in qkv over the cached keys and values, plus `batch.lookahead`

        Slots that are not yet written may hold any bytes. So may the pages that the table lists wholly behind the
        window of a sequence's first token in the batch.
        """

    def recur(self, x: Tensor, spec: Recurrence, batch: ForwardBatch, cache: StateLayer, out: Tensor) -> None:
        """out [tokens, value_size] = the recurrence over x [tokens, input_size], as recurrent.py defines it.

        Let a sequence's tokens be at positions [start, end), and its `state_positions` be (stored, commit). It goes on
        from its row's state, or from zeros if stored is 0, and first replays the pending inputs in [stored, start).
        It leaves the state at `commit`, which is in [stored, end], and the inputs in [commit, end) pending.
        """

    def sample(self, logits: Tensor, settings: SamplingBatch, out: Tensor) -> None:
        """Choose a token from each row of float32 logits: temperature, then top-k, top-p and min-p.

        Tokens tied at a cutoff are all kept. Each kept token draws exponential noise from (noise_key, token id),
        and the highest probability over noise wins, which samples the distribution exactly. A row with NaN,
        +inf or no finite logit gets INVALID_TOKEN.
        """

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        """Read each row's log-softmax at its token and at its best tokens. An invalid row gives NaN."""
