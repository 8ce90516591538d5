"""The tower of each `model_type` that reads images."""

from trunkline_worker.models.towers import gemma4, qwen, siglip

TOWERS = {
    "gemma3": siglip.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "idefics3": siglip.IDEFICS3,
    "smolvlm": siglip.IDEFICS3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen.QWEN),
}
