"""The engine's step: schedule a plan, run it, and update the scheduler with the result."""

from collections import deque
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field

from trunkline_protos.load import Load, Speeds, Work
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.sequence import SequenceOutput
from trunkline_worker.core.step import Runner, StepPlan
from trunkline_worker.core.totals import Totals


@dataclass(frozen=True, slots=True, kw_only=True)
class StepReport:
    """What a step did, and a snapshot of the scheduler after it that another thread may read."""

    work: Work | None  # None if there was nothing to run.
    num_sequences: int
    num_decoding: int  # How many of those sequences were decoding. The others were in prefill.
    added_ids: list[int]  # The sequences that `load` accounts for from this report on.
    admitted_ids: list[int]
    outputs: list[SequenceOutput]
    stored_hashes: list[bytes]  # What entered the prefix cache: pages, and a hybrid model's states and window pages.
    evicted_hashes: list[bytes]
    load: Load
    totals: Totals
    running_adapters: frozenset[str] = frozenset()  # Their digests.
    tower_tokens: int = 0  # The part of `work.tokens` that stands for the vision tower's FLOPs.
    wanted_images: Mapping[bytes, int] = field(default_factory=dict)  # See `ImageScheduler.wanted`.


def work_of(plan: StepPlan) -> Work:
    """Count the quantities that a plan's running time depends on."""
    tokens = context_tokens = attention_pairs = 0
    for chunk in plan.chunks:
        count = chunk.end - chunk.start
        tokens += count
        context_tokens += chunk.end
        attention_pairs += count * (chunk.start + chunk.end + 1) // 2
    return Work(steps=1, tokens=tokens, context_tokens=context_tokens, attention_pairs=attention_pairs)


class Engine:
    """Drives a runner from a scheduler. It keeps up to `runner.depth` plans in flight, so that the two overlap."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._in_flight: deque[StepPlan] = deque()
        self._needs_masks = False  # The newest plan cannot sample until it has its grammar masks.

    @property
    def has_work(self) -> bool:
        scheduler = self.scheduler
        return bool(scheduler.running or scheduler.num_waiting or self._in_flight or scheduler.cache.is_copying)

    def step(self) -> StepReport:
        """Launch as many plans as the runner takes, then finish the oldest. With nothing to run, only report."""
        self._send_masks()
        self.scheduler.cache.copy_pages()
        while not self._needs_masks and len(self._in_flight) < self.runner.depth:
            if (plan := self.scheduler.schedule()) is None:
                break
            self.scheduler.cache.copy_pages(plan)
            self.runner.launch(plan)
            self._in_flight.append(plan)
            self._needs_masks = plan.has_grammar
            self._send_masks()
        tower_tokens, self.scheduler.totals.images = self.scheduler.images.advance(self.scheduler.totals.images)
        if not self._in_flight:
            self.scheduler.cache.copy_pages(is_idle=not tower_tokens)
            return self._report(None, [], tower_tokens)
        finished = self._in_flight.popleft()
        outputs = self.scheduler.update(self.runner.wait())
        return self._report(finished, outputs, tower_tokens)

    def observe(self, report: StepReport, seconds: float, speeds: Speeds) -> None:
        """Tell the prefill limiter and the speculator how long a step took. The core has no clock of its own."""
        scheduler = self.scheduler
        scheduler.cache.speeds = speeds
        had_prefill = report.num_decoding < report.num_sequences or report.tower_tokens > 0
        if scheduler.prefill_limiter is not None:
            scheduler.prefill_limiter.observe(seconds, had_prefill, speeds)
        if scheduler.speculator is not None and report.work is not None and not had_prefill:
            had_drafts = report.work.tokens > report.num_sequences
            scheduler.speculator.observe(seconds, report.work.tokens, had_drafts)

    def _send_masks(self) -> None:
        """Give the newest plan its grammar masks, as soon as the tokens that they depend on are known.

        That is normally when all earlier plans have finished. In a pipeline it is at once, because there a sequence
        is not scheduled again until its last token has arrived.
        """
        if self._needs_masks and (len(self._in_flight) == 1 or self.scheduler.config.num_stages > 1):
            self.runner.sample_tokens(self.scheduler.grammar_masks())
            self._needs_masks = False

    def _report(self, plan: StepPlan | None, outputs: list[SequenceOutput], tower_tokens: int) -> StepReport:
        scheduler = self.scheduler
        chunks = plan.chunks if plan else ()
        added_ids, scheduler.added_ids = scheduler.added_ids, []
        admitted_ids, scheduler.admitted_ids = scheduler.admitted_ids, []
        stored_hashes, evicted_hashes = scheduler.cache.tree.changes.take()
        work = work_of(plan) if plan else None
        if tower_tokens:
            work = work or Work(steps=0, tokens=0, context_tokens=0, attention_pairs=0)
            work = work._replace(tokens=work.tokens + tower_tokens)
        return StepReport(
            work=work,
            num_sequences=len(chunks),
            num_decoding=sum(chunk.end - chunk.start - chunk.num_drafts == 1 for chunk in chunks),
            added_ids=added_ids,
            admitted_ids=admitted_ids,
            outputs=outputs,
            stored_hashes=stored_hashes,
            evicted_hashes=evicted_hashes,
            load=scheduler.load(),
            totals=copy(scheduler.totals),
            running_adapters=scheduler.adapters.running,
            tower_tokens=tower_tokens,
            wanted_images=scheduler.images.wanted,
        )
