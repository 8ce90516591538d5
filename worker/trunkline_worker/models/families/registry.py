"""The model families that can be served. Anything else is refused by name."""

from collections.abc import Callable
from dataclasses import dataclass

from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    llama,
    minimax_m2,
    mistral,
    muse_glimmer,
    nemotron_h,
    olmo2,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from trunkline_worker.models.families.parsing.multimodal import (
    causal_images,
    gemma3_images,
    gemma4_images,
    qwen3_5_images,
    qwen3_vl_images,
    text_model,
)
from trunkline_worker.models.families.parsing.unread import parse_strictly, refuse_sparse_attention
from trunkline_worker.models.settings import Settings


@dataclass(frozen=True)
class Family:
    architecture: str
    parse: Callable[[Settings], ModelConfig]


_SMOLVLM = text_model(is_tied=False, images=causal_images, llama=llama.parse)
FAMILIES = {  # By config.json's model_type.
    "llama": Family("LlamaForCausalLM", llama.parse),
    "mistral": Family("MistralForCausalLM", mistral.parse),
    "qwen2": Family("Qwen2ForCausalLM", qwen.parse_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.parse_qwen3),
    "phi3": Family("Phi3ForCausalLM", phi3.parse),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.parse),
    "gpt2": Family("GPT2LMHeadModel", gpt2.parse),
    "granite": Family("GraniteForCausalLM", granite.parse),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3.parse),
    "ministral3": Family("Ministral3ForCausalLM", mistral.parse_ministral3),
    "olmo2": Family("Olmo2ForCausalLM", olmo2.parse),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.parse),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", gemma4.parse_unified),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.parse_qwen3_moe),
    "mixtral": Family("MixtralForCausalLM", mistral.parse_mixtral),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.parse_moe),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.parse),
    "glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe.parse),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", deepseek_v3.parse_glm4_moe_lite),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3.parse),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", minimax_m2.parse),
    "gemma4": Family(
        "Gemma4ForConditionalGeneration", text_model(is_tied=True, images=gemma4_images, gemma4_text=gemma4.parse)
    ),
    "gemma4_unified": Family(
        "Gemma4UnifiedForConditionalGeneration", text_model(is_tied=True, gemma4_unified_text=gemma4.parse_unified)
    ),
    "muse_glimmer": Family(
        "MuseGlimmerForConditionalGeneration", text_model(is_tied=False, muse_glimmer_text=muse_glimmer.parse)
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration", text_model(is_tied=True, images=gemma3_images, gemma3_text=gemma3.parse)
    ),
    "mistral3": Family(
        "Mistral3ForConditionalGeneration",
        text_model(is_tied=True, mistral=mistral.parse, ministral3=mistral.parse_ministral3),
    ),
    "nemotron_h": Family("NemotronHForCausalLM", nemotron_h.parse),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite.parse_hybrid),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_5.parse_next),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.parse),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.parse_moe),
    "qwen3_5": Family(
        "Qwen3_5ForConditionalGeneration", text_model(is_tied=False, images=qwen3_5_images, qwen3_5_text=qwen3_5.parse)
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        text_model(is_tied=False, images=qwen3_5_images, qwen3_5_moe_text=qwen3_5.parse_moe),
    ),
    "qwen3_vl": Family(
        "Qwen3VLForConditionalGeneration",
        text_model(is_tied=False, images=qwen3_vl_images, qwen3_vl_text=qwen.parse_qwen3_vl),
    ),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        text_model(is_tied=False, images=qwen3_vl_images, qwen3_vl_moe_text=qwen.parse_qwen3_vl_moe),
    ),
    "idefics3": Family("Idefics3ForConditionalGeneration", _SMOLVLM),
    "smolvlm": Family("SmolVLMForConditionalGeneration", _SMOLVLM),
}
# These are read as their publisher writes them. transformers has no `kimi_k2`, and saves `kimi_k25` with other names.
_PUBLISHED = {
    "kimi_k2": FAMILIES["deepseek_v3"],
    "kimi_k25": Family("KimiK25ForConditionalGeneration", deepseek_v3.parse_kimi_k25),
}


def parse_config(config: Settings) -> ModelConfig:
    """Turn a config.json into block specs, or say why the model cannot be served."""
    refuse_sparse_attention(config)
    families = FAMILIES | _PUBLISHED
    family = families.get(config.get("model_type", ""))
    if family is None:
        raise config.refuse("model_type", f"supported: {', '.join(families)}")
    if family.architecture not in (config.get("architectures", []) or [family.architecture]):
        raise config.refuse("architectures", f"of this family, only {family.architecture} is supported")
    return parse_strictly(family.parse, config)
