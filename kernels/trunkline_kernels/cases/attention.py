"""The case table's KV cache writes and paged attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import product

import torch
from torch import Tensor

from trunkline_kernels.cases.common import Setup, Step, make_batch
from trunkline_kernels.operands import OWN_ANGLES, PAGE_SIZE, AttentionSpec, ForwardBatch, KVLayer, Norm


class Leftovers(Enum):
    """What a page holds where it is not written. Page 0 is never written, and stands in for those behind a window."""

    NAN = "nan"
    RANDOM = "random"  # Random bytes, which in page 0 change at every step.
    NONE = "none"  # Zeros, and the pages behind a window stay in the table.

    def fill(self, cache: KVLayer, pages: slice, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for tensor in (cache.keys, cache.values, cache.scales):
            if tensor is not None and tensor.numel():
                target = tensor[pages].view(torch.uint8)
                if self is Leftovers.RANDOM:
                    target.copy_(torch.randint(256, target.shape, generator=generator, dtype=torch.uint8))
                else:
                    target.fill_(0xFF if self is Leftovers.NAN else 0)  # All ones is NaN in every float type.


def three_steps(lengths: Sequence[int], num_cached: int) -> list[Step]:
    """The cached prefixes, the rest of the prefill, and one decode. Single tokens go first in each step."""
    edges = [(0, min(num_cached, length - 1), length - 1, length) for length in lengths]
    steps = [[(row, at[i], at[i + 1]) for row, at in enumerate(edges) if at[i] < at[i + 1]] for i in range(3)]
    return [sorted(step, key=lambda span: span[2] - span[1] > 1) for step in steps if step]


@dataclass(frozen=True, kw_only=True)
class PagedCase:
    """`store_kv` and `attend` on shuffled pages, which hold leftovers wherever they are not written."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float = 0.2
    window: int | None = None
    rotated: bool = False
    normed: bool = False
    lengths: tuple[int, ...] = (1, 15, 16, 17, 128, 129, 300)
    rotary_dim: int | None = None  # Less than the head size, for partial RoPE.
    num_cached: int = 0  # Tokens of each sequence that are computed in a step of their own.
    has_sinks: bool = False
    has_extras: bool = False  # A norm of the values, and a scale for each position's queries.
    shares_kv: bool = False  # After each write, a second layer with queries alone attends to the pages.
    leftovers: Leftovers = Leftovers.NAN
    # The start and end of each image, in every sequence that is longer. No step may end inside one.
    images: tuple[tuple[int, int], ...] = ()

    def steps(self) -> list[Step]:
        return three_steps(self.lengths, self.num_cached)

    def run(self, setup: Setup, steps: Sequence[Step] | None = None) -> Tensor:
        """Every token's output, sequence by sequence."""
        kernels, width = setup.kernels, (self.heads + 2 * self.kv_heads) * self.head_dim
        sequences = [setup.normal(length, width) for length in self.lengths]
        num_pages = len(sequences) * -(-max(self.lengths) // PAGE_SIZE)
        page_table = setup.place(setup.normal(num_pages).argsort().int().view(len(sequences), -1) + 1)
        spec = self._spec(setup)
        reader = replace(spec, shares_kv=self.shares_kv)
        cache = kernels.kv_layer(1 + num_pages, self.kv_heads, self.head_dim, setup.kv_dtype)
        self.leftovers.fill(cache, slice(None), seed=0)

        def compute(step: Step) -> Sequence[Tensor]:
            qkv = setup.activations(torch.cat([sequences[row][start:end] for row, start, end in step]))
            if self.window and self.leftovers is not Leftovers.NONE:
                self.leftovers.fill(cache, slice(1), seed=sum(end for _, _, end in step))
                for row, start, _ in step:
                    page_table[row, : max(0, start + 1 - self.window) // PAGE_SIZE] = 0
            batch = make_batch(setup, step, page_table)
            if self.images:
                batch = self._with_images(setup, step, batch, spec.rotary_dim)
            kernels.store_kv(qkv, spec, batch, cache)
            if self.shares_kv:
                qkv = qkv[:, : spec.query_size].clone(memory_format=torch.contiguous_format)
                kernels.store_kv(qkv, reader, batch, cache)
            heads = setup.output_of(
                lambda out: kernels.attend(qkv, reader, batch, cache, out), len(qkv), spec.query_size
            )
            return torch.split(heads, [end - start for _, start, end in step])

        outputs = {span: part for step in steps or self.steps() for span, part in zip(step, compute(step), strict=True)}
        return torch.cat([outputs[span] for span in sorted(outputs)])

    def _with_images(self, setup: Setup, step: Step, batch: ForwardBatch, rotary_dim: int) -> ForwardBatch:
        """An image's tokens see all of it and have angles of their own. Each image shifts the RoPE of later text."""
        lookahead, shifts = [], []
        for row, start, end in step:
            images = [image for image in self.images if image[1] < self.lengths[row]]
            for position in range(start, end):
                ahead = [stop - 1 - position for first, stop in images if first <= position < stop]
                lookahead.append(sum(ahead))
                shifts.append(OWN_ANGLES if ahead else -sum(stop <= position for _, stop in images))
        positions = torch.cat([torch.arange(start, end) for _, start, end in step])
        angles = (positions[:, None] * torch.arange(1, rotary_dim + 1)).float().cos()
        return replace(
            batch, lookahead=setup.ints(lookahead), rope_shifts=setup.ints(shifts), rope_angles=setup.place(angles)
        )

    def _spec(self, setup: Setup) -> AttentionSpec:
        def norm(eps: float) -> Norm | None:
            return Norm(setup.place(setup.normal(self.head_dim)), eps) if self.normed else None

        rope_table = None
        if self.rotated:
            angles = setup.normal(max(self.lengths), (self.rotary_dim or self.head_dim) // 2) * 3
            rope_table = setup.place(torch.cat([angles.cos(), angles.sin()], dim=1))
        return AttentionSpec(
            num_heads=self.heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=self.scale,
            window=self.window,
            query_norm=norm(0.1),
            key_norm=norm(0.5),
            value_norm=Norm(setup.place(setup.normal(self.head_dim)), 0.3) if self.has_extras else None,
            rope_table=rope_table,
            query_scales=setup.place(setup.normal(max(self.lengths))) if self.has_extras else None,
            sinks=setup.place(setup.normal(self.heads) * 3) if self.has_sinks else None,
        )


def all_options_case(head_dim: int) -> PagedCase:
    """Every option of attention at once, at any head size of 16 or more."""
    return PagedCase(
        heads=6,
        kv_heads=2,
        head_dim=head_dim,
        scale=round(head_dim**-0.5, 2),
        window=20,
        rotated=True,
        normed=True,
        lengths=(1, 42),
        rotary_dim=16,
        num_cached=17,
        has_sinks=True,
        has_extras=True,
        shares_kv=True,
        images=((19, 39),),
    )


_HEAD_SHAPES = ((9, 3, 64), (4, 4, 12), (7, 1, 80), (2, 2, 128), (2, 1, 256))

ATTENTION_CASES = (
    *(
        PagedCase(heads=heads, kv_heads=kv_heads, head_dim=head_dim, window=window)
        for heads, kv_heads, head_dim in _HEAD_SHAPES
        for window in (None, 1, 37, 150)
    ),
    PagedCase(heads=18, kv_heads=1, head_dim=64, lengths=(2, 33, 70), num_cached=31),
    PagedCase(heads=4, kv_heads=1, head_dim=128, window=40, lengths=(34, 100), num_cached=32),
    PagedCase(heads=2, kv_heads=1, head_dim=64, lengths=(600,), num_cached=590),
    PagedCase(heads=8, kv_heads=2, head_dim=64, window=20, lengths=(1, 18, 300), num_cached=290, has_sinks=True),
    *(
        PagedCase(heads=3, kv_heads=1, head_dim=size, scale=0.1, lengths=(1, 40), num_cached=16)
        for size in (32, 96, 512)
    ),
)
_ROTATED = PagedCase(heads=4, kv_heads=2, head_dim=64, rotated=True, lengths=(40, 3), num_cached=25)
ROTARY_CASES = (
    *(replace(_ROTATED, head_dim=size, normed=normed) for size, normed in product((12, 64, 128, 256), (False, True))),
    replace(_ROTATED, rotary_dim=48),
    replace(_ROTATED, head_dim=12, rotary_dim=6, normed=True),
    replace(_ROTATED, rotated=False, normed=True),
    replace(_ROTATED, normed=True, has_extras=True),
    replace(_ROTATED, normed=True, shares_kv=True),
    replace(_ROTATED, head_dim=80, rotary_dim=32, normed=True),
    all_options_case(64),
)
