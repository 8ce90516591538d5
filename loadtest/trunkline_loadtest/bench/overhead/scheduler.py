"""`trunkline bench scheduler`: the CPU time of the real scheduler and prefix cache, with a runner that does nothing."""

import gc
import random
import time

from trunkline_loadtest.bench.synthetic.workloads import STANDARD, WORKLOADS, Workload
from trunkline_loadtest.reporting.figures import Figure
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler, SchedulerConfig
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import ChunkResult, Masks, Sampling, StepPlan, StepResult

_PAGE_SIZE, _VOCAB_SIZE = 16, 49152
_LIMITS = SchedulerConfig(max_num_seqs=64, max_num_batched_tokens=512)
_SIZES = ((200, 2_000), (2_000, 20_000))  # (concurrent requests, KV cache pages)
_ROUNDS = 3


class _NoOpRunner:
    depth = 1

    def __init__(self) -> None:
        self._result = StepResult(())

    def launch(self, plan: StepPlan) -> None:
        self._result = StepResult(tuple(ChunkResult((1,) * chunk.samples) for chunk in plan.chunks))

    def sample_tokens(self, masks: Masks) -> None:
        """No sequence here has a grammar."""

    def wait(self) -> StepResult:
        return self._result


def _cpu_seconds(workload: Workload, num_pages: int, first: int, last: int, seed: int) -> float:
    """Return the CPU time from when `first` requests have finished until `last` have."""
    engine = Engine(Scheduler(_LIMITS, KVCache(num_pages, _PAGE_SIZE)), _NoOpRunner())
    prompts, finished = workload.prompts(_VOCAB_SIZE, random.Random(seed)), 0
    waiting = [
        Sequence(
            id=index,
            token_ids=prompt,
            num_prompt_tokens=len(prompt),
            max_tokens=workload.output_tokens,
            sampling=Sampling(),
        )
        for index, prompt in enumerate(prompts)
    ]
    gc.collect()
    gc.freeze()  # A worker does the same. Otherwise each collection would scan the prompts that are still to be sent.
    added, began = 0, time.thread_time()
    while finished < last:
        if finished <= first:
            began = time.thread_time()
        for sequence in waiting[added : (added := finished + workload.concurrency)]:
            engine.scheduler.add(sequence)
        finished += sum(output.finish is not None for output in engine.step().outputs)
    seconds = time.thread_time() - began
    gc.unfreeze()
    return seconds


def measure_scheduler_overhead() -> list[Figure]:
    figures = []
    for workload in map(WORKLOADS.__getitem__, STANDARD):
        runs = [1000 * _cpu_seconds(workload, _SIZES[0][1], -1, workload.num_requests, seed) for seed in range(_ROUNDS)]
        figures.append(Figure.measured(workload.name, "ms of upkeep in the whole run", runs))
    for queue, pages in _SIZES:
        # Time the steady state: start once the KV cache is full, and stop before the queue drains.
        workload = Workload(
            name="",
            num_requests=4000 + queue,
            concurrency=queue,
            own_tokens=256,
            output_tokens=32,
            num_prefixes=pages // 100,
            prefix_tokens=256,
        )
        runs = [1e6 * _cpu_seconds(workload, pages, 2000, 4000, seed) / 2000 for seed in range(_ROUNDS)]
        figures.append(Figure.measured(f"{queue:,} requests, {pages:,} pages", "µs of upkeep a request", runs))
    return figures
