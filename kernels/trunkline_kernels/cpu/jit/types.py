"""The two Numba types that kernels are written with, and the annotations that name them."""

from enum import Enum
from typing import Annotated, Any

from numba.core import types


class Dot(Enum):
    """The form of a dot-product instruction. dots.py has both."""

    NATIVE = "native"
    PORTABLE = "portable"


class PointerType(types.Type):  # type: ignore[misc]
    """A raw pointer. Whatever float type it points at, kernels read and write the elements as float32.

    With `dot`, it points at weights or KV cache that are laid out for a dot-product instruction. Their element may be
    "pairs" or "int16-pairs": two bfloat16 or int16 values, which kernels move around as the bits of one float32.
    An element of "int8-quads" has four bytes.
    """

    def __init__(self, element: str, dot: Dot | None = None) -> None:
        self.element = element
        self.dot = dot
        self.label = f"{element}-{dot.value}" if dot else element
        super().__init__(f"Pointer({self.label})")


class TileType(types.Type):  # type: ignore[misc]
    """`rows` x `vectors` vectors held in registers. A lane is a float32, or a pair if `source` points at pairs."""

    def __init__(self, rows: int, vectors: int, source: PointerType | None = None) -> None:
        self.rows = rows
        self.vectors = vectors
        self.source = source if source and source.dot else None
        super().__init__(f"Tile({rows}x{vectors}, {self.source})")


VECTOR = TileType(1, 1)

# A kernel's annotations are its native signature. `Stored` points at weights or KV cache, and a kernel is compiled
# once for each of their dtypes.
Floats = Annotated[Any, "float32"]
Halves = Annotated[Any, "float16"]
Bytes = Annotated[Any, "uint8"]
Shorts = Annotated[Any, "int16"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Stored = Annotated[Any, "stored"]
Tile = Any
Vector = Any
