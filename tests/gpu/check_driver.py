"""The real launcher and NVIDIA's real bindings, over a libcuda that only prints its calls."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.stand_in.device import PretendDevice
from trunkline_kernels.driver import TorchGpu

SCRIPT = """
import torch
from trunkline_kernels.driver import Binary, DriverError, load_function

streams, tensor = iter([0, 2**40, 0]), torch.zeros(4)
print(tensor.data_ptr())
launch = load_function(Binary(entry="norm", ptx="", cubin=b"good", shared_bytes=70000), lambda: next(streams))
for attempt in (
    lambda: launch((3, 4, 5), 64, (tensor, None, -7, 0.25)),
    lambda: launch((1, 1, 1), 32, (None, tensor, 2**30, 2.0)),
    lambda: launch((0, 1, 1), 32, (None, None, 0, 0.0)),
    lambda: load_function(Binary(entry="norm", ptx="", cubin=b"junk", shared_bytes=0), int),
):
    try:
        attempt()
    except DriverError as error:
        print(error)
"""


def test_a_card_opens_with_the_properties_of_torch_2_6(monkeypatch):
    properties = SimpleNamespace(name="L4", major=8, minor=9, multi_processor_count=58, uuid="0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with PretendDevice():
        assert TorchGpu(0).card.shared_bytes == 100 * 1024
        properties.shared_memory_per_multiprocessor = 5
        assert TorchGpu(0).card.shared_bytes == 5


def test_arguments_streams_and_errors_cross_the_boundary(tmp_path):
    source = Path(__file__).with_name("recording_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-uc", SCRIPT], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    address, *calls = result.stdout.splitlines()
    assert calls == [
        "load good",
        "find norm in 0x1",
        "set 8 of 0x2 to 70000",
        f"launch 0x2 grid 3 4 5 block 64 1 1 shared 70000 stream 0 with {address} 0 -7 0.25 extra 0",
        f"launch 0x2 grid 1 1 1 block 32 1 1 shared 70000 stream {2**40} with 0 {address} {2**30} 2 extra 0",
        "launch 0x2 grid 0 1 1 block 32 1 1 shared 70000 stream 0 with 0 0 0 0 extra 0",
        "launching norm: CUDA_ERROR_INVALID_VALUE",
        "load junk",
        "cuModuleLoadData: CUDA_ERROR_INVALID_IMAGE",
    ]
