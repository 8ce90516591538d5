"""The device, precision and threads that a one-shot model runs with."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.encoder.operations import EncoderKernels
from trunkline_worker.models.encoder.config import EncoderConfig
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.oneshot.backend import OpenDecoder


@dataclass(frozen=True, kw_only=True)
class DeviceContext:
    device: torch.device
    dtype: torch.dtype | None  # For Hugging Face models. None leaves the choice to their loaders.
    threads: int
    cache_dir: Path
    uses_kernels: bool = False  # If set, the Numba kernels use the threads, and torch runs on one.
    quantization: str = ""  # For the encoders that run on our kernels.
    open_gpu_kernels: Callable[[EncoderConfig, Precision], EncoderKernels] | None = None
    open_decoder: OpenDecoder | None = None
    _streams: threading.local = field(default_factory=threading.local)

    @property
    def gpu_uuid(self) -> str:
        is_nvidia = self.device.type == "cuda" and not torch.version.hip
        return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" if is_nvidia else ""

    def set_up_thread(self) -> None:
        """Set torch's thread count for the calling thread. A language model's kernels may have left it at one."""
        torch.get_num_threads()  # Triggers torch's lazy per-thread set-up, which would overwrite the count.
        torch.set_num_threads(1 if self.uses_kernels else self.threads)
        if self.device.type == "cuda" and torch.cuda.is_available():
            torch.cuda.set_device(self.device)  # Our kernels are launched on the thread's current GPU.

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        """Run on this thread's own CUDA stream, to overlap with other threads. The stream is synchronized on exit."""
        with torch.inference_mode():
            if self.device.type == "cpu":
                yield
                return
            cuda: Any = torch.cuda
            if not hasattr(self._streams, "stream"):
                self._streams.stream = cuda.Stream(self.device)
            with cuda.stream(self._streams.stream):
                try:
                    yield
                finally:
                    self._streams.stream.synchronize()

    def to_device(self, array: NDArray[Any]) -> Tensor:
        """Copy an input to the device during preprocessing, so that the copy overlaps with the running batch."""
        with self.own_stream():
            return torch.tensor(array, device=self.device)


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Copy a tensor to NumPy. bfloat16, which NumPy lacks, becomes float32."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).cpu().numpy()
