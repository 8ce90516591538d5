"""Lets torch's flash attention take some of a batch's sequences, on a card where it is faster than our kernels.

It cannot read pages of this size, so contexts are first copied out of them. A step that is launched from Python has
their lengths on the host, and gives it each long chunk. A CUDA graph does not, and uses varlen.py. torch's kernel has
no sinks or lookahead, and takes no 8-bit or latent pages.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, takewhile

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline_kernels.cuda.attention.paged import PagedAttention
from trunkline_kernels.cuda.attention.planner import UNLIMITED, window_of
from trunkline_kernels.cuda.attention.trials import attention_trial
from trunkline_kernels.cuda.attention.varlen import MAX_COPIED_BYTES, MIN_CHUNK, Kinds
from trunkline_kernels.cuda.choices import Candidate, Trial
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.operands import PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer, Spans

_MAX_HEAD_DIM = 256
_DECODE_CONTEXT = 1024  # Decode is timed at about this length. A model whose limit is lower keeps our kernels.
_GRAPH_SEQUENCES = 256  # A graph's batch is padded to --max-num-seqs, and this is its default.


def _causal_mask(num_queries: int, length: int) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right  # It imports torch's compiler, which takes seconds.

    mask = causal_lower_right(0, 0)  # Given the sizes, it would allocate 8 unused bytes on the host for each score.
    mask.seq_len_q, mask.seq_len_kv = num_queries, length
    return mask


def _attend_with_flash(
    qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor, chunk: slice, length: int
) -> None:
    """Attention for the tokens in `chunk`, which end a context of `length`."""
    pages = batch.page_table[:, : ceil_div(length, PAGE_SIZE)].index_select(0, batch.rows[chunk][:1])[0]
    keys, values = (part.index_select(0, pages).flatten(0, 1)[:length] for part in (cache.keys, cache.values))
    queries = torch.unflatten(qkv[chunk, : spec.query_size], 1, (spec.num_heads, spec.head_dim))
    queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    mask = _causal_mask(queries.shape[2], length)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        heads = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=True)
    out[chunk].view(-1, spec.num_heads, spec.head_dim).copy_(heads[0].transpose(0, 1))


def _as_a_later_layer(launcher: Launcher, head_dim: int, on_torch: Kinds) -> Callable[..., None]:
    """A step plans once for all its layers, so only the first run should pay for that."""
    paged = PagedAttention(launcher, head_dim, launcher.dtype, latent_rank=0)

    def run(qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor, *_: object) -> None:
        paged.attend_up_to(UNLIMITED, qkv, replace(spec), batch, cache, out, on_torch)

    return run


@dataclass(frozen=True)
class PrefillProblem:
    """One chunk after a cached prefix of the same size, outside a CUDA graph."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    sizes: tuple[int, ...] = (512, 2048)
    operation = "attend"

    @property
    def shape(self) -> str:
        return f"prefill {self.num_heads}/{self.num_kv_heads}x{self.head_dim}"

    def candidates(self, launcher: Launcher) -> list[Candidate]:
        return [
            Candidate(
                name="numba",
                run=_as_a_later_layer(launcher, self.head_dim, Kinds.NONE),
                is_invariant=True,
                is_required=True,
            ),
            Candidate(name="flash", run=_attend_with_flash, can_capture=False, load=partial(_causal_mask, 0, 0)),
        ]

    def trial(self, launcher: Launcher, size: int) -> Trial:
        trial = attention_trial(launcher, (self.num_heads, self.num_kv_heads, self.head_dim), [(size, size)])
        return replace(trial, arguments=(*trial.arguments, slice(0, size), 2 * size))


@dataclass(frozen=True)
class GraphProblem:
    """A CUDA graph's decodes, or its long chunks. A size is the graph's number of tokens."""

    kind: Kinds
    num_heads: int
    num_kv_heads: int
    head_dim: int
    operation = "attend"

    @property
    def sizes(self) -> tuple[int, ...]:
        return (1, 8, 32, 128) if self.kind is Kinds.DECODES else (MIN_CHUNK, 512, 1024)

    @property
    def shape(self) -> str:
        name = "decode" if self.kind is Kinds.DECODES else "graph prefill"
        return f"{name} {self.num_heads}/{self.num_kv_heads}x{self.head_dim}"

    def candidates(self, launcher: Launcher) -> list[Candidate]:
        run = partial(_as_a_later_layer, launcher, self.head_dim)
        return [
            Candidate(name="numba", run=run(Kinds.NONE), is_invariant=True, is_required=True),
            Candidate(name="flash", run=run(self.kind)),
        ]

    def trial(self, launcher: Launcher, size: int) -> Trial:
        heads = self.num_heads, self.num_kv_heads, self.head_dim
        if self.kind is Kinds.DECODES:  # Unequal lengths, which end inside a page, show a wrong offset or mask.
            return attention_trial(launcher, heads, [(_DECODE_CONTEXT - 2 - row % 37, 1) for row in range(size)])
        return attention_trial(launcher, heads, [(size + 3, size)], num_empty=min(size, _GRAPH_SEQUENCES) - 1)


class ChosenAttention(PagedAttention):
    """Gives torch's kernel the sequences for which the card chose it, and our kernels the rest."""

    _is_recording = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A graph must make its own plan, which holds nothing until the graph is replayed."""
        self._is_recording = True
        self.planner.forget()
        try:
            yield
        finally:
            self._is_recording = False
            self.planner.forget()

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor) -> None:
        is_plain = spec.sinks is None and cache.scales is None and not spec.latent_rank and batch.lookahead is None
        if batch.spans is None or not is_plain or spec.head_dim > _MAX_HEAD_DIM or self._launcher.batch_invariant:
            super().attend(qkv, spec, batch, cache, out)
            return
        on_torch = self._kinds_for_torch(
            spec, batch
        )  # Also outside a graph, because that is how start-up learns shapes.
        if self._is_recording:
            self.attend_up_to(UNLIMITED, qkv, spec, batch, cache, out, on_torch)
            return
        max_size = self._longest_for_our_kernels(spec, batch.spans, cache)
        self.attend_up_to(max_size, qkv, spec, batch, cache, out)
        if max_size < UNLIMITED:
            sizes = batch.spans.sizes
            for size, end, length in zip(sizes, accumulate(sizes), batch.spans.lengths, strict=True):
                if size > max_size:
                    _attend_with_flash(qkv, spec, batch, cache, out, slice(end - size, end), length)

    def _kinds_for_torch(self, spec: AttentionSpec, batch: ForwardBatch) -> Kinds:
        kinds, count = Kinds.NONE, len(batch.positions)
        if spec.window or batch.page_table.shape[1] * PAGE_SIZE < _DECODE_CONTEXT:
            return kinds
        for kind in (Kinds.DECODES, Kinds.CHUNKS) if count >= MIN_CHUNK else (Kinds.DECODES,):
            problem = GraphProblem(kind, spec.num_heads, spec.num_kv_heads, spec.head_dim)
            if self._launcher.choices.pick(problem, count).name == "flash":
                kinds |= kind
        return kinds

    def _longest_for_our_kernels(self, spec: AttentionSpec, spans: Spans, cache: KVLayer) -> int:
        if max(spans.sizes, default=0) < MIN_CHUNK:
            return UNLIMITED
        problem = PrefillProblem(spec.num_heads, spec.num_kv_heads, spec.head_dim)
        max_length = min(window_of(spec), MAX_COPIED_BYTES * PAGE_SIZE // (2 * cache.keys[0].nbytes))

        def is_for_flash(size: int) -> bool:
            fits = all(length <= max_length for each, length in chunks if each == size)
            return self._launcher.choices.pick(problem, size).name == "flash" and fits

        chunks = [chunk for chunk in zip(spans.sizes, spans.lengths, strict=True) if chunk[0] >= MIN_CHUNK]
        taken = takewhile(is_for_flash, sorted({size for size, _ in chunks}, reverse=True))
        return min((size - 1 for size in taken), default=UNLIMITED)
