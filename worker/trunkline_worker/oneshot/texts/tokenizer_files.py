"""Loads a text model's tokenizer and chat template, and applies its saved settings to them."""

import logging
from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers

from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.backends.tokenizing import TextConfig
from trunkline_worker.oneshot.texts.reader import ReaderConfig
from trunkline_worker.oneshot.texts.saved import ModelSettings, TransformerSettings
from trunkline_worker.oneshot.texts.template import ChatTemplate

logger = logging.getLogger(__name__)

_NO_LIMIT = 10**9


def load_reader_config(
    folder: Path,
    config: Any,
    model: ModelSettings,
    module: TransformerSettings,
    input_names: tuple[str, ...],
    infers_template: bool,
) -> tuple[ReaderConfig, bool]:
    """Also returns whether the model uses token type ids. `infers_template` takes any template that a tokenizer has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    positions = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
    positions = _NO_LIMIT if positions < 0 else positions
    max_length = min(module.fixed_length or module.max_seq_length or tokenizer.model_max_length, positions, _NO_LIMIT)
    if max_length == _NO_LIMIT:
        raise StartupError(
            f"{folder} does not give a maximum input length; set model_max_length in its tokenizer_config.json"
        )
    backend = tokenizer.backend_tokenizer
    if module.lowercase:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(_is_set, [backend.normalizer])])
    pad_ids = getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0
    text = TextConfig(
        tokenizer=backend,
        input_names=input_names,
        max_length=max_length,
        pad_id=next(each for each in pad_ids if each is not None),
        truncates_left=tokenizer.truncation_side == "left",
        prompt=model.default_prompt,
    )
    reader = ReaderConfig(
        text=text,
        prompts=model.prompts,
        lengths={task: min(n, positions) for task, n in module.lengths.items() if n and not module.fixed_length},
        template=_load_template(tokenizer, module, len(input_names), infers_template),
        restores_suffix=module.restores_suffix,
        special_ids=frozenset(tokenizer.all_special_ids),
    )
    return reader, "token_type_ids" in tokenizer.model_input_names


def _is_set(normalizer: object) -> bool:
    return normalizer is not None


def _load_template(tokenizer: Any, module: TransformerSettings, num_texts: int, infers: bool) -> ChatTemplate | None:
    if module.message_format is None and not (infers and tokenizer.chat_template):
        return None
    if not tokenizer.chat_template:
        raise module.file.refuse("modality_config", "it needs a chat template, and the tokenizer has none")
    template = ChatTemplate(tokenizer, module.message_format or "auto", module.template_variables, num_texts)
    if template.shows_texts:
        return template
    roles = "the roles query and document" if num_texts == 2 else "a user's message"
    if module.message_format is not None:
        raise module.file.refuse("modality_config", f"the chat template does not render {roles}")
    logger.info("The tokenizer's chat template is not used, because it does not render %s", roles)
    return None
