"""The memory and peak rates of NVIDIA's GPUs, from their data sheets."""

import re
from typing import NamedTuple

_PCIE_4, _PCIE_5 = 32e9, 64e9


class GpuSpec(NamedTuple):
    name: str
    pattern: str  # A regular expression for the name that the driver reports. The first match in the table wins.
    gibibytes: float  # The memory that a program can use.
    bytes_per_second: float
    flops_per_second: float  # For dense 16-bit matrix multiplication, with sums in float32.
    link_bytes_per_second: float = _PCIE_4  # To other GPUs, in one direction. Optional NVLink bridges do not count.

    @property
    def has_nvlink(self) -> bool:
        return self.link_bytes_per_second > _PCIE_5


GPU_SPECS = (
    GpuSpec("B300", r"\bB300\b", 268, 7.7e12, 2250e12, 900e9),
    GpuSpec("B200", r"\bB200\b", 179, 7.7e12, 2250e12, 900e9),
    GpuSpec("H200-NVL", r"\bH200 NVL", 140, 4.8e12, 835e12, _PCIE_5),
    GpuSpec("H200", r"\bH200", 140, 4.8e12, 989e12, 450e9),
    GpuSpec("H100-NVL", r"\bH100 NVL", 93, 3.9e12, 835e12, _PCIE_5),
    GpuSpec("H100-PCIe", r"\bH100 PCIe", 79, 2.0e12, 756e12, _PCIE_5),
    GpuSpec("H100", r"\bH100", 79, 3.35e12, 989e12, 450e9),
    GpuSpec("H20", r"\bH20$", 95, 4.0e12, 148e12, 450e9),
    GpuSpec("A100", r"\bA100\b.*SXM.*80GB", 79, 2.039e12, 312e12, 300e9),
    GpuSpec("A100-PCIe", r"\bA100\b.*80GB", 79, 1.935e12, 312e12),
    GpuSpec("A100-40GB", r"\bA100\b", 39, 1.555e12, 312e12),
    # Its data sheet gives no dense 16-bit rate. This is the workstation card's, scaled by their float32 rates.
    GpuSpec("RTX-PRO-6000", r"\bRTX PRO 6000 Blackwell Server", 95, 1.597e12, 480e12, _PCIE_5),
    GpuSpec("RTX-PRO-6000-WS", r"\bRTX PRO 6000 Blackwell Workstation", 95, 1.792e12, 504e12, _PCIE_5),
    GpuSpec("L40S", r"\bL40S\b", 44, 0.864e12, 362e12),
    GpuSpec("L40", r"\bL40\b", 44, 0.864e12, 181e12),
    GpuSpec("L4", r"\bL4\b", 22, 0.3e12, 121e12),
    GpuSpec("A40", r"\bA40\b", 44, 0.696e12, 150e12),
    GpuSpec("A10", r"\bA10\b", 22, 0.6e12, 125e12),
    GpuSpec("A10G", r"\bA10G\b", 22, 0.6e12, 70e12),
    GpuSpec("RTX-5090", r"\bRTX 5090$", 31, 1.792e12, 209e12, _PCIE_5),
    GpuSpec("RTX-4090", r"\bRTX 4090$", 23, 1.008e12, 165e12),
)


def find_gpu_spec(gpu_name: str) -> GpuSpec | None:
    """Look up a GPU by the name that its driver reports. A MIG slice matches nothing, as it is part of a GPU."""
    matches = (spec for spec in GPU_SPECS if re.search(spec.pattern, gpu_name) and "MIG" not in gpu_name)
    return next(matches, None)
