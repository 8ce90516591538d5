"""Lets torch's flash attention take long prefill chunks, on a card where it is faster than our kernel.

torch's kernel cannot read pages of this size, so the context is first copied out of them. That needs the lengths on the
host, so it never happens in a CUDA graph. It has no sinks, and takes no 8-bit or latent pages.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, takewhile

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline_kernels import reference_attention
from trunkline_kernels.cases.common import MismatchError
from trunkline_kernels.cuda.attention.paged import PagedAttention
from trunkline_kernels.cuda.attention.planner import UNLIMITED, window_of
from trunkline_kernels.cuda.choices import Candidate, Trial
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.operations import PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer, Spans
from trunkline_kernels.reference import TorchKernels

MIN_CHUNK = 256  # For fewer tokens, copying the context costs too much of what a faster kernel could save.
_MAX_HEAD_DIM = 256
_MAX_COPIED_BYTES = 128 << 20
_ROUNDINGS = 4  # The error allowed, in units of the type's epsilon times a row's largest value.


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


@dataclass(frozen=True)
class PrefillProblem:
    """One chunk, after a cached prefix of the same size."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    sizes: tuple[int, ...] = (512, 2048)
    operation = "attend"

    @property
    def shape(self) -> str:
        return f"prefill {self.num_heads}/{self.num_kv_heads}x{self.head_dim}"

    def candidates(self, launcher: Launcher) -> list[Candidate]:
        paged = PagedAttention(launcher, self.head_dim, launcher.dtype, latent_rank=0)

        def as_a_later_layer(
            qkv: Tensor, spec: AttentionSpec, batch: ForwardBatch, cache: KVLayer, out: Tensor, *_: object
        ) -> None:
            """A step plans once for all its layers, so only the first run should pay for that."""
            paged.attend(qkv, replace(spec), batch, cache, out)

        return [
            Candidate(name="numba", run=as_a_later_layer, is_invariant=True, is_required=True),
            Candidate(name="flash", run=_attend_with_flash, can_capture=False, load=partial(_causal_mask, 0, 0)),
        ]

    def trial(self, launcher: Launcher, size: int) -> Trial:
        device, dtype, heads = launcher.gpu.device, launcher.dtype, (self.num_kv_heads, self.head_dim)
        spec = AttentionSpec(num_heads=self.num_heads, num_kv_heads=heads[0], head_dim=heads[1], scale=heads[1] ** -0.5)
        generator, num_pages = torch.Generator().manual_seed(0), ceil_div(2 * size, PAGE_SIZE)
        cache = TorchKernels(device, dtype).kv_layer(num_pages, *heads, dtype)
        for pages in (cache.keys, cache.values):
            pages.copy_(torch.randn(pages.shape, generator=generator))
        positions = torch.arange(size, 2 * size, dtype=torch.int32, device=device)
        batch = ForwardBatch(
            token_ids=positions,
            positions=positions,
            rows=torch.zeros_like(positions),
            page_table=torch.randperm(num_pages, generator=generator).int()[None].to(device),
            spans=Spans((size,), (2 * size,), torch.tensor([0, size], dtype=torch.int32, device=device)),
        )
        qkv = torch.randn(size, spec.qkv_size, generator=generator).to(device, dtype)
        out = qkv.new_full((size, spec.output_size), torch.nan)

        def check(_: Candidate) -> None:
            reference_attention.attend(qkv.float(), spec, batch, cache, expected := torch.empty_like(out).float())
            allowed = _ROUNDINGS * torch.finfo(dtype).eps * expected.abs().amax(dim=1, keepdim=True)
            if not (error := float(((out - expected).abs() / allowed).max())) <= 1:
                raise MismatchError(f"the error is {error:.3g} times what is allowed")

        return Trial((qkv, spec, batch, cache, out, slice(0, size), 2 * size), check)


class ChosenAttention(PagedAttention):
    """Gives a batch's longest chunks to the candidate that the card chose, and the rest to our kernels."""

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
        max_size = self._longest_for_our_kernels(spec, batch.spans, cache)
        self.attend_up_to(max_size, qkv, spec, batch, cache, out)
        if batch.spans is not None and max_size < UNLIMITED:
            sizes = batch.spans.sizes
            for size, end, length in zip(sizes, accumulate(sizes), batch.spans.lengths, strict=True):
                if size > max_size:
                    _attend_with_flash(qkv, spec, batch, cache, out, slice(end - size, end), length)

    def _longest_for_our_kernels(self, spec: AttentionSpec, spans: Spans | None, cache: KVLayer) -> int:
        is_plain = spec.sinks is None and cache.scales is None and not spec.latent_rank
        if self._is_recording or spans is None or not is_plain or spec.head_dim > _MAX_HEAD_DIM:
            return UNLIMITED
        if self._launcher.batch_invariant or max(spans.sizes, default=0) < MIN_CHUNK:
            return UNLIMITED
        problem = PrefillProblem(spec.num_heads, spec.num_kv_heads, spec.head_dim)
        max_length = min(window_of(spec), _MAX_COPIED_BYTES * PAGE_SIZE // (2 * cache.keys[0].nbytes))

        def is_for_flash(size: int) -> bool:
            fits = all(length <= max_length for each, length in chunks if each == size)
            return self._launcher.choices.pick(problem, size).name == "flash" and fits

        chunks = [chunk for chunk in zip(spans.sizes, spans.lengths, strict=True) if chunk[0] >= MIN_CHUNK]
        taken = takewhile(is_for_flash, sorted({size for size, _ in chunks}, reverse=True))
        return min((size - 1 for size in taken), default=UNLIMITED)
