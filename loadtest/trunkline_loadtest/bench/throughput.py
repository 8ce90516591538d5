"""`trunkline bench`: sends the same prompts to each target in turn, and compares throughput with the roofline."""

import contextlib
import random
import secrets
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import torch
import uvloop

from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET, NATIVE_DOTS
from trunkline_loadtest.bench.baselines.ceilings import measure_ceilings, measure_integer_rate
from trunkline_loadtest.bench.baselines.roofline import ModelSize, Roofline
from trunkline_loadtest.bench.driver import Run, drive
from trunkline_loadtest.bench.report import Report, Result
from trunkline_loadtest.bench.synthetic.adapters import linear_modules, write_random_adapter
from trunkline_loadtest.bench.synthetic.workloads import Workload
from trunkline_loadtest.client.http import choose_model
from trunkline_loadtest.client.targets import GENERATE, Target, connect_target
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.wire import is_loopback
from trunkline_worker.config import StartupError
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.weights.precision import CODES, Precision
from trunkline_worker.models.weights.quantized_config import parse_scheme
from trunkline_worker.models.weights.source import ModelSource
from trunkline_worker.resources import count_threads

_WARM_UP = Workload(name="warm-up", num_requests=2, concurrency=2, own_tokens=32, output_tokens=8)


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    targets: list[str]
    workloads: list[Workload]
    cache_dir: Path
    model: str = ""
    checkpoint: str | None = None
    repeat: int = 1
    seed: int | None = None
    threads: int | None = None
    credentials: Credentials = field(default_factory=Credentials)
    # Each workload also runs over these LoRA adapters, and over random ones that are written into `lora_dir`.
    adapters: tuple[str, ...] = ()
    lora_dir: Path | None = None
    num_random_adapters: int = 16
    lora_rank: int = 16


def run(config: BenchConfig, progress: Callable[[str], None]) -> Report:
    return uvloop.run(measure(config, progress))


async def measure(config: BenchConfig, progress: Callable[[str], None]) -> Report:
    async with contextlib.AsyncExitStack() as stack:
        models: dict[Target, str] = {}
        quantizations: dict[Target, str] = {}
        for address in dict.fromkeys(config.targets):
            target = await connect_target(address, config.credentials)
            stack.push_async_callback(target.aclose)
            served = [each for each in await target.models() if each.task in ("", GENERATE)]
            models[target], _, quantizations[target], _ = choose_model(target.name, served, config.model)
        checkpoint = config.checkpoint or next(iter(models.values()))
        shape = read_shape(checkpoint)
        seed = secrets.randbits(31) if config.seed is None else config.seed
        rng = random.Random(seed)

        adapters = (*config.adapters, *stack.enter_context(_random_adapters(config, shape)))
        warm_up = _WARM_UP.prompts(shape.vocab_size, rng)
        for target, model in models.items():
            await drive(target, model, _WARM_UP, warm_up)
            if adapters:  # This loads them.
                await drive(target, model, replace(_WARM_UP, output_tokens=1), warm_up[:1] * len(adapters), adapters)
        runs: defaultdict[tuple[Workload, Target, int], list[Run]] = defaultdict(list)
        # Repeats are interleaved, so that drift in the machine's speed affects every workload equally.
        for round_index in range(config.repeat):
            for workload, names in product(config.workloads, dict.fromkeys([(), adapters])):
                label = f"{workload.name} with adapters" if names else workload.name
                prompts = workload.prompts(shape.vocab_size, rng)  # New prompts keep the prefix cache cold.
                for target, model in models.items():
                    result = await drive(target, model, workload, prompts, names)
                    runs[workload, target, len(names)].append(result)
                    speed = f"{result.tokens_per_second:.1f} tokens/s"
                    progress(f"{label} {round_index + 1}/{config.repeat} {target.name}: {speed}")

    ceilings, rooflines = None, dict[Target, Roofline]()
    if local := list(filter(_is_on_this_cpu, models)):
        progress("Measuring this CPU's memory bandwidth and FLOP/s")
        threads = config.threads or count_threads()
        ceilings = measure_ceilings(threads, config.cache_dir)
        for target in local:
            precision = _precision(checkpoint, quantizations[target])
            if precision.has_integer_layers:
                rate = measure_integer_rate(threads, config.cache_dir, precision)
                ceilings = replace(ceilings, integer_ops_per_second=rate)
            rooflines[target] = Roofline(ModelSize.of(shape, precision), ceilings)
    results = []
    for (workload, target, num_adapters), each in runs.items():
        median = sorted(each, key=lambda run: run.tokens_per_second)[(len(each) - 1) // 2]
        limit = rooflines[target].limit(workload) if target in rooflines else None
        pairs = zip(each, runs[workload, target, 0], strict=True)
        share = statistics.median(own.tokens_per_second / base.tokens_per_second for own, base in pairs)
        results.append(
            Result(
                workload=workload.name,
                target=target.name,
                median=median,
                runs=each,
                limit_tokens_per_second=None if num_adapters else limit,
                num_adapters=num_adapters,
                share_of_base=share if num_adapters else None,
            )
        )
    return Report(checkpoint=checkpoint, seed=seed, ceilings=ceilings, results=results)


@contextlib.contextmanager
def _random_adapters(config: BenchConfig, shape: ModelConfig) -> Iterator[list[str]]:
    """Yields their names, which are their paths in the server's --lora-dir. They are deleted afterwards."""
    if config.lora_dir is None:
        yield []
        return
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=config.lora_dir)))
            folder.chmod(0o755)  # The server may run as another user.
            modules, seeds = linear_modules(shape), range(config.num_random_adapters)
            for seed in seeds:
                write_random_adapter(shape, folder / str(seed), rank=config.lora_rank, seed=seed, modules=modules)
        except OSError as error:
            raise BenchError(f"--lora-dir {config.lora_dir}: {error.strerror}") from error
        yield [f"{folder.name}/{seed}" for seed in seeds]


def read_shape(checkpoint: str) -> ModelConfig:
    try:
        return parse_config(ModelSource(checkpoint).config)
    except StartupError as error:
        raise BenchError(f"cannot read the model's config; name its checkpoint with --checkpoint: {error}") from error


def _precision(checkpoint: str, quantization: str) -> Precision:
    is_checkpoints_own = quantization and quantization not in CODES
    source = ModelSource(checkpoint) if is_checkpoints_own else None
    scheme = parse_scheme(source.config, source.folder) if source else None
    name = quantization if scheme or not is_checkpoints_own else ""
    return Precision(torch.bfloat16, name, scheme, may_rotate="int8" in NATIVE_DOTS)


def _is_on_this_cpu(target: Target) -> bool:
    return is_loopback(target.host) and INSTRUCTION_SET is not None and not torch.cuda.is_available()
