"""The state of a model that is loaded on demand, as plain data. worker.proto documents the fields."""

from enum import IntEnum
from typing import NamedTuple


class ModelState(IntEnum):
    """The values are those of the proto's enum."""

    AWAKE = 1
    YIELDING = 2
    ASLEEP = 3
    WAKING = 4
    FAILED = 5


class Residency(NamedTuple):
    state: ModelState
    wake_seconds: float = 0.0
    wait_seconds: float = 0.0
    displaced_seconds: float = 0.0
    displaces_busy_model: bool = False
    is_wanted: bool = False
    error: str = ""
    displaces_batch_work: bool = False
    refuses_batch: bool = False
