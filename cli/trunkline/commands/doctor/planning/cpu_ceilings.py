"""Measures the roofline that this CPU's kernels reach, by timing steps of a model's first layers with random weights.

A CPU gets between a third and nine tenths of its bare peaks, depending on the batch and on the matrices' shapes. No
fixed share of the peaks would be close enough to plan with.
"""

import math
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from trunkline.commands.doctor.planning.step_times import Demand, StepCosts
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_loadtest.bench.synthetic.random_models import RandomWeights
from trunkline_loadtest.simulator.replica import Lengths
from trunkline_worker.core.engine import work_of
from trunkline_worker.core.step import Chunk, NewSequence, Sampling, StepPlan
from trunkline_worker.models.cache_layout import plan_layout
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.decoder import load_decoder
from trunkline_worker.models.shard import WHOLE
from trunkline_worker.models.weights.loader import Loader
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.runtime.cpu.runner import CpuRunner
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.startup.device.placement import CPU_LIMITS, cpu_kv_dtype

_LAYER_WEIGHTS, _HEAD_WEIGHTS = 200_000_000, 50_000_000  # The most to time. They must not fit the CPU's caches.
_CONTEXT = 1024
# Each step is (sequences, new tokens of each, length of each). The first ones have next to no attention.
_PRODUCT_STEPS = (*((count, 1, 1) for count in (1, 2, 4, 8, 16, 32, 64)), (8, 16, 16), (24, 16, 16))
_LONG_PREFILL, _LONG_DECODE = (1, 128, _CONTEXT), (16, 1, _CONTEXT)
_ROUNDS = 5
_QUIET_SHARE = 0.8  # Of its threads' time, which a measurement gets on a machine that is doing nothing else.


@dataclass(frozen=True, kw_only=True)
class CpuCeilings:
    intensities: list[float]  # FLOPs for each byte of weights, ascending.
    byte_seconds: list[float]  # What the products take for each byte of weights, at those intensities.
    kv_byte_seconds: float = 0
    attention_flop_seconds: float = 0
    was_quiet: bool = True

    def seconds(self, demand: Demand) -> float:
        intensity = demand.product_flops / demand.weight_bytes
        each = float(np.interp(intensity, self.intensities, self.byte_seconds))
        products = demand.weight_bytes * each * max(1, intensity / self.intensities[-1])
        return products + demand.kv_bytes * self.kv_byte_seconds + demand.attention_flops * self.attention_flop_seconds

    def describe(self) -> str:
        bandwidth, flops = 1 / self.byte_seconds[0], self.intensities[-1] / self.byte_seconds[-1]
        text = f"Step times come from this CPU, just now: {bandwidth / 1e9:.1f} GB/s and {flops / 1e9:.0f} GFLOP/s."
        return text + ("" if self.was_quiet else " Other work was using its cores, so the capacity may be too low.")


class _QuickWeights(RandomWeights):
    def read(self, name: str, *shape: int, kinds: tuple[torch.dtype, ...] = ()) -> torch.Tensor:
        """A huge tensor repeats its first row. Some are tables of which the first layers use only a part."""
        if math.prod(shape) > _LAYER_WEIGHTS:
            return super().read(name, 1, *shape[1:]).expand(shape)
        return super().read(name, *shape)


def measure_cpu(model: ModelConfig, quantization: str, threads: int, cache_dir: Path) -> CpuCeilings:
    shape, precision = _first_layers(model), Precision(torch.bfloat16, quantization)
    runner = _load(shape, precision, threads, cache_dir)
    plans = [_plan(*step, shape) for step in (*_PRODUCT_STEPS, _LONG_PREFILL, _LONG_DECODE)]
    for plan in plans:  # The first run of each size compiles and records it.
        _time(runner, plan)
    started, used = time.perf_counter(), time.process_time()
    rounds = [[_time(runner, plan) for plan in plans] for _ in range(_ROUNDS)]
    cores = (time.process_time() - used) / (time.perf_counter() - started)

    costs = StepCosts.of(shape, precision, torch.bfloat16, Lengths(2 * _CONTEXT, 0))
    demands = [
        costs.demand(w.tokens, len(p.chunks), w.context_tokens, w.attention_pairs) for p in plans for w in [work_of(p)]
    ]
    timings = list(zip(demands, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return replace(fit_ceilings(timings), was_quiet=cores >= _QUIET_SHARE * threads)


def fit_ceilings(timings: list[tuple[Demand, float]]) -> CpuCeilings:
    """The last two steps are a long prefill and a long decode. Attention takes what their products leave."""
    *products, (prefill, prefill_seconds), (decode, decode_seconds) = timings
    curve = sorted((each.product_flops / each.weight_bytes, seconds / each.weight_bytes) for each, seconds in products)
    ceilings = CpuCeilings(intensities=[x for x, _ in curve], byte_seconds=[y for _, y in curve])
    if not decode.kv_bytes:  # These layers are all recurrent, so attention is taken to run as the products do.
        return replace(ceilings, kv_byte_seconds=curve[0][1], attention_flop_seconds=curve[-1][1] / curve[-1][0])
    flop_seconds = max(0, prefill_seconds - ceilings.seconds(prefill)) / prefill.attention_flops
    ceilings = replace(ceilings, attention_flop_seconds=flop_seconds)
    return replace(ceilings, kv_byte_seconds=max(0, decode_seconds - ceilings.seconds(decode)) / decode.kv_bytes)


def _first_layers(model: ModelConfig) -> ModelConfig:
    count = max(1, len(model.layers) * _LAYER_WEIGHTS // model_costs(model).layer_weights)
    vocab_size = min(model.vocab_size, _HEAD_WEIGHTS // model.hidden_size)
    return replace(model, layers=model.layers[:count], vocab_size=vocab_size, tied_embeddings=True)


def _load(shape: ModelConfig, precision: Precision, threads: int, cache_dir: Path) -> CpuRunner:
    from trunkline_kernels.cpu.backend import CpuKernels  # Numba is slow to import.
    from trunkline_kernels.cpu.dot_check import choose_dots

    torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own.
    dots = choose_dots(cache_dir / "kernels", precision.suitable_dots)
    kernels, context = CpuKernels(threads, cache_dir / "kernels", dots), min(_CONTEXT, shape.max_positions)
    precision = replace(precision, may_rotate=bool(dots.int8), in_int16=bool(dots.int16))
    weights = _QuickWeights(kernels.device)
    decoder = load_decoder(
        shape, Loader(checkpoint=weights, kernels=kernels, precision=precision, max_model_len=context)
    )
    layout = plan_layout(shape, WHOLE, kernels, cpu_kv_dtype(precision.dtype, dots, shape))
    num_pages = _LONG_DECODE[0] * _CONTEXT // PAGE_SIZE
    pool = KVPool(kernels, layout, num_pages=num_pages, num_rows=CPU_LIMITS.max_num_seqs, weights_id="")
    zeros = torch.zeros(1, pool.page_bytes, dtype=torch.uint8)
    for page in range(1, 1 + num_pages):  # Memory that was never written would be read from the CPU's cache.
        pool.write_pages([page], zeros)
    return CpuRunner(decoder, pool, CPU_LIMITS, context + 1)


def _plan(count: int, new: int, length: int, shape: ModelConfig) -> StepPlan:
    """Each sequence has its own pages and tokens, so that nothing is shared and the tokens choose different experts."""
    length = min(length, shape.max_positions)
    each, sequences, chunks = -(-length // PAGE_SIZE), [], []
    for row in range(1, count + 1):
        tokens = tuple((row * PAGE_SIZE + index) % shape.vocab_size for index in range(length))
        pages = tuple(range(1 + (row - 1) * each, 1 + row * each))
        sequences.append(NewSequence(row=row, token_ids=tokens, num_prompt_tokens=length, sampling=Sampling()))
        chunks.append(Chunk(row=row, start=max(0, length - new), end=length, pages=pages, samples=True))
    return StepPlan(tuple(sequences), tuple(chunks))


def _time(runner: CpuRunner, plan: StepPlan) -> float:
    started = time.perf_counter()
    runner.launch(plan)
    runner.wait()
    return time.perf_counter() - started
