"""Starts models with random weights as a worker would, and times their steps."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.choosing.timing import Timer
from trunkline_kernels.driver import Gpu
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, Server
from trunkline_loadtest.gpu.plan import Finding, Plan, Sizes, measure_bandwidth, measured
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.speculative.speculation import StepTimes, time_steps
from trunkline_worker.core.step import Sampling
from trunkline_worker.models.decoder import Decoder
from trunkline_worker.models.weights.precision import Precision

GREEDY = Sampling()
REPETITIVE = Sampling(logit_bias=((5, 100.0),))  # Every draft is right, which shows the most that drafts can gain.


class Chooser:
    """Lets the card choose among the candidates, as a worker's first start does, but in this process."""

    def __init__(self, plan: Plan, kernels: CudaKernels) -> None:
        self._clock, self._launcher, self._settled = plan.driver.clock, kernels.launcher, set[object]()

    def __call__(self) -> bool:
        """Choose for the shapes that have been used since the last call, and return whether there were any."""
        choices = self._launcher.choices
        if self._clock is None or not (problems := [each for each in choices.problems if each not in self._settled]):
            return False
        timer = Timer(self._launcher, self._clock)
        for problem in problems:
            results = {each.name: timer.measure(problem, each) for each in choices.allowed(problem)}
            choices.settle(problem, results)
            self._settled.add(problem)
            print("   ", choices.describe(problem), *(each.fault for each in results.values()), flush=True)
        return True


def start(plan: Plan, gpu: Gpu, model: Decoder, max_num_seqs: int) -> Server:
    sizes, kernels = plan.sizes, model.kernels
    limits = SchedulerConfig(max_num_seqs=max_num_seqs, max_num_batched_tokens=sizes.step_tokens)
    tokens = max(max_num_seqs * (sizes.prompt_tokens + sizes.output_tokens + 32), 2 * sizes.prefill_tokens)
    make = partial(Server, gpu, model, limits, kv_cache_tokens=tokens)
    if not isinstance(kernels, CudaKernels):
        return make(step_kernels=None)
    choose, is_invariant = Chooser(plan, kernels), kernels.launcher.batch_invariant
    return make(step_kernels=kernels.step_kernels(), choose_kernels=choose, is_invariant=is_invariant)


def decode_speed(server: Server, sizes: Sizes, count: int, sampling: Sampling = GREEDY) -> float:
    """In tokens a second."""
    sequences = server.prefill(count, sizes.prompt_tokens, sizes.output_tokens, sampling)
    num_tokens, began = sum(each.max_length - len(each.token_ids) for each in sequences), time.perf_counter()
    server.finish()
    return num_tokens / (time.perf_counter() - began)


def step_times(server: Server) -> StepTimes:
    """What a speculator chooses draft lengths by."""
    largest = min(32, server.engine.scheduler.config.max_num_batched_tokens)
    return time_steps(server.engine.runner, largest, PAGE_SIZE, server.model.config.vocab_size, time.perf_counter)


def prefill_speed(server: Server, sizes: Sizes) -> float:
    """In tokens a second, the better of two prompts."""
    seconds = []
    for prompt in [server.prompt(sizes.prefill_tokens) for _ in range(2)]:
        began = time.perf_counter()
        server.add(prompt, 1, GREEDY)
        server.finish()
        seconds.append(time.perf_counter() - began)
    return sizes.prefill_tokens / min(seconds)


def speeds(server: Server, sizes: Sizes) -> dict[str, float]:
    found = {f"batch {count}": decode_speed(server, sizes, count) for count in (1, sizes.decode_batch)}
    return found | {"prefill": prefill_speed(server, sizes)}


def time_model(plan: Plan, gpu: Gpu, load: Callable[[], Decoder], name: str) -> Finding:
    bandwidth, model = measure_bandwidth(gpu, plan.sizes), load()
    found = speeds(start(plan, gpu, model, plan.sizes.decode_batch), plan.sizes)
    share = found["batch 1"] * model.costs.step_bytes(Precision(DTYPE)) / bandwidth
    rates = ", ".join(f"{what} {rate:.0f}" for what, rate in found.items())
    summary = f"tokens a second: {rates}; batch 1 reads weights at {share:.0%} of the bandwidth"
    return measured(name, summary, share=share, fallbacks=dict(model.kernels.fallbacks), **found)


def busy_share(device: torch.device, work: Callable[[], object]) -> float:
    """The fraction of the work's time during which the GPU is running a kernel or a copy."""
    profiler: Any = torch.profiler
    kind = device.type.upper()
    with profiler.profile(activities=[getattr(profiler.ProfilerActivity, kind)]) as profile:
        work()
    spans = sorted((e.time_range.start, e.time_range.end) for e in profile.events() if e.device_type.name == kind)
    busy, reached = 0.0, spans[0][0]
    for began, end in spans:
        busy += max(0, end - max(began, reached))
        reached = max(reached, end)
    return float(busy / (reached - spans[0][0]))
