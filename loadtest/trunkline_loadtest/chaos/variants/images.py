"""Images in every chat, with caches so small that their files are fetched again and again under the faults."""

import base64
import json
from pathlib import Path

from trunkline_loadtest.bench.synthetic.pictures import random_picture
from trunkline_loadtest.chaos.variants.base import Setup, Variant
from trunkline_loadtest.errors import BenchError

_MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_TEXT = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]},
}
_TOWER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "out_hidden_size": _TEXT["hidden_size"],
    "depth": 4,
    "num_heads": 2,
    "patch_size": 16,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [1],
    "initializer_range": 0.1,
}
_PROCESSOR = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}}
_FILES = (320, 200, "JPEG"), (90, 160, "PNG"), (640, 480, "WEBP"), (128, 128, "GIF"), (200, 64, "JPEG")


def _write_model(tokenizer_model: str, folder: Path) -> None:
    """Qwen3-VL with random weights, and with another model's tokenizer."""
    try:
        import transformers
    except ImportError as error:
        raise BenchError("a random model needs transformers; install trunkline[oneshot]") from error
    import torch
    from tokenizers import Tokenizer

    from trunkline_worker.models.weights.source import ModelSource

    source = ModelSource(tokenizer_model)
    tokenizer = Tokenizer.from_str((files := source.tokenizer_files())["tokenizer.json"].decode())
    tokenizer.add_special_tokens(list(_MARKERS.values()))
    text = _TEXT | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": source.eos_token_ids()}
    token_ids = {key: tokenizer.token_to_id(token) for key, token in _MARKERS.items()}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl", text_config=text, vision_config=_TOWER, tie_word_embeddings=True, **token_ids
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    (folder / "tokenizer_config.json").write_bytes(files.get("tokenizer_config.json", b"{}"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("IMAGE", "".join(_MARKERS.values())))
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    tokenizer.save(str(folder / "tokenizer.json"))


def _prepare(model: str, folder: Path) -> Setup:
    _write_model(model, own := folder / "random-vision")
    files = (random_picture(seed, *each) for seed, each in enumerate(_FILES))
    return Setup(
        model=str(own),
        worker_flags=("--tool-call-parser=prompted", "--kv-cache-tokens=2048", "--mm-processor-cache-gb=0.0002"),
        images=tuple(f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in files),
        must_count=("images_computed_total", "image_prefix_cache_hits_total", "image_cache_evictions_total"),
    )


VARIANT = Variant(help="serves a small random Qwen3-VL, and puts one or two images in every chat", prepare=_prepare)
