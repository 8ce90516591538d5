"""Plans and loads a model's vision tower, on rank 0. If that cannot be done, the text model is served alone."""

import contextlib
import copy
import hashlib
import io
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from trunkline_protos.images.layout import ImageLayout
from trunkline_protos.images.prompt import PromptImage
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.image_parts import ImageTotals
from trunkline_worker.core.images.cache import EmbeddingCache
from trunkline_worker.core.images.scheduling import ImageScheduler
from trunkline_worker.models.towers.family import TowerFamily
from trunkline_worker.models.towers.memory import MIN_KV_SHARE, TowerMemory
from trunkline_worker.models.towers.operations import Operations, TorchOperations
from trunkline_worker.models.towers.registry import TOWERS
from trunkline_worker.models.towers.weights import TowerFiles, TowerWeights, tower_name
from trunkline_worker.models.weights.checkpoint import Gather
from trunkline_worker.runtime.images.tower import SlicedTower
from trunkline_worker.startup.cache.kv_size import CacheSize
from trunkline_worker.startup.device.placement import Placement
from trunkline_worker.startup.loaded import ImageSupport, LoadedModel
from trunkline_worker.startup.plan import ModelPlan
from trunkline_worker.units import gibibytes

if TYPE_CHECKING:
    from trunkline_worker.runtime.images.pixels import Preprocessor

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


@dataclass(frozen=True, kw_only=True)
class TowerPlan:
    family: TowerFamily
    hub_config: Any
    layout: ImageLayout
    files: TowerFiles
    preprocessor: "Preprocessor"
    memory: TowerMemory
    is_bidirectional: bool
    is_asked_for: bool  # A flag for images was given, so it may take most of the KV cache's memory.
    digest: str  # Of all that decides the embeddings, beside the layout and the kernels.

    def num_bytes(self, placement: Placement) -> int:
        return self.memory.num_bytes(placement.kernels.device, placement.dtype, placement.kernels.activation_dtype)

    def choices(self) -> list["TowerPlan"]:
        """Return itself, and then the plans for smaller images."""
        cell = self.layout.cell_pixels**2
        smaller = [
            replace(self, memory=each, layout=replace(self.layout, max_pixels=each.max_tokens * cell))
            for each in self.memory.choices()[1:]
        ]
        return [self, *(each for each in smaller if each.layout.max_pixels >= each.layout.min_pixels)]


@contextlib.contextmanager
def _or_text_only(name: str) -> Iterator[None]:
    """A command line that served a checkpoint's text model must go on starting, whatever is wrong with its tower."""
    try:
        yield
    except Exception as error:  # transformers and safetensors raise many kinds.
        if isinstance(error, ImportError):
            reason = f"it needs transformers and Pillow, from trunkline[oneshot] ({error})"
        else:
            reason = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
        logger.warning(
            "Only the text model is served, and images are refused. The vision tower of %s cannot be used: %s. "
            "--language-model-only turns this warning off",
            name,
            " ".join(reason.split()).rstrip("."),
        )


def plan_tower(config: EngineConfig, plan: ModelPlan) -> TowerPlan | None:
    values = plan.source.config.values
    if "text_config" not in values or config.is_draft:
        return None
    if not config.max_images or plan.model.images is None or (family := TOWERS.get(values["model_type"])) is None:
        logger.info("Only the text model is served; the weights for images and audio are not loaded")
        return None
    with _or_text_only(config.model):
        return _plan(config, plan, family)
    return None


def _plan(config: EngineConfig, plan: ModelPlan, family: TowerFamily) -> TowerPlan:
    source = plan.source
    if not source.optional_files(_PROCESSOR_FILES):
        raise StartupError(f"{source.folder} has no {_PROCESSOR_FILES[0]}")
    import transformers

    from trunkline_worker.runtime.images.pixels import Preprocessor

    files = TowerFiles(source.files_with(tower_name))
    hub_config = transformers.AutoConfig.for_model(**copy.deepcopy(dict(source.config.values)))
    # Where both back ends exist, the plain name is torchvision's. All workers must resize alike.
    kind = getattr(transformers, f"{family.processor}Pil", None) or getattr(transformers, family.processor)
    processor = kind.from_pretrained(source.folder, local_files_only=True)
    default, shape = family.describe(hub_config, processor)
    try:
        layout = default.with_options(options := config.mm_processor_kwargs or {})
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}") from None
    has_own_size = bool(options.keys() & {"max_pixels", "size", "size.longest_edge"})
    memory = TowerMemory(
        shape=shape,
        num_weights=files.num_values,
        image_width=plan.model.image_width,
        max_tokens=min(layout.max_tokens, plan.max_model_len),
        can_shrink=bool(layout.max_pixels) and not has_own_size,
        cache_gib=config.mm_processor_cache_gb,
    )
    settings = files.digest, astuple(shape), processor.image_mean, processor.image_std, int(processor.resample)
    return TowerPlan(
        family=family,
        hub_config=hub_config,
        layout=layout,
        files=files,
        preprocessor=Preprocessor(processor, partial(family.tiles, hub_config), shape),
        memory=memory,
        is_bidirectional=bool(plan.model.images and plan.model.images.is_bidirectional),
        is_asked_for=layout != default or has_own_size or "image" in (config.limit_mm_per_prompt or {}),
        digest=hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16],
    )


def fit_beside_tower(
    fit: Callable[[int], CacheSize], spare_bytes: int, tower: TowerPlan | None, placement: Placement, gather: Gather
) -> tuple[CacheSize, TowerPlan | None]:
    """Size the KV cache in what the tower leaves. If that is too little, lower the size of images, or leave it out."""
    alone, choices = fit(spare_bytes), _usable_choices(tower, placement)
    # `fit` is a collective, so all ranks try rank 0's sizes, and come to the same result.
    count, is_asked_for = max(gather((len(choices), bool(tower and tower.is_asked_for))))
    problem = ""
    for index in range(count):
        choice = choices[index] if choices else None
        try:
            size = fit(max(0, spare_bytes - (choice.num_bytes(placement) if choice else 0)))
        except StartupError as error:
            problem = f"then {error}"
            continue
        if size.num_pages >= MIN_KV_SHARE * alone.num_pages or (is_asked_for and index == count - 1):
            if choice and index:
                logger.warning(
                    f"Images are scaled down to {choice.layout.max_pixels} pixels, to leave memory for the KV cache. "
                    f"The model's own limit takes {gibibytes(choices[0].num_bytes(placement))}; "
                    "max_pixels in --mm-processor-kwargs sets another"
                )
            return size, choice
        problem = "that is most of the KV cache's memory; --limit-mm-per-prompt image=N loads it all the same"
    if choices:
        with _or_text_only("this model"):
            raise StartupError(f"it takes {gibibytes(choices[-1].num_bytes(placement))}, and {problem}")
    return alone, None


def _usable_choices(tower: TowerPlan | None, placement: Placement) -> list[TowerPlan]:
    if tower is None:
        return []
    with _or_text_only("this model"):
        if tower.is_bidirectional and placement.limits.max_num_batched_tokens < (count := tower.memory.max_tokens):
            raise StartupError(f"--max-num-batched-tokens must be at least {count}, to take a whole image")
        return tower.choices()
    return []


def add_tower(model: LoadedModel, config: EngineConfig, tower: TowerPlan, placement: Placement) -> LoadedModel:
    scheduler, memory = model.engine.scheduler, tower.memory
    with _or_text_only(config.model):
        network = tower.family.load(
            tower.hub_config, memory.shape, TowerWeights(tower.files, _operations(config, placement))
        )
        _warm_up(SlicedTower(replace(network, layers=network.layers[:1]), 1), tower)
        cache = EmbeddingCache(memory.cache_tokens(placement.kernels.activation_dtype), memory.pending_tokens)
        sliced = SlicedTower(network, model.costs.token_flops)
        scheduler.images = ImageScheduler(sliced, cache, is_bidirectional=tower.is_bidirectional)
        scheduler.totals.images = ImageTotals(capacity_tokens=cache.capacity)
        logger.info(
            f"Loaded the vision tower: up to {config.max_images} images a request and {memory.max_tokens} tokens an "
            f"image, in {gibibytes(tower.num_bytes(placement))} with a cache of {cache.capacity} image tokens"
        )
        images = ImageSupport(
            layout=tower.layout,
            max_images=config.max_images,
            max_tokens=memory.max_tokens,
            num_bytes=tower.num_bytes(placement),
            digest=tower.digest,
            prepare=tower.preprocessor.prepare,
        )
        return replace(model, images=images)
    return model


def _operations(config: EngineConfig, placement: Placement) -> Operations:
    if placement.dots is None:
        operations = TorchOperations(placement.kernels.device, placement.dtype)
        if placement.is_invariant:  # torch chooses its kernels by shape, so each tile gets a pass of its own.
            operations.pass_patches = 0
        return operations
    from trunkline_kernels.cpu.encoder.backend import CpuEncoderKernels  # Numba is slow to import.
    from trunkline_worker.models.towers.cpu import CpuOperations

    kernels = CpuEncoderKernels(placement.threads, config.cache_dir / "kernels", placement.dots)
    return CpuOperations(kernels, placement.dtype, placement.threads)


def _warm_up(tower: SlicedTower, plan: TowerPlan) -> None:
    """Take a small image through the processor and one layer, which compiles the kernels and checks the shapes."""
    from PIL import Image

    image = PromptImage(digest=b"", start=0, end=0, width=64, height=48, layout=plan.layout.low_detail())
    Image.new("RGB", (image.width, image.height)).save(file := io.BytesIO(), "BMP")
    job = plan.preprocessor.prepare(file.getvalue(), image)
    while job.embeddings is None:
        tower.advance([job], 1 << 60)
    if not torch.isfinite(job.embeddings).all():
        raise StartupError("it gives NaN or infinite values; check its weights, or try --dtype float32")
