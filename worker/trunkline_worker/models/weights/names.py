"""Maps a checkpoint's tensor names to those that the families use."""

import re

# The prefix depends on the class that was saved, and for a multimodal one on the version of transformers.
_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?|model\.text_model\.|model\.|transformer\.|backbone\.|")
_OTHER_MODALITIES = (
    "vision_",
    "visual.",
    "multi_modal_projector.",
    "connector.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
)
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # Old checkpoints stored these constants.


def text_model_name(key: str) -> str | None:
    """Return None for a tensor that the text model does not need."""
    name = _PREFIX.sub("", key, count=1)
    return None if name.startswith(_OTHER_MODALITIES) or key.endswith(_BUFFERS) else name
