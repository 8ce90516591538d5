"""An AttentionSpec as an array of 64-bit words, so that a kernel takes all of it in one argument."""

import torch
from torch import Tensor

from trunkline_kernels.cpu.jit.thread_pool import to_word
from trunkline_kernels.operands import AttentionSpec, Norm

# The index of each word. Floats are stored as their bits, tensors as their addresses, and None as 0.
NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, PADDED_DIM, SCALE, WINDOW, ROPE_TABLE, ROTARY_DIM = range(8)
NUM_INPUT_HEADS, QUERY_SCALES, SINKS = range(8, 11)  # The input heads are the queries, keys and values of one token.
QUERY_NORM, KEY_NORM, VALUE_NORM = 11, 13, 15  # Each is two words: the weights, then epsilon.
VALUE_DIM = 17

_NO_WINDOW = 1 << 30


def pack(spec: AttentionSpec, padded_dim: int, num_kv_heads: int) -> Tensor:
    """The words point into the spec's tensors, so the caller must keep the spec alive."""

    def norm_words(norm: Norm | None) -> tuple[Tensor | None, float]:
        return (norm.weight, float(norm.eps)) if norm else (None, 0.0)

    words = (
        spec.num_heads,
        num_kv_heads,
        spec.head_dim,
        padded_dim,
        float(spec.scale),
        min(spec.window or _NO_WINDOW, _NO_WINDOW),
        spec.rope_table,
        spec.rotary_dim,
        spec.qkv_size // spec.head_dim,
        spec.query_scales,
        spec.sinks,
        *norm_words(spec.query_norm),
        *norm_words(spec.key_norm),
        *norm_words(spec.value_norm),
        spec.value_dim,
    )
    return torch.tensor([to_word(word) for word in words], dtype=torch.int64)
