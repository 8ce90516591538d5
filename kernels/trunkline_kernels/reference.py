"""The operations in plain torch, on any device: the definition that other implementations are tested against."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline_kernels.operations import (
    INVALID_TOKEN,
    NOISE_MULTIPLIERS,
    NOISE_STRIDE,
    PAGE_SIZE,
    Activation,
    ForwardBatch,
    KVLayer,
    Matrix,
    Norm,
    Rotary,
    SamplingBatch,
    Scores,
    Spans,
)

_GATHERED_ELEMENTS = 1 << 27  # Of the keys that one attention call copies out of their pages.
# Not cuDNN, which builds a plan for each new shape. Contexts grow at every step.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchKernels:
    """Weights and activations share one type. Pages are [pages, PAGE_SIZE, kv_heads, head_dim]."""

    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = dtype

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        data = weight.to(self.device, self.activation_dtype, copy=True).contiguous()
        return Matrix(data, None if bias is None else bias.to(data, copy=True), *weight.shape)

    def kv_page_bytes(self, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> int:
        return 2 * PAGE_SIZE * num_kv_heads * head_dim * dtype.itemsize

    def kv_layer(self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVLayer:
        keys, values = torch.empty(2, num_pages, PAGE_SIZE, num_kv_heads, head_dim, dtype=dtype, device=self.device)
        return KVLayer(keys, values, num_kv_heads, head_dim)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        self.gather(table.data, ids, out)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, indices, out=out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if matrix.bias is None:
            torch.mm(x, matrix.data.T, out=out)
        else:
            torch.addmm(matrix.bias, x, matrix.data.T, out=out)

    def norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_normalize(residual, norm))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        gate, *up = torch.split(x, out.shape[1], dim=1)
        value = functional.silu(gate) if activation is Activation.SILU else functional.gelu(gate, approximate="tanh")
        out.copy_(value * up[0] if up else value)

    def store_kv(self, qkv: Tensor, rotary: Rotary | None, batch: ForwardBatch, cache: KVLayer) -> None:
        queries, keys, values = _split_heads(qkv, cache)
        if rotary is not None:
            angles = rotary.table[batch.positions]
            queries.copy_(_rotate(queries, rotary.query_norm, angles))
            keys = _rotate(keys, rotary.key_norm, angles)
        slots = batch.page_table[batch.rows, batch.positions // PAGE_SIZE], batch.positions % PAGE_SIZE
        cache.keys[slots] = keys.to(cache.keys.dtype)
        cache.values[slots] = values.to(cache.values.dtype)

    def attend(
        self, qkv: Tensor, batch: ForwardBatch, cache: KVLayer, scale: float, window: int | None, out: Tensor
    ) -> None:
        queries = torch.unflatten(_split_heads(qkv, cache)[0], 1, (cache.num_kv_heads, -1))
        heads = out.view(queries.shape)
        spans = batch.spans or _find_spans(batch)
        for tokens, length in _decoding_groups(spans, _GATHERED_ELEMENTS // (cache.num_kv_heads * cache.head_dim)):
            keys, values = _gather(cache, batch.page_table[:, : -(-length // PAGE_SIZE)][batch.rows[tokens]], length)
            visible = _visible(batch.positions[tokens], length, window)[:, None, None]
            hidden = ~visible.transpose(2, 3)  # A shorter sequence's padding may hold NaN, which a mask lets through.
            keys, values = (part.to(qkv.dtype).masked_fill_(hidden, 0) for part in (keys, values))
            heads[tokens] = _attention(queries[tokens], keys, values, visible, scale)

        start = spans.num_decoding
        for size, length in zip(spans.sizes[start:], spans.lengths[start:], strict=True):
            tokens = slice(start, start + size)
            pages = batch.page_table[:, : -(-length // PAGE_SIZE)][batch.rows[start : start + 1]]
            # KV heads act as the batch and their groups as heads: fused kernels take no mask with `enable_gqa`.
            keys, values = (
                part.to(qkv.dtype).transpose(0, 1).expand(-1, queries.shape[2], -1, -1)
                for part in _gather(cache, pages, length)
            )
            visible = _visible(batch.positions[tokens], length, window)
            heads[tokens] = _attention(queries[tokens].permute(1, 2, 0, 3), keys, values, visible, scale).permute(
                2, 0, 1, 3
            )
            start += size

    def sample(self, logits: Tensor, sampling: SamplingBatch, out: Tensor) -> None:
        best, greedy = logits.max(dim=1, keepdim=True)
        tokens = greedy[:, 0]
        if not sampling.all_greedy:
            weights = ((logits - best) / sampling.temperature[:, None]).exp()
            race = weights / _noise(sampling.noise_key, logits.shape[1])
            race.masked_fill_(weights < _cutoff(weights, sampling), -1)
            tokens = torch.where(sampling.temperature > 0, race.argmax(dim=1), tokens)
        out.copy_(torch.where(best[:, 0].isfinite(), tokens, INVALID_TOKEN))

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        logprobs = logits.log_softmax(dim=1)
        out.logprobs.copy_(logprobs.gather(1, token_ids[:, None].long())[:, 0])
        top = logprobs.topk(out.top_ids.shape[1], dim=1)
        out.top_ids.copy_(top.indices)
        out.top_logprobs.copy_(top.values)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(_ATTENTION_BACKENDS) if queries.device.type == "cuda" else nullcontext():
        return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps)


def _split_heads(qkv: Tensor, cache: KVLayer) -> tuple[Tensor, Tensor, Tensor]:
    heads = qkv.view(len(qkv), -1, cache.head_dim)
    num_kv = cache.num_kv_heads
    return heads[:, : -2 * num_kv], heads[:, -2 * num_kv : -num_kv], heads[:, -num_kv:]


def _find_spans(batch: ForwardBatch) -> Spans:
    sizes = torch.unique_consecutive(batch.rows, return_counts=True)[1]
    starts = functional.pad(sizes.cumsum(0), (1, 0)).int()
    return Spans(tuple(sizes.tolist()), tuple((batch.positions[starts[1:] - 1] + 1).tolist()), starts)


def _decoding_groups(spans: Spans, max_slots: int) -> Iterator[tuple[slice, int]]:
    """Runs of decoding tokens, each with its longest context. Padded to that, a run fills at most `max_slots`."""
    first, longest = 0, 0
    for index, length in enumerate(spans.lengths[: spans.num_decoding]):
        if index > first and (index + 1 - first) * max(longest, length) > max_slots:
            yield slice(first, index), longest
            first, longest = index, 0
        longest = max(longest, length)
    if longest:
        yield slice(first, spans.num_decoding), longest


def _gather(cache: KVLayer, pages: Tensor, length: int) -> list[Tensor]:
    """Copies of the keys and values of [sequences, pages], as [sequences, kv_heads, length, head_dim]."""
    return [pool[pages].flatten(1, 2)[:, :length].transpose(1, 2) for pool in (cache.keys, cache.values)]


def _visible(positions: Tensor, length: int, window: int | None) -> Tensor:
    distance = positions[:, None] - torch.arange(length, dtype=positions.dtype, device=positions.device)
    return (distance >= 0) & (distance < (window or length))


def _rotate(heads: Tensor, norm: Norm | None, angles: Tensor) -> Tensor:
    low, high = (heads.float() if norm is None else _normalize(heads, norm)).chunk(2, dim=-1)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _cutoff(weights: Tensor, sampling: SamplingBatch) -> Tensor:
    """The least weight that each row keeps, where its best token weighs 1."""
    vocab_size = weights.shape[1]
    ranked = weights.sort(dim=1, descending=True).values
    top_k = torch.where(sampling.top_k > 0, sampling.top_k.clamp(max=vocab_size), vocab_size)
    by_count = ranked.gather(1, top_k[:, None].long() - 1)
    mass = ranked.masked_fill(ranked < by_count, 0).cumsum(dim=1)
    top_p = sampling.top_p[:, None]
    by_mass = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True))
    return by_count.maximum(by_mass.masked_fill(top_p >= 1, 0)).maximum(sampling.min_p[:, None])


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
