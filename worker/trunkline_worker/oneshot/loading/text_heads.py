"""Works out what follows a text model's transformer, from its kind and its sentence-transformers modules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from trunkline_worker.config import StartupError
from trunkline_worker.models.settings import Settings
from trunkline_worker.oneshot.loading.kinds import ModelKind
from trunkline_worker.oneshot.texts import answers
from trunkline_worker.oneshot.texts.pooling import (
    EMBEDDING,
    SCORES,
    Pooling,
    activation_named,
    read_pooling,
    read_score_tokens,
)
from trunkline_worker.oneshot.texts.saved import ModelSettings, TransformerSettings

_ENCODER_DECODERS = ("t5", "mt5", "umt5")  # Only their encoders embed.


@dataclass(frozen=True, kw_only=True)
class Head:
    """With neither `pooling` nor `score_tokens`, the transformer's own classifier gives the values."""

    loader: Any  # The transformers class that loads the network.
    answer: answers.Answer
    description: str
    pooling: Pooling | None = None
    score_tokens: list[int] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)


def read_head(
    kind: ModelKind,
    modules: list[tuple[str, Path]],
    config: Any,
    model: ModelSettings,
    module: TransformerSettings,
    device: torch.device,
) -> Head:
    """`config` is transformers'."""
    names = [name for name, _ in modules]
    pools = kind is ModelKind.EMBEDDING or (kind is ModelKind.RERANKER and module.task == "feature-extraction")
    if pools:
        module.file.require("transformer_task", "feature-extraction")
        return _pooling_head(kind, modules, config, model, device)
    if module.task == "text-generation":
        if kind is not ModelKind.RERANKER or names != ["Transformer", "LogitScore"]:
            raise StartupError(f"modules.json: text-generation needs Transformer and LogitScore; found {names}")
        activation = _activation(config, model, torch.nn.Sigmoid())
        tokens = read_score_tokens(modules[1][1], config.get_text_config().vocab_size)
        return Head(
            loader=transformers.AutoModelForCausalLM,
            answer=answers.ScoreAnswer(activation),
            description=f"score from the logits of tokens {tokens}, activation {activation}",
            score_tokens=tokens,
        )
    if len(modules) > 1:
        raise StartupError(f"modules.json: a model with its own classifier can list only Transformer; found {names}")
    return _classifier_head(kind, config, model)


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def label_activation(config: Any) -> Callable[[Tensor], Tensor]:
    is_multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return torch.sigmoid if is_multi_label else partial(torch.softmax, dim=1)


def _pooling_head(
    kind: ModelKind, modules: list[tuple[str, Path]], config: Any, model: ModelSettings, device: torch.device
) -> Head:
    is_reranker = kind is ModelKind.RERANKER
    pooling = read_pooling(modules, device, SCORES if is_reranker else EMBEDDING)
    answer: answers.Answer = answers.EmbeddingAnswer(normalizes=pooling.normalizes, truncate_dim=model.truncate_dim)
    description = f"pooling {pooling.description}" + f", first {model.truncate_dim} values" * bool(model.truncate_dim)
    if is_reranker:
        if (last := Settings.read(modules[-1][1] / "config.json")).size("out_features") != 1:
            raise last.refuse("out_features", "a reranker gives one score; export any other cross-encoder to ONNX")
        answer = answers.ScoreAnswer(activation := _activation(config, model, torch.nn.Sigmoid()))
        description += f", score activation {activation}"
    has_decoder = config.model_type in _ENCODER_DECODERS
    loader = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    return Head(loader=loader, answer=answer, description=description, pooling=pooling)


def _classifier_head(kind: ModelKind, config: Any, model: ModelSettings) -> Head:
    labels, loader = labels_of(config), transformers.AutoModelForSequenceClassification
    if kind is ModelKind.RERANKER:
        activation = _activation(config, model, torch.nn.Sigmoid())
        return Head(loader=loader, answer=answers.ScoreAnswer(activation), description=f"score activation {activation}")
    description = f"{len(labels)} labels"
    if kind is ModelKind.TOKEN_CLASSIFIER:
        token_loader = transformers.AutoModelForTokenClassification
        return Head(loader=token_loader, answer=answers.TokenAnswer(labels), description=description, labels=labels)
    # A cross-encoder with several labels is saved with Identity, whose result is the `logits` output.
    saved = _activation(config, model, torch.nn.Identity())
    answer = answers.LabelAnswer(labels, label_activation(config) if isinstance(saved, torch.nn.Identity) else saved)
    return Head(loader=loader, answer=answer, description=description, labels=labels)


def _activation(config: Any, model: ModelSettings, default: torch.nn.Module) -> torch.nn.Module:
    """Find a cross-encoder's activation, which sentence-transformers has stored in three places. The newest wins."""
    values = Settings(vars(config), "config.json")
    nested = Settings(values.get("sentence_transformers", {}), values.source)
    for settings, key in (
        (model.file, "activation_fn"),
        (nested, "activation_fn"),
        (values, "sbert_ce_default_activation_function"),
    ):
        if name := settings.get(key, ""):
            return activation_named(name, settings, key)
    return default
