import logging
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import engines
from tests.support.checkpoints import make_checkpoint, reference_model
from tests.support.cluster import read_metrics
from trunkline_worker.telemetry import metrics
from trunkline_worker.telemetry.nvml import GpuReadings, open_sensors
from trunkline_worker.telemetry.peaks import data_sheet_peaks
from trunkline_worker.telemetry.utilization import UtilizationTracker


def test_a_steps_flops_and_bytes_agree_with_torchs_count_and_the_checkpoint(tmp_path):
    model, tracker = (
        engines.load(make_checkpoint(tmp_path, head_dim=16), measures_peaks=True),
        UtilizationTracker(float),
    )
    model.engine.scheduler.add(engines.sequence([5], 1))
    tracker.observe(model.engine.step(), 0.5, model.costs, model.peaks)
    reference = reference_model(tmp_path)
    with FlopCounterMode(display=False) as counter:
        reference(torch.tensor([[5]]))
    assert tracker.flops == pytest.approx(counter.get_total_flops(), abs=16)  # Its RoPE angles are a product too.
    matrices = sum(each.nbytes for name, each in reference.named_parameters() if each.ndim == 2 and "embed" not in name)
    assert tracker.bytes == matrices + 2 * 2 * 2 * 16 * 4
    peaks = model.peaks
    assert min(peaks.bytes_per_second, peaks.flops_per_second) > 0
    assert tracker.roofline_seconds == max(
        tracker.bytes / peaks.bytes_per_second, tracker.flops / peaks.flops_per_second
    )


def test_recent_usage_covers_at_least_a_window():
    tracker = UtilizationTracker(iter([0.0, 4.0, 8.0, 15.0, 100.0]).__next__)
    found = [tracker.recent(tokens, 0) for tokens in (0, 10, 20, 30, 40)]
    assert [(each.seconds, each.tokens) for each in found] == [(0, 0), (4, 10), (8, 20), (11, 20), (85, 10)]


@pytest.mark.parametrize(
    ("name", "terabytes"),
    [("NVIDIA H100 80GB HBM3", 3.35), ("NVIDIA H100 PCIe", 2), ("NVIDIA L40S", 0.864), ("Tesla T4", None)],
)
def test_data_sheet_peaks(name, terabytes):
    assert data_sheet_peaks(name).bytes_per_second == (terabytes and terabytes * 1e12)


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


async def test_sensors_become_metrics_in_base_units(cluster, monkeypatch):
    await cluster.start()
    service = cluster.worker.service
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-1": "card"}.get,
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=37),
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=5, total=8),
        "nvmlDeviceGetTemperature": lambda card, sensor: 61,
        "nvmlDeviceGetPowerUsage": lambda card: 250_000,
        "nvmlDeviceGetTotalEnergyConsumption": lambda card: 9000 + 500 * service.totals.generated_tokens,
        "nvmlDeviceGetPcieReplayCounter": refuse,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(metrics, "open_sensors", lambda _: open_sensors("GPU-1"))
    await read_metrics(cluster.worker.endpoint.http_address)
    await cluster.client.generate("a", max_tokens=4, n=2, ignore_eos=True)
    found = await read_metrics(cluster.worker.endpoint.http_address)
    assert {key[14:]: value for key, value in found.items() if key[:14] == "trunkline_gpu_"} == {
        "utilization_ratio": 0.37,
        "memory_used_bytes": 5,
        "memory_total_bytes": 8,
        "temperature_celsius": 61,
        "power_watts": 250,
        "energy_joules_total": 13,
        "joules_per_token": 0.5,
    }
    assert (found["trunkline_step_sequences_sum"], found["trunkline_step_sequences_count"]) == (8, 4)
    assert 0 < found["trunkline_engine_busy_ratio"] <= 1


def test_a_gpu_that_nvml_cannot_find_is_reported(caplog):
    with caplog.at_level(logging.WARNING):
        assert open_sensors("GPU-none")() == GpuReadings()
    assert "no trunkline_gpu_ metrics" in caplog.text
