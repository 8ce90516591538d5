"""Runs the self-check's cases, and finds the one kernel to blame for each that fails."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from trunkline_kernels.cases.common import Case, MismatchError
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.cuda.choices import NoCandidateError
from trunkline_kernels.operations import Kernels

EVERYTHING = "*"  # Takes the blame when no single operation or candidate does.
# These launch none of our kernels themselves.
_BLAMELESS = {"activated_linear", "head_matrix", "in_order", "kv_layer", "kv_page_bytes", "matrix", "record"}
_BLAMELESS |= {"activated_lora_linear", "lora_store", "pack_lora"}


class _Watched:
    """Kernels that name each operation and candidate before it runs, and wait for it, so that a crash has a cause."""

    def __init__(self, kernels: CudaKernels, announce: Callable[[str], None]) -> None:
        self._kernels, self._announce, self._is_recording = kernels, announce, False
        self.suspects: dict[str, None] = {}
        kernels.launcher.choices.on_pick = self._suspect

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._kernels, name)
        if name in _BLAMELESS or not callable(member):
            return member

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._suspect(name)
            result = member(*args, **kwargs)
            if not self._is_recording:
                self._kernels.launcher.gpu.mark()()
            return result

        return watched

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        if not self._kernels.can_capture:  # Then a worker captures no graphs either.
            return operations
        self._is_recording = True
        try:
            return self._kernels.record(operations)
        finally:
            self._is_recording = False

    def _suspect(self, name: str) -> None:
        self.suspects[name] = None
        self._announce(name)


class Investigation:
    """`faults` are the operations and candidates that are already known to fail, each with the reason."""

    def __init__(
        self,
        make_kernels: Callable[[], CudaKernels],
        kv_dtype: torch.dtype,
        faults: Mapping[str, str],
        announce: Callable[[str], None],
    ) -> None:
        self._make_kernels, self._kv_dtype, self._announce = make_kernels, kv_dtype, announce
        self.faults = dict(faults)
        self._kernels = self._without(self.faults)

    def check(self, case: Case) -> str:
        """Return the mismatch, if any. The blame goes to the first suspect without which the case passes."""
        mismatch, suspects = self._run(self._kernels, case)
        if not mismatch:
            return ""
        reason = f"the kernels' self-check found a mismatch in {mismatch}"
        # An operation that has run out of candidates takes their reason.
        causes = {name.partition("/")[0]: cause for name, cause in self.faults.items()}
        candidates_first = sorted(suspects, key=lambda name: "/" not in name)
        for names in (*([name] for name in candidates_first), [name for name in suspects if "/" not in name]):
            faults = {name: causes.get(name, reason) for name in names} | self.faults
            if not self._run(kernels := self._without(faults), case)[0]:
                self.faults, self._kernels = faults, kernels
                return mismatch
        self.faults[EVERYTHING] = reason
        return mismatch

    def _without(self, faults: Mapping[str, str]) -> CudaKernels:
        kernels = self._make_kernels()
        kernels.launcher.is_lazy = True
        kernels.disable(faults)
        return kernels

    def _run(self, kernels: CudaKernels, case: Case) -> tuple[str, list[str]]:
        watched = _Watched(kernels, self._announce)
        try:
            compare(cast(Kernels, watched), case, self._kv_dtype)
        except (MismatchError, NoCandidateError) as error:
            return str(error), list(watched.suspects)
        return "", []
