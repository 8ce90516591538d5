"""The case table's latent attention, and the products for each head that go with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline_kernels.cases.attention import Leftovers, three_steps
from trunkline_kernels.cases.common import Setup, Step, make_batch
from trunkline_kernels.operands import NO_NORMALIZING, PAGE_SIZE, AttentionSpec, Norm

_NOPE_DIM = 8  # The columns before the rotated ones in each head of the queries.


@dataclass(frozen=True, kw_only=True)
class HeadLinearCase:
    rows: int
    heads: int
    inputs: int
    outputs: int
    extra: int = 0  # More columns in each head of both tensors, which must not be read or written.

    def run(self, setup: Setup) -> Tensor:
        kernels, width = setup.kernels, self.heads * (self.outputs + self.extra)
        matrix = kernels.head_matrix(setup.weights(setup.normal(self.heads, self.outputs, self.inputs)))
        values = setup.normal(self.rows, self.heads, self.inputs + self.extra)
        values[..., self.inputs :] = torch.nan
        x = setup.activations(values.flatten(1))
        return setup.output_of(lambda out: kernels.head_linear(x, matrix, out.fill_(7)), self.rows, width)


@dataclass(frozen=True, kw_only=True)
class LatentCase:
    """`store_latent` and `attend` on shuffled pages, which hold leftovers wherever they are not written."""

    heads: int
    rank: int
    rope_dim: int
    lengths: tuple[int, ...] = (1, 15, 16, 17, 128, 129, 300)
    num_cached: int = 16
    # The norm and RoPE only move values and change signs. Otherwise a last bit could differ, and so a whole 8-bit step.
    is_exact: bool = False
    leftovers: Leftovers = Leftovers.NAN

    def run(self, setup: Setup, steps: Sequence[Step] | None = None) -> Tensor:
        """Every token's output, sequence by sequence."""
        kernels, spec = setup.kernels, self.spec(setup)
        widths = spec.head_dim, self.heads * (_NOPE_DIM + self.rope_dim), spec.query_size
        sequences = [[setup.normal(length, width) for width in widths] for length in self.lengths]
        for latents, queries, _ in sequences:  # As in trained models, the RoPE key is far larger than the latent.
            latents[:, self.rank :] *= 64
            queries /= 64
        num_pages = len(sequences) * -(-max(self.lengths) // PAGE_SIZE)
        page_table = setup.place(setup.normal(num_pages).argsort().int().view(len(sequences), -1))
        cache = kernels.kv_layer(num_pages, 1, spec.head_dim, setup.kv_dtype, self.rank)
        self.leftovers.fill(cache, slice(None), seed=0)

        def compute(step: Step) -> Sequence[Tensor]:
            latents, queries, absorbed = (
                setup.activations(torch.cat([sequences[row][i][start:end] for row, start, end in step]))
                for i in range(3)
            )
            batch = make_batch(setup, step, page_table)
            kernels.store_latent(latents, queries, spec, batch, cache, absorbed)
            heads = setup.output_of(
                lambda out: kernels.attend(absorbed, spec, batch, cache, out), len(absorbed), spec.output_size
            )
            return torch.split(heads, [end - start for _, start, end in step])

        steps = steps or three_steps(self.lengths, self.num_cached)
        outputs = {span: part for step in steps for span, part in zip(step, compute(step), strict=True)}
        return torch.cat([outputs[span] for span in sorted(outputs)])

    def spec(self, setup: Setup) -> AttentionSpec:
        angles = setup.normal(max(self.lengths), self.rope_dim // 2) * 3
        table, weight = torch.cat([angles.cos(), angles.sin()], dim=1), setup.normal(self.rank)
        if self.is_exact:
            table, weight = (table.abs() > 0.5**0.5) * table.sign(), weight.sign()
        return AttentionSpec(
            num_heads=self.heads,
            num_kv_heads=1,
            head_dim=self.rank + self.rope_dim,
            latent_rank=self.rank,
            scale=2 * (self.rank + self.rope_dim) ** -0.5,
            key_norm=Norm(setup.place(weight), NO_NORMALIZING if self.is_exact else 0.3),
            rope_table=setup.place(table),
        )


HEAD_LINEAR_CASES = (
    HeadLinearCase(rows=1, heads=5, inputs=192, outputs=512, extra=64),
    HeadLinearCase(rows=70, heads=2, inputs=512, outputs=128),
    HeadLinearCase(rows=9, heads=3, inputs=13, outputs=37, extra=3),
)
LATENT_CASES = (
    LatentCase(heads=3, rank=21, rope_dim=6),
    LatentCase(heads=20, rank=32, rope_dim=16, lengths=(1, 18, 150), num_cached=140),
    LatentCase(heads=2, rank=272, rope_dim=48, lengths=(2, 35)),
    LatentCase(heads=20, rank=512, rope_dim=64, lengths=(1, 18, 35), num_cached=30),
    LatentCase(heads=128, rank=512, rope_dim=64, lengths=(3,)),
)
