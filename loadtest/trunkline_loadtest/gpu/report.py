"""Runs each section in its own process, most valuable first. A fault, a crash or a hang costs only one check."""

import contextlib
import json
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from trunkline_loadtest.gpu.plan import Check, Finding, Plan, attempt, verdict
from trunkline_worker.startup.isolation import IsolatedError, call_isolated, iterate_isolated

TOTAL_SECONDS = 570  # Ten minutes, less the time that Python takes to start and stop.
_COMPILE_SECONDS = 50
_FORMAT_VERSION = 1
_SETTING_UP = "the whole section"

# Its name, the time limit in seconds of each check and of the set-up before it, and what gives its checks.
Section = tuple[str, float, Callable[[], Iterable[Check]]]


def _checks_of(name: str, *arguments: object) -> Iterable[Check]:
    """Imported in the child, so that a missing library fails only the sections that need it."""
    module, _, function = name.partition(".")
    checks: Iterable[Check] = getattr(import_module(f"{__package__}.{module}"), function or "checks")(*arguments)
    return checks


def sections(plan: Plan) -> list[Section]:
    def section(name: str, seconds: float, source: str, *arguments: object) -> Section:
        return name, seconds, partial(_checks_of, source, plan, *arguments)

    sizes = plan.sizes
    shapes = [(dtype, head_dim) for dtype in sizes.dtypes for head_dim in sizes.head_dims]
    shapes.sort(key=lambda shape: shape[1] != sizes.head_dim)
    shapes += [(sizes.dtypes[0], head_dim) for head_dim in sizes.rare_head_dims]
    first, *others = (section(f"kernels, {dtype}, head {size}", 60, "kernels", dtype, size) for dtype, size in shapes)
    return [
        section("primitives", 60, "primitives"),
        first,
        section("model", 90, "model"),
        section("attention", 60, "attention"),
        section("quantised", 60, "quantized"),  # Version 1 of the report spells it so.
        section("steps", 90, "steps"),
        section("serving", 150, "serving"),
        section("experts", 90, "experts"),
        section("hybrid", 90, "hybrid"),
        section("latent attention", 60, "kernels.latent_checks"),
        section("lora", 60, "lora"),
        *others,
    ]


def compile_ahead(plan: Plan, num_cores: int) -> None:
    """Compile on every core for a while. The sections compile whatever is left, and report any failure."""

    def compile_share(index: int) -> None:
        with contextlib.suppress(IsolatedError):
            call_isolated(partial(_compile, plan.cache_dir, index, num_cores), _COMPILE_SECONDS)

    num_cores = min(num_cores, 16)  # Each process imports torch.
    print(f"Compiling the kernels on {num_cores} cores", flush=True)
    with ThreadPoolExecutor(num_cores) as pool:
        list(pool.map(compile_share, range(num_cores)))


def _compile(cache_dir: Path, first: int, step: int) -> None:
    from trunkline_kernels.cuda.jit.compiler import Compiler
    from trunkline_kernels.cuda.variants import every_variant

    for variant in sorted(every_variant(), key=lambda each: each.half == "f16")[first::step]:
        Compiler(cache_dir).ptx(variant)


def _run_checks(checks: Callable[[], Iterable[Check]], done: Collection[str]) -> Iterator[Finding | str]:
    """Each check's name comes before its finding, so that the parent knows which one crashed."""
    for name, check in checks():
        if name not in done:
            yield name
            yield attempt(name, check)


def run(
    plan: Plan,
    output: Path,
    chosen: list[Section] | None = None,
    seconds_left: Callable[[], float] = lambda: math.inf,
) -> bool:
    """Return whether every check passed; a missed speed target is not a failure. The report is saved as it grows."""
    header = {"version": _FORMAT_VERSION, "torch": torch.__version__, "sizes": asdict(plan.sizes)}
    results: dict[str, list[Finding]] = {}
    output.parent.mkdir(parents=True, exist_ok=True)

    def report(section: str, finding: Finding) -> None:
        results[section].append(finding)
        print(f"  {finding.status:9}{finding.name}: {finding.summary}", flush=True)
        body = {name: [asdict(each) for each in findings] for name, findings in results.items()}
        output.write_text(json.dumps({**header, "sections": body}, indent=1, default=str))

    queue = deque(chosen or sections(plan))
    while queue:
        name, seconds, checks = section = queue.popleft()
        print(name, flush=True)
        done, running = {each.name for each in results.setdefault(name, [])}, _SETTING_UP
        messages = iter(iterate_isolated(partial(_run_checks, checks, done), seconds))
        try:
            while seconds_left() > seconds:
                if (message := next(messages, None)) is None:
                    break
                if isinstance(message, Finding):
                    report(name, message)
                running = message if isinstance(message, str) else _SETTING_UP
            else:
                summary = f"the ten minutes are nearly up; run it with --only {name!r}"
                report(name, Finding(name="the rest of the section", status="skipped", summary=summary))
        except IsolatedError as error:
            report(name, verdict(running, False, str(error)))
            if running != _SETTING_UP:  # Its other checks get a new process, after the sections that have not had one.
                queue.append(section)
        del messages  # This ends the child.
    statuses = [each.status for findings in results.values() for each in findings]
    print(f"{statuses.count('FAILED')} failed, and {statuses.count('skipped')} skipped. The report is {output}.")
    return "FAILED" not in statuses
