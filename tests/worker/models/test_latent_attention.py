"""Latent attention's checkpoints as they are published and quantized, its KV cache, and its split between ranks."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from tests.support import checkpoints, packers
from tests.support.checkpoints import edit_config, edit_weights, make_checkpoint, reference_logprobs
from tests.support.engines import load, random_tokens, run, sequence
from tests.support.families import TOLERANCE, VARIANTS, error_against
from tests.support.latent_families import DEEPSEEK_V3, LATENT
from tests.worker.models.test_published import add_tensors, copies, edit_text_config, matches
from trunkline_kernels.cases.common import Setup, make_batch
from trunkline_kernels.quantized import FLOAT8
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.config import StartupError
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.weights.checkpoint import Checkpoint
from trunkline_worker.models.weights.loader import Loader
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.quantized_config import parse_scheme
from trunkline_worker.models.weights.source import ModelSource

TOKENS = random_tokens(40)
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
SAVED_ONLY = ["rope_parameters", "rope_interleave", "head_dim", "qk_head_dim", "num_mtp_layers", "mlp_layer_types"]
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "mscale": 0.7, "mscale_all_dim": 1.3}
# Blocks of 32 rows cut through heads, and the last one of kv_a_proj_with_mqa is short, as in DeepSeek's own.
WIDE = DEEPSEEK_V3 | {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "q_lora_rank": 32}
WIDE |= {"kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 32, "v_head_dim": 16}
WIDE |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_deepseek_and_kimi_have_flat_rope_keys_and_a_layer_for_multi_token_prediction(tmp_path, model_type):
    saved, published = copies(tmp_path, *VARIANTS["deepseek-v3"])
    rope = {"rope_theta": 10000, "rope_scaling": YARN}
    edit_config(published, remove=SAVED_ONLY, model_type=model_type, num_nextn_predict_layers=1, **rope, **ROUTING)
    add_tensors(published, "model.layers.2.eh_proj.weight", "model.layers.2.self_attn.kv_b_proj.weight")
    assert matches(saved, published)


def test_glm_flash_counts_its_dense_layers(tmp_path):
    saved, published = copies(tmp_path, "glm4_moe_lite", LATENT)
    rope = {"rope_theta": 10000, "rope_scaling": None, "partial_rotary_factor": 1.0}
    edit_config(published, remove=SAVED_ONLY, first_k_dense_replace=1, topk_method="noaux_tc", **rope)
    assert matches(saved, published)


def test_kimi_k25_wraps_the_same_text_model(tmp_path, monkeypatch):
    def rename(tensors):
        """transformers saves the text model's layers as blocks, which the publisher does not."""
        assert {"mm_projector.proj.0.weight", "language_model.lm_head.weight"} < tensors.keys()
        for name in [name for name in tensors if name.startswith("language_model.model.blocks.")]:
            tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    monkeypatch.setitem(checkpoints._VISION_TOWERS, "kimi_k25", vision)
    text = DEEPSEEK_V3 | {"n_group": 1, "topk_group": 1, "tie_word_embeddings": False}
    saved, published = copies(tmp_path, "kimi_k25", text)
    edit_weights(published, rename)
    edit_config(published, architectures=["KimiK25ForConditionalGeneration"])
    edit_text_config(published, model_type="kimi_k2", num_nextn_predict_layers=0, **ROUTING)
    assert matches(saved, published)
    assert error_against(saved, published, kernels="numba") < TOLERANCE


def test_deepseek_v3s_declared_costs_are_the_published_ones():
    config = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
    config |= {"moe_intermediate_size": 2048, "num_hidden_layers": 61, "num_attention_heads": 128}
    costs = model_costs(parse_config(Settings(config, "config.json")))
    assert round((costs.layer_weights + costs.table_weights) / 1e9) == 671
    assert round((costs.active_layer_weights + costs.head_weights) / 1e9) == 37
    assert costs.kv_values_per_token == 61 * 576


def test_the_order_of_ropes_dimensions_changes_the_revision(tmp_path):
    config = json.loads((make_checkpoint(tmp_path, "deepseek_v3", **DEEPSEEK_V3) / "config.json").read_text())
    outlines = {parse_config(Settings(config | {"rope_interleave": each}, "")).outline() for each in (False, True)}
    assert len(outlines) == 2


def fp8_blocks(layers, folder):
    """DeepSeek's format: every projection in E4M3, with a `weight_scale_inv` for each block."""
    packed = {}
    for name, layer in layers.named_modules():
        if isinstance(layer, torch.nn.Linear):
            rows, columns = layer.weight.shape
            blocks = torch.nn.functional.pad(layer.weight, (0, 0, 0, -rows % 32)).view(-1, 32, columns // 32, 32)
            scales = (blocks.abs().amax((1, 3)) / 440).half().float()
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows]
            codes = (layer.weight / spread).to(FLOAT8)
            packed |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
            layer.weight.data = codes.float() * spread
    edit_weights(folder, lambda tensors: tensors.update(packed))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    edit_config(folder, quantization_config=settings)


def linear_layers(folder):
    layers = packers.linear_layers(folder)
    for layer in layers.model.layers.children():
        stored = layer.self_attn.kv_a_proj_with_mqa.weight
        layer.self_attn.kv_a_proj_with_mqa = torch.nn.Linear(*stored.shape[::-1], bias=False)
        layer.self_attn.kv_a_proj_with_mqa.weight = stored
    return layers


PACKERS = {
    "fp8 blocks": fp8_blocks,
    "awq": partial(packers.awq, group_size=32),
    "gptq act-order": partial(packers.gptq, bits=4, group_size=32, act_order=True),
    "w4a16": partial(packers.compressed, preset="W4A16", group_size=32),
    "nvfp4": partial(packers.modelopt, settings={"quant_algo": "NVFP4"}, preset="NVFP4"),
}


@pytest.fixture(scope="module", params=PACKERS)
def quantized(request, tmp_path_factory):
    """A quantized checkpoint, and one with the weights that it stands for."""
    root, shape = tmp_path_factory.mktemp("latent"), WIDE | ({"qk_rope_head_dim": 16} if "fp8" in request.param else {})
    folder = make_checkpoint(root / "quantized", "deepseek_v3", **shape)
    reference = shutil.copytree(folder, root / "reference")
    with torch.no_grad():
        PACKERS[request.param](layers := linear_layers(folder), folder)
    save_file({name: each.contiguous() for name, each in layers.state_dict().items()}, reference / "model.safetensors")
    return folder, reference


def prompt_errors(model, reference):
    (outcome,) = run(model.engine, sequence(TOKENS, 0, prompt_logprobs=0))
    expected = reference_logprobs(reference, TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]
    return (torch.tensor([each.logprob for each in outcome.prompt_logprobs]) - expected).abs()


def test_a_quantized_checkpoint_gives_the_logprobs_of_the_dequantized_model(quantized):
    folder, reference = quantized
    model = load(folder, kernels="torch")
    assert model.decoder.sublayers[0].block.latent.coding is not None
    assert prompt_errors(model, reference).max() < TOLERANCE


def test_the_ranks_heads_add_up_to_the_whole(quantized):
    source, kernels = ModelSource(str(quantized[0])), TorchKernels(torch.device("cpu"), torch.float32)
    scheme, setup = parse_scheme(source.config, source.folder), Setup(kernels, torch.float32)
    weights, precision = Checkpoint(source.weight_files(), scheme.skips, False), Precision(torch.float32, "", scheme)
    spec, x = parse_config(source.config).blocks[0], setup.normal(9, 64)
    batch = make_batch(setup, [(0, 0, 9)], setup.ints([0]).view(1, 1))

    def output(shard):
        loader = Loader(checkpoint=weights, kernels=kernels, precision=precision, max_model_len=16, shard=shard)
        cache, out = spec.costs(shard).cache.allocate(kernels, torch.float32, 1), torch.empty_like(x)
        spec.load(loader).forward(kernels, x, out, batch, cache, lambda _, width: torch.empty(len(x), width))
        return out

    total = sum(output(Shard(tensor_size=2, rank=rank)) for rank in range(2))
    torch.testing.assert_close(total, output(Shard()), atol=1e-4, rtol=1e-4)


def test_a_bias_that_cannot_be_absorbed_is_refused(tmp_path):
    make_checkpoint(tmp_path, "deepseek_v3", **DEEPSEEK_V3)
    edit_weights(tmp_path, lambda tensors: tensors.update({"model.layers.1.self_attn.kv_b_proj.bias": torch.ones(96)}))
    with pytest.raises(StartupError, match=r"kv_b_proj\.bias is not zero"):
        load(tmp_path, kernels="torch")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"kv_cache_dtype": "auto"}, 0.02),
        ({"kv_cache_dtype": "int8"}, 0.04),
        ({"kv_cache_dtype": "fp8"}, 0.15),
        ({"quantization": "int8", "kernels": "torch"}, 0.05),
    ],
    ids=str,
)
def test_narrow_types_stay_close(tmp_path, options, tolerance):
    make_checkpoint(tmp_path, "deepseek_v3", torch.bfloat16, **DEEPSEEK_V3 | {"first_k_dense_replace": 2})
    assert prompt_errors(load(tmp_path, **options), tmp_path).mean() < tolerance
