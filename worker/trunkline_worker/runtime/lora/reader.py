"""Reads a PEFT folder, checks it against the model, and packs it into a slot's image for each rank."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline_kernels.lora import Factors, slot_image
from trunkline_kernels.operations import Kernels
from trunkline_worker.core.step import PackedAdapter
from trunkline_worker.models.lora import files
from trunkline_worker.models.lora.files import CONFIG_NAME, AdapterError
from trunkline_worker.models.lora.options import LoraOptions, parse_options
from trunkline_worker.models.lora.patterns import Patterns
from trunkline_worker.models.lora.tensors import parse_key, parse_tensors
from trunkline_worker.models.weights.checkpoint import Weights
from trunkline_worker.models.weights.loader import HEAD
from trunkline_worker.models.weights.names import text_model_name
from trunkline_worker.models.weights.targets import Piece, Use

# Beside its factors, a file may have names, and factors for the layers that read images and audio.
_SPARE_BYTES, _SPARE_FACTOR = 16 << 20, 2
_COMPARED_ROWS = 4096
_HALVES = torch.float16, torch.bfloat16
_LAYER = re.compile(r"\.\d+\.")
_OTHER_BASE = "the adapter was made for another base model"


class _Module(NamedTuple):
    outputs: int
    inputs: int
    is_lookup: bool


class _Update(NamedTuple):
    """scale * B @ A"""

    path: str  # The module's name in transformers.
    scale: float
    a: Tensor
    b: Tensor


def _adapts_tower(tensors: Mapping[str, Tensor]) -> bool:
    """peft starts B at zero, so a tower that was selected but never trained changes nothing."""
    for key, tensor in tensors.items():
        parsed = parse_key(key)
        is_skipped = parsed is not None and text_model_name(parsed.module) is None and "audio" not in parsed.module
        if parsed and is_skipped and parsed.factor != ("B" if parsed.is_lookup else "A") and tensor.any():
            return True
    return False


class AdapterReader:
    """It never changes, so several threads may read adapters at once."""

    def __init__(
        self,
        *,
        layouts: Sequence[Sequence[Piece]],
        kernels: Kernels,
        dtype: torch.dtype,
        max_rank: int,
        store_bytes: int,
        is_tied: bool,
        open_base: Callable[[], Weights],
    ) -> None:
        """`layouts` has each rank's pieces, in the order of a slot's header. `store_bytes` covers all ranks."""
        self.store_bytes = store_bytes
        self._layouts, self._pack, self._dtype, self._max_rank = layouts, kernels.pack_lora, dtype, max_rank
        self._is_tied, self._open_base = is_tied, open_base
        self._modules = {
            piece.module: _Module(piece.outputs.total, piece.inputs.total, piece.use is Use.LOOKUP)
            for layout in layouts
            for piece in layout
        }
        self._tables = [name for name, module in self._modules.items() if module.is_lookup or name == HEAD]
        factors = max_rank * sum(module.outputs + module.inputs for module in self._modules.values())
        tables = sum(self._modules[name].outputs * self._modules[name].inputs for name in self._tables)
        self._max_file_bytes = 4 * (_SPARE_FACTOR * factors + tables) + _SPARE_BYTES

    def read(self, folder: Path) -> PackedAdapter:
        config = files.read_file(folder / CONFIG_NAME, files.MAX_ADAPTER_CONFIG_BYTES)
        options = parse_options(files.parse_config(config), self._max_rank)
        digest, path = files.start_digest(config), files.weights_path(folder)
        content = files.read_file(path, self._max_file_bytes, f" for this model and --max-lora-rank {self._max_rank}")
        digest.update(content)
        tensors = parse_tensors(path.name, content, self._max_file_bytes)
        del content

        patterns = Patterns()
        updates = self._find_updates(tensors, options, patterns)
        self._check_layers(updates, options, patterns)
        if options.ensure_weight_tying and self._is_tied:
            self._tie_head(updates)
        images = tuple(self._image(layout, updates) for layout in self._layouts)
        rank = max(len(update.a) for update in updates.values())
        return PackedAdapter(
            digest=digest.hexdigest(),
            rank=rank,
            num_bytes=sum(map(len, images)),
            images=images,
            adapts_tower=_adapts_tower(tensors),
        )

    def _find_updates(
        self, tensors: Mapping[str, Tensor], options: LoraOptions, patterns: Patterns
    ) -> dict[str, _Update]:
        """Check every name and shape first, and only then the values."""
        pairs: dict[str, dict[str, str]] = {}  # The keys of each module's factors.
        paths: dict[str, str] = {}
        copies: dict[str, str] = {}
        for key in tensors:
            if (parsed := parse_key(key)) is None:
                raise AdapterError(f"the tensor {key!r} is not a LoRA factor")
            if (name := text_model_name(parsed.module)) is None:
                continue  # It never sees text.
            if parsed.factor is None:
                if name not in self._tables:
                    raise AdapterError(f"the tensor {key!r} is not a LoRA factor")
                copies[key] = name
            elif name not in self._modules or self._modules[name].is_lookup != parsed.is_lookup:
                raise AdapterError(self._explain_unknown(key, name))
            elif pairs.setdefault(name, {}).setdefault(parsed.factor, key) != key:
                raise AdapterError(f"the tensors {pairs[name][parsed.factor]!r} and {key!r} are the same factor")
            else:
                paths[name] = parsed.module
        if not pairs:
            raise AdapterError("the adapter has no LoRA factors for the text model")

        scales = {name: self._check_pair(name, paths[name], pairs[name], tensors, options, patterns) for name in pairs}
        for key, name in copies.items():
            self._check_copy(key, name, tensors[key])
        return {
            name: _Update(paths[name], scales[name], *(self._convert(keys[each], tensors[keys[each]]) for each in "AB"))
            for name, keys in pairs.items()
        }

    def _check_pair(
        self,
        name: str,
        path: str,
        keys: Mapping[str, str],
        tensors: Mapping[str, Tensor],
        options: LoraOptions,
        patterns: Patterns,
    ) -> float:
        """Returns the module's scale."""
        if len(keys) < 2:
            raise AdapterError(f"{path!r} has only one of its two LoRA factors")
        if not options.selects(path, patterns) and not (options.ensure_weight_tying and name in self._tables):
            selectors = "target_modules, exclude_modules and layers_to_transform"
            raise AdapterError(f"{path!r} has LoRA factors, but {CONFIG_NAME}'s {selectors} leave it out")
        (rank, scale), module = options.rank_and_scale(path, patterns), self._modules[name]
        for key, shape, axis in ((keys["A"], [rank, module.inputs], 0), (keys["B"], [module.outputs, rank], 1)):
            if (found := list(tensors[key].shape)) != shape:
                fits_model = len(found) == 2 and found[1 - axis] == shape[1 - axis]
                cause = f"{CONFIG_NAME} gives it rank {rank}" if fits_model else _OTHER_BASE
                raise AdapterError(f"the tensor {key!r} has shape {found!s:.64}, not {shape}: {cause}")
        return scale

    def _explain_unknown(self, key: str, name: str) -> str:
        if "expert" in name:
            return f"the tensor {key!r} adapts an expert, which is not supported; merge the adapter into its base model"
        kinds = sorted({each.rpartition(".")[2] for each in self._modules})
        if name.rpartition(".")[2] in kinds:
            return f"the tensor {key!r} adapts a module that this model does not have: {_OTHER_BASE}"
        return f"the tensor {key!r} adapts no module that takes LoRA in this model; these do: {', '.join(kinds)}"

    def _check_copy(self, key: str, name: str, copy: Tensor) -> None:
        """peft saves an adapted embedding or head whole, in case it was resized or trained. It must not have been."""
        module, base = self._modules[name], self._open_base()
        shape = (module.inputs, module.outputs) if module.is_lookup else (module.outputs, module.inputs)
        if copy.shape != shape:
            cause = f"{_OTHER_BASE}, or adds tokens"
            raise AdapterError(f"the tensor {key!r} has shape {list(copy.shape)!s:.64}, not {list(shape)}: {cause}")
        stored = [each for each in (name, *(self._tables if self._is_tied else ())) if f"{each}.weight" in base]
        try:
            own = base.read(f"{stored[0]}.weight", *shape)
        except Exception as error:  # It is quantized, or the checkpoint is gone.
            raise AdapterError(f"the tensor {key!r} cannot be compared with the base model's weights") from error
        for found, expected in zip(torch.split(copy, _COMPARED_ROWS), torch.split(own, _COMPARED_ROWS), strict=True):
            # QLoRA loads a table in 16 bits and then widens it, so it may have been rounded on the way.
            if not any(torch.equal(found, expected.to(each).to(found.dtype)) for each in (found.dtype, *_HALVES)):
                raise AdapterError(f"the tensor {key!r} replaces the base model's weights, which is not supported")

    def _convert(self, key: str, factor: Tensor) -> Tensor:
        converted = factor.to(self._dtype)
        if not converted.abs().amax().isfinite():
            problem = f"values too large for {self._dtype}" if factor.isfinite().all() else "NaN or infinite values"
            raise AdapterError(f"the tensor {key!r} has {problem}")
        return converted

    def _check_layers(self, updates: Mapping[str, _Update], options: LoraOptions, patterns: Patterns) -> None:
        """An adapter of a model with fewer layers has only fitting shapes. It lacks layers that its config selects."""
        prefixes = {_LAYER.sub("..", name): update.path.removesuffix(name) for name, update in updates.items()}
        for name in self._modules:
            prefix = prefixes.get(_LAYER.sub("..", name))
            if name not in updates and prefix is not None and options.selects(prefix + name, patterns):
                raise AdapterError(f"{CONFIG_NAME} selects {prefix + name!r}, which has no LoRA factors: {_OTHER_BASE}")

    def _tie_head(self, updates: dict[str, _Update]) -> None:
        """With ensure_weight_tying, the head's update is the embedding's, transposed."""
        for name in self._tables:
            if name != HEAD and (update := updates.get(name)):
                updates.setdefault(HEAD, update._replace(a=update.b.T, b=update.a.T))

    def _image(self, layout: Sequence[Piece], updates: Mapping[str, _Update]) -> bytes:
        def factors(piece: Piece, update: _Update) -> Factors:
            a, b = update.a[:, piece.inputs.span], update.b[piece.outputs.span]
            return Factors(
                len(a), update.scale, *(self._pack(b.T, a.T) if piece.use is Use.TRANSPOSED else self._pack(a, b))
            )

        entries = [factors(piece, updates[piece.module]) if piece.module in updates else None for piece in layout]
        return slot_image(entries, self._dtype)
