"""Tiny encoders of every family with perturbed weights, and their outputs from transformers."""

import numpy as np
import torch
import transformers

from tests.support import CACHE_DIR
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.encoder.loading import load_encoder

VOCAB_SIZE = 50
STATES, SEQUENCE = transformers.AutoModel, transformers.AutoModelForSequenceClassification
TOKENS = transformers.AutoModelForTokenClassification
_MODERN = {"local_attention": 12, "pad_token_id": 0} | {f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "layer_norm_eps": 0.1},
    "xlm-roberta": {"hidden_act": "gelu_new", "pad_token_id": 3},
    "distilbert": {},
    "mpnet": {},
    "modernbert": _MODERN,
    "modernbert with biases": _MODERN
    | dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
    | {"classifier_pooling": "mean", "hidden_activation": "silu", "local_rope_theta": 50.0},
}


def save(folder, family="bert", loader=STATES, width=24, inner=40, **overrides):
    model_type = family.split()[0]
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 600}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = inner
    settings = {"vocab_size": VOCAB_SIZE, "num_labels": 3} | sizes | FAMILIES.get(family, {}) | overrides
    model = loader.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # The usual start, with zero biases, unit norms and flat attention, would hide most mistakes.
        for name, parameter in model.named_parameters():
            spread = 1.0 if "relative_attention" in name else min(0.2, width**-0.5)
            parameter.normal_(float(parameter.ndim == 1 and name.endswith("weight")), spread, generator=generator)
    model.save_pretrained(folder)
    return model


def random_texts(*lengths, num_types=1):
    """They include the padding id, which moves RoBERTa's and MPNet's positions."""
    rng = np.random.default_rng(0)
    return [(rng.integers(VOCAB_SIZE, size=each), rng.integers(num_types, size=each)) for each in lengths]


def reference_outputs(model, texts):
    def output(ids, types):
        extra = {"token_type_ids": torch.tensor(types)[None]} if hasattr(model.config, "type_vocab_size") else {}
        return model(torch.tensor(ids)[None], **extra)[0][0].numpy()

    with torch.no_grad():
        return [output(*text) for text in texts]


def load(folder, loader=STATES, **options):
    defaults = {"device": torch.device("cpu"), "dtype": None, "threads": 2, "cache_dir": CACHE_DIR}
    return load_encoder(folder, loader, DeviceContext(**defaults | options))


def outputs_of(encoder, texts):
    def finish(some, output):
        rows = zip(output.float().cpu().numpy(), some, strict=True)
        return [row[: len(ids)] if row.ndim == 2 else row for row, (ids, _) in rows]

    return encoder.run(texts, True, finish)


def lowest_cosine(found, expected):
    x, y = (torch.from_numpy(np.vstack(each)) for each in (found, expected))
    return float(torch.cosine_similarity(x, y).min())
