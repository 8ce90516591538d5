"""The sentence-transformers modules that follow a transformer: pooling, then layers such as Dense and Normalize."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trunkline_worker.config import StartupError
from trunkline_worker.models.settings import Settings, read_json
from trunkline_worker.oneshot.texts.saved import optional_settings, refuse_unread

Layer = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), device=states.device)[:, None]
    return (states * weights).sum(0) / weights.sum()


# Each takes one text's states [tokens, width], and the position of the first of them.
_POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, first: states[0],
    "max": lambda states, first: states.amax(0),
    "mean": lambda states, first: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, first: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, first: states[-1],
}
# Older configs have a pooling_mode_* switch for each mode. These are the suffixes that differ from the mode's name.
_LEGACY_KEYS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}
_LAYERS = ("Dense", "LayerNorm", "Dropout", "Normalize")
_MODULES = ("Transformer", "Pooling", *_LAYERS, "LogitScore")
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
EMBEDDING, SCORES = "sentence_embedding", "scores"  # What the last module writes, in an embedder and in a reranker.


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """Turns each text's hidden states into one vector. Texts are taken one by one, so no text depends on its batch."""

    modes: list[str]  # The results of several modes are concatenated.
    layers: list[Layer]
    description: str
    include_prompt: bool = True
    normalizes: bool = False  # The last module is Normalize. It is not in `layers`, because a request can change it.

    def __call__(self, states: Tensor, lengths: Sequence[int], prompt_lengths: Sequence[int]) -> Tensor:
        """`states` is [texts, tokens, width], padded on the right."""
        texts = enumerate(zip(prompt_lengths, lengths, strict=True))
        return torch.stack([self.pool(states[row, first:end].float(), first) for row, (first, end) in texts])

    def pool(self, states: Tensor, first: int = 0) -> Tensor:
        parts = [_POOLINGS[mode](states, first) for mode in self.modes]
        pooled = parts[0] if len(parts) == 1 else torch.cat(parts)
        for layer in self.layers:
            pooled = layer(pooled)
        return pooled


def activation_named(name: str, settings: Settings, key: str) -> nn.Module:
    """Look an activation up among torch's own. The name is never imported, since a config is not trusted."""
    if not name.startswith("torch.") or (short := name.rpartition(".")[2]) not in _ACTIVATIONS:
        raise settings.refuse(key, f"supported: torch.nn's {', '.join(_ACTIVATIONS)}")
    module: nn.Module = getattr(nn, short)()
    return module


def read_modules(folder: Path) -> list[tuple[str, Path]]:
    """Return the class name and folder of each entry in a model's modules.json."""
    entries = read_json(folder / "modules.json")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise StartupError(f"{folder / 'modules.json'} must hold a list of objects")
    modules = []
    for entry in (Settings(each, "modules.json") for each in entries):
        package, _, name = entry.get("type", "").rpartition(".")
        if not package.startswith("sentence_transformers.") or name not in _MODULES:
            supported = f"supported: sentence-transformers' {', '.join(_MODULES)}"
            raise entry.refuse("type", f"{supported}; to serve any other module, export the model to ONNX")
        if ".." in (path := Path(entry.get("path", ""))).parts or path.is_absolute():
            raise entry.refuse("path", "expected a folder inside the model's folder")
        refuse_unread(entry, ("idx", "name", "kwargs"))  # None of these modules takes a call's `kwargs`.
        modules.append((name, folder / path))
    return modules


def read_pooling(modules: list[tuple[str, Path]], device: torch.device, output: str = EMBEDDING) -> Pooling:
    """Build the modules that follow the encoder. With none, use mean pooling, as sentence-transformers does."""
    if not modules:
        return Pooling(modes=["mean"], layers=[], description="mean (it has no modules.json)")
    names = [name for name, _ in modules]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(_LAYERS):
        raise StartupError(f"modules.json: expected Transformer, Pooling, then {' or '.join(_LAYERS)}; found {names}")
    if output == SCORES and names[-1] != "Dense":
        raise StartupError(f"modules.json: a reranker with Pooling must end with Dense; found {names}")
    settings = _module_settings(modules[1][1])
    switched = [mode for mode in _POOLINGS if settings.get(f"pooling_mode_{_LEGACY_KEYS.get(mode, mode)}", False)]
    if (modes := settings.values.get("pooling_mode")) is None:
        modes = switched or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or not all(isinstance(mode, str) and mode in _POOLINGS for mode in modes):
        raise settings.refuse("pooling_mode", f"supported: {', '.join(_POOLINGS)}")
    include_prompt = settings.get("include_prompt", True)
    refuse_unread(settings, ("pooling_mode", "embedding_dimension", "word_embedding_dimension"))
    layers = [
        _load_layer(name, path, device, output if index == len(modules) - 1 else EMBEDDING)
        for index, (name, path) in enumerate(modules[2:], 2)
    ]
    normalizes = names[-1] == "Normalize"
    return Pooling(
        modes=modes,
        layers=layers[:-1] if normalizes else layers,
        description=", ".join(["+".join(modes), *names[2:]]),
        include_prompt=include_prompt,
        normalizes=normalizes,
    )


def read_score_tokens(folder: Path, vocab_size: int) -> list[int]:
    """Return a LogitScore module's tokens. The score is the first one's logit, less the second's if there is one."""
    settings = _module_settings(folder)
    settings.require("module_input_name", "causal_logits")
    keys = ["true_token_id", *(["false_token_id"] if settings.values.get("false_token_id") is not None else [])]
    for key in keys:
        if not 0 <= settings.get(key, -1) < vocab_size:
            raise settings.refuse(key, f"expected a token id below {vocab_size}")
    refuse_unread(settings)
    return [settings.get(key, 0) for key in keys]


def _module_settings(folder: Path, is_optional: bool = False) -> Settings:
    read = optional_settings if is_optional else Settings.read
    return Settings(read(folder / "config.json").values, f"{folder.name}/config.json")


def _load_layer(name: str, folder: Path, device: torch.device, output: str) -> Layer:
    settings = _module_settings(folder, is_optional=name == "Normalize")
    settings.require("module_input_name", EMBEDDING)
    if settings.get("module_output_name", EMBEDDING) != output:
        raise settings.refuse("module_output_name", f"expected {output}")
    layer: Layer
    if name == "Dense":
        layer = _with_weights(_Dense(settings), folder, device)
    elif name == "LayerNorm":
        norm = nn.Sequential()
        norm.add_module("norm", nn.LayerNorm(settings.size("dimension")))
        layer = _with_weights(norm, folder, device)
    elif name == "Dropout":
        settings.get("dropout", 0.0)
        layer = nn.Identity()
    else:
        layer = _normalize
    refuse_unread(settings)
    return layer


def _normalize(vector: Tensor) -> Tensor:
    return nn.functional.normalize(vector, dim=0)


class _Dense(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        inputs, outputs = settings.size("in_features"), settings.size("out_features")
        self.linear = nn.Linear(inputs, outputs, settings.get("bias", True))
        key = "activation_function"
        self.activation = activation_named(settings.get(key, "torch.nn.Tanh"), settings, key)
        self.residual: nn.Module | None = None
        if settings.get("use_residual", False):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vector: Tensor) -> Tensor:
        result: Tensor = self.activation(self.linear(vector))
        return result if self.residual is None else result + self.residual(vector)


def _with_weights(module: nn.Module, folder: Path, device: torch.device) -> nn.Module:
    try:
        module.load_state_dict(load_file(folder / "model.safetensors"))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StartupError(f"{folder / 'model.safetensors'} cannot be used: {error}") from error
    return module.to(device).requires_grad_(False)
