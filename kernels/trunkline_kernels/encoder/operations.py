"""The operations that encoders add to `Kernels`, and the data that they take."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from trunkline_kernels.operands import Matrix
from trunkline_kernels.operations import Kernels

UNLIMITED_REACH = 1 << 30

# The normal distribution's tail above x >= 0 is exp(-x**2 / 2) times a polynomial in 1 / (1 + TAIL_SLOPE * x), to 1e-7.
# This is formula 26.2.17 of Abramowitz and Stegun. The coefficients are of the first power to the fifth.
TAIL_SLOPE = 0.2316419
TAIL_SERIES = tuple(
    each / math.sqrt(2 * math.pi) for each in (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
)


@dataclass(frozen=True, kw_only=True, eq=False)
class BidirectionalSpec:
    """One layer's attention. Scores are scaled by head_dim ** -0.5."""

    num_heads: int
    head_dim: int
    reach: int = UNLIMITED_REACH  # A query sees the keys up to this far away, on both sides.
    # float32 [positions, head_dim]: cosines, then sines. Dimension i of a head is paired with i + head_dim / 2.
    rope_table: Tensor | None = None
    # float32 [heads, 2 * positions - 1]: added to each score. The key's position minus the query's is 0 in the middle.
    position_bias: Tensor | None = None

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def bias_columns(self) -> int:
        return 0 if self.position_bias is None else self.position_bias.shape[1]


@dataclass(frozen=True)
class TextBounds:
    """Texts lie end to end, with no padding. These give the rows of each token's own text, as int32 [tokens].

    Kernels read them as they run, so a recording stays valid for any texts with the same number of tokens in all.
    """

    starts: Tensor
    ends: Tensor


class EncoderKernels(Kernels, Protocol):
    def attend_bidirectional(self, qkv: Tensor, spec: BidirectionalSpec, texts: TextBounds, out: Tensor) -> None:
        """out = each token's attention over its own text. RoPE changes qkv [tokens, q + k + v] in place."""

    def gelu_linear(self, x: Tensor, matrix: Matrix, product: Tensor, out: Tensor) -> None:
        """As `activated_linear`, with the exact GELU."""
