"""Adds up the time, memory traffic and FLOPs of the engine's steps, for the utilization metrics."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from trunkline_protos.telemetry.metrics import Histogram
from trunkline_worker.core.engine import StepReport
from trunkline_worker.telemetry.hardware import Costs, Peaks

WINDOW_SECONDS = 10.0
_POWERS_OF_TWO = tuple(2**power for power in range(15))


class Usage(NamedTuple):
    """The running totals at one moment, or the difference between two moments."""

    seconds: float = 0.0
    busy_seconds: float = 0.0
    bytes: float = 0.0
    flops: float = 0.0
    tokens: float = 0.0
    joules: float = 0.0


class UtilizationTracker:
    """Bytes and FLOPs are not measured. They are the least that a step needs, given the model's shape."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.busy_seconds = 0.0
        self.bytes = 0.0
        self.flops = 0.0
        self.roofline_seconds = 0.0  # How long the steps would have taken at the device's peak rates.
        self.decode_seconds = 0.0  # Step time, summed over the decoding sequences.
        self.stall_seconds = 0.0  # The part of that in steps that also ran a prefill.
        self.step_sequences = Histogram(_POWERS_OF_TWO[:11])
        self.step_tokens = Histogram(_POWERS_OF_TWO)
        self._clock = clock
        self._readings: deque[Usage] = deque()

    def observe(self, report: StepReport, seconds: float, costs: Costs, peaks: Peaks) -> None:
        if (work := report.work) is None:
            return
        if not self._readings:  # The first scrape needs an earlier reading to compare with.
            self._readings.append(Usage(seconds=self._clock() - seconds, joules=math.nan))
        self.busy_seconds += seconds
        num_bytes = costs.step_bytes + work.context_tokens * costs.kv_token_bytes
        num_bytes += costs.idle_experts.bytes_read(work.tokens) + 2 * report.num_sequences * costs.state_bytes
        flops = work.tokens * costs.token_flops + work.attention_pairs * costs.attention_pair_flops
        flops += len(report.outputs) * costs.sample_flops
        self.bytes += num_bytes
        self.flops += flops
        if peaks.bytes_per_second and peaks.flops_per_second:
            self.roofline_seconds += max(num_bytes / peaks.bytes_per_second, flops / peaks.flops_per_second)
        self.decode_seconds += report.num_decoding * seconds
        if report.num_decoding < report.num_sequences or report.tower_tokens:
            self.stall_seconds += report.num_decoding * seconds
        self.step_sequences.add(report.num_sequences)
        self.step_tokens.add(work.tokens)

    def recent(self, tokens: int, joules: float) -> Usage:
        """Take a reading, and return the change since the newest one that is at least `WINDOW_SECONDS` old.

        If none is that old, the oldest is used. `tokens` and `joules` are running totals that the caller keeps.
        """
        now = Usage(
            seconds=self._clock(),
            busy_seconds=self.busy_seconds,
            bytes=self.bytes,
            flops=self.flops,
            tokens=tokens,
            joules=joules,
        )
        readings = self._readings
        if not readings or now.seconds - readings[-1].seconds >= 1:
            readings.append(now)
        while len(readings) > 1 and now.seconds - readings[1].seconds >= WINDOW_SECONDS:
            readings.popleft()
        return Usage._make(new - old for new, old in zip(now, readings[0], strict=True))
