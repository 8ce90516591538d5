"""Finds a model's LoRA adapters at start-up, including the one that MODEL itself may be."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.config.lora_flags import LoraModule, OwnAdapter
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.core.scheduling.adapter_slots import AdapterSlots
from trunkline_worker.core.step import PackedAdapter
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.lora.files import (
    CONFIG_NAME,
    WEIGHT_NAMES,
    AdapterError,
    base_model_of,
    content_digest,
    warn_of_other_base,
)
from trunkline_worker.models.lora.layout import LoraLimits, store_bytes
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.hub import fetch, fetch_more
from trunkline_worker.models.weights.source import ModelSource
from trunkline_worker.oneshot.loading.kinds import base_of_adapter
from trunkline_worker.startup.device.placement import Placement
from trunkline_worker.startup.loaded import AdapterSources, LoadedModel
from trunkline_worker.startup.plan import ModelPlan
from trunkline_worker.units import gibibytes

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*chat_template*")
_LARGEST_RANK = 512


class _SavedTokenizer(ModelSource):
    """The tokenizer that a trainer saved beside an adapter, where there is no config.json."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._model, self._hub = folder, str(folder), None


def with_base_model(config: EngineConfig) -> EngineConfig:
    """If MODEL is an adapter, return the config that serves its base model with it, under the adapter's name."""
    if config.own_adapter is not None or config.is_draft:
        return config
    model, hub = config.model, config.hub
    if not ((folder := fetch(model, ["config.json"], hub, optional=[CONFIG_NAME])) / CONFIG_NAME).exists():
        return config
    base, revision = base_of_adapter(model, folder)
    _fetch_weights(model, folder, hub)
    fetch_more(model, folder, _TOKENIZER_FILES, hub)
    with _explained(model):
        adapter = OwnAdapter(folder, content_digest(folder))
    settings = Settings.read(folder / CONFIG_NAME).values
    patterns = settings.get("rank_pattern")
    ranks = [settings.get("r", 8), *(patterns.values() if isinstance(patterns, dict) else ())]
    ranks.append(config.max_lora_rank if config.enable_lora else 1)
    logger.info("%s is a LoRA adapter; its base model is %s", model, "in the same folder" if base == model else base)
    return replace(
        config,
        model=base,
        revision=(revision,) if revision else (),
        served_model_name=config.served_model_name or (model,),
        own_adapter=adapter,
        max_lora_rank=min(_LARGEST_RANK, max(rank for rank in ranks if type(rank) is int)),
    )


def tokenizer_files_of(config: EngineConfig, source: ModelSource) -> dict[str, bytes]:
    """An adapter that is served as MODEL was trained with the tokenizer and the template beside it, if it has them."""
    template = config.chat_template
    if (adapter := config.own_adapter) is not None:
        if (adapter.folder / "tokenizer.json").exists():
            return _SavedTokenizer(adapter.folder).tokenizer_files(template)
        if template is None and (path := adapter.folder / "chat_template.jinja").is_file():
            template = path.read_text(encoding="utf-8-sig", errors="replace")
    return source.tokenizer_files(template)


def adapted_revision(revision: str, config: EngineConfig) -> str:
    """Keep workers, and the pages in their cache tiers, apart if their models' own adapters differ."""
    if config.own_adapter is None:
        return revision
    return hashlib.sha256(f"{revision} {config.own_adapter.digest}".encode()).hexdigest()[:16]


def memory_beside_host_copies(config: EngineConfig, plan: ModelPlan, placement: Placement, spare_bytes: int) -> int:
    """On a CPU, the adapters in host memory compete with the KV cache. Rank 0 holds them for all the ranks."""
    if not config.num_lora_slots or config.is_draft or placement.gpu is not None or plan.shard.rank:
        return spare_bytes
    count = (config.num_host_loras if config.enable_lora else 0) + (config.own_adapter is not None)
    limits = LoraLimits(max_loras=count * config.num_ranks, max_rank=config.max_lora_rank)
    if (needed := store_bytes(model_costs(plan.model, plan.shard), limits, placement.dtype, 0)) >= spare_bytes:
        raise StartupError(
            f"{count} adapters in host memory need up to {gibibytes(needed)}, but {gibibytes(spare_bytes)} is left; "
            "lower --max-cpu-loras or --max-lora-rank"
        )
    return spare_bytes - needed


def find_sources(config: EngineConfig) -> AdapterSources | None:
    """Fetch --lora-modules. This comes before the weights are loaded, so that a wrong path is reported at once."""
    if not config.enable_lora:
        return None
    if config.lora_dir is not None and not config.lora_dir.is_dir():
        raise StartupError(f"--lora-dir {config.lora_dir} is not a folder")
    names = frozenset(name.rstrip("/") for name in (config.model, *(config.served_model_name or ())))
    modules, hub = {}, HubOptions(download_dir=config.download_dir)
    for module in config.lora_modules:
        if module.name in (config.served_model_name or (config.model,)):
            raise StartupError(f"--lora-modules: {module.name} is the name of the model itself")
        with _explained(f"--lora-modules {module.name}"):
            folder = fetch(module.path, [CONFIG_NAME], hub)
            if _is_for_this_model(module, folder, names, config.other_models):
                _fetch_weights(module.path, folder, hub)
                modules[module.name] = folder.absolute()
                warn_of_other_base(module.name, module.base_model_name or base_model_of(folder) or "", names)
    return AdapterSources(
        num_slots=config.max_loras,
        num_host_adapters=config.num_host_loras,
        folder=config.lora_dir,
        modules=modules,
        own_modules=frozenset(each.name for each in config.lora_modules if each.base_model_name in names),
        model_names=names,
        other_models=config.other_models - names,
    )


def add_adapters(
    model: LoadedModel, config: EngineConfig, sources: AdapterSources | None, read: Callable[[Path], PackedAdapter]
) -> LoadedModel:
    """Give the scheduler its slots. Each of --lora-modules is read once, so that a bad one stops the start."""
    scheduler, default = model.engine.scheduler, None
    if (own := config.own_adapter) is not None:
        with _explained(model.name):
            if (default := read(own.folder)).digest != own.digest:
                raise AdapterError("its files have changed; restart the worker to serve the new ones")
    for name, folder in sources.modules.items() if sources else ():
        with _explained(f"--lora-modules {name}, on {model.name}"):
            read(folder)
    scheduler.adapters = AdapterSlots(config.num_lora_slots, default)
    return replace(model, adapter_sources=sources, read_adapter=read)


def _is_for_this_model(module: LoraModule, folder: Path, names: frozenset[str], others: frozenset[str]) -> bool:
    """An adapter often names its base by another path, so it is left out only if it names another MODEL."""
    base = (module.base_model_name or base_model_of(folder) or "").rstrip("/")
    return base in names or base not in others


def _fetch_weights(adapter: str, folder: Path, hub: HubOptions) -> None:
    for name in WEIGHT_NAMES:
        fetch_more(adapter, folder, [name], hub)
        if (folder / name).exists():
            return


@contextlib.contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except (AdapterError, StartupError) as error:
        raise StartupError(f"{subject}: {error}") from error
