"""Adapters that peft made, against peft in float32, over the whole vocabulary."""

import warnings

import peft
import pytest
import torch

from tests.support import engines, packers
from tests.support.adapters import adapted, edit_factors, make_adapter, peft_logprobs
from tests.support.checkpoints import edit_config, make_checkpoint, reference_model
from tests.support.families import TOLERANCE, VARIANTS
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.models.lora.layout import LoraLimits, store_bytes

PROMPT = engines.random_tokens(40)
TABLES = ["embed_tokens", "lm_head"]
ATTENTION = r".*\.(self_attn|linear_attn)\.\w*proj\w*"
# With a bare "down_proj", peft would adapt the routed experts too.
SHARED_EXPERTS = [f"shared_experts.{name}" for name in ("gate_proj", "up_proj", "down_proj")]
FAMILIES = {
    "llama with biases": {},
    "llama 3": {"target_modules": ["k_proj", "down_proj", *TABLES]},
    "phi4-mini": {},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc", "wte"], "fan_in_fan_out": True},
    "granite": {"target_modules": ["v_proj", *TABLES]},
    "gemma3": {"target_modules": ["q_proj", "up_proj", *TABLES]},
    "gemma3 with vision": {},
    "ministral3 with vision": {},
    "olmo2": {},
    "muse glimmer": {},
    "gemma4 e2b": {},
    "gemma4 moe with vision": {"target_modules": r".*language_model.*(_proj|router\.proj)"},
    "gpt-oss": {"target_modules": ATTENTION},
    "glm4-moe": {"target_modules": ["k_proj", *SHARED_EXPERTS]},
    "deepseek-v3": {"target_modules": ATTENTION},
    "qwen3.5": {},
    "qwen3-next": {"target_modules": ATTENTION},
    "nemotron 3 super": {"target_modules": r".*(in|q|o|latent|shared_experts\.up)_proj"},
    "granite 4 with groups and biases": {"target_modules": r".*(in_proj|shared_mlp\.\w+_linear|v_proj)"},
}
OPTIONS = {
    "patterns": {
        "r": 16,
        "rank_pattern": {"q_proj": 1, r"layers\.1\.mlp\..*": 7, "proj": 2},
        "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 40, "v_proj": 3},
    },
    "rslora": {"use_rslora": True, "r": 9, "lora_dropout": 0.5, "init_lora_weights": "gaussian"},
    "a regular expression": {"target_modules": r"^(?!.*1).*\.(k|up)_proj"},
    "layers": {"target_modules": ["q_proj", "gate_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    "one layer": {"target_modules": ["o_proj"], "layers_to_transform": 0},
    "exclusions": {"target_modules": ["q_proj", "v_proj"], "exclude_modules": ["1.self_attn.v_proj"]},
    "default targets": {"target_modules": None, "task_type": None},
    "weight tying": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "a pickle": {"target_modules": ["q_proj", *TABLES], "saving": {"safe_serialization": False}},
    "no copy of the tables": {"target_modules": TABLES, "saving": {"save_embedding_layers": False}},
}


def load(base, **options):
    return engines.load(base, enable_lora=True, kv_cache_dtype="float32", max_num_batched_tokens=32, **options)


def logprobs_with(model, folder):
    request = adapted(model.read_adapter(folder), PROMPT, 4, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE)
    (outcome,) = engines.run(model.engine, request)
    found = [[value for _, value in sorted(each.top)] for each in outcome.prompt_logprobs + outcome.logprobs]
    return torch.tensor(found), PROMPT + outcome.token_ids[:-1]


def check(model, base, folder, tolerance=TOLERANCE):
    found, tokens = logprobs_with(model, folder)
    assert (found - peft_logprobs(base, folder, tokens)).abs().max() < tolerance


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def model(base):
    return load(base, max_loras=2)


@pytest.mark.parametrize("name", FAMILIES)
def test_families(tmp_path, name):
    model_type, overrides = VARIANTS[name]
    base = make_checkpoint(tmp_path / "base", model_type, **overrides)
    model = load(base)
    check(model, base, make_adapter(base, tmp_path / "adapter", **FAMILIES[name]))
    planned = store_bytes(model.decoder.costs, LoraLimits(max_loras=8, max_rank=16), torch.float32, 32)
    assert 0.9 * planned < model.decoder.adapters.num_bytes <= planned


@pytest.mark.parametrize("name", OPTIONS)
def test_options(base, model, tmp_path, name):
    check(model, base, make_adapter(base, tmp_path, **OPTIONS[name]))


def test_the_torch_reference(base, tmp_path):
    check(
        load(base, kernels="torch"), base, make_adapter(base, tmp_path, target_modules=["v_proj", "up_proj", *TABLES])
    )


@pytest.mark.parametrize("name", ["granite 4 with groups and biases", "nemotron-h with biases and step limits"])
def test_mambas_output_projection_against_merged_weights(tmp_path, name):
    """peft refuses to adapt it, because transformers' fused path would skip the adapter."""
    model_type, overrides = VARIANTS[name]
    base = make_checkpoint(tmp_path / "base", model_type, **overrides)
    folder, merged = make_adapter(base, tmp_path / "adapter", target_modules=["in_proj"]), reference_model(base)
    edit_config(folder, file="adapter_config.json", target_modules=["out_proj"])

    def replace_factors(tensors):
        tensors.clear()
        for path, module in merged.named_modules():
            if path.endswith("out_proj"):
                a, b = (torch.randn(shape) / 10 for shape in ((4, module.in_features), (module.out_features, 4)))
                tensors |= {f"base_model.model.{path}.lora_A.weight": a, f"base_model.model.{path}.lora_B.weight": b}
                module.weight.data += 6 / 4 * b @ a

    torch.manual_seed(0)
    edit_factors(folder, replace_factors)
    found, tokens = logprobs_with(load(base), folder)
    expected = merged(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(dim=-1)
    assert (found - expected).abs().max() < TOLERANCE


def test_a_base_with_shuffled_quantization_groups(tmp_path):
    """The packer leaves the dequantized weights in the model that it is given."""
    base = make_checkpoint(tmp_path / "base", hidden_size=64, intermediate_size=96)
    folder = make_adapter(base, tmp_path / "adapter")
    packers.gptq(dequantized := reference_model(base), base, 4, 32, act_order=True)
    found, tokens = logprobs_with(load(base, kernels="torch", dtype="float32"), folder)
    with warnings.catch_warnings(action="ignore"):
        expected = peft.PeftModel.from_pretrained(dequantized, folder)(torch.tensor([tokens])).logits[0]
    assert (found - expected.log_softmax(dim=-1)).abs().max() < TOLERANCE
