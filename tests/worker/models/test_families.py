"""Tiny checkpoints of every family against transformers, over the whole vocabulary, in prefill and in decode."""

import pytest
import torch

from tests.support import engines
from tests.support.checkpoints import edit_config, edit_weights, make_checkpoint, reference_logprobs
from tests.support.vocabularies import VOCAB_SIZE

TOLERANCE = 2e-4
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama 2": ("llama", {"num_key_value_heads": 4}),
    "llama 3": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500000.0}, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 24}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": YARN}),
    "tuned yarn": ("qwen2", {"rope_parameters": {**YARN, "truncate": False, "beta_fast": 8, "attention_factor": 1.3}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gpt2": ("gpt2", {}),
    "scaled gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 70}),
}


def error_against(reference, folder, **options):
    engine = engines.load(folder, kv_cache_dtype="float32", max_num_batched_tokens=64, **options).engine
    prompt = engines.random_tokens(150)
    (outcome,) = engines.run(engine, engines.sequence(prompt, 12, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE))
    found = torch.tensor(
        [[value for _, value in sorted(each.top)] for each in outcome.prompt_logprobs + outcome.logprobs]
    )
    return (found - reference_logprobs(reference, prompt + outcome.token_ids)[:-1]).abs().max()


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match(tmp_path, name, kernels):
    model_type, overrides = FAMILIES[name]
    make_checkpoint(tmp_path, model_type, **overrides)
    assert error_against(tmp_path, tmp_path, kernels=kernels) < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_stay_narrow_and_lose_nothing(tmp_path, dtype):
    make_checkpoint(tmp_path, dtype=getattr(torch, dtype))
    assert engines.load(tmp_path).dtype == dtype
    assert error_against(tmp_path, tmp_path) < TOLERANCE


@pytest.mark.parametrize(("theta", "matches"), [(500000, True), (10000, False)])
def test_the_older_spelling_of_rope(tmp_path, theta, matches):
    new, old = (make_checkpoint(tmp_path / name, **FAMILIES["llama 3"][1]) for name in ("new", "old"))
    edit_config(old, remove=["rope_parameters"], rope_theta=theta, rope_scaling=LLAMA3)
    assert (error_against(new, old) < TOLERANCE) == matches


def test_qwen_windows_without_layer_types(tmp_path):
    make_checkpoint(tmp_path, "qwen2", **FAMILIES["qwen2 with a window"][1])
    edit_config(tmp_path, remove=["layer_types"])
    assert error_against(tmp_path, tmp_path) < TOLERANCE


@pytest.mark.parametrize("head_dim", [16, None, "absent"])
def test_head_dim(tmp_path, head_dim):
    make_checkpoint(tmp_path, head_dim=16 if head_dim == 16 else 12)
    edit_config(tmp_path, remove=["head_dim"], **({} if head_dim == "absent" else {"head_dim": head_dim}))
    assert error_against(tmp_path, tmp_path) < TOLERANCE


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_embeddings(tmp_path, head):
    make_checkpoint(tmp_path, tie_word_embeddings=True)
    if head != "absent":
        factor = 1 if head == "equal" else -1
        edit_weights(tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * factor}))
    assert error_against(tmp_path, tmp_path) < TOLERANCE


def test_only_indexed_shards_are_read(tmp_path):
    whole, sharded = make_checkpoint(tmp_path / "whole"), make_checkpoint(tmp_path / "sharded", shard_size="120KB")
    assert len(list(sharded.glob("*.safetensors"))) == 3
    (sharded / "consolidated.safetensors").write_bytes(b"not a checkpoint")
    assert error_against(whole, sharded) < TOLERANCE


def test_json_files_as_editors_save_them(tmp_path):
    clean, edited = (make_checkpoint(tmp_path / name, shard_size="120KB") for name in ("clean", "my model"))
    for path in edited.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert error_against(clean, edited) < TOLERANCE
