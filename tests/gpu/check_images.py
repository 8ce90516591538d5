"""Image tokens on the interpreted kernels. A step with some runs outside the graphs, and later steps replay them."""

from functools import partial

import pytest
import torch

from tests.support.checkpoints import reference_model
from tests.support.engines import always_speculate
from tests.support.image_engines import ImageEngine
from tests.support.image_logits import logprob_errors
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vision_models import random_image, reference_inputs, save_vision_model
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.startup.device import self_check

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
    parts = random_image(32, 24), "abab"
    inputs = reference_inputs(folder, *parts)
    favored = tuple((token, 20.0) for token in inputs["input_ids"][0, -6:-3].tolist())  # So that there are n-grams.
    with PretendDevice():
        own = ImageEngine(folder, partial(load_on, gpu), max_num_seqs=1, max_num_batched_tokens=16, speculative="ngram")
        always_speculate(own.engine)
        gpu.counts.clear()
        request = own.sequence(*parts, max_tokens=8, logprobs=VOCAB_SIZE, logit_bias=favored, temperature=2.0)
        (outcome,) = own.run(request)

    assert logprob_errors(outcome, reference_model(folder), inputs).square().mean(dim=1).sqrt().max() < TOLERANCE
    assert own.scheduler.totals.draft_tokens > own.scheduler.totals.accepted_draft_tokens
    assert gpu.counts["waits"] - gpu.counts["replays"] == 2  # The steps with the image's tokens.
