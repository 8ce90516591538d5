"""The shapes and types that have CUDA kernels. Each function returns the reason when there is none."""

import torch

from trunkline_kernels.cuda.attention.variants import HEAD_DIMS, LATENT_ROPE_DIMS
from trunkline_kernels.cuda.jit.compiler import HALVES
from trunkline_kernels.cuda.jit.primitives import VECTOR
from trunkline_kernels.cuda.sampling import MAX_VOCAB_SIZE
from trunkline_kernels.quantized import KV_LIMITS


def dtype_refusal(dtype: torch.dtype) -> str | None:
    """Every kernel computes in a 16-bit type, so with any other type the whole model runs on the reference."""
    return None if dtype in HALVES else f"the CUDA kernels need --dtype bfloat16 or float16, not {dtype}"


def width_refusal(*widths: int) -> str | None:
    for width in widths:
        if width % VECTOR:
            return f"the CUDA kernel needs widths that are multiples of {VECTOR}, not {width}"
    return None


def attention_refusal(dtype: torch.dtype, kv_dtype: torch.dtype, head_dim: int, latent_rank: int = 0) -> str | None:
    if kv_dtype is not dtype and kv_dtype not in KV_LIMITS:
        return f"the CUDA kernel needs a KV cache of 8 bits or of the model's type, not {dtype} and {kv_dtype}"
    if not latent_rank:
        return _size_refusal("a head size", head_dim, HEAD_DIMS)
    rope_refusal = _size_refusal("a qk_rope_head_dim", head_dim - latent_rank, LATENT_ROPE_DIMS)
    return _size_refusal("a kv_lora_rank", latent_rank, HEAD_DIMS) or rope_refusal


def _size_refusal(name: str, size: int, sizes: range) -> str | None:
    if size in sizes:
        return None
    return f"the CUDA kernel needs {name} that is a multiple of {sizes.step} from {sizes[0]} to {sizes[-1]}, not {size}"


def store_kv_refusal(dtype: torch.dtype, kv_dtype: torch.dtype, head_dim: int, rotary_dim: int) -> str | None:
    if reason := attention_refusal(dtype, kv_dtype, head_dim):
        return reason
    if rotary_dim % (2 * VECTOR):
        return f"the CUDA kernel needs RoPE over a multiple of {2 * VECTOR} dimensions, not {rotary_dim}"
    return None


def sample_refusal(vocab_size: int) -> str | None:
    if vocab_size > MAX_VOCAB_SIZE:
        return f"the CUDA kernel takes vocabularies of up to {MAX_VOCAB_SIZE} tokens, not {vocab_size}"
    return None
