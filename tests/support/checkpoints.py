"""Two-layer random checkpoints, written and read back by transformers."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import vocabularies

_SHARED = {"vocab_size": vocabularies.VOCAB_SIZE, "bos_token_id": vocabularies.BOS, "eos_token_id": vocabularies.EOS}
_GPT2 = {"n_embd": 48, "n_head": 4, "n_layer": 2, "n_positions": 256}
_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}
_VISION_TOWERS = {
    "idefics3": _VISION | {"image_size": 28, "patch_size": 14},
    "smolvlm": _VISION | {"image_size": 28, "patch_size": 14},
    "gemma3": _VISION | {"image_size": 28, "patch_size": 14},
    "mistral3": _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28},
    "qwen3_vl": _QWEN_VISION,
    "qwen3_vl_moe": _QWEN_VISION,
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
    "gemma4": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8, "patch_size": 2},
    "muse_glimmer": _VISION,
}
_ADAPTERS = {"muse_glimmer": {"out_hidden_size": 64, "projector_hidden_size": 16}}
# Trained values that transformers keeps as buffers.
_BUFFERS = ("layer_scalar", "e_score_correction_bias")


def _model_class(model_type):
    is_multimodal = model_type in _VISION_TOWERS
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def make_checkpoint(folder, model_type="llama", dtype=torch.float32, shard_size="1GB", **overrides):
    """For a multimodal type, `overrides` go to its text model."""
    shape = _GPT2 if model_type == "gpt2" else _LLAMA
    if model_type in ("phi3", "smollm3"):  # Their default padding token is outside our vocabulary.
        shape = shape | {"pad_token_id": None}
    settings = copy.deepcopy({**_SHARED, **shape, **overrides})
    if model_type in _VISION_TOWERS:
        tied = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
        settings = {"text_config": settings, "vision_config": dict(_VISION_TOWERS[model_type]), **tied}
        settings |= _ADAPTERS.get(model_type, {})
        if "text_type" in overrides:
            settings["text_config"]["model_type"] = settings["text_config"].pop("text_type")
    model = _model_class(model_type).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    perturb(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return vocabularies.write_files(folder, vocabularies.files_of(vocabularies.byte_level()))


def perturb(model):
    """The usual start, with zero biases, unit norms and flat attention, would hide most mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(_BUFFERS)]
        for name, parameter in [*model.named_parameters(), *buffers]:
            is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
            parameter.normal_(float(is_scale), 0.2, generator=generator)
    return model


def edit_config(folder, remove=(), file="config.json", **values):
    config = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps({key: config[key] for key in config if key not in remove} | values))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def reference_model(model):
    model_class = _model_class(transformers.AutoConfig.from_pretrained(model).model_type)
    return model_class.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def reference_logprobs(folder, token_ids):
    """[positions, vocabulary]"""
    with torch.no_grad():
        return reference_model(folder)(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(dim=-1)
