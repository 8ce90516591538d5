"""Plans and loads a model's vision tower, on rank 0. If that cannot be done, the text model is served alone."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
from trunkline_worker.models.towers.network import Shape
from trunkline_worker.models.towers.operations import Operations, TorchOperations
from trunkline_worker.models.towers.registry import TOWERS
from trunkline_worker.models.towers.weights import TowerFiles, TowerWeights, tower_name
from trunkline_worker.models.weights.checkpoint import Gather
from trunkline_worker.runtime.images.tower import SlicedTower
from trunkline_worker.startup.kv_size import CacheSize
from trunkline_worker.startup.loaded import ImageSupport, LoadedModel
from trunkline_worker.startup.placement import Placement, shared_compiler
from trunkline_worker.startup.plan import ModelPlan
from trunkline_worker.units import gibibytes

if TYPE_CHECKING:
    from trunkline_worker.runtime.images.pixels import Preprocessor

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_CACHE_TOKENS, _CACHE_BYTES = 65536, 1 << 28  # By default, the cache of embeddings is the smaller of these.
_PENDING_TOKENS = 2048  # Images are fetched and decoded ahead of the tower up to this, or two of the largest.
_PASS_WIDTHS = 7  # A pass holds the states, the queries, keys and values, the heads, and two copies at its start.
_SLICE_VALUES_PER_FLOP = 4e-3  # A slice's own activations, for a width of 768. Wider towers need less.


@dataclass(frozen=True, kw_only=True)
class TowerPlan:
    family: TowerFamily
    hub_config: Any
    layout: ImageLayout
    shape: Shape
    files: TowerFiles
    preprocessor: "Preprocessor"
    max_tokens: int  # Of one image.
    image_width: int
    cache_gib: float | None
    digest: str  # Of all that decides the embeddings, beside the layout and the kernels.

    @property
    def pending_tokens(self) -> int:
        return max(_PENDING_TOKENS, 2 * self.max_tokens)

    def cache_tokens(self, placement: Placement) -> int:
        token_bytes = self.image_width * placement.kernels.activation_dtype.itemsize
        if self.cache_gib is None:
            return max(self.max_tokens, min(_CACHE_TOKENS, _CACHE_BYTES // token_bytes))
        return max(self.max_tokens, int(self.cache_gib * 2**30) // token_bytes)

    def num_bytes(self, placement: Placement) -> int:
        """The weights, the largest pass, the cache, and on a CPU the patches that wait for the tower."""
        shape, sizes = self.shape, TorchOperations(placement.kernels.device, placement.dtype)
        patches = max(sizes.pass_patches, (shape.tile_tokens or self.max_tokens) * shape.patches_per_token)
        values = patches * (_PASS_WIDTHS * shape.width + 2 * shape.patch_values)
        values += min(int(sizes.slice_flops * _SLICE_VALUES_PER_FLOP), 4 * patches * shape.inner_width)
        values += (self.cache_tokens(placement) + 2 * self.max_tokens) * self.image_width
        if placement.gpu is None:
            values += self.pending_tokens * shape.patches_per_token * shape.patch_values
        return self.files.num_values * placement.dtype.itemsize + values * placement.kernels.activation_dtype.itemsize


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
    layout, shape = family.describe(hub_config, processor)
    try:
        layout = layout.with_options(config.mm_processor_kwargs or {})
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}") from None
    return TowerPlan(
        family=family,
        hub_config=hub_config,
        layout=layout,
        shape=shape,
        files=files,
        preprocessor=Preprocessor(processor, partial(family.tiles, hub_config), shape),
        max_tokens=min(layout.max_tokens, plan.max_model_len),
        image_width=plan.model.image_width,
        cache_gib=config.mm_processor_cache_gb,
        digest=repr((files.digest, processor.image_mean, processor.image_std, int(processor.resample))),
    )


def fit_beside_tower(
    fit: Callable[[int], CacheSize], spare_bytes: int, tower: TowerPlan | None, placement: Placement, gather: Gather
) -> tuple[CacheSize, TowerPlan | None]:
    """Size the KV cache in what the tower leaves. If the flags' sizes fit only without the tower, it is left out."""
    needed = tower.num_bytes(placement) if tower else 0
    try:
        return fit(max(0, spare_bytes - needed)), tower
    except StartupError as error:  # All ranks fail together.
        if not any(gather(needed)):
            raise
        size = fit(spare_bytes)
        with _or_text_only("this model") if tower else contextlib.suppress(StartupError):
            hint = "--mm-processor-kwargs can make images smaller"
            raise StartupError(f"it takes {gibibytes(needed)}, and then {error}; {hint}") from error
        return size, None


def add_tower(
    model: LoadedModel, config: EngineConfig, plan: ModelPlan, tower: TowerPlan, placement: Placement
) -> LoadedModel:
    assert plan.model.images is not None
    scheduler, is_bidirectional = model.engine.scheduler, plan.model.images.is_bidirectional
    with _or_text_only(config.model):
        if is_bidirectional and scheduler.config.max_num_batched_tokens < tower.max_tokens:
            raise StartupError(f"--max-num-batched-tokens must be at least {tower.max_tokens}, to take a whole image")
        network = tower.family.load(
            tower.hub_config, tower.shape, TowerWeights(tower.files, _operations(config, placement))
        )
        _warm_up(SlicedTower(replace(network, layers=network.layers[:1]), 1), tower)
        cache = EmbeddingCache(tower.cache_tokens(placement), tower.pending_tokens)
        sliced = SlicedTower(network, model.costs.token_flops)
        scheduler.images = ImageScheduler(sliced, cache, is_bidirectional=is_bidirectional)
        scheduler.totals.images = ImageTotals(capacity_tokens=cache.capacity)
        logger.info(
            f"Loaded the vision tower: up to {config.max_images} images a request and {tower.max_tokens} tokens an "
            f"image, in {gibibytes(tower.num_bytes(placement))} with a cache of {cache.capacity} image tokens"
        )
        images = ImageSupport(
            layout=tower.layout,
            max_images=config.max_images,
            max_tokens=tower.max_tokens,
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

    cache_dir = config.cache_dir / "kernels"
    kernels = CpuEncoderKernels(placement.threads, cache_dir, placement.dots, shared_compiler(cache_dir))
    return CpuOperations(kernels, placement.dtype, placement.threads)


def _warm_up(tower: SlicedTower, plan: TowerPlan) -> None:
    """Take a small image through the processor and one layer, which compiles the kernels and checks the shapes."""
    from PIL import Image

    image = PromptImage(digest=b"", start=0, end=0, width=64, height=48, layout=plan.layout.low_detail())
    job = plan.preprocessor.cut(Image.new("RGB", (image.width, image.height)), image)
    while job.embeddings is None:
        tower.advance([job], 1 << 60)
    if not torch.isfinite(job.embeddings).all():
        raise StartupError("it gives NaN or infinite values; check its weights, or try --dtype float32")
