"""Tiny decoders for sentence-transformers to save, and a way to call a loaded text model with options."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import CACHE_DIR
from trunkline_protos.v1.worker_pb2 import InferRequest
from trunkline_worker.config import BatchingConfig, EngineConfig, WorkerConfig
from trunkline_worker.oneshot.backend import strings
from trunkline_worker.startup.models import load_models

END, PAD, YES, NO = 256, 257, 7, 9
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}{{ task }}{{ tone }}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PARTS = "{% for m in messages %}[{{ m.role }}]{{ m.content[0].text }}{% endfor %}<end>"
USERS_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}<end>"


def save_decoder(
    folder, kind=transformers.AutoModel, template=None, max_length=64, family=transformers.Qwen3Config, **config
):
    """Its tokenizer has a token for each byte, and ends a text with <end>."""
    vocabulary = {each: index for index, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", "$A <end> $B <end>", [("<end>", END)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        pad_token="<pad>",
        model_max_length=max_length,
        chat_template=template,
    ).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 272}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": PAD}
    torch.manual_seed(0)
    kind.from_config(family(**sizes | config)).save_pretrained(folder)
    return folder


def load_all(*folders, name=None, batching=(), **flags):
    """Load models as a worker does. By default they run in float32."""
    flags = {"device": "cpu", "dtype": "float32", "threads": 1, "served_model_name": name and (name,)} | flags
    engine, batching = EngineConfig("", CACHE_DIR, **flags), BatchingConfig(**{"max_batch_size": 4, **dict(batching)})
    return load_models(WorkerConfig(models=tuple(map(str, folders)), engine=engine, batching=batching))


def load(folder, **options):
    return load_all(folder, **options).one_shots[0]


def call(model, output, options=(), truncate=True, **columns):
    """Run the texts in one batch, and return one of the outputs."""
    inputs = {name: strings([text.encode() for text in each]) for name, each in columns.items()}
    items = model.prepare(inputs, InferRequest(truncate=truncate, text_options=dict(options)))
    return np.concatenate([part[output] for part in model.backend.run([item.payload for item in items])])
