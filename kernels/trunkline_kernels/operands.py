"""The data that the operations take, and the constants that every implementation shares."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from torch import Tensor

from trunkline_kernels.quantized import Coding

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
