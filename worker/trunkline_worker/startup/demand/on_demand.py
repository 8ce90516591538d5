"""Loads language models for --max-loaded-models, each into an equal share of the memory, as often as it is asked to.

A sleeping model keeps nothing in memory but its description. A wake reads the checkpoint again, which is quick while
the system's page cache has it.
"""

import gc
import logging
import weakref
from collections.abc import Sequence
from dataclasses import replace

from trunkline_kernels.driver import Driver
from trunkline_protos.heap import release_free_memory
from trunkline_worker import resources
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.models.weights.source import ModelSource
from trunkline_worker.runtime.devices import find_gpu
from trunkline_worker.startup.demand.reloading_gpu import for_reloading
from trunkline_worker.startup.demand.wake_check import check_fingerprint, take_fingerprint
from trunkline_worker.startup.draft import NGRAM
from trunkline_worker.startup.engine import load_model
from trunkline_worker.startup.loaded import LoadedModel
from trunkline_worker.startup.lora.adapters import with_base_model

logger = logging.getLogger(__name__)


class _MemoryShare:
    """One of the equal parts of the memory that a worker's one-shot models have left."""

    def __init__(self, config: EngineConfig, num_parts: int, driver: Driver) -> None:
        self.num_parts = num_parts
        self._gpu = None
        if (share := find_gpu(config, driver)) is None:
            self._bytes = (config.slot.memory_bytes or resources.available_memory()) // num_parts
            return
        self._gpu = driver.open(share.index)
        memory = self._gpu.memory()
        self._gpu_budget = memory.total * share.fraction
        self._bytes = int(max(0, self._gpu_budget - memory.held) // num_parts)

    def limit(self, config: EngineConfig) -> EngineConfig:
        if self._gpu is None:
            return config.with_memory(self._bytes)
        # Sizing a GPU's KV cache subtracts all that torch holds, so what the other models hold is added here.
        left = config.slot.gpu_memory_left * (self._bytes + self._gpu.memory().held) / self._gpu_budget
        return replace(config, slot=replace(config.slot, gpu_memory_left=left))

    def release(self) -> None:
        gc.collect()  # An engine's parts refer to each other.
        if self._gpu is not None:
            self._gpu.memory()  # This returns torch's unused blocks to the driver.
        release_free_memory()


class ReloadableModel:
    """An `OnDemandModel`. It loads the model once to learn what a wake must give, and is asleep after `release`."""

    def __init__(self, config: EngineConfig, share: _MemoryShare, driver: Driver) -> None:
        self._share, self._driver = share, driver
        model = load_model(share.limit(config := with_base_model(config)), driver)
        self._adapter_sources = model.adapter_sources
        self.name = model.name
        self._speculative = model.speculative
        self._fingerprint = take_fingerprint(model)
        model.engine.scheduler.cache.shut_down()
        self._config = _pinned(config, model)
        self._parts = _watch(model)

    def wake(self) -> LoadedModel:
        model = load_model(self._share.limit(self._config), self._driver)
        self._parts = _watch(model)
        try:
            check_fingerprint(model, self._fingerprint)
        except BaseException:
            model.engine.scheduler.cache.shut_down()  # The tiers' threads would keep its KV cache in memory.
            raise
        return replace(model, speculative=self._speculative, adapter_sources=self._adapter_sources)

    def release(self) -> None:
        self._share.release()
        if any(part() is not None for part in self._parts):
            logger.warning("%s is asleep, but its memory is still in use", self.name)


def open_on_demand(configs: Sequence[EngineConfig], max_loaded: int, driver: Driver) -> list[ReloadableModel]:
    """Load each model in turn and put it to sleep, so that one that cannot be served stops the start."""
    driver = for_reloading(driver)
    share = _MemoryShare(configs[0], max_loaded, driver)
    models = []
    for config in configs:
        try:
            models.append(ReloadableModel(config, share, driver))
        except StartupError as error:
            note = f" (--max-loaded-models gives it 1/{max_loaded} of the memory)" if max_loaded > 1 else ""
            raise StartupError(f"{config.model}{note}: {error}") from error
        models[-1].release()
    return models


def _watch(model: LoadedModel) -> list[weakref.ref[object]]:
    return [weakref.ref(part) for part in (model.decoder, model.kv_pool)]


def _pinned(config: EngineConfig, model: LoadedModel) -> EngineConfig:
    """The config for wakes. It names the downloaded folders, so that the hub is not asked, and the sizes chosen."""
    assert model.kv_pool is not None
    draft = config.speculative
    if draft not in (None, NGRAM):
        draft = str(ModelSource(str(draft), HubOptions(download_dir=config.download_dir)).folder)
    options = config.mm_processor_kwargs
    if model.images and model.images.layout.max_pixels:  # It may have been lowered to fit.
        options = model.images.layout.processor_options()
    return replace(
        config,
        model=str(model.folder),
        served_model_name=(model.name, *model.aliases),
        revision=(),
        is_wake=True,
        speculative=draft,
        lora_modules=(),  # They were found at start-up. A missing adapter must not keep its base model from waking.
        lora_dir=None,
        # A CPU's cache is sized anew, so it must leave the same room, even for a tower that then failed to load.
        language_model_only=config.language_model_only or (model.images is None and model.device != "cpu"),
        mm_processor_kwargs=options,
        max_num_seqs=config.max_num_seqs if model.device == "cpu" else model.max_num_seqs,
        gpu_cache_bytes=model.kv_pool.num_pages * model.kv_pool.layout.page_bytes,
    )
