"""The cores and memory that this process may use. In a container, that is less than the host has."""

import os
from pathlib import Path

import psutil


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup and its ancestors, in the v2 hierarchy and in v1's for the controller."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    for line in _read(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [(mount / controller if controllers else mount) / part for part in (own, *own.parents)]
    return folders


def count_threads(root: Path = Path("/"), num_cpus: int | None = None) -> int:
    """The CPUs in the affinity mask, or the whole CPUs in the quota if that is fewer."""
    if num_cpus is None:
        num_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        limit = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            num_cpus = min(num_cpus, int(limit[0]) // int(limit[1]))
    return max(1, num_cpus)


def available_memory(root: Path = Path("/")) -> int:
    available: int = psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Not the cgroup's whole usage: that includes cached files, which the kernel gives back.
            words = _read(folder / "memory.stat")
            stats = dict(zip(words[::2], words[1::2], strict=False))
            available = min(available, int(limit[0]) - int(stats.get("anon", stats.get("total_rss", 0))))
    return available
