"""A tiny gated DeltaNet model and a tiny Mamba-2 model on the interpreted kernels, against transformers."""

import pytest
import torch

from tests.gpu.check_families import TOLERANCE, error_of
from tests.support.checkpoints import edit_weights, make_checkpoint
from tests.support.engines import random_tokens, run, sequence
from tests.support.hybrid_families import ATTENTION, DELTA_NET, NEMOTRON_H, RECURRENT
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.startup.device import self_check

pytestmark = pytest.mark.xdist_group("families")

SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
DELTA_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
MAMBA_HEADS = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 32}
MODELS = {
    "gated DeltaNet": (
        "qwen3_5_text",
        DELTA_NET | SHAPE | DELTA_HEADS | {"linear_value_head_dim": 16, "partial_rotary_factor": 0.5},
    ),
    "Mamba-2": ("nemotron_h", NEMOTRON_H | SHAPE | MAMBA_HEADS | {"layers_block_type": [RECURRENT, ATTENTION, "mlp"]}),
}


def center_norms(tensors):
    """Qwen adds 1 to these weights, and norms that double every value would magnify bfloat16's rounding."""
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            tensor -= 1


@pytest.mark.parametrize(("model_type", "settings"), MODELS.values(), ids=MODELS)
def test_a_model_matches_transformers_in_graphs_and_after_a_cache_hit(tmp_path, monkeypatch, model_type, settings):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)  # check_operations.py runs its cases.
    folder, gpu = make_checkpoint(tmp_path, model_type, torch.bfloat16, **settings), StandInGpu(DEVICE)
    if model_type == "qwen3_5_text":
        edit_weights(folder, center_norms)
    first, second = random_tokens(23), random_tokens(16) + random_tokens(3, seed=1)
    with PretendDevice() as device:
        model = load_on(gpu, folder, max_num_seqs=1, max_model_len=48, kv_cache_tokens=256)
        gpu.counts.clear()
        device.waits.clear()
        (fresh,) = run(model.engine, sequence(first, 3, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE))
        (reused,) = run(model.engine, sequence(second, 2, logprobs=VOCAB_SIZE))

    assert (model.kernels, reused.cached) == ("numba (sm_90)", 16)
    assert max(error_of(fresh, folder, first), error_of(reused, folder, second)) < TOLERANCE
    assert (model.kernel_fallback, device.waits, gpu.counts["replays"]) == ("", [], gpu.counts["waits"])
