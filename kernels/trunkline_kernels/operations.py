"""The operations that models are written in, and the data that they take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from trunkline_kernels.lora import Lora, SlotGroups
from trunkline_kernels.quantized import Coding, Quantized
from trunkline_kernels.recurrent import Recurrence, StateLayer

PAGE_SIZE = 16
INVALID_TOKEN = -1
NO_NORMALIZING = -1.0
OWN_ANGLES = 1  # See `ForwardBatch.rope_shifts`.
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0

# SplitMix64's constants. Every implementation draws the same noise from them.
NOISE_STRIDE = 0x9E3779B97F4A7C15
NOISE_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1
    SIGMOID = 2
    # gpt-oss's: g * sigmoid(SWIGLU_ALPHA * g), where g = min(x, SWIGLU_LIMIT). What it gates is first clamped to
    # ±SWIGLU_LIMIT, and then has 1 added.
    CLAMPED_SWIGLU = 3
    SQUARED_RELU = 4


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A linear layer or an embedding table, laid out by the kernels that made it."""

    data: Tensor
    bias: Tensor | None
    num_outputs: int
    num_inputs: int
    coding: Coding | None = None  # When `data` holds quantized codes.

    @property
    def num_bytes(self) -> int:
        extras = self.coding.tensors if self.coding else []
        return sum(part.nbytes for part in (self.data, self.bias, *extras) if part is not None)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when it has a bias. Parameters are float32."""

    weight: Tensor
    eps: float  # In `Kernels.norm`, NO_NORMALIZING makes an RMSNorm a plain product with `weight`.
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionSpec:
    """Everything about one layer's attention that stays the same from step to step. Heads are this rank's."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # The positions that a query sees, its own included.
    query_norm: Norm | None = None  # RMSNorm of each head, before RoPE.
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    # float32 [positions, rotary_dim]: cosines, then sines. Dimension i of a head is paired with i + rotary_dim / 2.
    rope_table: Tensor | None = None
    query_scales: Tensor | None = None  # float32 [positions]: multiplies the queries at each position.
    sinks: Tensor | None = None  # float32 [heads]: one more score in each head's softmax, whose value is zero.
    shares_kv: bool = False  # The layer has only queries, and reads the pages that an earlier layer wrote.
    # For latent attention. There is one KV head, whose key is a latent of this size and then a RoPE key. The latent is
    # also the value. `key_norm` is the latent's, `rope_table` is the RoPE key's, and no other option applies.
    latent_rank: int = 0

    def __post_init__(self) -> None:
        if self.latent_rank:
            options = self.window, self.query_norm, self.value_norm, self.query_scales, self.sinks
            has_parts = self.key_norm is not None and self.rotary_dim == self.head_dim - self.latent_rank > 0
            if self.num_kv_heads != 1 or not has_parts or any(option is not None for option in options):
                raise ValueError("latent attention takes one KV head, a key norm, a RoPE table and no other option")

    @property
    def rotary_dim(self) -> int:
        """How many of each head's dimensions are rotated: the first ones, or in latent attention the last."""
        return 0 if self.rope_table is None else self.rope_table.shape[1]

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent_rank or self.head_dim

    @property
    def output_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return self.query_size + (0 if self.shares_kv or self.latent_rank else 2 * self.num_kv_heads * self.head_dim)


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a token's router logits choose its experts and weigh them.

    An expert's score is the softmax of the logits, or the sigmoid of its own. The `top_k` highest are chosen, and a
    tie goes to the lower index. With groups, the choice is limited to the `top_groups` groups of consecutive experts
    whose two highest scores, with the choice bias, have the highest sum.
    """

    top_k: int
    num_groups: int = 1  # More than 1 only with sigmoid scores and a choice bias.
    top_groups: int = 1
    is_sigmoid: bool = False
    renormalizes: bool = True  # The chosen scores are divided by their sum.
    choice_bias: Tensor | None = None  # float32 [experts]: added to sigmoid scores for the choice, but not the weights.
    scales: Tensor | None = None  # float32 [experts]: multiplies each expert's final weight.


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts:
    """MLPs of one shape. Each matrix has its own format, scales and bias."""

    ups: tuple[Matrix, ...]  # Gate and up, stacked, if they have twice as many outputs as `downs` have inputs.
    activation: Activation
    downs: tuple[Matrix, ...]
    routing: Routing


@dataclass(frozen=True)
class ExpertBuffers:
    """Scratch memory for `mix_experts`, with a row for each choice of each token. Kernels may leave any unwritten."""

    product: Tensor  # [tokens * top_k, outputs of `ups`]
    activated: Tensor  # [tokens * top_k, inner size]
    outputs: Tensor  # [tokens * top_k, hidden size]


@dataclass(frozen=True, kw_only=True)
class KVLayer:
    """One layer's pages, laid out by the kernels that made them.

    Latent pages have values of zero width. A token's two scales are then those of its latent and of its RoPE key.
    """

    keys: Tensor
    values: Tensor
    num_kv_heads: int
    head_dim: int
    scales: Tensor | None = None  # float32, when the pages are 8 bits wide: one for each key and value of each head.


@dataclass(frozen=True)
class Spans:
    """The lengths of a batch's sequences. A recording reads only `starts`, and the batch's `positions`.

    A batch may be padded: with empty sequences, by repeating the last of `starts`, and with tokens after that one.
    Those are at position 0 of a row that no sequence uses. `sizes` and `lengths` may leave the padding out.
    """

    sizes: tuple[int, ...]  # Each sequence's tokens in the batch.
    lengths: tuple[int, ...]  # Each sequence's context length, those tokens included.
    starts: Tensor  # int32 [sequences + 1]: the running sum of sizes

    @cached_property
    def num_decoding(self) -> int:
        """How many sequences at the start of the batch have one token. The reference attends for them together."""
        return next((index for index, size in enumerate(self.sizes) if size > 1), len(self.sizes))


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """A step's tokens, all int32 but the angles. Each sequence's tokens are adjacent and in order."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: the row of the page table that each token uses
    page_table: Tensor  # [rows, pages]
    spans: Spans | None = None  # Given on a GPU.
    # [rows, 2], for models with recurrent state: how many positions a row's state covers before this pass, and after.
    state_positions: Tensor | None = None
    # The rest are for images, and latent attention takes none of them.
    # [tokens]: how many later tokens each attends to. They are in the batch, and none sees less far than it does.
    lookahead: Tensor | None = None
    # [tokens]: zero or less, added to the position for RoPE. With OWN_ANGLES, the token's row of `rope_angles` is used.
    rope_shifts: Tensor | None = None
    rope_angles: Tensor | None = None  # float32 [tokens, rotary_dim], like rows of `AttentionSpec.rope_table`


@dataclass(frozen=True, kw_only=True)
class SamplingBatch:
    """How to sample each row of logits."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    noise_key: Tensor  # int64
    all_greedy: bool = False  # Set only if every temperature is 0. It lets a back end skip the sort.


@dataclass(frozen=True)
class Scores:
    """Log-probabilities of one given token a row, and of each row's most likely tokens."""

    logprobs: Tensor  # float32 [rows]
    top_ids: Tensor  # int32 [rows, k], best first
    top_logprobs: Tensor  # float32 [rows, k]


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
