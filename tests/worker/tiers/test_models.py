"""Real models through the tiers. On the CPU, the tier that a prefix came from changes no bit."""

import gc
import threading
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support import CACHE_DIR
from tests.support.checkpoints import edit_weights, make_checkpoint
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.families import VARIANTS
from tests.support.stand_in.copy_stream import LateCopyStream
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu, driver_of
from trunkline_worker.config import EngineConfig, ProcessSlot, StartupError, offloading_flags
from trunkline_worker.core.tiers import loading
from trunkline_worker.runtime.tiers import copier
from trunkline_worker.runtime.tiers.disk import DiskTier
from trunkline_worker.startup import rank
from trunkline_worker.startup.cache import tiers
from trunkline_worker.startup.engine import load_model

SMALL = {"kv_cache_tokens": 160, "max_num_seqs": 2, "threads": 1}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not look like a hung disk."""
    monkeypatch.setattr(loading, "MIN_PATIENCE_SECONDS", 600)
    monkeypatch.setattr(tiers, "OPEN_SECONDS", 600)
    monkeypatch.setattr(copier, "CLOSE_SECONDS", 600)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", torch.bfloat16)


def ask(model, seeds=range(4)):
    """Together, the prompts are three times as long as the KV cache."""
    requests = [sequence(random_tokens(120, seed), 4, logprobs=5, temperature=0.8, seed=seed) for seed in seeds]
    return [run(model.engine, each, max_steps=10**6)[0] for each in requests]


def shut_down(model):
    model.engine.scheduler.cache.shut_down()
    return model.engine.scheduler.totals.tiers


@pytest.mark.parametrize("case", ["llama", "int8", "fp8", "draft", "qwen3.5", "gemma4 e2b", "deepseek-v3"])
def test_the_tier_changes_no_bit(case, tiny, tmp_path):
    folder, options = tiny, SMALL | ({"kv_cache_dtype": case} if case in ("int8", "fp8") else {})
    if case in VARIANTS and case != "llama":
        model_type, overrides = VARIANTS[case]
        folder = make_checkpoint(tmp_path / "model", model_type, torch.bfloat16, **overrides)
        options |= {"kv_cache_tokens": 1024} if case == "qwen3.5" else {}
    options |= {"speculative": str(tiny)} if case == "draft" else {}
    options |= {"kv_offloading_dir": tmp_path / "kv", "kv_offloading_disk_size": 0.1}
    first, seeds = load(folder, kv_offloading_size=0.05, **options), range(10 if case == "qwen3.5" else 4)
    if case == "draft":
        always_speculate(first.engine)
    cold, from_host, totals = ask(first, seeds), ask(first, seeds), shut_down(first)
    assert (totals.hit_tokens >= 224, totals.disk.loaded) == (True, 0)
    second = load(folder, **options)
    from_disk = ask(second, seeds)
    assert shut_down(second).hit_tokens == 112 * len(seeds)
    assert cold == from_host == from_disk
    assert [{each.cached for each in outcomes} for outcomes in (cold, from_host, from_disk)] == [{0}, {112}, {112}]


def test_a_worker_whose_pages_would_differ_finds_none_in_the_folder(tiny, tmp_path):
    """The revision samples the weights, and misses the one that differs here."""
    other_weights = make_checkpoint(tmp_path / "other", "llama", torch.bfloat16)
    edit_weights(other_weights, lambda weights: weights["model.layers.0.mlp.up_proj.weight"][0, 1].add_(1))
    cases = [(tiny, {}), (other_weights, {}), (tiny, {"kv_cache_dtype": "int8"})]
    cases += [(tiny, {"hf_overrides": {"rms_norm_eps": 0.01}}), (tiny, {"max_num_batched_tokens": 32})]
    hits, revisions = [], []
    for folder, options in cases:
        model = load(folder, kv_offloading_dir=tmp_path / "kv", **SMALL, **options)
        hits.append(ask(model, [0])[0].cached)
        revisions.append(model.revision)
        shut_down(model)
    assert (hits, revisions[0]) == ([0, 0, 0, 0, 112], revisions[1])


def test_a_hung_disk_costs_a_miss_and_does_not_hold_up_the_end(tiny, tmp_path, monkeypatch):
    first = load(tiny, kv_offloading_dir=tmp_path, **SMALL)
    expected = ask(first)
    shut_down(first)
    second, answers = load(tiny, kv_offloading_dir=tmp_path, **SMALL), threading.Event()
    monkeypatch.setattr(loading, "MIN_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(copier, "CLOSE_SECONDS", 0.01)
    for name in ("read", "write", "close"):
        monkeypatch.setattr(DiskTier, name, lambda *_: answers.wait() and 0)
    assert ask(second) == expected
    totals = second.engine.scheduler.totals.tiers
    assert (totals.hit_tokens, totals.misses["timeout"], totals.is_disk_stalled) == (0, 1, True)
    shut_down(second)
    answers.set()
    assert (totals.host.used, totals.is_disk_stalled) == (0, False)


def test_an_idle_engine_is_woken_to_count_a_failed_write(tiny, tmp_path, monkeypatch):
    model, fails, wakes = load(tiny, kv_offloading_dir=tmp_path, **SMALL), threading.Event(), threading.Semaphore(0)
    model.engine.scheduler.cache.wake = wakes.release
    monkeypatch.setattr(DiskTier, "write", lambda *_: fails.wait() and 0)
    ask(model, [0])
    assert not model.engine.has_work
    fails.set()
    assert wakes.acquire(timeout=60)
    assert model.engine.step().totals.tiers.write_errors
    shut_down(model)


def test_a_buffer_that_one_step_would_fill_grows_on_a_gpu_and_gets_a_warning_on_a_cpu(
    tiny, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(rank, "bucket_sizes", lambda limits: {2})
    monkeypatch.setattr(offloading_flags, "_BUFFER_GIB", 2**-14)
    options = SMALL | {"kernels": "torch", "max_num_batched_tokens": 128, "kv_offloading_dir": tmp_path}
    with PretendDevice():
        stream = LateCopyStream(gpu := StandInGpu(DEVICE))
        driver = replace(driver_of(gpu), open_copy_stream=lambda device: stream)
        model = load_model(EngineConfig(str(tiny), CACHE_DIR, dtype="float32", **options), driver)
        ask(model, [0])
        assert shut_down(model).disk.dropped == 0
    assert "will not reach" not in caplog.text
    ask(model := load(tiny, dtype="float32", **options), [0])
    assert shut_down(model).disk.dropped > 0
    assert "will not reach" in caplog.text


def test_shutting_down_lets_go_of_the_kv_cache(tiny, tmp_path):
    model = load(tiny, kv_offloading_dir=tmp_path, **SMALL)
    ask(model, [0])
    shut_down(model)
    kv_pool, model = weakref.ref(model.kv_pool), None
    gc.collect()
    assert kv_pool() is None


def test_a_gpu_copies_on_its_own_stream_and_the_host_never_waits(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(rank, "bucket_sizes", lambda limits: {2})

    def start():
        stream = LateCopyStream(gpu := StandInGpu(DEVICE))
        options = {"kernels": "torch", "max_num_batched_tokens": 64, "kv_offloading_size": 0.003, "dtype": "float32"}
        config = EngineConfig(str(tiny), CACHE_DIR, kv_offloading_dir=tmp_path, **SMALL, **options)
        return load_model(config, replace(driver_of(gpu), open_copy_stream=lambda device: stream)), stream

    with PretendDevice() as device:
        model, stream = start()
        device.waits.clear()
        requests = [sequence(random_tokens(120, seed), 1, logprobs=2) for seed in range(3)]
        cold, from_host = run(model.engine, *requests), ask(model, range(3))
        assert (device.waits, stream.num_host_waits) == ([], 0)
        assert stream.num_held_steps  # A step was given pages that were still being saved.
        shut_down(model)
        model, _ = start()
        from_disk = ask(model, range(3))
        shut_down(model)
    assert from_host == from_disk
    assert {each.cached for each in from_host + from_disk} == {112}
    for computed, loaded in zip(cold, from_host, strict=True):
        torch.testing.assert_close(loaded.logprobs[0].top[:2], computed.logprobs[0].top, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offloading_size": 2, "slot": ProcessSlot(memory_bytes=2**30)}, "within the container's limit, is 1"),
        ({"kv_offloading_size": 1e-6}, "--kv-offloading-size must be at least 0.001"),
        ({"kv_offloading_size": "nan"}, "--kv-offloading-size.*not a number"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "does not work with --no-enable-prefix-caching"),
        ({"kv_offloading_disk_size": 1}, "needs --kv-offloading-dir"),
        ({"kv_offloading_dir": ""}, "not the path of a folder"),
        ({"kv_offloading_dir": __file__, "kv_offloading_disk_size": 1}, "cannot be used: Not a directory"),
        ({"kv_offloading_dir": __file__, "kv_offloading_disk_size": 9999}, "may be at most .* 2,097,152 pages"),
    ],
)
def test_bad_flags_are_refused_by_name(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        load(tiny, **SMALL, **options)
