"""Quantized checkpoints give what transformers gives with the weights that they stand for."""

import json

import pytest
import torch

from tests.support import packers
from tests.support.checkpoints import edit_config, edit_weights, make_checkpoint, reference_logprobs, reference_model
from tests.support.engines import load, random_tokens, run, sequence
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.config import StartupError
from trunkline_worker.models.shard import Part
from trunkline_worker.models.weights.checkpoint import Checkpoint
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.quantized_config import parse_scheme
from trunkline_worker.models.weights.source import ModelSource

SHAPE = {"hidden_size": 128, "intermediate_size": 192, "tie_word_embeddings": False}
TOKENS = random_tokens(40)
MIXED = {"preset": "NVFP4", "attention_preset": "FP8"}
MIXED_LAYERS = {"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}, "model.layers.0.mlp": {"quant_algo": "NVFP4"}}
FORMATS = {
    "awq": (packers.awq, {"group_size": 64}),
    "gptq": (packers.gptq, {"bits": 4, "group_size": 32, "act_order": False}),
    "gptq act-order": (packers.gptq, {"bits": 4, "group_size": 16, "act_order": True}),
    "gptq 8-bit": (packers.gptq, {"bits": 8, "group_size": -1, "act_order": False}),
    "gptq 8-bit act-order": (packers.gptq, {"bits": 8, "group_size": 32, "act_order": True}),
    "fp8 tensor": (packers.compressed, {"preset": "FP8"}),
    "fp8 channel": (packers.compressed, {"preset": "FP8_DYNAMIC"}),
    "fp8 block": (packers.compressed, {"preset": "FP8_BLOCK", "block_structure": [16, 64]}),
    "int8": (packers.compressed, {"preset": "W8A8"}),
    "int8 asymmetric": (packers.compressed, {"preset": "W8A8", "symmetric": False}),
    "int8 packed": (packers.compressed, {"preset": "W8A16", "group_size": 32}),
    "int4 packed": (packers.compressed, {"preset": "W4A16_ASYM", "group_size": 64}),
    "nvfp4": (packers.compressed, {"preset": "NVFP4"}),
    "mxfp4": (packers.compressed, {"preset": "MXFP4"}),
    "nvfp4 with fp8": (packers.compressed, MIXED),
    "modelopt nvfp4": (packers.modelopt, {"settings": {"quant_algo": "NVFP4", "group_size": 16}, "preset": "NVFP4"}),
    "modelopt fp8 channel": (
        packers.modelopt,
        {"settings": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "preset": "FP8_DYNAMIC"},
    ),
    "modelopt fp8 block": (
        packers.modelopt,
        {"settings": {"quant_algo": "FP8_PB_WO", "group_size": 32}, "preset": "FP8_BLOCK", "block_structure": [32, 32]},
    ),
    "modelopt mixed": (
        packers.modelopt,
        {"settings": {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS}, **MIXED},
    ),
}


def packed_checkpoint(folder, name, model_type="qwen2"):
    """Returns the log-probabilities of TOKENS that it must give."""
    model, (pack, options) = reference_model(make_checkpoint(folder, model_type, **SHAPE)), FORMATS[name]
    with torch.no_grad():
        pack(model, folder, **options)
        return model(torch.tensor([TOKENS])).logits[0].log_softmax(dim=-1)


def error_of(model, expected):
    (outcome,) = run(model.engine, sequence(TOKENS, 0, prompt_logprobs=0))
    found = torch.tensor([entry.logprob for entry in outcome.prompt_logprobs])
    return (found - expected[range(len(TOKENS) - 1), TOKENS[1:]]).abs().mean().item()


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_format(tmp_path, name):
    expected = packed_checkpoint(tmp_path, name)
    assert error_of(load(tmp_path, kernels="torch"), expected) < 2e-4
    model = load(tmp_path)
    assert error_of(model, expected) < 3e-3  # Inputs are rounded to 16 bits.
    assert model.weight_bytes < 0.7 * 4 * (2 * 320 * 128 + 2 * 128 * (384 + 3 * 192))


def read_down(folder, outputs, inputs):
    source = ModelSource(str(folder))
    scheme = parse_scheme(source.config, folder)
    checkpoint, name = Checkpoint(source.weight_files(), scheme.skips, False), "layers.0.mlp.down_proj"
    return scheme.read(checkpoint, name, outputs, inputs), scheme.group_order(checkpoint, name, inputs.total)


@pytest.mark.parametrize("name", FORMATS)
def test_any_part_of_a_layer_in_any_order(tmp_path, name):
    packed_checkpoint(tmp_path, name)
    whole, order = read_down(tmp_path, Part.whole(128), Part.whole(192))
    assert (order is not None) == ("act-order" in name)
    precision = Precision(torch.float32, name, parse_scheme(ModelSource(str(tmp_path)).config, tmp_path))
    held = TorchKernels(torch.device("cpu"), torch.float32).matrix(whole).num_bytes
    assert precision.num_bytes(in_layers=128 * 192, in_tables=0) == pytest.approx(held, rel=0.05)
    shuffle = torch.Generator().manual_seed(0)
    rows, columns = (Part(total, 13, 90, torch.randperm(total, generator=shuffle)) for total in (128, 192))
    for outputs, inputs in ((rows, columns._replace(order=None)), (rows._replace(order=None), columns)):
        assert (
            read_down(tmp_path, outputs, inputs)[0]
            .dequantize()
            .equal(whole.dequantize()[outputs.indices][:, inputs.indices])
        )


def test_compressed_tensors_act_order(tmp_path):
    packed_checkpoint(tmp_path, "int4 packed")
    groups = torch.randperm(192, generator=torch.Generator().manual_seed(0)) // 64
    edit_weights(tmp_path, lambda tensors: tensors.update({"model.layers.0.mlp.down_proj.weight_g_idx": groups.int()}))
    whole, order = read_down(tmp_path, Part.whole(128), Part.whole(192))
    assert whole.groups.equal(groups)
    assert read_down(tmp_path, Part.whole(128), Part(192, 64, 128, order))[0].groups.tolist() == [1] * 64


def test_block_scales_under_the_fp8_methods_names(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight_scale", "activation_scale")] = torch.ones(())
            tensors[f"{name}_inv"] = tensors.pop(name)

    expected = packed_checkpoint(tmp_path, "fp8 block")
    edit_weights(tmp_path, rename)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 64]})
    assert error_of(load(tmp_path), expected) < 2e-4


@pytest.mark.parametrize(
    ("name", "key", "settings", "flag"),
    [
        (
            "fp8 channel",
            "quantization_config",
            {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200},
            "fbgemm_fp8",
        ),
        ("fp8 tensor", "quantization_config", {"quant_method": "fp8", "fmt": "float8_e4m3fn"}, "fp8"),
        ("fp8 tensor", "quantization_config", {"quant_method": "modelopt", "quant_algo": "FP8"}, "modelopt"),
        ("modelopt nvfp4", "quantization_config", {"quant_algo": "NVFP4"}, "modelopt_fp4"),
        ("fp8 tensor", "compression_config", None, "compressed-tensors"),
    ],
)
def test_other_ways_to_describe_the_same_tensors(tmp_path, name, key, settings, flag):
    expected = packed_checkpoint(tmp_path, name)
    calibrations = ("q_proj.input_scale_ub", "k_proj.k_scale", "k_proj.k_bias", "kv_scale")
    extras = {f"model.layers.0.self_attn.{each}": torch.ones(()) for each in calibrations}
    edit_weights(tmp_path, lambda tensors: tensors.update(extras))
    (tmp_path / "hf_quant_config.json").unlink(missing_ok=True)
    settings = settings or json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, remove=["quantization_config"], **{key: settings})
    assert error_of(load(tmp_path, kernels="torch", quantization=flag), expected) < 2e-4


@pytest.mark.parametrize(
    ("name", "suffix", "damage", "message"),
    [
        ("nvfp4", "weight_global_scale", torch.zeros_like, "weight_global_scale is 0.0"),
        ("modelopt nvfp4", "weight_scale_2", lambda scale: scale.repeat(2), r"weight_scale_2 has shape \[2\]"),
        ("nvfp4", "weight_scale", lambda scales: torch.full_like(scales, torch.nan), "scales that are NaN"),
        ("mxfp4", "weight_scale", lambda scales: scales | 255, "scales that are NaN"),
        ("mxfp4", "weight_scale", torch.Tensor.float, "is torch.float32; expected torch.uint8"),
    ],
)
def test_damaged_fp4_scales_are_refused(tmp_path, name, suffix, damage, message):
    packed_checkpoint(tmp_path, name)
    key = f"model.layers.0.mlp.down_proj.{suffix}"
    edit_weights(tmp_path, lambda tensors: tensors.update({key: damage(tensors[key])}))
    with pytest.raises(StartupError, match=message):
        read_down(tmp_path, Part.whole(128), Part.whole(192))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.05), ("fp8", 0.2), ("int4", 0.5)])
def test_quantizing_at_load(tmp_path, model_type, quantization, most):
    expected = reference_logprobs(make_checkpoint(tmp_path, model_type), TOKENS)
    errors = [error_of(load(tmp_path, quantization=quantization, kernels=each), expected) for each in ("auto", "torch")]
    assert most / 20 < errors[0] < most
    assert errors[0] == pytest.approx(errors[1], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, r"qweight has shape \[16, 128\]"),
        ({}, "is I32; supported"),
    ],
)
def test_tensors_that_the_config_does_not_describe_are_refused(tmp_path, settings, message):
    packed_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_a_config_that_says_quantized_over_plain_weights_is_refused(tmp_path):
    edit_config(make_checkpoint(tmp_path), quantization_config={"quant_method": "fp8"})
    with pytest.raises(StartupError, match="no layer of the checkpoint is quantized"):
        load(tmp_path)


def test_damaged_groups_and_contrary_flags_are_refused(tmp_path):
    packed_checkpoint(tmp_path, "gptq", "llama")
    assert load(tmp_path, quantization="gptq").quantization == "gptq"
    with pytest.raises(StartupError, match="quantized already, with gptq"):
        load(tmp_path, quantization="int8")
    edit_weights(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.g_idx"].neg_().add_(3))
    with pytest.raises(StartupError, match="must be quantized alike"):
        load(tmp_path)
    for group, message in ((1, "a group of more than 32"), (4, "names a group outside 0 to 3")):
        edit_weights(tmp_path, lambda tensors, g=group: tensors["model.layers.0.mlp.up_proj.g_idx"][:1].fill_(g))
        with pytest.raises(StartupError, match=message):
            load(tmp_path)
