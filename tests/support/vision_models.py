"""Tiny random checkpoints that read images, each with its tower, processor settings, tokenizer and chat template."""

import copy
import json
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import vocabularies
from tests.support.checkpoints import perturb
from tests.support.families import GEMMA3, GEMMA4_MOE, GEMMA4_SMALL, MROPE, QWEN3_MOE
from tests.support.hybrid_families import DELTA_NET, QWEN_EXPERTS, QWEN_MROPE

_TEXT = {
    "vocab_size": vocabularies.VOCAB_SIZE,
    "bos_token_id": vocabularies.BOS,
    "eos_token_id": vocabularies.EOS,
    "pad_token_id": 5,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class _Kind:
    """What the families with one processor share."""

    processor: str
    processor_settings: dict
    image_processor: str
    image_settings: dict
    tower: dict
    outer: dict  # More of config.json.
    marker: str  # What the chat template writes for an image.
    token_keys: dict  # config.json's keys for token ids, each with its token.
    token_names: dict  # The tokenizer's names for special tokens.
    other_tokens: tuple = ()


_SMOL = _Kind(
    processor="Idefics3Processor",
    processor_settings={"image_seq_len": 4},
    image_processor="Idefics3ImageProcessor",
    image_settings=_HALF | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "resample": 1},
    tower=_TOWER | {"image_size": 16},
    outer={"scale_factor": 2, "pad_token_id": 5},
    marker="<image>",
    token_keys={"image_token_id": "<image>"},
    token_names={},
    other_tokens=(
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ),
)
_QWEN = _Kind(
    processor="Qwen3VLProcessor",
    processor_settings={},
    image_processor="Qwen2VLImageProcessor",
    image_settings=_HALF
    | {
        "size": {"shortest_edge": 256, "longest_edge": 2560},
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
    },
    tower={
        "hidden_size": 16,
        "intermediate_size": 24,
        "depth": 2,
        "num_heads": 2,
        "patch_size": 4,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0, 1],
    },
    outer={},
    marker="<|vision_start|><|image_pad|><|vision_end|>",
    token_keys={
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    token_names={},
)
_GEMMA3 = _Kind(
    processor="Gemma3Processor",
    processor_settings={"image_seq_length": 36},
    image_processor="Gemma3ImageProcessor",
    image_settings=_HALF | {"size": {"height": 48, "width": 48}, "resample": 2},
    tower=_TOWER | {"image_size": 48, "vision_use_head": False},
    outer={"mm_tokens_per_image": 36},
    marker="<start_of_image>",
    token_keys={
        "image_token_index": "<image_soft_token>",
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
    },
    token_names={"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
)
_GEMMA4 = _Kind(
    processor="Gemma4Processor",
    processor_settings={"image_seq_length": 70},
    image_processor="Gemma4ImageProcessor",
    image_settings={"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2},
    tower=_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 160, "pooling_kernel_size": 2},
    outer={},
    marker="<|image|>",
    token_keys={
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
        "video_token_id": "<|video|>",
        "audio_token_id": "<|audio|>",
    },
    token_names={
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    other_tokens=("<|audio>", "<audio|>"),
)
_QWEN_VL = {"head_dim": 16, "rope_parameters": MROPE | {"rope_theta": 100.0}}
_QWEN3_5 = DELTA_NET | {"rope_parameters": QWEN_MROPE | {"rope_theta": 100.0}}
# Each name with its model type, its kind, and its text model's settings.
VISION_FAMILIES = {
    "idefics3": ("idefics3", _SMOL, {"model_type": "llama"}),
    "smolvlm": ("smolvlm", _SMOL, {"model_type": "llama"}),
    "qwen3_vl": ("qwen3_vl", _QWEN, _QWEN_VL | {"num_hidden_layers": 3}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN, QWEN3_MOE | _QWEN_VL),
    "qwen3_5": ("qwen3_5", _QWEN, _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN, _QWEN3_5 | QWEN_EXPERTS),
    "gemma3": ("gemma3", _GEMMA3, GEMMA3),
    "gemma4": ("gemma4", _GEMMA4, GEMMA4_SMALL),
    "gemma4_bidirectional": ("gemma4", _GEMMA4, GEMMA4_MOE | {"use_bidirectional_attention": "vision"}),
}


def save_vision_model(folder, family, dtype=torch.float32, **text_overrides):
    model_type, kind, text = VISION_FAMILIES[family]
    tokenizer = vocabularies.byte_level()
    tokenizer.add_special_tokens([*kind.token_keys.values(), *kind.other_tokens])
    text, tower = copy.deepcopy(_TEXT | text | text_overrides), dict(kind.tower)
    if kind is _QWEN:
        tower["out_hidden_size"] = text["hidden_size"]
    if model_type.startswith("qwen3_5"):
        tower["deepstack_visual_indexes"] = []
    token_ids = {key: tokenizer.token_to_id(token) for key, token in kind.token_keys.items()}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, **kind.outer, **token_ids
    )
    perturb(transformers.AutoModelForImageTextToText.from_config(config)).to(dtype).save_pretrained(folder)

    named = {"processor_class": kind.processor}
    files = vocabularies.files_of(
        tokenizer,
        chat_template=_TEMPLATE.replace("IMAGE", kind.marker),
        pad_token="<unk>",
        extra_special_tokens=kind.token_names,
        **kind.token_names,
        **named,
    )
    image_settings = kind.image_settings | named | {"image_processor_type": kind.image_processor}
    files["preprocessor_config.json"] = json.dumps(image_settings).encode()
    files["processor_config.json"] = json.dumps(kind.processor_settings | named).encode()
    return vocabularies.write_files(folder, files)


def load_processor(folder):
    """transformers' processor on Pillow. Its parts for video and audio are left out, because they need torchvision."""
    name = json.loads((folder / "processor_config.json").read_text())["processor_class"]
    kind = next(kind for _, kind, _ in VISION_FAMILIES.values() if kind.processor == name)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    parts = {
        "image_processor": getattr(transformers, f"{kind.image_processor}Pil").from_pretrained(folder),
        "tokenizer": tokenizer,
        "chat_template": tokenizer.chat_template,
    }
    if kind is _GEMMA4:
        parts |= {"feature_extractor": None, "video_processor": None}
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(transformers, name)(**parts, **kind.processor_settings)


def random_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def reference_inputs(folder, *parts):
    """transformers' inputs for one user message, whose parts are strings and Pillow images."""
    processor, images = load_processor(folder), [part for part in parts if not isinstance(part, str)]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    messages = [{"role": "user", "content": content}]
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
