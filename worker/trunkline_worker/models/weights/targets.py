"""Which of the checkpoint's modules each loaded matrix came from, so that a LoRA adapter can be cut the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from trunkline_kernels.lora import LoraPart
from trunkline_kernels.operands import Matrix
from trunkline_worker.models.shard import Part


class Use(IntEnum):
    """How a matrix applies a module's weight [outputs, inputs]."""

    PRODUCT = 0
    TRANSPOSED = 1
    LOOKUP = 2  # An embedding, whose inputs are the vocabulary.


class Piece(NamedTuple):
    """One rank's rows and columns of a module."""

    module: str
    outputs: Part
    inputs: Part
    use: Use = Use.PRODUCT


class Target(NamedTuple):
    """A matrix's pieces, and where each is in its input and output."""

    matrix: Matrix
    pieces: tuple[Piece, ...]
    parts: tuple[LoraPart, ...]


@dataclass
class Targets:
    """The loader lists here every matrix that an adapter may change. A tied matrix is listed once for each use."""

    found: list[Target] = field(default_factory=list)

    def add_stacked(self, matrix: Matrix, pieces: Sequence[Piece]) -> None:
        starts = accumulate((piece.outputs.size for piece in pieces), initial=0)
        parts = (
            LoraPart(0, piece.inputs.size, start, piece.outputs.size)
            for piece, start in zip(pieces, starts, strict=False)
        )
        self.found.append(Target(matrix, tuple(pieces), tuple(parts)))

    def add_heads(self, matrix: Matrix, pieces: Sequence[Piece], input_dim: int, output_dim: int) -> None:
        """For `head_linear`, with a piece for each head. The sizes are a head's share of the input and the output."""
        parts = (
            LoraPart(head * input_dim, matrix.num_inputs, head * output_dim, matrix.num_outputs)
            for head in range(len(pieces))
        )
        self.found.append(Target(matrix, tuple(pieces), tuple(parts)))
