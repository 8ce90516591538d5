"""What start-up hands to the service: models that are ready to run, and what a router needs to know about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trunkline_protos.images.layout import ImageLayout
from trunkline_protos.images.prompt import PromptImage
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.image_parts import ImageJob
from trunkline_worker.core.step import PackedAdapter
from trunkline_worker.telemetry.hardware import Costs, Peaks

if TYPE_CHECKING:  # The service imports this file before torch, so that probes answer at once.
    from trunkline_worker.models.decoder import Decoder
    from trunkline_worker.oneshot.backend import OneShotModel
    from trunkline_worker.oneshot.repository.manager import Repository
    from trunkline_worker.runtime.kv_pool import KVPool


@dataclass(frozen=True, kw_only=True)
class RequestDefaults:
    """What flags change in a model's requests. Routers apply it. The field names are hashed into the revision."""

    sampling: Mapping[str, float] = field(default_factory=dict)
    max_tokens: int = 0
    is_max_tokens_a_limit: bool = False
    eos_token_ids: tuple[int, ...] = ()  # Beside the model's own.
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str = ""
    reasoning_parser: str = ""


@dataclass(frozen=True, kw_only=True)
class AdapterSources:
    """Where a model's LoRA adapters come from, and how many it may hold."""

    num_slots: int
    num_host_adapters: int
    folder: Path | None = None
    modules: Mapping[str, Path] = field(default_factory=dict)
    own_modules: frozenset[str] = frozenset()  # Those whose flag gives this model as their base.
    model_names: frozenset[str] = frozenset()  # What an adapter's config may call this model.
    other_models: frozenset[str] = frozenset()  # An adapter that names one of these is not for this model.


@dataclass(frozen=True, kw_only=True)
class ImageSupport:
    """The images that a model takes. It does not refer to the tower, so holding it does not keep a model awake."""

    layout: ImageLayout
    max_images: int  # In a request.
    max_tokens: int  # Of an image.
    num_bytes: int  # What the memory plan gave the tower.
    digest: str
    prepare: Callable[[bytes, PromptImage], ImageJob]  # Decodes and resizes a file, on any thread.


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A language model."""

    engine: Engine
    name: str
    max_model_len: int
    max_num_seqs: int
    vocab_size: int
    eos_token_ids: list[int]
    tokenizer_files: dict[str, bytes]
    device: str
    kernels: str
    dtype: str
    kv_cache_dtype: str
    threads: int
    revision: str
    aliases: tuple[str, ...] = ()  # Its other served names.
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    enable_prefix_caching: bool = True
    kernel_fallback: str = ""  # What runs on the torch reference although that was not asked for, and why.
    kernel_choices: tuple[str, ...] = ()  # On a GPU, what runs each operation that has several candidates.
    max_stream_delay: float = 0  # Seconds for which a token may wait to be sent with later ones.
    costs: Costs = field(default_factory=Costs)
    peaks: Peaks = field(default_factory=Peaks)
    gpu_uuid: str = ""
    quantization: str = ""
    speculative: str = ""
    weight_bytes: int = 0
    state_bytes: int = 0  # The recurrent states of all the batch's rows.
    tensor_parallel_size: int = 1
    folder: Path | None = None  # Where its files are.
    decoder: "Decoder | None" = None  # For tools that read whole logits.
    kv_pool: "KVPool | None" = None
    images: ImageSupport | None = None  # None if it reads only text.
    adapter_sources: AdapterSources | None = None  # None without --enable-lora.
    read_adapter: Callable[[Path], PackedAdapter] | None = None

    @property
    def kv_cache_tokens(self) -> int:
        cache = self.engine.scheduler.cache
        return cache.num_pages // cache.shape.width * cache.page_size

    @property
    def kv_cache_bytes(self) -> int:
        return self.kv_cache_tokens * self.costs.kv_token_bytes


class OnDemandModel(Protocol):
    """A language model that is in memory only from a `wake` to the next `release`."""

    @property
    def name(self) -> str: ...

    def wake(self) -> LoadedModel:
        """Load the model, on the thread that will run it. Raises if it is not the model that it was at start-up."""

    def release(self) -> None:
        """Give the memory back, once the caller has dropped the model or failed to wake it."""


@dataclass(frozen=True)
class Models:
    """All that one worker serves."""

    language: LoadedModel | None
    one_shots: "Sequence[OneShotModel]" = ()
    repository: "Repository | None" = None
    # With --max-loaded-models, these take the place of `language`.
    on_demand: Sequence[OnDemandModel] = ()
    max_loaded: int = 1
