"""What the default types lose with trained weights, by KL divergence from transformers in float32."""

from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import SMOLLM
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import load
from trunkline_kernels.cases.common import Setup, make_batch
from trunkline_kernels.cpu import dot_check
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.cpu.jit.isa import NATIVE_DOTS
from trunkline_kernels.cpu.jit.types import Dot
from trunkline_worker.models.decoder import Workspace

NUM_TOKENS = 96
NEWER, OLDER = {"bf16", "int8"}, {"int16", "int4"}


def use_dots(monkeypatch, names):
    """In their portable form on a CPU that lacks them, so that every machine runs the same arithmetic."""

    def choose(_, wanted):
        return Dots(**{name: Dot.NATIVE if name in NATIVE_DOTS else Dot.PORTABLE for name in names & set(wanted)})

    monkeypatch.setattr(dot_check, "choose_dots", choose)


def our_logits(token_ids, **options):
    model = load(SMOLLM, **options)
    setup, space = Setup(model.decoder.kernels, torch.float32), Workspace(model.decoder, NUM_TOKENS)
    batch = make_batch(setup, [(0, 0, NUM_TOKENS)], setup.ints(range(1, 9))[None])
    batch = replace(batch, token_ids=setup.ints(token_ids))
    model.decoder.forward(batch, model.kv_pool.caches, space)
    model.decoder.logits(batch.positions, space, logits := torch.empty(NUM_TOKENS, model.vocab_size))
    return logits


def test_the_default_loses_less_than_transformers_in_bfloat16_and_int8_little_more(monkeypatch):
    token_ids = AutoTokenizer.from_pretrained(SMOLLM)(topics["assert"]).input_ids[:NUM_TOKENS]
    with torch.no_grad():
        exact, halved = (
            AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)(torch.tensor([token_ids])).logits[0].float()
            for dtype in (torch.float32, torch.bfloat16)
        )

    def divergence(logits):
        return (exact.softmax(1) * (exact.log_softmax(1) - logits.log_softmax(1))).sum(1).mean()

    use_dots(monkeypatch, OLDER)
    assert 0 < divergence(our_logits(token_ids)) < divergence(halved) / 20
    use_dots(monkeypatch, NEWER)
    assert 0 < divergence(our_logits(token_ids)) < divergence(halved) / 2
    assert divergence(our_logits(token_ids, quantization="int8")) < 0.004


@pytest.mark.parametrize(
    ("names", "options", "dots", "kv_cache_dtype"),
    [
        (NEWER, {}, ", bf16 dot)", "bfloat16"),
        (NEWER, {"quantization": "int8"}, ", bf16 dot, int8 dot)", "bfloat16"),
        (NEWER, {"dtype": "float16"}, "", "float16"),
        (NEWER, {"dtype": "float32"}, "", "float32"),
        (NEWER, {"quantization": "int8", "kv_cache_dtype": "float32"}, "", "float32"),
        (OLDER, {}, ", int16 dot)", "int16"),
        (OLDER, {"dtype": "float16", "kv_cache_dtype": "float16"}, ", int16 dot)", "float16"),
        (OLDER, {"quantization": "int4"}, ", int16 dot, int4 dot)", "int16"),
        (set(), {}, "", "float16"),
        (OLDER, {"kv_cache_dtype": "float32"}, "", "float32"),
    ],
)
def test_float32_in_either_flag_turns_the_rounding_off(tmp_path, monkeypatch, names, options, dots, kv_cache_dtype):
    use_dots(monkeypatch, names)
    model = load(make_checkpoint(tmp_path, dtype=torch.bfloat16), **options)
    assert model.kernels.endswith(dots) if dots else "dot" not in model.kernels
    assert model.kv_cache_dtype == kv_cache_dtype
