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
from trunkline_worker.model_flags import HubOptions
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.hub import fetch, fetch_more, log_commit
from trunkline_worker.oneshot.backend import LoadedBackend, Tensors, strings
from trunkline_worker.oneshot.backends.cpu_linear import use_kernels
from trunkline_worker.oneshot.backends.pooling import activation_named, read_modules, read_pooling
from trunkline_worker.oneshot.backends.text import TextBackend
from trunkline_worker.oneshot.backends.tokenizing import TextConfig
from trunkline_worker.oneshot.device import DeviceContext, to_array
from trunkline_worker.oneshot.encoder.loading import load_encoder
from trunkline_worker.oneshot.loading.kinds import ModelKind

_FILES = ("*.json", "*.txt", "*.model", "model*.safetensors", "*/model.safetensors")
# Those patterns also match other runtimes' exports. An offline cache needs only these, where the repository has them.
_NEEDED_FILES = (
    *("config.json", "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "model*.safetensors", "[0-9]_*/*.json"),
    "[0-9]_*/model.safetensors",
)
_ONNX = "onnx/model.onnx"
_NO_LIMIT = 10**9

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


def _optional_settings(path: Path) -> Settings:
    return Settings.read(path) if path.exists() else Settings({}, path.name)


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
    is_multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
    outputs = {
        "logits": to_array(logits),
        "probabilities": to_array(logits.sigmoid() if is_multi_label else logits.softmax(1)),
    }
    best = [str(config.id2label[index]).encode() for index in np.argmax(outputs["logits"], axis=1).tolist()]
    return outputs | {"label": strings(best)[:, None]}


def _labels(config: Any) -> dict[str, list[str]]:
    """Return a classifier's labels, for each output that has one column per class."""
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    return {"logits": labels, "probabilities": labels}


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
        labels=_labels(config),
    )


def _load_text_model(folder: Path, kind: ModelKind, context: DeviceContext) -> LoadedBackend:
    modules = read_modules(folder) if (folder / "modules.json").exists() else []
    if kind is not ModelKind.EMBEDDING and len(modules) > 1:
        raise StartupError(f"{folder / 'modules.json'}: a reranker or classifier can list only a Transformer module")
    pooling = read_pooling(modules, context.device) if kind is ModelKind.EMBEDDING else None
    encoder = modules[0][1] if modules else folder
    loader = transformers.AutoModel if pooling else transformers.AutoModelForSequenceClassification
    network, config = load_encoder(encoder, loader, context) or _load_network(encoder, loader, context)
    model_settings = _optional_settings(folder / "config_sentence_transformers.json")
    input_names = ("query", "document") if kind is ModelKind.RERANKER else ("text",)
    text_config, uses_type_ids = _read_text_config(encoder, model_settings, config, input_names)
    if pooling and text_config.prompt and not pooling.include_prompt:
        raise StartupError(f"{folder}: include_prompt = false is not supported with a default prompt")
    activation = _reranker_activation(encoder, model_settings) if kind is ModelKind.RERANKER else None

    def finish(output: Tensor, batch: dict[str, Tensor]) -> Tensors:
        if pooling is not None:
            return {"embedding": to_array(pooling(output, batch["attention_mask"]))}
        return (
            _classifier_outputs(output, config)
            if activation is None
            else {"score": to_array(activation(output.float()))}
        )

    labels = _labels(config) if kind is ModelKind.TEXT_CLASSIFIER else {}
    if pooling:
        description = f"pooling {pooling.description}"
    elif labels:
        description = f"{config.num_labels} labels"
    else:
        description = f"score activation {activation}"
    onnx_files = [] if any(encoder.glob("*.safetensors")) else list(folder.glob(_ONNX))
    return LoadedBackend(
        backend=TextBackend(text_config, network, finish, context, uses_type_ids),
        files=_files(folder) + onnx_files,
        description=description,
        input_names=input_names,
        max_length=text_config.max_length,
        labels=labels,
    )


def _read_text_config(
    folder: Path, model_settings: Settings, config: Any, input_names: tuple[str, ...]
) -> tuple[TextConfig, bool]:
    """Return how to tokenize for a model, and whether the model uses the tokenizer's token type ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    module_settings = _optional_settings(folder / "sentence_bert_config.json")
    if module_settings.get("transformer_task", "feature-extraction") not in (
        "feature-extraction",
        "sequence-classification",
    ):
        raise module_settings.refuse("transformer_task", "supported: feature-extraction, sequence-classification")
    positions = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
    max_length = min(module_settings.size("max_seq_length", min(tokenizer.model_max_length, _NO_LIMIT)), positions)
    if max_length == _NO_LIMIT:
        raise StartupError(
            f"{folder} does not give a maximum input length; set model_max_length in its tokenizer_config.json"
        )
    prompt = Settings(model_settings.get("prompts", {}), model_settings.source).get(
        model_settings.get("default_prompt_name", ""), ""
    )
    pad_ids = getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0
    text_config = TextConfig(
        tokenizer=tokenizer.backend_tokenizer,
        input_names=input_names,
        max_length=max_length,
        pad_id=next(each for each in pad_ids if each is not None),
        truncates_left=tokenizer.truncation_side == "left",
        prompt=prompt,
        lowercase=module_settings.get("do_lower_case", False),
    )
    return text_config, "token_type_ids" in tokenizer.model_input_names


def _reranker_activation(folder: Path, model_settings: Settings) -> torch.nn.Module:
    """Find a reranker's activation, which sentence-transformers has stored in three places. The newest wins."""
    config = Settings.read(folder / "config.json")
    nested = Settings(config.get("sentence_transformers", {}), config.source)
    for settings, key in (
        (model_settings, "activation_fn"),
        (nested, "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if name := settings.get(key, ""):
            return activation_named(name, settings, key)
    return torch.nn.Sigmoid()
