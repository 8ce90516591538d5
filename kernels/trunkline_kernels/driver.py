"""The interface to the GPU driver. Tests replace it with a simulated GPU, and run everything above it unchanged."""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from trunkline_kernels.copy_stream import CopyStream, TorchCopyStream

Argument = Tensor | int | float | None  # None is a null pointer. Numbers are 32 bits wide.
Grid = tuple[int, int, int]
Launch = Callable[[Grid, int, Sequence[Argument]], None]  # Takes the grid, the threads in a block, the arguments.

_SHARED_KIB = {(8, 0): 164, (8, 6): 100, (8, 7): 164, (8, 9): 100, (9, 0): 228, (10, 0): 228}  # By compute capability.


class DriverError(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Binary:
    """A compiled kernel. `entry` is its function's name, and `shared_bytes` its dynamic shared memory per block."""

    entry: str
    ptx: str
    cubin: bytes
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class Card:
    """The properties of a GPU that decide how kernels are compiled and launched."""

    name: str
    architecture: int | None  # 90 for sm_90. None for a GPU that is not NVIDIA's.
    num_multiprocessors: int
    shared_bytes: int  # Shared memory per multiprocessor.
    uuid: str = ""  # In NVML's format.


@dataclass(frozen=True, kw_only=True)
class Memory:
    """GPU memory in bytes. `held` and `peak` are what torch's allocator reserves in this process, now and at most."""

    total: int
    free: int
    held: int
    peak: int


class Gpu(Protocol):
    """One in-order stream of work on a GPU. In a step, the host blocks only in the function that `mark` returns."""

    device: torch.device
    card: Card

    def driver_version(self) -> int: ...

    def load(self, binary: Binary) -> Launch: ...

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Capture the launches of `operations` as a CUDA graph, and return the function that replays it.

        The graph fixes every pointer, scalar argument and grid size.
        """

    def addresses(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Upload the tensors' addresses as int64, with 0 for None. It waits, and does not keep the tensors alive."""

    def pinned(self, num_bytes: int) -> Tensor:
        """Allocate pinned host memory, which the GPU can copy to and from asynchronously."""

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Queue a copy between pinned and device memory. Do not touch the pinned side until a later `mark` is done."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work queued so far."""

    def memory(self) -> Memory:
        """Release the allocator's unused blocks, report memory use, and reset the peak."""


class TorchGpu:
    """A real GPU, to be used on the thread that created it. All but `load` and `driver_version` also work on ROCm."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._cuda: Any = torch.cuda
        self._cuda.set_device(self.device)
        torch.zeros(1, device=self.device)  # Makes the context current, which the driver's own calls need.
        found = self._cuda.get_device_properties(self.device)
        if torch.version.hip:
            self.card = Card(
                name=found.name, architecture=None, num_multiprocessors=found.multi_processor_count, shared_bytes=0
            )
        else:
            self.card = Card(
                name=found.name,
                architecture=10 * found.major + found.minor,
                num_multiprocessors=found.multi_processor_count,
                shared_bytes=_shared_bytes(found),
                uuid=f"GPU-{found.uuid}",
            )
        # Graphs share a memory pool and are never destroyed: that would free the cuBLAS workspace that all use.
        self._graphs: list[Any] = []

    def driver_version(self) -> int:
        return int(_call("cuDriverGetVersion"))

    def load(self, binary: Binary) -> Launch:
        return load_function(binary, lambda: self._cuda.current_stream(self.device).cuda_stream)

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        graph, pool = self._cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
        # By default a capture fails if any thread waits or allocates, as NCCL's watchdog or another model's may.
        with self._cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            operations()
        self._graphs.append(graph)
        replay: Callable[[], None] = graph.replay
        return replay

    def addresses(self, tensors: Sequence[Tensor | None]) -> Tensor:
        values = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def pinned(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)

    def copy(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Callable[[], None]:
        event = self._cuda.Event()
        event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    def memory(self) -> Memory:
        peak = self._cuda.max_memory_reserved(self.device)
        self._cuda.empty_cache()
        self._cuda.reset_peak_memory_stats(self.device)
        free, total = self._cuda.mem_get_info(self.device)
        return Memory(total=total, free=free, held=self._cuda.memory_reserved(self.device), peak=peak)


def _shared_bytes(properties: Any) -> int:
    """torch 2.6 does not report a multiprocessor's shared memory, so there it is taken from NVIDIA's tables."""
    known = _SHARED_KIB.get((properties.major, properties.minor), min(_SHARED_KIB.values()))
    return int(getattr(properties, "shared_memory_per_multiprocessor", known * 1024))


def _count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@dataclass(frozen=True)
class Driver:
    """Counts and opens GPUs. It must be picklable, because child processes receive it."""

    count: Callable[[], int]
    open: Callable[[int], Gpu]
    clock: Callable[[], float] | None = None  # Times kernels. A simulated GPU has none, so its kernels are not timed.
    open_copy_stream: Callable[[torch.device], CopyStream] = TorchCopyStream


DRIVER = Driver(_count_gpus, TorchGpu, time.perf_counter)


def load_function(binary: Binary, current_stream: Callable[[], int]) -> Launch:
    """Load a kernel and return its launcher. It calls the driver directly, in a few microseconds to Numba's tens."""
    from cuda.bindings import driver

    function = _call("cuModuleGetFunction", _call("cuModuleLoadData", binary.cubin), binary.entry.encode())
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call("cuFuncSetAttribute", function, limit, binary.shared_bytes)
    number_types = {int: ctypes.c_int, float: ctypes.c_float}

    def launch(grid: Grid, threads: int, arguments: Sequence[Argument]) -> None:
        values = tuple(
            each.data_ptr() if isinstance(each, Tensor) else 0 if each is None else each for each in arguments
        )
        kinds = tuple(number_types.get(type(each), ctypes.c_void_p) for each in arguments)
        stream = current_stream()  # Graph capture uses a different stream, so this cannot be cached.
        (status,) = driver.cuLaunchKernel(
            function, *grid, threads, 1, 1, binary.shared_bytes, stream, (values, kinds), 0
        )
        if status:
            raise DriverError(f"launching {binary.entry}: {status.name}")

    return launch


def _call(name: str, *arguments: object) -> Any:
    from cuda.bindings import driver  # Part of the `cuda` extra, which the torch reference does not need.

    status, *results = getattr(driver, name)(*arguments)
    if status:
        raise DriverError(f"{name}: {status.name}")
    return results[0] if results else None
