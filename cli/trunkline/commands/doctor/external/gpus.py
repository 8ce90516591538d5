"""Reads GPUs' activity from a DCGM exporter, or from the few GPU metrics that Triton has."""

from dataclasses import dataclass
from statistics import fmean

from trunkline.commands.doctor.external.history import History
from trunkline.commands.doctor.verdicts import listed, to_terminal
from trunkline_loadtest.errors import BenchError

# Each quantity's names, newest first, with the factor that gives a fraction or bytes. A MIG slice has no GPU_UTIL.
_UTILIZATION = {
    "DCGM_FI_DEV_GPU_UTIL_RATIO": 1,
    "DCGM_FI_DEV_GPU_UTIL": 0.01,
    "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": 1,
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": 1,
    "dcgm_gpu_utilization": 0.01,
    "nv_gpu_utilization": 1,
}
_TENSOR = {"DCGM_FI_PROF_TENSOR_UTIL_RATIO": 1.0, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": 1.0}
_DRAM = {"DCGM_FI_PROF_DRAM_UTIL_RATIO": 1.0, "DCGM_FI_PROF_DRAM_ACTIVE": 1.0}
_MEMORY = {
    "DCGM_FI_DEV_FB_USED_BYTES": 1.0,
    "DCGM_FI_DEV_FB_USED": 1 << 20,
    "dcgm_fb_used": 1 << 20,
    "nv_gpu_memory_used_bytes": 1.0,
}
METRICS = "|".join(_UTILIZATION | _TENSOR | _DRAM | _MEMORY)
_MOST_BYTES = 1e13  # DCGM writes a huge number for a field that it could not read.


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """Means over the scrapes, or None for a field that is not exported."""

    index: str  # "0", or "0:3" for a MIG slice. Triton gives only UUIDs.
    uuid: str
    name: str
    utilization: float | None  # The share of the time in which any kernel ran.
    tensor_active: float | None
    memory_active: float | None
    used_bytes: float | None


def read_gpus(history: History, wanted: list[str]) -> list[Gpu]:
    gpus = []
    labels = "gpu", "GPU_I_ID", "modelName", "UUID", "uuid", "gpu_uuid"
    for (index, mig, name, *uuids), own in history.split(*labels, having=(*_UTILIZATION, *_TENSOR, *_MEMORY)).items():
        gpu = Gpu(
            index=f"{index}:{mig}" if mig else index or max(uuids),
            uuid=max(uuids),
            name=name,
            utilization=_mean(own, _UTILIZATION, most=1),
            tensor_active=_mean(own, _TENSOR, most=1),
            memory_active=_mean(own, _DRAM, most=1),
            used_bytes=_mean(own, _MEMORY, most=_MOST_BYTES),
        )
        gpus.append(gpu)
    if unknown := set(wanted).difference(*map(_names, gpus)):
        known = listed((gpu.index for gpu in gpus), 16) or "none"
        raise BenchError(to_terminal([f"--dcgm-gpu {min(unknown)}: the exporter has GPUs {known}"]))
    return [gpu for gpu in gpus if not wanted or _names(gpu) & set(wanted)]


def _names(gpu: Gpu) -> set[str]:
    return {gpu.index, gpu.index.partition(":")[0], gpu.uuid}


def _mean(history: History, factors: dict[str, float], most: float) -> float | None:
    """A GPU that pods share has the same value once for each pod, so its series are averaged and not summed."""
    for name, factor in factors.items():
        values = [value * factor for each in history.find(name) for value in each.values.values()]
        if values := [value for value in values if value <= most]:
            return fmean(values)
    return None


def busiest(gpus: list[Gpu], field: str) -> float | None:
    """If even this is low, the server's GPUs are underused, whichever of the machine's GPUs they are."""
    return max((value for gpu in gpus if (value := getattr(gpu, field)) is not None), default=None)
