"""Real processes give what one process gives, for the families with recurrent layers, with LoRA, and with images."""

import pytest
import torch

from tests.e2e.check_ranks import distributions
from tests.support import packers
from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_checkpoint, reference_model
from tests.support.families import VARIANTS
from tests.support.hybrid_families import HYBRID_VARIANTS, RECURRENT
from tests.support.rank import config_of, driver_for, exercise, run_group
from tests.support.vision_models import save_vision_model
from trunkline_worker.startup.engine import load_model

ROOMY = {"kv_cache_tokens": 256}  # For snapshots. The default is so small that sequences are preempted.
# In each, one of two pipeline stages has no attention. The values are a variant, changes to it, and options.
MODELS = {
    "split key heads": ("qwen3-next", {}, ROOMY),
    "a copied key head": ("qwen3.5 without vision", {"linear_num_key_heads": 1}, {}),
    "a group on each rank, and latent experts": ("nemotron 3 super", {}, ROOMY),
    "one group across ranks, and a stage with no cache": (
        "nemotron-h with biases and step limits",
        {"layers_block_type": [RECURRENT, "mlp"]},
        {},
    ),
    "two groups on each rank": ("granite 4 moe", {"mamba_n_groups": 4}, {}),
    "the GPU's runner": ("nemotron 3 nano", {}, ROOMY | {"device": "cuda:0", "kernels": "torch"}),
    "steps apart": (
        "qwen3.5 without vision",
        {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "linear_value_head_dim": 64},
        {"quantization": "int4", "kernels": "torch"},
    ),
}
# Three adapters take turns in two slots, beside a base-model request.
ADAPTED = {
    "LoRA on recurrent layers and tied tables": ("qwen3.5", ROOMY),
    "LoRA on latent attention, with the GPU's runner": ("deepseek-v3", {"device": "cuda:0", "kernels": "torch"}),
    "LoRA on act-order": ("llama 2", {"kernels": "torch", "dtype": "float32"}),
}
AS_MODEL = "an adapter as the model"
# Each stage adds a deepstack feature in the first, and reads the image's embeddings again in the second.
WITH_IMAGES = {"qwen3_vl_moe": ROOMY, "gemma4": ROOMY | {"device": "cuda:0", "kernels": "torch"}}
TARGETS = r".*attn\.\w*proj\w*", r".*(embed_tokens|lm_head|o_proj)", ["mlp.up_proj", "mlp.down_proj"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {}
    for name, (variant, changes, options) in MODELS.items():
        model_type, shape = HYBRID_VARIANTS[variant]
        found[name] = (
            make_checkpoint(tmp_path_factory.mktemp("model"), model_type, **shape | changes),
            options,
        )
    for name, (variant, options) in ADAPTED.items():
        (model_type, shape), folder = VARIANTS[variant], tmp_path_factory.mktemp("adapted")
        sizes = {"hidden_size": 64, "intermediate_size": 64} if "act-order" in name else {}
        base = make_checkpoint(folder / "base", model_type, **shape | sizes)
        adapters = (make_adapter(base, folder / str(i), r=2 + 7 * i, target_modules=t) for i, t in enumerate(TARGETS))
        modules = tuple(f"{each.name}={each}" for each in adapters)
        if "act-order" in name:
            packers.gptq(reference_model(base), base, 4, 8, act_order=True)
        found[name] = base, options | {"enable_lora": True, "max_loras": 2, "lora_modules": modules}
    base = make_checkpoint(tmp_path_factory.mktemp("base"))
    found[AS_MODEL] = make_adapter(base, tmp_path_factory.mktemp("adapter")), {"kernels": "torch"}
    for family, options in WITH_IMAGES.items():
        found[family] = save_vision_model(tmp_path_factory.mktemp(family), family), options
    return found


@pytest.fixture(scope="module")
def together(models, tmp_path_factory):
    return run_group("tests.support.rank", tmp_path_factory.mktemp("group"), models, 2, 2, "")


@pytest.mark.parametrize("name", [*MODELS, *ADAPTED, AS_MODEL, *WITH_IMAGES])
def test_two_stages_of_two_ranks_give_the_logits_of_one_process(models, together, name):
    expected, _, revision = exercise(load_model(config_of(*models[name]), driver_for(models[name][1])))
    found, _, its_revision = together[name]
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    torch.testing.assert_close(distributions(found), distributions(expected), atol=1e-3, rtol=0)
    assert its_revision == revision


@pytest.mark.parametrize("count", ["preemptions", "cached_tokens", "accepted_draft_tokens", "adapter_evictions"])
def test_the_ranks_took_every_path(together, count):
    assert sum(getattr(totals, count) for _, totals, _ in together.values()) > 0
