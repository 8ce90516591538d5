"""What a variant changes in a chaos run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: str  # The language model.
    more_models: tuple[str, ...] = ()  # Further models for every worker.
    worker_flags: tuple[str, ...] = ()  # They override the run's own.
    request_models: tuple[str, ...] = ()  # The names that generation requests take in turn. By default they give none.
    images: tuple[str, ...] = ()  # Data URLs, of which every chat gets one or two.
    must_count: tuple[str, ...] = ()  # Workers' counters that must rise under the faults, or the feature was not used.


@dataclass(frozen=True, kw_only=True)
class Variant:
    help: str
    prepare: Callable[[str, Path], Setup]  # Takes --model, and a temporary folder that all workers share.
