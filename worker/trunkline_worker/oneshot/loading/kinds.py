"""Finds out what kind of model a name refers to. This does not import torch, so the supervisor can use it too."""

import contextlib
import json
import os
import re
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

from trunkline_worker.config import StartupError
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.models.weights.hub import fetch

FILE_SUFFIXES = (".onnx", ".pt2", ".pt", ".pth", ".plan", ".engine", ".trt")

_ADAPTER_FILE, _SAVED_FILE = "adapter_config.json", "config_sentence_transformers.json"
_EXPORT = "export it to ONNX (with optimum-cli export onnx, or torch.onnx.export) and serve the .onnx file"
_POOL = "to embed with it, save it with sentence-transformers, which adds a pooling module, and serve that folder"
# What a model is, by the end of its architecture's name, or by its sentence-transformers type.
_UNSERVED = {
    "SparseEncoder": "a sparse encoder",
    "MultiVectorEncoder": "a multi-vector encoder",
    "ColBERT": "a multi-vector encoder",
    "ForRetrieval": "a multi-vector encoder",
    "ForQuestionAnswering": "an extractive question-answering model",
    "ForMaskedLM": "a masked language model",
    "ForPreTraining": "a model with a pre-training head",
    "ForObjectDetection": "an object detector",
    "Segmentation": "an image segmentation model",
    "ForCTC": "a speech recognizer",
    "WhisperForConditionalGeneration": "a speech recognizer",
    "CLIPModel": "an image and text embedder",
    "SiglipModel": "an image and text embedder",
}


class ModelKind(Enum):
    """The values are the task names that the API reports."""

    LANGUAGE = "generate"
    EMBEDDING = "embed"
    RERANKER = "rerank"
    TEXT_CLASSIFIER = "classify-text"
    TOKEN_CLASSIFIER = "classify-tokens"
    IMAGE_CLASSIFIER = "classify-image"
    FILE = "tensors"


def find_kind(model: str, hub: HubOptions | None = None) -> ModelKind:
    """Raises for a kind that is not served. What is not recognized is left for the language-model loader to explain."""
    if model.endswith(FILE_SUFFIXES) and not os.path.isdir(os.path.expanduser(model)):
        if hub and hub.revision:
            raise StartupError(f"--revision is for a Hugging Face id, but {model} is a file")
        return ModelKind.FILE
    folder = fetch(model, ["config.json", "modules.json"], hub, optional=[_ADAPTER_FILE, _SAVED_FILE])
    if not (folder / _ADAPTER_FILE).exists():
        return _kind_of(model, folder)
    task = _read_object(folder / _ADAPTER_FILE).get("task_type")
    if task in (None, "CAUSAL_LM") and not (folder / "modules.json").exists():
        base, revision = base_of_adapter(model, folder)
        try:
            folder = fetch(base, ["config.json", "modules.json"], replace(hub or HubOptions(), revision=revision))
        except StartupError as error:
            raise StartupError(f"the base model of the adapter {model}: {error}") from error
        if _kind_of(base, folder) is ModelKind.LANGUAGE:
            return ModelKind.LANGUAGE
    raise StartupError(
        f"{model} has {_ADAPTER_FILE}, and adapters are applied only to models that generate text; merge it into its "
        "base model with peft's merge_and_unload, and serve the result"
    )


def base_of_adapter(model: str, folder: Path) -> tuple[str, str | None]:
    """Returns the base model and its revision. As in transformers, one in the adapter's own local folder wins."""
    if os.path.isdir(os.path.expanduser(model)) and (folder / "config.json").exists():
        return model, None
    settings = _read_object(folder / _ADAPTER_FILE)
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (isinstance(base, str) and base and base.isprintable()):
        raise StartupError(
            f"{model}: {_ADAPTER_FILE} is not a JSON object with a base_model_name_or_path; "
            f"serve the base model with --enable-lora --lora-modules NAME={model}"
        )
    return base, revision if isinstance(revision, str) and not os.path.isdir(os.path.expanduser(base)) else None


def _kind_of(model: str, folder: Path) -> ModelKind:
    config, has_modules = _read_object(folder / "config.json"), (folder / "modules.json").exists()
    saved_type = str(_read_object(folder / _SAVED_FILE).get("model_type")) if has_modules else ""
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    if saved_type in _UNSERVED:
        raise StartupError(f"{model} is {_UNSERVED[saved_type]} ({saved_type}), which is not served; {_EXPORT}")
    if config.get("model_type") == "timm_wrapper" or "pretrained_cfg" in config:
        raise StartupError(f"{model} is a timm model, which is not served; {_EXPORT}")
    if kind := _classifier_kind(architecture, config):
        return kind
    if has_modules:
        return ModelKind.RERANKER if saved_type == "CrossEncoder" else ModelKind.EMBEDDING
    if architecture.endswith("Model") and "bert" in architecture.lower() and "LMHead" not in architecture:
        return ModelKind.EMBEDDING
    if what := _describe_unserved(architecture, config):
        may_pool = "vocab_size" in config and architecture.endswith(("ForMaskedLM", "ForPreTraining", "Model"))
        advice = f"{_POOL}; otherwise, {_EXPORT}" if may_pool else _EXPORT
        raise StartupError(f"{model} is {what} ({architecture[:100]}), which is not served; {advice}")
    return ModelKind.LANGUAGE


def _classifier_kind(architecture: str, config: dict[str, Any]) -> ModelKind | None:
    if architecture.endswith("ForSequenceClassification"):
        labels = config.get("id2label")
        has_one_label = len(labels) == 1 if isinstance(labels, dict) else config.get("num_labels") == 1
        return ModelKind.RERANKER if has_one_label else ModelKind.TEXT_CLASSIFIER
    if architecture.endswith("ForTokenClassification"):
        return ModelKind.TOKEN_CLASSIFIER
    return ModelKind.IMAGE_CLASSIFIER if architecture.endswith("ForImageClassification") else None


def _describe_unserved(architecture: str, config: dict[str, Any]) -> str | None:
    for ending, what in _UNSERVED.items():
        if architecture.endswith(ending):
            return what
    if config.get("is_encoder_decoder") is True:
        return "an encoder-decoder model"
    if "auto_map" in config or "LMHead" in architecture:  # Models with their own code follow no naming rule.
        return None
    task = re.search(r"For([A-Z]\w{0,60})$", architecture)
    if task and not task[1].endswith(("LM", "Generation")):
        return "a model for " + " ".join(re.findall("[A-Z][^A-Z]*", task[1])).lower()
    return "a model with no head" if architecture.endswith("Model") else None


def _read_object(path: Path) -> dict[str, Any]:
    """A loader explains what is wrong with a file that cannot be read."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(values := json.loads(path.read_bytes()), dict):
            return values
    return {}
