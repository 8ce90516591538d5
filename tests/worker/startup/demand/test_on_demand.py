"""Real models that sleep and wake: their bits, their memory, and the check of a wake."""

import gc
import shutil
from functools import partial

import psutil
import pytest
import torch

from tests.support import CACHE_DIR
from tests.support.checkpoints import edit_config, edit_weights, make_checkpoint
from tests.support.cluster import read_metrics
from tests.support.engines import load, random_tokens, run
from tests.support.on_demand import start_worker
from tests.support.stand_in.gpu import StandInGpu, driver_of
from tests.support.stand_in.serving import requests
from trunkline import TrunklineError
from trunkline_kernels.driver import DRIVER, Binary, Memory, TorchGpu
from trunkline_protos.load import Speeds
from trunkline_worker.config import EngineConfig, ProcessSlot, StartupError, WorkerConfig
from trunkline_worker.service import engine_thread
from trunkline_worker.startup.demand import reloading_gpu
from trunkline_worker.startup.models import load_models

MIB = 1 << 20


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [make_checkpoint(tmp_path_factory.mktemp(kind), kind) for kind in ("llama", "qwen2")]


@pytest.fixture(autouse=True)
def quick_collections():
    """As in a worker, the collection at each sleep leaves out what was there before."""
    gc.freeze()
    yield
    gc.unfreeze()


def open_models(*folders, driver=DRIVER, **flags):
    flags = {"device": "cpu", "threads": 1, "max_loaded_models": 1, "kv_cache_tokens": 1024} | flags
    config = WorkerConfig(models=tuple(map(str, folders)), engine=EngineConfig("", CACHE_DIR, **flags))
    return load_models(config, driver=driver)


@pytest.mark.parametrize("flags", [{}, {"quantization": "int8"}, {"speculative": "ngram"}, {"speculative": "a model"}])
def test_a_model_that_has_slept_gives_the_bits_of_one_that_never_does(folders, flags, caplog):
    flags = {name: str(folders[1]) if value == "a model" else value for name, value in flags.items()}
    expected = run(load(folders[0], **flags).engine, *requests())
    (model,) = open_models(folders[0], **flags).on_demand
    for _ in range(2):
        assert run(model.wake().engine, *requests()) == expected
        model.release()
    assert "still in use" not in caplog.text


def test_only_the_first_load_shows_its_progress_and_describes_the_model(folders, capsys, caplog):
    caplog.set_level("INFO")
    (model,) = open_models(folders[0]).on_demand
    assert "Loading weights" in capsys.readouterr().err
    model.wake()
    assert "Loading weights" not in capsys.readouterr().err
    assert caplog.text.count("KV capacity") == 1


async def test_a_sleep_gives_the_weights_and_the_kv_cache_back(cluster, folders, tmp_path, caplog):
    large = make_checkpoint(tmp_path, hidden_size=512, intermediate_size=8192)  # 100 MiB
    small, process = str(folders[0]), psutil.Process()
    await start_worker(cluster, lambda: open_models(small, large))
    await cluster.add_router(max_queue_seconds=1e6)
    readings = []
    for name in (small, str(large)) * 2 + (small,):
        await cluster.client.generate("a", model=name, max_tokens=2, regex="[a-z]{2}")
        readings.append(process.memory_info().rss)
    _, awake, asleep, awake_again, asleep_again = readings
    assert min(awake - asleep, awake_again - asleep_again) > 80 * MIB
    assert "still in use" not in caplog.text


class CountingGpu(StandInGpu):
    """Its memory in use is that of the tensors made since the test began. tests/gpu/check_sleep.py covers graphs."""

    def memory(self):
        storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
        held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
        return Memory(total=16 * MIB, free=16 * MIB - held, held=held, peak=held)


def test_on_a_gpu_two_models_share_the_budget_and_a_sleep_frees_the_weights_and_kv(folders):
    gpu, one_shot_weights = CountingGpu(), torch.empty(2 * MIB, dtype=torch.uint8)
    flags = {"device": "cuda", "kernels": "torch", "kv_cache_tokens": None, "max_num_batched_tokens": 16}
    first, second = open_models(*folders, driver=driver_of(gpu), max_loaded_models=2, **flags).on_demand
    assert gpu.memory().held == len(one_shot_weights)
    awake = [first.wake(), second.wake()]
    assert min(model.kv_cache_bytes for model in awake) > 2 * MIB
    assert gpu.memory().held <= 0.9 * 16 * MIB
    del awake[0]
    first.release()
    assert gpu.memory().held < (0.45 * 16 + 1.1) * MIB
    del awake[0]
    second.release()
    assert gpu.memory().held == len(one_shot_weights)


def test_wakes_on_a_real_gpu_share_loaded_kernels_but_never_a_capture_stream(monkeypatch):
    loads, device = [], object()
    monkeypatch.setattr(TorchGpu, "__init__", lambda self, index: setattr(self, "device", device))
    monkeypatch.setattr(TorchGpu, "capture", lambda self, operations: torch.cuda.graph.default_capture_stream)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(reloading_gpu, "load_function", lambda binary, stream: loads.append(binary))
    open_gpu = reloading_gpu.for_reloading(DRIVER).open
    first, second = open_gpu(0), open_gpu(0)
    for gpu in (first, second):
        gpu.load(Binary(entry="norm", ptx="", cubin=b"code", shared_bytes=0))
    stream = first.capture(None)
    assert (len(loads), second.capture(None) is stream, first.capture(None) is stream) == (1, False, True)
    del first
    assert open_gpu(0).capture(None) is stream


def test_each_of_the_loaded_models_gets_an_equal_share_of_host_memory(folders):
    def cache_bytes(max_loaded):
        slot = ProcessSlot(memory_bytes=8 * MIB)
        models = open_models(*folders, max_loaded_models=max_loaded, slot=slot, kv_cache_tokens=None)
        return models.on_demand[0].wake().kv_cache_bytes

    assert cache_bytes(2) == cache_bytes(5) == pytest.approx(cache_bytes(1) / 2, rel=0.1)
    with pytest.raises(StartupError, match=r"gives it 1/2 of the memory\): the weights need"):
        open_models(*folders, max_loaded_models=2, slot=ProcessSlot(memory_bytes=MIB // 2))


def change_a_weight_that_the_revision_skips(folder):
    edit_weights(folder, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"][0, 1].add_(1e-3))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_weights(folder, lambda tensors: tensors["lm_head.weight"].mul_(2)), "its revision was"),
        (change_a_weight_that_the_revision_skips, "answers a fixed prompt differently"),
        (
            lambda folder: edit_config(folder, file="tokenizer_config.json", chat_template="{{ 1 }}"),
            "its tokenizer was",
        ),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be read as safetensors"),
        (shutil.rmtree, "is not a folder"),
    ],
)
async def test_a_model_whose_files_changed_fails_alone(cluster, folders, tmp_path, damage, cause, caplog):
    changed = shutil.copytree(folders[0], tmp_path / "changed")
    await start_worker(cluster, lambda: open_models(folders[1], changed))
    await cluster.add_router()
    ask = partial(cluster.client.generate, "a", max_tokens=4, temperature=0, logprobs=1)
    before = await ask(model=str(folders[1]))
    damage(changed)
    with pytest.raises(TrunklineError, match=f"could not be woken: .*{cause}"):
        await ask(model=str(changed))
    assert (await ask(model=str(folders[1]))).choices == before.choices
    assert "still in use" not in caplog.text


async def test_a_model_wakes_with_its_prefix_on_disk(cluster, folders, tmp_path, monkeypatch, caplog):
    calibrate = engine_thread.calibrate

    def calibrate_as_slow(*arguments):
        """So small a model would compute the prefix sooner than it could read it."""
        meter = calibrate(*arguments)
        meter.speeds, meter.observe = Speeds(step_seconds=1e-3, token_seconds=10), lambda *_: None
        return meter

    monkeypatch.setattr(engine_thread, "calibrate", calibrate_as_slow)
    worker = await start_worker(cluster, lambda: open_models(*folders, kv_offloading_dir=tmp_path))
    await cluster.add_router()
    ask = partial(cluster.client.generate, random_tokens(200), max_tokens=4, temperature=0, logprobs=1)
    cold, _, warm = [await ask(model=str(folders[index])) for index in (0, 1, 0)]
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens, warm.choices) == (0, 192, cold.choices)
    assert (await read_metrics(worker.endpoint.http_address))["trunkline_model_sleeps_total", str(folders[0])] == 1
    assert "still in use" not in caplog.text


def test_what_cannot_work_is_refused_by_name(folders):
    for name in ("tensor", "pipeline"):
        with pytest.raises(StartupError, match=f"--max-loaded-models does not work with --{name}-parallel-size"):
            open_models(*folders, **{f"{name}_parallel_size": 2})
    with pytest.raises(StartupError, match="--max-loaded-models lets it offer several"):
        open_models(*folders, max_loaded_models=None)
    with pytest.raises(StartupError, match="given twice"):
        open_models(folders[0], folders[0])
