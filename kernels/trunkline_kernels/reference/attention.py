"""The torch reference's norms, KV cache writes and paged attention."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline_kernels.operands import OWN_ANGLES, PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer, Norm, Spans
from trunkline_kernels.quantized import quantize_rows

_GATHERED_ELEMENTS = 1 << 27  # The most key elements that one attention call copies out of their pages.
# Not cuDNN, which builds a plan for each new shape. Contexts grow at every step.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.eps < 0:
        return x.float() * norm.weight
    if norm.bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps)


def store_kv(qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer) -> None:
    all_heads = qkv.view(len(qkv), -1, spec.head_dim)
    angles = None if spec.rope_table is None else _angles(spec.rope_table, batch)
    queries = _norm_and_rotate(all_heads[:, : spec.num_heads], spec.query_norm, angles)
    if spec.query_scales is not None:
        queries = queries * spec.query_scales[batch.positions][:, None, None]
    all_heads[:, : spec.num_heads] = queries
    if spec.shares_kv:
        return
    keys, values = all_heads[:, spec.num_heads :].chunk(2, dim=1)
    keys, values = _norm_and_rotate(keys, spec.key_norm, angles), _norm_and_rotate(values, spec.value_norm, None)
    _write(((cache.keys, keys), (cache.values, values)), batch, cache)


def _angles(table: Tensor, batch: ForwardBatch) -> Tensor:
    if batch.rope_shifts is None or batch.rope_angles is None:
        return table[batch.positions]
    shifted = table[batch.positions + batch.rope_shifts.clamp(max=0)]
    return torch.where((batch.rope_shifts == OWN_ANGLES)[:, None], batch.rope_angles, shifted)


def store_latent(
    latents: Tensor, queries: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor
) -> None:
    assert spec.rope_table is not None
    rank, angles = spec.latent_rank, spec.rope_table[batch.positions]
    rope_queries = queries.view(len(out), spec.num_heads, -1)[..., -spec.rotary_dim :]
    out.view(len(out), spec.num_heads, -1)[..., rank:] = _norm_and_rotate(rope_queries, None, angles)
    latent = _norm_and_rotate(latents[:, None, :rank], spec.key_norm, None)
    rope_key = _norm_and_rotate(latents[:, None, rank:], None, angles)
    _write(((cache.keys[..., :rank], latent), (cache.keys[..., rank:], rope_key)), batch, cache)


def _write(parts: tuple[tuple[Tensor, Tensor], ...], batch: ForwardBatch, cache: KVLayer) -> None:
    """Each of the two parts is the pages to write to, and the tokens' heads."""
    slots = batch.page_table[batch.rows, batch.positions // PAGE_SIZE], batch.positions % PAGE_SIZE
    for index, (pages, heads) in enumerate(parts):
        if cache.scales is None:
            pages[slots] = heads.to(pages.dtype)
        else:
            codes, cache.scales[..., index][slots] = quantize_rows(heads, pages.dtype)
            pages.view(torch.uint8)[slots] = codes.view(torch.uint8)


def attend(qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
    window, sinks = spec.window, None if spec.sinks is None else spec.sinks.view(cache.num_kv_heads, -1, 1)
    queries = torch.unflatten(qkv[:, : spec.query_size], 1, (cache.num_kv_heads, -1, cache.head_dim))
    heads = out.view(*queries.shape[:3], spec.value_dim)
    spans = batch.spans or find_spans(batch)
    for tokens, length in _decoding_groups(spans, _GATHERED_ELEMENTS // (cache.num_kv_heads * cache.head_dim)):
        keys, values = _gather(
            cache, batch.page_table[:, : -(-length // PAGE_SIZE)][batch.rows[tokens]], length, spec.latent_rank
        )
        visible = _visible(batch.positions[tokens], length, window)[:, None, None]
        hidden = ~visible.transpose(2, 3)  # A shorter sequence's padding may hold NaN, which a mask lets through.
        keys, values = (part.to(qkv.dtype).masked_fill_(hidden, 0) for part in (keys, values))
        heads[tokens] = _attention(queries[tokens], keys, values, visible, spec.scale, sinks)

    start = spans.num_decoding
    for size, length in zip(spans.sizes[start:], spans.lengths[start:], strict=True):
        tokens = slice(start, start + size)
        # The pages behind the first token's window may be another's, and a mask would let their NaN through.
        skipped = max(0, length - size + 1 - (window or length)) // PAGE_SIZE * PAGE_SIZE
        pages = batch.page_table[:, skipped // PAGE_SIZE : -(-length // PAGE_SIZE)][batch.rows[start : start + 1]]
        # KV heads act as the batch and their groups as heads: fused kernels take no mask with `enable_gqa`.
        keys, values = (
            part.to(qkv.dtype).transpose(0, 1).expand(-1, queries.shape[2], -1, -1)
            for part in _gather(cache, pages, length - skipped, spec.latent_rank)
        )
        lookahead = 0 if batch.lookahead is None else batch.lookahead[tokens, None]
        visible = _visible(batch.positions[tokens] - skipped, length - skipped, window, lookahead)
        own_queries, own_sinks = queries[tokens].permute(1, 2, 0, 3), None if sinks is None else sinks[..., None]
        heads[tokens] = _attention(own_queries, keys, values, visible, spec.scale, own_sinks).permute(2, 0, 1, 3)
        start += size


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    if sinks is not None:  # A sink is a key and a value of zeros, whose score comes from the mask.
        keys, values = (functional.pad(part, (0, 0, 0, 1)) for part in (keys, values))
        rows, biases = queries.shape[:-1], queries.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
        mask = torch.cat([biases.expand(*rows, -1), sinks.to(queries.dtype).expand(*rows, 1)], dim=-1)
    with sdpa_kernel(_ATTENTION_BACKENDS) if queries.device.type == "cuda" else nullcontext():
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def find_spans(batch: ForwardBatch) -> Spans:
    sizes = torch.unique_consecutive(batch.rows, return_counts=True)[1]
    starts = functional.pad(sizes.cumsum(0), (1, 0)).int()
    return Spans(tuple(sizes.tolist()), tuple((batch.positions[starts[1:] - 1] + 1).tolist()), starts)


def _decoding_groups(spans: Spans, max_slots: int) -> Iterator[tuple[slice, int]]:
    """Group the decoding tokens so that each group, padded to its longest context, has at most `max_slots` keys."""
    first, longest = 0, 0
    for index, length in enumerate(spans.lengths[: spans.num_decoding]):
        if index > first and (index + 1 - first) * max(longest, length) > max_slots:
            yield slice(first, index), longest
            first, longest = index, 0
        longest = max(longest, length)
    if longest:
        yield slice(first, spans.num_decoding), longest


def _gather(cache: KVLayer, pages: Tensor, length: int, rank: int) -> list[Tensor]:
    """Copies of the keys and values of [sequences, pages], as [sequences, kv_heads, length, head_dim]."""
    tensors = (cache.keys[..., :rank], cache.keys[..., rank:]) if rank else (cache.keys, cache.values)
    if cache.scales is None:
        parts = [tensor[pages] for tensor in tensors]
    else:
        scales = cache.scales[pages].chunk(2, dim=-1)
        parts = [each.view(torch.uint8)[pages].view(each.dtype).float() * scales[i] for i, each in enumerate(tensors)]
    if rank:
        parts = [torch.cat(parts, dim=-1), parts[0]]
    return [part.flatten(1, 2)[:, :length].transpose(1, 2) for part in parts]


def _visible(positions: Tensor, length: int, window: int | None, lookahead: Tensor | int = 0) -> Tensor:
    distance = positions[:, None] - torch.arange(length, dtype=positions.dtype, device=positions.device)
    return (distance >= -lookahead) & (distance < (window or length))


def _norm_and_rotate(heads: Tensor, norm: Norm | None, angles: Tensor | None) -> Tensor:
    heads = heads if norm is None else normalize(heads, norm)
    if angles is None:
        return heads
    rotary_dim, heads = angles.shape[1], heads.float()
    low, high = heads[..., :rotary_dim].chunk(2, dim=-1)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, heads[..., rotary_dim:]], dim=-1)
