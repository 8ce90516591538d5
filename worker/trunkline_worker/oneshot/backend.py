"""The interface between the dynamic batcher and a one-shot model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trunkline_protos import tensors
from trunkline_protos.kserve.kserve_pb2 import ModelConfig
from trunkline_protos.v1.worker_pb2 import InferRequest, TextModelInfo
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.step import Runner
from trunkline_worker.oneshot.queue import BatchLimits, Item

Tensors = dict[str, NDArray[Any]]
TOKEN_COUNT = "token_count"  # The name of a text model's extra output, which gives each text's length.
CACHED_TOKEN_COUNT = "cached_token_count"  # A model with a prefix cache has this one too.
# KServe's name for each NumPy type.
DATATYPES = {np.dtype(code): name for name, code in tensors.CODES.items()} | {np.dtype(object): tensors.BYTES}


class Backend(Protocol):
    """Preprocesses requests into items, and runs batches of them."""

    def prepare(self, inputs: Tensors, truncate: bool) -> Iterable[Item]:
        """Decode, tokenize or copy one request's inputs. Raises TrunklineError if they are invalid.

        A backend that makes many items yields them lazily, so that requests can take turns and stop when cancelled.
        """

    def run(self, payloads: Sequence[Any]) -> list[Tensors]:
        """Run a batch and return each item's outputs, with their batch dimension. This must be thread-safe."""

    def sample(self) -> Item:
        """Return a typical item, for warm-up and timing."""


class TakesTextOptions(ABC):
    """A backend that obeys a request's `TextOptions`."""

    info: TextModelInfo

    @abstractmethod
    def prepare_call(self, inputs: Tensors, call: InferRequest) -> Iterable[Item]:
        """Like `Backend.prepare`, with all of the request's options."""


class UnsupportedDecoderError(Exception):
    """The language-model engine cannot run a decoder, which therefore runs on transformers."""


@dataclass(frozen=True, kw_only=True)
class DecoderEngine:
    """The parts of a language-model engine that start-up has loaded for a one-shot model."""

    runner: Runner
    new_scheduler: Callable[[], Scheduler]  # Each one starts with an empty prefix cache.
    max_length: int  # The longest text that its KV cache holds.
    kv_cache_bytes: int


# Takes a model's folder, its transformers config, its longest text and a quantization.
OpenDecoder = Callable[[Path, Any, int, str], DecoderEngine]


@dataclass(frozen=True, kw_only=True)
class LoadedBackend:
    """A backend that has been loaded, but whose batch limits have not been measured yet."""

    backend: Backend
    files: list[Path]  # The model's revision is a digest of these.
    description: str  # For the start-up log.
    input_names: tuple[str, ...] = ()  # A Hugging Face model's inputs, all BYTES. A model file declares its own.
    max_length: int = 0
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class OneShotModel:
    """One version of a model, ready to serve. Its Triton config has every default filled in."""

    config: ModelConfig
    version: int
    task: str
    revision: str
    canonical_revision: str  # The layout of a JSON file does not change this one.
    backend: Backend
    limits: BatchLimits
    row_seconds: float  # The measured time per row in a full batch.
    device: str
    set_up_thread: Callable[[], None]  # Each thread that runs batches calls this first.
    max_length: int = 0  # The most tokens in a text, or 0 if the model does not take text.
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # The class labels of each output.
    gpu_uuid: str = ""
    aliases: tuple[str, ...] = ()  # Its other served names.

    @property
    def takes_text(self) -> bool:
        return self.max_length > 0

    @property
    def text_info(self) -> TextModelInfo | None:
        return self.backend.info if isinstance(self.backend, TakesTextOptions) else None

    def prepare(self, inputs: Tensors, call: InferRequest) -> Iterable[Item]:
        if isinstance(self.backend, TakesTextOptions):
            return self.backend.prepare_call(inputs, call)
        return self.backend.prepare(inputs, call.truncate)


def strings(values: Sequence[bytes]) -> NDArray[Any]:
    """Build a BYTES tensor. It holds objects, because NumPy's own string type drops trailing zero bytes."""
    array = np.empty(len(values), object)
    array[:] = values
    return array
