"""Loads Hugging Face encoders and classifiers with transformers. Remote code is never downloaded or run."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from trunkline_worker.config import StartupError
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.models.weights.hub import fetch, fetch_more, log_commit
from trunkline_worker.oneshot.backend import LoadedBackend, Tensors, strings
from trunkline_worker.oneshot.backends.cpu_linear import use_kernels
from trunkline_worker.oneshot.backends.text import Network
from trunkline_worker.oneshot.device import DeviceContext, to_array
from trunkline_worker.oneshot.encoder.loading import load_encoder
from trunkline_worker.oneshot.encoder.passes import PackedEncoder
from trunkline_worker.oneshot.loading.kinds import ModelKind
from trunkline_worker.oneshot.loading.text_heads import label_activation, labels_of
from trunkline_worker.oneshot.loading.text_model import load_text_model

_FILES = ("*.json", "*.txt", "*.model", "model*.safetensors", "*/model.safetensors")
# Those patterns also match other runtimes' exports. An offline cache needs only these, where the repository has them.
_NEEDED_FILES = (
    *("config.json", "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "model*.safetensors", "[0-9]_*/*.json"),
    *("[0-9]_*/model.safetensors", "chat_template.jinja"),
)
_ONNX = "onnx/model.onnx"

_Network = Callable[[dict[str, Tensor]], Tensor]


def load_hub_model(model: str, kind: ModelKind, context: DeviceContext, hub: HubOptions | None = None) -> LoadedBackend:
    """Load a model from safetensors, or from its ONNX export if it is a text model that has none."""
    folder = fetch(model, _NEEDED_FILES, hub, optional=_FILES)
    log_commit(model, folder, hub)
    if kind is not ModelKind.IMAGE_CLASSIFIER and not any(folder.rglob("*.safetensors")):
        fetch_more(model, folder, [f"{_ONNX}*"], hub)
    if kind is not ModelKind.IMAGE_CLASSIFIER and not any(folder.rglob("tokenizer.json")):
        fetch_more(model, folder, ["*.txt", "*.model", "*vocab.json"], hub)  # Then its vocabulary is not optional.
    try:
        if kind is ModelKind.IMAGE_CLASSIFIER:
            return _load_image_model(folder, context)
        return _load_text_model(folder, kind, context)
    except (StartupError, ImportError):
        raise
    except Exception as error:  # transformers raises many kinds of exception for files that it cannot use.
        raise StartupError(f"{model} cannot be loaded: {' '.join(str(error).split())[:600]}") from error


def _files(folder: Path) -> list[Path]:
    return sorted({path for pattern in (*_FILES, "*/config.json") for path in folder.glob(pattern)})


def _load_network(folder: Path, loader: Any, context: DeviceContext) -> tuple[_Network, Any]:
    """Return a function that computes the model's first output for a batch, and its transformers config."""
    options = {"trust_remote_code": False, "local_files_only": True}
    if not any(folder.glob("*.safetensors")) and (folder / _ONNX).exists():
        from trunkline_worker.oneshot.backends.onnx import OnnxGraph

        graph = OnnxGraph(folder / _ONNX, context)
        names = [spec.name for spec in graph.inputs]

        def run_onnx(batch: dict[str, Tensor]) -> Tensor:
            first, *_ = graph.run([to_array(batch[name]) for name in names]).values()
            return torch.from_numpy(first).to(context.device)

        return run_onnx, transformers.AutoConfig.from_pretrained(folder, **options)

    dtype = context.dtype or (torch.float32 if context.device.type == "cpu" else "auto")
    module, loading_info = loader.from_pretrained(
        folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(name for name in loading_info["missing_keys"] if not name.startswith("pooler.")):
        raise StartupError(f"{folder} has no weights for {', '.join(missing[:5])}")
    module = module.to(context.device).eval()
    if context.uses_kernels:
        use_kernels(module, context.threads, context.cache_dir)
    accepted = inspect.signature(module.forward).parameters

    def run_torch(batch: dict[str, Tensor]) -> Tensor:
        inputs = {name: each.to(module.dtype) if each.is_floating_point() else each for name, each in batch.items()}
        output: Tensor = module(**{name: each for name, each in inputs.items() if name in accepted})[0]
        return output

    return run_torch, module.config


def _classifier_outputs(logits: Tensor, config: Any) -> Tensors:
    """Turn a classifier's logits into its three outputs: logits, probabilities and the best label."""
    logits = logits.float()
    outputs = {"logits": to_array(logits), "probabilities": to_array(label_activation(config)(logits))}
    best = [str(config.id2label[index]).encode() for index in np.argmax(outputs["logits"], axis=1).tolist()]
    return outputs | {"label": strings(best)[:, None]}


def _load_image_model(folder: Path, context: DeviceContext) -> LoadedBackend:
    from trunkline_worker.oneshot.backends.image import ImageBackend

    network, config = _load_network(folder, transformers.AutoModelForImageClassification, context)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    backend = ImageBackend(
        processor, lambda pixels: _classifier_outputs(network({"pixel_values": pixels}), config), context
    )
    return LoadedBackend(
        backend=backend,
        files=_files(folder),
        description=f"{config.num_labels} labels",
        input_names=("image",),
        labels=dict.fromkeys(("logits", "probabilities"), labels_of(config)),
    )


def _load_text_model(folder: Path, kind: ModelKind, context: DeviceContext) -> LoadedBackend:
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("0_*/*.safetensors"))
    files = _files(folder) + ([] if has_weights else list(folder.glob(_ONNX)))
    return load_text_model(folder, kind, context, files, _load_text_network)


def _load_text_network(folder: Path, loader: Any, context: DeviceContext) -> Network | PackedEncoder:
    return load_encoder(folder, loader, context) or _load_network(folder, loader, context)[0]
