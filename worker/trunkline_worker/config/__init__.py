"""What a worker is asked to run. A field that is declared with `flag` is also a command-line flag."""

from trunkline_worker.config.engine import RANK_BEAT_SECONDS, EngineConfig, ProcessSlot, StartupError
from trunkline_worker.config.worker import BatchingConfig, OneShotConfig, ServiceConfig, WorkerConfig

__all__ = [
    "RANK_BEAT_SECONDS",
    "BatchingConfig",
    "EngineConfig",
    "OneShotConfig",
    "ProcessSlot",
    "ServiceConfig",
    "StartupError",
    "WorkerConfig",
]
