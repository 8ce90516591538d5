"""Reads the settings that sentence-transformers saves beside a model. Each key is obeyed, or refused by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline_worker.models.settings import Settings

MODEL_FILE = "config_sentence_transformers.json"
# The library reads the first of these that exists.
_MODULE_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# For each task, the output of transformers that it takes, and the name under which it passes that on.
_TASK_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# Arguments for loading the model or its tokenizer that cannot change an answer here.
_NEUTRAL_LOADING = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache", "padding_side")
_NEUTRAL_TOKENIZING: dict[str, tuple[object, ...]] = {
    "padding": (True, "longest", "max_length"),
    "padding_side": ("left", "right"),
    "truncation": (True, "longest_first"),
    "add_special_tokens": (True,),
    "return_tensors": ("pt",),
}


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """From config_sentence_transformers.json."""

    prompts: Mapping[str, str]
    default_prompt: str
    truncate_dim: int  # 0 keeps every value.
    similarity: str
    file: Settings


@dataclass(frozen=True, kw_only=True)
class TransformerSettings:
    """From sentence_bert_config.json. A length of 0 is not set."""

    task: str
    max_seq_length: int
    fixed_length: int  # It overrides all the other lengths.
    lengths: Mapping[str, int]  # For "query" and "document".
    lowercase: bool
    message_format: str | None  # "flat", "structured" or "auto" if texts go through the chat template.
    template_variables: Mapping[str, Any]
    restores_suffix: bool  # Whether truncation keeps the template's closing tokens.
    file: Settings


def optional_settings(path: Path) -> Settings:
    return Settings.read(path) if path.exists() else Settings({}, path.name)


def refuse_unread(settings: Settings, neutral: Collection[str] = ()) -> None:
    """Refuse a key that nothing has read, because the library that saved it might answer differently for it."""
    for key, value in settings.values.items():
        if value is not None and key not in settings.keys_read and key not in neutral:
            raise settings.refuse(key, "this setting is not supported; remove it if the model does not depend on it")


def read_model_settings(folder: Path) -> ModelSettings:
    settings = optional_settings(folder / MODEL_FILE)
    if settings.get("model_type", "SentenceTransformer") not in ("SentenceTransformer", "CrossEncoder"):
        raise settings.refuse("model_type", "supported: SentenceTransformer, CrossEncoder")
    saved = _child(settings, "prompts")
    prompts = {name: saved.get(name, "") for name in ("query", "document", *saved.values)}
    if (default := settings.get("default_prompt_name", "")) and default not in prompts:
        raise settings.refuse("default_prompt_name", f"expected one of the prompts: {', '.join(prompts)}")
    if (similarity := settings.get("similarity_fn_name", "cosine").removesuffix("_product")) not in _SIMILARITIES:
        raise settings.refuse("similarity_fn_name", f"supported: {', '.join(_SIMILARITIES)}")
    truncate_dim = _optional_size(settings, "truncate_dim")
    refuse_unread(settings, ("__version__", "requirements", "activation_fn", "keep_in_fp32_modules"))
    return ModelSettings(
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        truncate_dim=truncate_dim,
        similarity=similarity,
        file=settings,
    )


def read_transformer_settings(folder: Path, default_task: str) -> TransformerSettings:
    name = next((each for each in _MODULE_FILES if (folder / each).exists()), _MODULE_FILES[0])
    settings = optional_settings(folder / name)
    if (task := settings.get("transformer_task", default_task)) not in _TASK_OUTPUTS:
        raise settings.refuse("transformer_task", f"supported: {', '.join(_TASK_OUTPUTS)}")
    settings.require("module_output_name", _TASK_OUTPUTS[task][1])
    max_seq_length = _optional_size(settings, "max_seq_length")
    for key in ("tokenizer_args", "processor_kwargs"):
        max_seq_length = _optional_size(arguments := _child(settings, key), "model_max_length") or max_seq_length
        refuse_unread(arguments, _NEUTRAL_LOADING)
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        refuse_unread(_child(settings, key), (*_NEUTRAL_LOADING, "add_pooling_layer"))

    message_format = _read_modalities(_child(settings, "modality_config"), task)
    processing = _child(settings, "processing_kwargs")
    text, common, template = (_child(processing, key) for key in ("text", "common", "chat_template"))
    refuse_unread(processing, ("image", "audio", "video"))
    text_length, common_length, template_length = map(_read_tokenizing, (text, common, template))
    if message_format and common_length:
        raise common.refuse("max_length", "with a chat template, give it under text")
    restores_suffix = template.get("restore_suffix", True)
    refuse_unread(text, ("logits_to_keep",))
    refuse_unread(common)
    if reserved := template.values.keys() & {"tokenize", "return_dict", "tokenizer_kwargs", "conversation"}:
        raise template.refuse(min(reserved), "this setting is not supported")

    lengths = {each: _optional_size(settings, f"{each}_length") for each in ("query", "document")}
    lowercase = settings.get("do_lower_case", False)
    refuse_unread(settings, ("unpad_inputs", "backend"))
    return TransformerSettings(
        task=task,
        max_seq_length=max_seq_length,
        fixed_length=(template_length if message_format else common_length) or text_length,
        lengths=lengths,
        lowercase=lowercase,
        message_format=message_format,
        template_variables={key: value for key, value in template.values.items() if key not in template.keys_read},
        restores_suffix=restores_suffix,
        file=settings,
    )


def _read_modalities(modalities: Settings, task: str) -> str | None:
    """Return the format of the chat messages that texts become, or None if they are tokenized as they are."""
    message_format = None
    for name in modalities.values:
        if name not in ("text", "message"):
            raise modalities.refuse(name, "only text models are supported; export a multimodal one to ONNX")
        modality = _child(modalities, name)
        modality.require("method", "forward")
        modality.require("method_output_name", _TASK_OUTPUTS[task][0])
        if name == "message":
            message_format = modality.get("format", "auto")
            if message_format not in ("flat", "structured", "auto"):
                raise modality.refuse("format", "supported: flat, structured")
        refuse_unread(modality)
    return message_format


def _read_tokenizing(arguments: Settings) -> int:
    """Check the arguments for the tokenizer's call, and return their `max_length`."""
    for key, neutral in _NEUTRAL_TOKENIZING.items():
        arguments.keys_read.add(key)
        if arguments.values.get(key, neutral[0]) not in neutral:
            raise arguments.refuse(key, f"supported: {', '.join(map(str, neutral))}")
    return _optional_size(arguments, "max_length")


def _child(settings: Settings, key: str) -> Settings:
    return Settings(settings.get(key, {}), f"{settings.source}, {key}")


def _optional_size(settings: Settings, key: str) -> int:
    return 0 if settings.values.get(key) is None else settings.size(key)
