"""Reads the CPU time and the peak memory of a process and its children. It needs Linux's /proc."""

import contextlib
import re
from pathlib import Path

import psutil

_GONE = (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError)


class Meter:
    """Memory is counted from the lowest size seen at a reset. Make the meter soon after the process has started.

    An allocator keeps freed memory, and later growth can hide in it. Counting from that size includes what was kept, so
    it can overstate a request's memory, by at most `kept_bytes`, but cannot understate it.
    """

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._start_bytes = self._read("VmRSS")
        self.added_peak_bytes = 0

    def cpu_seconds(self) -> float:
        """Includes children that have exited."""
        total = 0.0
        for process in self._family():
            with contextlib.suppress(*_GONE):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def is_runnable(self) -> bool:
        """Whether any thread is running, or is waiting for a core and so has used no CPU time lately."""
        for process in self._family():
            with contextlib.suppress(*_GONE):
                if any(psutil.Process(each.id).status() == psutil.STATUS_RUNNING for each in process.threads()):
                    return True
        return False

    def kept_bytes(self) -> int:
        return self._read("VmRSS") - self._start_bytes

    def reset_peak(self) -> None:
        self.added_peak_bytes = 0
        # A process can shrink, as when the kernel evicts its idle pages. Growth would hide in that gap too.
        self._start_bytes = min(self._start_bytes, self._read("VmRSS"))
        for process in self._family():
            with contextlib.suppress(*_GONE):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def sample_peak(self) -> None:
        """The kernel tracks each process's peak. Call this often anyway, as a child's is lost when it exits."""
        self.added_peak_bytes = max(self.added_peak_bytes, self._read("VmHWM") - self._start_bytes)

    def _read(self, name: str) -> int:
        total = 0
        for process in self._family():
            with contextlib.suppress(*_GONE):
                if found := re.search(rf"{name}:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                    total += int(found[1]) << 10
        return total

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []
