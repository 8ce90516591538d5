"""What an encoder computes, and where its weights are in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from torch import Tensor

from trunkline_kernels.encoder.operations import UNLIMITED_REACH
from trunkline_kernels.operands import Activation


class UnsupportedEncoderError(Exception):
    """The model must run on transformers. The message says why."""


class Task(Enum):
    STATES = "the last hidden states"
    SEQUENCE = "one row of logits for each text"
    TOKENS = "one row of logits for each token"


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """Module names are as in transformers. Each norm is the one that comes after the block, in the order of a pass."""

    qkv: tuple[str, ...]  # One module, or three that are stacked.
    attention_output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    reach: int = UNLIMITED_REACH
    rope_theta: float = 0.0


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """logits = classifier(norm(activation(dense(x)))), where all but the classifier are optional."""

    classifier: str = "classifier"
    dense: str = ""
    activation: Callable[[Tensor], Tensor] = Tensor.tanh
    has_dense_bias: bool = True
    norm: str = ""
    takes_mean: bool = False  # Of a text's states, in place of its first.


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    prefix: str  # Of the encoder's own tensors, in a checkpoint that also has a head.
    vocab_size: int
    hidden_size: int
    inner_size: int
    num_heads: int
    num_positions: int
    layers: tuple[LayerConfig, ...]
    sequence_head: HeadConfig
    token_head: HeadConfig
    eps: float
    activation: Activation | None  # None is the exact GELU.
    words: str = "embeddings.word_embeddings"
    positions: str = "embeddings.position_embeddings"  # Empty with RoPE.
    embedding_norm: str = "embeddings.LayerNorm"
    num_token_types: int = 0
    # RoBERTa's positions count from after this id, and a token with this id takes it as its position.
    padding_id: int | None = None
    num_bias_buckets: int = 0  # The rows of MPNet's table of relative position biases.
    is_pre_norm: bool = False  # The norms leave the residual as it is.
    is_gated: bool = False
    has_attention_bias: bool = True
    has_mlp_bias: bool = True
    has_norm_bias: bool = True

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def up_size(self) -> int:
        return self.inner_size * (1 + self.is_gated)
