"""Loads compiled kernels onto a GPU and launches them. Kernels take raw pointers, so tensors are checked here."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from trunkline_kernels.cuda.choices import Choices
from trunkline_kernels.cuda.jit.compiler import Compiler, Variant
from trunkline_kernels.cuda.jit.primitives import VECTOR, WARP
from trunkline_kernels.driver import Argument, Gpu, Grid, Launch


def ceil_div(total: int, each: int) -> int:
    return -(-total // each)


class Launcher:
    """`dtype` is the type of the activations. With `batch_invariant`, no row's bits may depend on the other rows."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, cache_dir: Path, *, batch_invariant: bool = False) -> None:
        assert gpu.card.architecture is not None
        self.gpu, self.dtype, self.architecture = gpu, dtype, gpu.card.architecture
        self.batch_invariant = batch_invariant
        self.choices = Choices[Launcher](self, batch_invariant)
        self.is_lazy = False  # Then only a launch loads a kernel, so a broken one that never runs is harmless.
        self._compiler = Compiler(cache_dir)
        self._launches: dict[Variant, Launch] = {}

    def load(self, variants: Iterable[Variant]) -> None:
        """Load kernels now, so that no request waits for them."""
        if not self.is_lazy:
            for variant in variants:
                self._loaded(variant)

    def launch(self, variant: Variant, grid: Grid, arguments: tuple[Argument, ...], threads: int = 1024) -> None:
        """Blocks get `threads` rounded up to whole warps, or the most that the kernel takes."""
        self._loaded(variant)(grid, min(ceil_div(threads, WARP) * WARP, variant.threads), arguments)

    def checked(self, tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
        found = tensor.dtype, tuple(tensor.shape), tensor.device, tensor.is_contiguous()
        if found != (expected := (dtype, shape, self.gpu.device, True)):
            raise ValueError(f"expected (type, shape, device, contiguous) {expected}: {found}")
        return tensor

    def vectors(self, tensor: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Check a tensor that a kernel reads or writes 128 bits at a time."""
        if tensor.data_ptr() % 16 or shape[-1] % VECTOR:
            raise ValueError(f"expected rows of a multiple of {VECTOR} elements that start on 16-byte boundaries")
        return self.checked(tensor, dtype or self.dtype, *shape)

    def floats(self, tensor: Tensor | None, *shape: int) -> Tensor | None:
        return None if tensor is None else self.vectors(tensor, *shape, dtype=torch.float32)

    def _loaded(self, variant: Variant) -> Launch:
        if (launch := self._launches.get(variant)) is None:
            launch = self._launches[variant] = self.gpu.load(self._compiler.binary(variant, self.architecture))
        return launch
