"""Puts a text model together: its saved settings, its tokenizer, and the network that suits it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from trunkline_protos.v1.worker_pb2 import TextModelInfo
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.backend import TOKEN_COUNT, LoadedBackend, Tensors, UnsupportedDecoderError
from trunkline_worker.oneshot.backends.text import Network, TextBackend, split_rows
from trunkline_worker.oneshot.device import DeviceContext, to_array
from trunkline_worker.oneshot.encoder.passes import PackedEncoder
from trunkline_worker.oneshot.loading.kinds import ModelKind
from trunkline_worker.oneshot.loading.text_heads import Head, read_head
from trunkline_worker.oneshot.texts import saved
from trunkline_worker.oneshot.texts.answers import VALUES, Row
from trunkline_worker.oneshot.texts.decoder import DecoderRunner, read_head_rows
from trunkline_worker.oneshot.texts.model import RowRunner, TextModel
from trunkline_worker.oneshot.texts.pooling import read_modules
from trunkline_worker.oneshot.texts.reader import ReaderConfig, TextReader
from trunkline_worker.oneshot.texts.tokenizer_files import load_reader_config

logger = logging.getLogger(__name__)

# In these families, our final states are transformers' `last_hidden_state`, and a logit is one dot product with them.
_ENGINE_TYPES = ("qwen3", "qwen2", "llama", "mistral")

LoadNetwork = Callable[[Path, Any, DeviceContext], Network | PackedEncoder]  # Takes a transformers class.


def load_text_model(
    folder: Path, kind: ModelKind, context: DeviceContext, files: list[Path], load_network: LoadNetwork
) -> LoadedBackend:
    """`files` are those of the model's revision."""
    modules = read_modules(folder) if (folder / "modules.json").exists() else []
    source = modules[0][1] if modules else folder
    settings = saved.read_model_settings(folder)
    default_task = "feature-extraction" if kind is ModelKind.EMBEDDING else "sequence-classification"
    module = saved.read_transformer_settings(source, default_task)
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, local_files_only=True)
    input_names = ("query", "document") if kind is ModelKind.RERANKER else ("text",)
    # A plain encoder keeps the vectors that release 0.1.0 gave, whatever template its tokenizer has.
    infers_template = not modules and kind is ModelKind.RERANKER
    reader, uses_type_ids = load_reader_config(source, config, settings, module, input_names, infers_template)

    head_on = partial(read_head, kind, modules, config, settings, module)
    head = head_on(torch.device("cpu"))
    description = head.description + ", chat template" * bool(reader.template)
    if decoder := _start_engine(source, kind, config, head, reader, context):
        description += ", on the language-model engine with its prefix cache"
    elif context.device.type != "cpu":
        head = head_on(context.device)
    backend = TextModel(
        reader=TextReader(reader),
        runner=decoder or _load_runner(source, head, reader, uses_type_ids, context, load_network),
        answer=head.answer,
        info=TextModelInfo(similarity=settings.similarity, labels=head.labels),
        pools_prompt=head.pooling is None or head.pooling.include_prompt,
        kv_cache_tokens=decoder.max_length if decoder else None,
    )
    if reader.template or settings.truncate_dim or module.fixed_length:
        # Release 0.1.0 ignored these, so its workers must not pass for the same revision.
        files = [*files, source / "config.json", *source.glob("chat_template.jinja")]
    return LoadedBackend(
        backend=backend,
        files=files,
        description=description,
        input_names=input_names,
        max_length=reader.text.max_length,
        labels=dict.fromkeys(("logits", "probabilities"), head.labels) if kind is ModelKind.TEXT_CLASSIFIER else {},
    )


def _start_engine(
    folder: Path, kind: ModelKind, config: Any, head: Head, reader: ReaderConfig, context: DeviceContext
) -> DecoderRunner | None:
    """Load a decoder on the language-model engine, if only its last token's state matters."""
    if config.model_type not in _ENGINE_TYPES or context.open_decoder is None:
        return None
    longest = max([reader.text.max_length, *reader.lengths.values()])
    try:
        if kind is ModelKind.TOKEN_CLASSIFIER or (head.pooling and head.pooling.modes != ["lasttoken"]):
            raise UnsupportedDecoderError("it needs the state of every token")
        if "quantization_config" in vars(config) and head.pooling is None:
            raise UnsupportedDecoderError("its head may be quantized")
        engine = context.open_decoder(folder, config, longest, context.quantization)
    except UnsupportedDecoderError as error:
        logger.info("%s cannot run on the language-model engine, so it has no prefix cache: %s", folder, error)
        return None
    if engine.max_length < longest:
        logger.warning(
            "%s takes texts of %d tokens, but its KV cache holds only %d; raise --pooling-kv-cache-tokens",
            folder,
            longest,
            engine.max_length,
        )
    if pooling := head.pooling:
        return DecoderRunner(engine, lambda state: pooling.pool(state[None]))
    if head.score_tokens:
        names = ["lm_head.weight", *["embed_tokens.weight"] * config.tie_word_embeddings]
        rows = read_head_rows(folder, names, head.score_tokens)
        return DecoderRunner(engine, partial(torch.mv, rows[:1] - rows[1:].sum(0)))
    # transformers classifies the last token that is not the padding token.
    return DecoderRunner(engine, partial(torch.mv, read_head_rows(folder, ["score.weight"])), config.pad_token_id)


def _load_runner(
    folder: Path, head: Head, reader: ReaderConfig, uses_type_ids: bool, context: DeviceContext, load: LoadNetwork
) -> RowRunner:
    if head.score_tokens:
        return _LogitRunner.load(folder, head, context)
    network = load(folder, head.loader, context)

    def finish(output: Tensor, rows: Sequence[Row]) -> Tensors:
        if head.pooling is not None:
            output = head.pooling(output, [len(row.ids) for row in rows], [row.prompt_length for row in rows])
        return {VALUES: to_array(output.float())}

    return TextBackend(reader.text.pad_id, network, finish, context, uses_type_ids)


@dataclass(frozen=True)
class _LogitRunner:
    """Scores with a language model that is not on the engine. Rows run one by one, so only last logits are computed."""

    is_packed = False
    module: Any
    tokens: list[int]
    context: DeviceContext

    @classmethod
    def load(cls, folder: Path, head: Head, context: DeviceContext) -> "_LogitRunner":
        if context.quantization:
            raise StartupError(f"--quantization {context.quantization}: {folder} runs on transformers")
        dtype = context.dtype or (torch.float32 if context.device.type == "cpu" else "auto")
        module, loading_info = head.loader.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            trust_remote_code=False,
            local_files_only=True,
        )
        if missing := sorted(loading_info["missing_keys"]):
            raise StartupError(f"{folder} has no weights for {', '.join(missing[:5])}")
        return cls(module.to(context.device).eval(), head.score_tokens, context)

    def run(self, payloads: Sequence[Row]) -> list[Tensors]:
        scores = []
        with self.context.own_stream():
            for row in payloads:
                ids = torch.from_numpy(row.ids).to(self.context.device, torch.int64)[None]
                logits = self.module(input_ids=ids, logits_to_keep=1, use_cache=False).logits[0, -1, self.tokens]
                scores.append(logits[:1].float() - logits[1:].float().sum())
            values = to_array(torch.stack(scores))
        return split_rows({VALUES: values, TOKEN_COUNT: np.array([[len(row.ids)] for row in payloads], np.int32)})
