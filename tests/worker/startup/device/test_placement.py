"""Which GPU a worker takes, and what the outside learns of its kernels."""

from dataclasses import replace

import pytest

from tests.support import cluster as clusters
from trunkline.commands.worker import worker_config
from trunkline.main import parse_arguments
from trunkline.processes.supervisor import divide_machine
from trunkline_kernels.driver import Driver
from trunkline_worker.config import StartupError
from trunkline_worker.runtime import devices


def shares(num_gpus, *flags):
    args = parse_arguments(["serve", *flags])
    plans = [replace(worker_config(args), models=(model,)) for model in args.models]
    workers = [replace(each.engine, model=each.models[0]) for each in divide_machine(plans, args.workers)]
    found = [(config.model, devices.find_gpu(config, Driver(lambda: num_gpus, None))) for config in workers]
    return [share and (model, share.index, share.fraction) for model, share in found]


@pytest.mark.parametrize(
    ("num_gpus", "flags", "expected"),
    [
        (2, "a", [("a", 0, 0.9)]),
        (2, "a --workers 3", [("a", 0, 0.45), ("a", 1, 0.9), ("a", 0, 0.45)]),
        (2, "a b --workers 2", [("a", 0, 0.45), ("a", 1, 0.45), ("b", 0, 0.45), ("b", 1, 0.45)]),
        (2, "a --workers 2 --device cuda:1 --gpu-memory-utilization 0.5", [("a", 1, 0.25)] * 2),
        (2, "a --device cpu", [None]),
        (0, "a", [None]),
    ],
)
def test_workers_take_the_gpus_in_turn_and_divide_their_memory(num_gpus, flags, expected):
    assert shares(num_gpus, *flags.split()) == expected


@pytest.mark.parametrize(("num_gpus", "name"), [(0, "cuda"), (2, "cuda:2")])
def test_a_gpu_that_is_not_there_is_an_error(num_gpus, name):
    with pytest.raises(StartupError, match=f"--device {name}: torch .* sees {num_gpus} GPUs"):
        shares(num_gpus, "a", "--device", name)


def test_a_driver_that_torch_cannot_use_is_warned_of(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_NVIDIA_DEVICE", tmp_path)
    assert shares(0, "a") == [None]
    assert "there is an NVIDIA driver" in caplog.text


@pytest.mark.parametrize("reason", ["", "a mismatch"])
async def test_a_fallback_shows_in_the_metrics_and_the_model_list(cluster, monkeypatch, reason):
    make = clusters.fake_model
    monkeypatch.setattr(clusters, "fake_model", lambda *a, **k: replace(make(*a, **k), kernel_fallback=reason))
    (model,) = await (await cluster.start()).list_models()
    assert model.workers[0].kernel_fallback == reason
    metrics = await clusters.read_metrics(cluster.worker.endpoint.http_address)
    assert metrics["trunkline_kernel_fallback"] == bool(reason)
