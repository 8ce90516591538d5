"""Names the hardware and the software that this process runs on, for benchmark reports."""

import contextlib
import os
import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path

import pynvml

_PACKAGES = ("trunkline", "torch", "numba", "numba-cuda", "onnxruntime", "onnxruntime-gpu")


@cache
def describe_hardware(gpu_uuid: str = "") -> str:
    """Such as "NVIDIA L4, driver 580.65; Intel(R) Xeon(R) CPU, 8 logical CPUs, 31 GiB"."""
    processor = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace")):
            processor = found[1]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    host = f"{processor}, {os.cpu_count()} logical CPUs, {memory / 2**30:.0f} GiB"
    return f"{_describe_gpu(gpu_uuid)}; {host}" if gpu_uuid else host


@cache
def software_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _describe_gpu(uuid: str) -> str:
    try:
        pynvml.nvmlInit()
        name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        return f"{name}, driver {pynvml.nvmlSystemGetDriverVersion()}"
    except pynvml.NVMLError:
        return "a GPU that NVML cannot name"
