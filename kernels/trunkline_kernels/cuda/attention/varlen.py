"""Runs some of a batch's sequences on torch's variable-length flash attention, in a way that a CUDA graph can hold.

That kernel takes only pages of 256 tokens, so the contexts are first gathered into a buffer. Which sequences it takes
is decided on the GPU: those of the wanted kinds, from the start of the batch until the buffer is full.
"""

from dataclasses import dataclass
from enum import Flag, auto

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import Variant
from trunkline_kernels.cuda.jit.floats import store_floats
from trunkline_kernels.cuda.jit.primitives import Floats, Ints, advance, i32
from trunkline_kernels.cuda.launcher import Launcher
from trunkline_kernels.operands import PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer

MIN_CHUNK = 256  # For fewer tokens, copying the context costs too much of what a faster kernel could save.
MAX_COPIED_BYTES = 128 << 20
# torch's kernel splits every context as if it had this length, so a larger bound would leave short ones unsplit.
MAX_CONTEXT = 8192
_GATHERING_BLOCKS = 4  # For each multiprocessor, for the keys and again for the values.


class Kinds(Flag):
    """Of sequences."""

    NONE = 0
    DECODES = auto()  # With one token in the batch.
    CHUNKS = auto()  # With at least MIN_CHUNK.


def gather_pages(
    keys: Floats,
    values: Floats,
    page_words: int,
    pages: Ints,
    num_pages: Ints,
    num_blocks: int,
    gathered_keys: Floats,
    gathered_values: Floats,
) -> None:
    """gathered[i] = page pages[i], for i below num_pages[0]. The grid is (num_blocks, 2): keys, then values."""
    source, target = (values, gathered_values) if ptx.block_y() else (keys, gathered_keys)
    index, words = ptx.block_x(), ptx.registers(4)
    while index < num_pages[0]:
        page, copy = advance(source, pages[index] * page_words), advance(target, index * page_words)
        word = i32(4 * ptx.thread_index())
        while word < page_words:
            ptx.load_words(page, word, words)
            store_floats(copy, word, words)
            word = i32(word + 4 * ptx.num_threads())
        index = i32(index + num_blocks)


GATHER_PAGES = Variant(kernel=gather_pages, threads=256)


@dataclass(frozen=True, kw_only=True)
class _Call:
    """The lengths for one call of torch's kernel. It reads no keys for an entry whose length is 0."""

    query_starts: Tensor
    max_queries: int
    key_starts: Tensor  # With `lengths` given, these need not rise.
    lengths: Tensor
    is_own: Tensor  # bool [tokens, 1, 1]


class Gathering:
    """One pass's choice of sequences, which all its layers share. No size here depends on their lengths."""

    def __init__(self, kinds: Kinds, spec: AttentionSpec, batch: ForwardBatch) -> None:
        assert batch.spans is not None
        starts, table, num_tokens = batch.spans.starts, batch.page_table, len(batch.positions)
        sizes, last_tokens = starts.diff(), (starts[1:] - 1).clamp(min=0)
        lengths = batch.positions[last_tokens] + 1
        decodes = (sizes == 1) & (Kinds.DECODES in kinds)
        chunks = (sizes >= MIN_CHUNK) & (Kinds.CHUNKS in kinds)
        counts = (lengths + PAGE_SIZE - 1) // PAGE_SIZE * ((decodes | chunks) & (lengths <= MAX_CONTEXT))

        page_bytes = 2 * PAGE_SIZE * spec.num_kv_heads * spec.head_dim * torch.half.itemsize
        capacity = min(MAX_COPIED_BYTES // page_bytes, len(sizes) * min(table.shape[1], MAX_CONTEXT // PAGE_SIZE))
        ends = counts.cumsum(0, dtype=torch.int32)
        firsts, counts = ends - counts, counts * (ends <= capacity)
        self.num_pages = counts  # For each sequence. Our kernels take those that have none.
        self._total_pages = counts.sum(0, keepdim=True, dtype=torch.int32)

        indices = torch.arange(max(capacity, num_tokens + 1), dtype=torch.int32, device=starts.device)
        owners = torch.searchsorted(ends, indices[:capacity], right=True).clamp(max=len(sizes) - 1)
        columns = (indices[:capacity] - firsts[owners]).clamp(max=table.shape[1] - 1)
        self._pages = table[batch.rows[last_tokens][owners], columns]

        # These have one more entry, of zeros, which the padding tokens use.
        key_starts, decode_lengths, chunk_lengths = (
            functional.pad(each * (counts > 0), (0, 1))
            for each in (firsts * PAGE_SIZE, lengths * decodes, lengths * chunks)
        )
        sequences = torch.searchsorted(starts[1:], indices[: num_tokens + 1], right=True)
        self._calls: list[_Call] = []
        if Kinds.DECODES in kinds:
            # Each token is an entry. Only with one query each does torch pack a group's heads and split the contexts.
            token_lengths = decode_lengths[sequences[:-1]]
            call = _Call(
                query_starts=indices[: num_tokens + 1],
                max_queries=1,
                key_starts=key_starts[sequences],
                lengths=token_lengths,
                is_own=token_lengths.view(-1, 1, 1) > 0,
            )
            self._calls.append(call)
        if Kinds.CHUNKS in kinds:
            call = _Call(
                query_starts=starts,
                max_queries=num_tokens,
                key_starts=key_starts,
                lengths=chunk_lengths[:-1],
                is_own=chunk_lengths[sequences[:-1]].view(-1, 1, 1) > 0,
            )
            self._calls.append(call)

    def attend(self, launcher: Launcher, qkv: Tensor, spec: AttentionSpec, cache: KVLayer, out: Tensor) -> None:
        """Write the outputs of the chosen sequences, and leave the others alone."""
        shape = len(self._pages) * PAGE_SIZE, spec.num_kv_heads, spec.head_dim
        keys, values = qkv.new_empty(shape), qkv.new_empty(shape)
        num_blocks = min(len(self._pages), _GATHERING_BLOCKS * launcher.gpu.card.num_multiprocessors)
        pages = cache.keys, cache.values, cache.keys[0].nbytes // 4, self._pages, self._total_pages
        launcher.launch(GATHER_PAGES, (num_blocks, 2, 1), (*pages, num_blocks, keys, values))

        heads = out.view(len(out), spec.num_heads, spec.head_dim)
        queries = qkv[:, : spec.query_size].view(heads.shape)
        for call in self._calls:
            # The public `varlen_attn` calls this too, but is missing from older versions of torch.
            found, *_ = torch.ops.aten._flash_attention_forward(
                queries,
                keys,
                values,
                call.query_starts,
                call.key_starts,
                call.max_queries,
                MAX_CONTEXT,
                dropout_p=0.0,
                is_causal=True,
                return_debug_mask=False,
                scale=spec.scale,
                seqused_k=call.lengths,
            )
            torch.where(call.is_own, found, heads, out=heads)
