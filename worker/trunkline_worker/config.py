"""What a worker is asked to run."""

from dataclasses import dataclass, field
from pathlib import Path


class StartupError(Exception):
    """The worker cannot start, for a reason that the user can act on."""


@dataclass(frozen=True)
class ServiceConfig:
    batch_pool: bool = False
    secret: str | None = field(default=None, repr=False)  # What routers must send.
    stuck_seconds: float = 30


@dataclass(frozen=True)
class EngineConfig:
    """None and "auto" are settled from the model and the machine."""

    model: str
    cache_dir: Path
    served_model_name: str | None = None
    device: str = "auto"
    kernels: str = "auto"
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    threads: int | None = None
    memory_bytes: int | None = None  # Host memory for weights and KV together, when workers share a machine.
    gpu_memory_utilization: float = 0.9  # Of each GPU, for all of this machine's workers on it together.
    worker_index: int = 0  # Among the workers that share a machine, which spread over its GPUs.
    num_workers: int = 1
    measures_peaks: bool = False  # Of a CPU, for the metrics. It takes half a second.
