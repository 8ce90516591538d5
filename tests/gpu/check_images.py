"""Image tokens on the interpreted kernels. A step with some runs outside the graphs, and later steps replay them."""

import pytest
import torch

from tests.support.checkpoints import reference_model
from tests.support.embedded_images import distributions, embed, feed, reference_logprobs
from tests.support.engines import always_speculate, run
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vision_models import random_image, reference_inputs, save_vision_model
from trunkline_worker.startup import self_check

pytestmark = pytest.mark.xdist_group("families")  # One process imports transformers' models.

TOLERANCE = 0.02  # For the root mean square error of each position's logprobs, in float16.
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 2}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}


def test_multimodal_rope_holds_in_graphs_and_after_rejected_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)  # check_operations.py runs its cases.
    folder, gpu = (
        save_vision_model(tmp_path, "qwen3_vl", torch.float16, **SHAPE, rope_parameters=ROPE),
        StandInGpu(DEVICE),
    )
    reference, inputs = reference_model(folder), reference_inputs(folder, random_image(32, 24), "abab")
    prompt = embed(reference, inputs)
    favored = tuple((token, 20.0) for token in prompt.token_ids[-6:-3])  # Few tokens, so that there are n-grams.
    with PretendDevice() as device:
        engine = load_on(gpu, folder, max_num_seqs=1, max_num_batched_tokens=16, speculative="ngram").engine
        always_speculate(feed(engine, [prompt], chunk_size=16, is_bidirectional=False))
        gpu.counts.clear()
        device.waits.clear()
        (outcome,) = run(engine, prompt.sequence(10, logit_bias=favored, temperature=2.0))

    found = distributions(outcome)
    expected = reference_logprobs(reference, inputs, outcome.token_ids)[-len(found) - 1 : -1]
    assert (found - expected).square().mean(dim=1).sqrt().max() < TOLERANCE
    assert engine.scheduler.totals.draft_tokens > engine.scheduler.totals.accepted_draft_tokens
    assert (device.waits, gpu.counts["waits"] - gpu.counts["replays"]) == ([], 2)
