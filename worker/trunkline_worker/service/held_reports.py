"""Holds back the reports of quick decode steps, so that several tokens travel in one message.

Each message wakes the worker's event loop, a router and a client. Where they share the kernels' cores, that takes over
a millisecond from a step that may take five.
"""

from trunkline_worker.core.engine import StepReport
from trunkline_worker.core.sequence import SequenceOutput

TimedReport = tuple[StepReport, float]  # With the step's duration in seconds.


class HeldReports:
    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._reports: list[TimedReport] = []
        self._seconds = 0.0
        self._previous_ids: set[int] = set()

    def add(self, report: StepReport, seconds: float) -> list[TimedReport]:
        """Return the reports to send now, which are none if another step like this one still fits in the time."""
        self._reports.append((report, seconds))
        self._seconds += seconds
        ids = {output.sequence_id for output in report.outputs} if self._max_seconds else set()
        has_first_token, self._previous_ids = not ids <= self._previous_ids, ids
        has_time = self._seconds + seconds < self._max_seconds
        return [] if has_time and not has_first_token and _only_decodes(report) else self.take()

    def take(self) -> list[TimedReport]:
        reports, self._reports, self._seconds = self._reports, [], 0.0
        return reports


def _only_decodes(report: StepReport) -> bool:
    """Whether tokens are the step's only news, and the next step is sure to be another decode of the same sequences."""
    load = report.load
    return (
        0 < len(report.outputs) == report.num_decoding == report.num_sequences == load.running_sequences
        and not (report.added_ids or report.admitted_ids or report.stored_hashes or report.evicted_hashes)
        and not (report.wanted_images or load.waiting_sequences or any(output.finish for output in report.outputs))
    )


def joined_outputs(reports: list[TimedReport]) -> list[SequenceOutput]:
    """Join each sequence's outputs over the steps. A last output stays apart, because a failure carries no tokens."""
    joined: dict[tuple[int, bool], SequenceOutput] = {}
    for report, _ in reports:
        for output in report.outputs:
            key = output.sequence_id, output.finish is None
            if first := joined.get(key):
                token_ids, logprobs = first.token_ids + output.token_ids, first.logprobs + output.logprobs
                joined[key] = first._replace(token_ids=token_ids, logprobs=logprobs)
            else:
                joined[key] = output
    return list(joined.values())
