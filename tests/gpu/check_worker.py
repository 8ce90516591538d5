"""A worker's whole start and its steps, with only the driver replaced."""

import json
import logging
import os
import shutil
import time
from dataclasses import replace

import pytest
import torch

from tests.support import CACHE_DIR
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.folders import read_only
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu, driver_of
from tests.support.stand_in.serving import load_on, logprobs_of, requests
from trunkline_kernels.cuda.jit.compiler import Compiler
from trunkline_kernels.cuda.variants import model_variants
from trunkline_worker.config import StartupError
from trunkline_worker.startup.device import self_check
from trunkline_worker.startup.device.self_check import CheckedShape, find_fault

pytestmark = pytest.mark.xdist_group("worker")  # They share one first start.

SHAPE = {"dtype": torch.float16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SUBJECT = CheckedShape(
    dtype=torch.float16, kv_dtype=torch.float16, num_heads=2, num_kv_heads=1, head_dim=64, vocab_size=53
)


def wrong_norm(binary):
    return binary.ptx.replace("rsqrt.approx", "rcp.approx") if binary.entry == "norm" else binary.ptx


def crash(binary):
    os._exit(3)


def crash_in_sampling(binary):
    return crash(binary) if binary.entry == "sample" else binary.ptx


def hang(*_):
    time.sleep(600)


def fresh_cache(folder):
    """Has the compiled kernels, but no verdict."""
    compiler = Compiler(CACHE_DIR / "kernels")
    for variant in model_variants(torch.float16, 64):
        compiler.ptx(variant)
    source = compiler.cache.folder
    shutil.copytree(source, folder / "kernels" / source.name, ignore=shutil.ignore_patterns("*.json", "*.tmp"))
    return folder


def verdicts(cache_dir):
    return list(cache_dir.glob("kernels/*/self-check-*.json"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    options = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    return make_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3", **SHAPE, **options)


@pytest.fixture(scope="module")
def checked_cache(tmp_path_factory, qwen):
    """After a first start, which runs the real self-check in a child."""
    cache_dir = fresh_cache(tmp_path_factory.mktemp("cache"))
    assert load_on(StandInGpu(), qwen, cache_dir).kernels == "numba (sm_90)"
    return cache_dir


def assert_like_the_reference(found, folder):
    expected = run(load(folder, kernels="torch", threads=1).engine, *requests())
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    torch.testing.assert_close(logprobs_of(found), logprobs_of(expected), atol=0.03, rtol=0)
    assert found[1].cached == 16


def test_a_model_gives_the_references_tokens_with_graphs_and_overlap(qwen, checked_cache):
    gpu = StandInGpu(DEVICE)
    with PretendDevice() as device:
        model = load_on(gpu, qwen, checked_cache)
        assert (model.device, model.kernels, model.kernel_fallback) == ("cuda:0", "numba (sm_90)", "")
        assert gpu.counts["captures"] == 3
        gpu.counts.clear()
        gpu.most_marks_ahead, steps = 0, []
        device.waits.clear()
        found = run(model.engine, *requests(), before_step=steps.append)

    assert_like_the_reference(found, qwen)
    assert device.waits == []
    assert gpu.counts["waits"] == len(steps) - 1
    assert gpu.most_marks_ahead == 2
    assert gpu.counts["replays"] == gpu.counts["waits"]
    assert all(gpu.counts[variant.kernel.__name__] for variant in model_variants(torch.float16, 64))


class EvenAfterOdd:
    """A stale mask would break the alternation."""

    failed = is_busy = False
    masks_from = 0

    def mask(self, token_ids):
        return bytes([0b01010101 if token_ids[-1] % 2 else 0b10101010]) * 40


def test_masks_apply_in_a_mixed_batch_with_overlap_and_no_further_wait(qwen, checked_cache):
    gpu, steps = StandInGpu(DEVICE), []
    constrained, free = sequence([5, 6, 7], 5, min_tokens=2, suppressed_token_ids=(2,)), sequence([9, 8], 5)
    constrained.grammar = EvenAfterOdd()
    with PretendDevice() as device:
        engine = load_on(gpu, qwen, checked_cache).engine
        alone = run(engine, sequence([9, 8], 5))
        gpu.counts.clear()
        gpu.most_marks_ahead = 0
        device.waits.clear()
        found = run(engine, constrained, free, before_step=steps.append)
    assert [token % 2 for token in found[0].token_ids] == [0, 1, 0, 1, 0]
    assert (found[1:], device.waits, gpu.counts["waits"]) == (alone, [], len(steps) - 1)


def test_gpt2_with_its_layer_norms_and_biases(tmp_path, checked_cache, monkeypatch):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    folder = make_checkpoint(tmp_path, "gpt2", torch.float16, n_embd=64, n_head=1)
    model = load_on(StandInGpu(), folder, checked_cache)
    assert model.kernels == "numba (sm_90)"
    assert_like_the_reference(run(model.engine, *requests()), folder)


def test_quantized_weights_and_pages_with_speculation(tmp_path):
    folder = make_checkpoint(tmp_path / "model", **SHAPE, hidden_size=64, intermediate_size=96)
    options, gpu = {"quantization": "int4", "kv_cache_dtype": "int8"}, StandInGpu()
    model = load_on(gpu, folder, speculative="ngram", max_model_len=48, max_num_batched_tokens=16, **options)
    always_speculate(model.engine)
    (found,) = run(model.engine, sequence([5, 6, 7] * 6, 12, logprobs=0, logit_bias=((5, 9.0), (6, 9.0))))
    scored = sequence([5, 6, 7] * 6 + found.token_ids, 0, prompt_logprobs=0)
    (expected,) = run(load(folder, kernels="torch", **options).engine, scored)
    torch.testing.assert_close(logprobs_of([found]), logprobs_of([expected])[-12:], atol=0.1, rtol=0)
    assert (model.kernels, model.engine.scheduler.totals.accepted_draft_tokens > 0) == ("numba (sm_90)", True)
    assert gpu.counts["linear"] > 0 < gpu.counts["replays"]


def test_a_pass_is_stored_for_this_card_only(qwen, checked_cache):
    (path,) = verdicts(checked_cache)
    stored = json.loads(path.read_text())
    assert (stored["version"], stored["mismatch"], stored["card"]) == (1, "", "Stand-in")
    subject = replace(SUBJECT, vocab_size=stored["vocab_size"])
    gpu = StandInGpu(edit=crash)
    assert find_fault(driver_of(gpu), gpu, subject, checked_cache / "kernels") is None
    gpu.driver_version = int
    gpu._edit = crash_in_sampling
    faults = find_fault(driver_of(gpu), gpu, replace(subject, head_dim=72), checked_cache / "kernels")
    assert faults == {"sample": "the kernels' self-check crashed with exit status 3"}
    assert verdicts(checked_cache) == [path]


def test_a_mismatch_is_loud_and_costs_only_its_operation(qwen, tmp_path, caplog):
    cache_dir = fresh_cache(tmp_path)
    model = load_on(StandInGpu(edit=wrong_norm), qwen, cache_dir)
    assert (model.kernels, set(model.decoder.kernels.fallbacks)) == ("numba (sm_90)", {"norm"})
    assert "mismatch in NormCase" in model.kernel_fallback
    errors = [each.message for each in caplog.records if each.levelno == logging.ERROR]
    assert sorted(message.split()[4] for message in errors) == ["norm", "norm_columns"]  # They share the kernel.
    assert_like_the_reference(run(model.engine, *requests()), qwen)
    with pytest.raises(StartupError, match=r"--kernels numba: norm.* mismatch in Norm"):
        load_on(StandInGpu(), qwen, cache_dir, kernels="numba")


def test_a_hang_is_cut_short_and_not_stored(tmp_path):
    driver = replace(driver_of(gpu := StandInGpu()), open=hang)
    assert "did not finish" in find_fault(driver, gpu, SUBJECT, fresh_cache(tmp_path) / "kernels", seconds=3)["*"]
    assert verdicts(tmp_path) == []


def test_a_compile_failure_is_reported_and_a_damaged_verdict_is_not_trusted(qwen, checked_cache, tmp_path):
    cache_dir = fresh_cache(tmp_path)
    (stored,) = verdicts(checked_cache)
    (cache_dir / stored.relative_to(checked_cache)).write_text('{"version": 2, "mismatch": ""}')
    for path in cache_dir.glob("kernels/*/decode-f16-64.*"):
        path.unlink()
    Compiler(cache_dir / "kernels").cache.get("decode-f16-64.ptx", lambda: b"not PTX")
    fallback = load_on(StandInGpu(), qwen, cache_dir).kernel_fallback
    assert (fallback.startswith("attend: the kernels' self-check raised nvJitLinkError"), "store_kv" in fallback) == (
        True,
        False,
    )


@pytest.mark.parametrize("damage", [b"", b'{"version": 1, "mismatch": "', bytes(200)], ids=["empty", "cut", "zeros"])
def test_a_damaged_verdict_is_checked_again_and_replaced(tmp_path, monkeypatch, caplog, damage):
    gpu, mismatches = StandInGpu(), ["norm", ""]
    monkeypatch.setattr(self_check, "call_isolated", lambda *_: mismatches.pop())
    assert find_fault(driver_of(gpu), gpu, SUBJECT, tmp_path / "kernels") is None
    (path,) = verdicts(tmp_path)
    path.write_bytes(damage)
    assert "mismatch in norm" in find_fault(driver_of(gpu), gpu, SUBJECT, tmp_path / "kernels")["*"]
    assert (self_check.read_verdict(path), f"{path} cannot be used" in caplog.text) == ("norm", True)


def test_a_verdict_that_cannot_be_stored_still_counts(tmp_path, monkeypatch):
    gpu = StandInGpu()
    monkeypatch.setattr(self_check, "call_isolated", lambda *_: "")
    with read_only(tmp_path):
        assert find_fault(driver_of(gpu), gpu, SUBJECT, tmp_path / "kernels") is None


def test_float32_has_no_kernels_at_all(tmp_path):
    model = load_on(StandInGpu(), make_checkpoint(tmp_path, **SHAPE), dtype="float32")
    assert (model.kernels, "not torch.float32" in model.kernel_fallback) == ("torch", True)


@pytest.mark.parametrize(
    ("shape", "options", "on_torch", "reason"),
    [
        ({"head_dim": 72}, {}, {"store_kv", "attend"}, "not 72"),
        ({}, {"kv_cache_dtype": "bfloat16"}, {"store_kv", "attend"}, "not torch.float16 and torch.bfloat16"),
        ({"intermediate_size": 84}, {}, {"activate"}, "multiples of 8, not 84"),
        ({"hidden_size": 52}, {}, {"norm"}, "multiples of 8, not 52"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.625}, {}, {"store_kv"}, "16 dimensions, not 40"),
    ],
)
def test_an_operation_with_no_kernel_falls_back_alone(tmp_path, monkeypatch, caplog, shape, options, on_torch, reason):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    folder, gpu = make_checkpoint(tmp_path, **SHAPE | shape), StandInGpu(DEVICE)
    prompt = random_tokens(40)
    with PretendDevice() as device:
        model = load_on(gpu, folder, **options)
        device.waits.clear()
        found = run(model.engine, sequence(prompt, 10, logprobs=0))
    assert (model.kernels, set(model.decoder.kernels.fallbacks), device.waits) == ("numba (sm_90)", on_torch, [])
    assert all(f"{name}: " in model.kernel_fallback for name in on_torch)
    assert reason in model.kernel_fallback
    assert model.kernel_fallback in caplog.text

    entries = {"attend": "decode", "store_kv": "store_kv", "activate": "activate", "norm": "norm", "sample": "sample"}
    assert {name for name, entry in entries.items() if not gpu.counts[entry]} == on_torch
    assert (gpu.counts["replays"] > 0) == ("attend" not in on_torch)
    scored = sequence(prompt + found[0].token_ids, 0, prompt_logprobs=0)
    expected = run(load(folder, kernels="torch", threads=1).engine, scored)
    torch.testing.assert_close(logprobs_of(found), logprobs_of(expected)[-10:], atol=0.05, rtol=0)
    with pytest.raises(StartupError, match=f"--kernels numba: .*{reason}"):
        load_on(StandInGpu(), folder, kernels="numba", **options)


def test_the_self_check_covers_what_is_left_when_attention_has_no_kernel(tmp_path):
    gpu, shape = StandInGpu(edit=wrong_norm), replace(SUBJECT, head_dim=72)
    assert "mismatch in NormCase" in find_fault(driver_of(gpu), gpu, shape, fresh_cache(tmp_path) / "kernels")["norm"]
