"""The case table's attention over long cached contexts, which GPU kernels split, share and merge."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.cases.common import MismatchError, Setup, Step, make_batch
from trunkline_kernels.operands import PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer, Norm
from trunkline_kernels.quantized import quantize_rows

# A sequence's cached tokens, its tokens in the batch, and how many first tokens it shares with the sequence before.
Context = tuple[int, int, int]
# A shared prefix under decodes and draft checks, a short context, and a chunk after a prefix of its own.
MIXED_CONTEXTS: tuple[Context, ...] = (
    (1030, 1, 0),
    *((1024 + 9 * index, 1 + index % 2, 1024) for index in range(8)),
    (5, 1, 0),
    (495, 35, 0),
)


def pad_batch(batch: ForwardBatch, num_tokens: int, num_sequences: int) -> ForwardBatch:
    """Add padding tokens and empty sequences, as a CUDA graph's batch has."""
    assert batch.spans is not None
    positions, rows = (functional.pad(each, (0, num_tokens)) for each in (batch.positions, batch.rows))
    starts = torch.cat([batch.spans.starts, batch.spans.starts[-1:].expand(num_sequences)])
    return replace(
        batch, token_ids=positions, positions=positions, rows=rows, spans=replace(batch.spans, starts=starts)
    )


@dataclass(frozen=True, kw_only=True)
class ContextCase:
    """`attend` alone, in a padded batch, on shuffled pages that are already full."""

    heads: int
    kv_heads: int
    head_dim: int
    latent_rank: int = 0
    window: int | None = None
    has_sinks: bool = False
    contexts: tuple[Context, ...] = MIXED_CONTEXTS
    is_invariant: bool = False  # A sequence's last token must then have the same bits when it is decoded alone.

    @property
    def step(self) -> Step:
        return [(row, cached, cached + size) for row, (cached, size, _) in enumerate(self.contexts)]

    def run(self, setup: Setup) -> Tensor:
        attend = self.prepare(setup)
        outputs = attend(self.step)
        if self.is_invariant and setup.kernels.name != "torch":
            for row, _, end in (self.step[0], self.step[-1]):
                if not torch.equal(attend([(row, end - 1, end)])[0][0], outputs[row][-1]):
                    raise MismatchError(f"{self}: a token has other bits alone than in a batch")
        return torch.cat(outputs)

    def prepare(self, setup: Setup) -> Callable[[Step], tuple[Tensor, ...]]:
        """Return a function that gives each sequence's outputs for a step, whose tokens are among the case's own."""
        spec, (page_table, num_pages) = self.spec(setup), self.page_table(setup)
        cache = self._full_cache(setup, num_pages)
        queries = [setup.normal(size, spec.qkv_size) for _, size, _ in self.contexts]

        def attend(step: Step) -> tuple[Tensor, ...]:
            parts = [queries[row][start - self.contexts[row][0] :][: end - start] for row, start, end in step]
            qkv = setup.activations(functional.pad(torch.cat(parts), (0, 0, 0, 3)))
            batch = pad_batch(make_batch(setup, step, page_table), num_tokens=3, num_sequences=2)
            out = setup.output_of(
                lambda out: setup.kernels.attend(qkv, spec, batch, cache, out), len(qkv), spec.output_size
            )
            return tuple(torch.split(out[:-3], [len(part) for part in parts]))

        return attend

    def page_table(self, setup: Setup) -> tuple[Tensor, int]:
        """Also returns the number of pages."""
        counts = [-(-end // PAGE_SIZE) for _, _, end in self.step]
        num_pages = sum(
            count - shared // PAGE_SIZE for count, (_, _, shared) in zip(counts, self.contexts, strict=True)
        )
        free, table = setup.normal(num_pages).argsort().int(), torch.zeros(len(counts), max(counts), dtype=torch.int32)
        for row, (count, (_, _, shared)) in enumerate(zip(counts, self.contexts, strict=True)):
            kept = shared // PAGE_SIZE
            table[row, :count], free = torch.cat([table[row - 1, :kept], free[: count - kept]]), free[count - kept :]
        return setup.place(table), num_pages

    def spec(self, setup: Setup) -> AttentionSpec:
        rank = self.latent_rank
        return AttentionSpec(
            num_heads=self.heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=2 * self.head_dim**-0.5,
            window=self.window,
            sinks=setup.place(setup.normal(self.heads) + 6) if self.has_sinks else None,
            latent_rank=rank,
            key_norm=Norm(torch.ones(rank), 0.1) if rank else None,  # Latent attention has these, but only to store.
            rope_table=torch.ones(1, self.head_dim - rank) if rank else None,
        )

    def _full_cache(self, setup: Setup, num_pages: int) -> KVLayer:
        cache = setup.kernels.kv_layer(num_pages, self.kv_heads, self.head_dim, setup.kv_dtype, self.latent_rank)
        rank = self.latent_rank
        parts = (cache.keys[..., :rank], cache.keys[..., rank:]) if rank else (cache.keys, cache.values)
        for index, pages in enumerate(parts):
            values = setup.normal(*pages.shape)
            if cache.scales is not None:
                values, scales = quantize_rows(values, pages.dtype)
                cache.scales[..., index].copy_(scales)
            pages.copy_(values)
        return cache
