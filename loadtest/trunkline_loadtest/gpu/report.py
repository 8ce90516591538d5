"""Runs each section in its own process, most valuable first. A fault, a crash or a hang costs only one check."""

import contextlib
import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib import import_module
from itertools import compress
from pathlib import Path

import torch

from trunkline_loadtest.gpu.plan import Check, Finding, Plan, attempt, verdict
from trunkline_worker.startup.device.isolation import IsolatedError, call_isolated, iterate_isolated

TOTAL_SECONDS = 570  # Ten minutes, less the time that Python takes to start and stop.
_COMPILE_SECONDS = 50
_FORMAT_VERSION = 1
_SETTING_UP = "the whole section"
_UNTIMED = "kernels, ", "latent attention"  # Sections whose names start so may share the GPU.

# Its name, the time limit in seconds of each check and of the set-up before it, and what gives its checks.
Section = tuple[str, float, Callable[[], Iterable[Check]]]


def _checks_of(name: str, *arguments: object) -> Iterable[Check]:
    """Imported in the child, so that a missing library fails only the sections that need it."""
    module, _, function = name.partition(".")
    imported = import_module(f"{__package__}.sections.{module}")
    checks: Iterable[Check] = getattr(imported, function or "checks")(*arguments)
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
        section("draft model", 60, "drafts"),
        section("lora", 60, "lora"),
        section("latent attention", 60, "kernels.latent_checks"),
        *others,
    ]


def compile_ahead(plan: Plan, num_cores: int) -> None:
    """Compile on every core for a while. The sections compile whatever is left, and report any failure."""

    def compile_share(index: int) -> None:
        with contextlib.suppress(IsolatedError):
            call_isolated(partial(_compile, plan, index, num_cores), _COMPILE_SECONDS)

    print(f"Compiling the kernels on {num_cores} cores", flush=True)
    with ThreadPoolExecutor(num_cores) as pool:
        list(pool.map(compile_share, range(num_cores)))


def _compile(plan: Plan, first: int, step: int) -> None:
    from trunkline_kernels.cuda.jit.compiler import Compiler
    from trunkline_loadtest.gpu.variants import needed_variants

    compiler, architecture = Compiler(plan.cache_dir), plan.driver.open(0).card.architecture
    assert architecture is not None
    for variant in needed_variants(plan.sizes)[first::step]:
        compiler.binary(variant, architecture)


def _run_checks(checks: Callable[[], Iterable[Check]], done: Collection[str]) -> Iterator[Finding | str]:
    """Each check's name comes before its finding, so that the parent knows which one crashed."""
    for name, check in checks():
        if name not in done:
            yield name
            yield attempt(name, check)


class _Report:
    """Prints and saves each finding as it comes. Sections that run together call it from several threads."""

    def __init__(self, plan: Plan, output: Path) -> None:
        self.findings: dict[str, list[Finding]] = {}
        self.seconds: dict[str, float] = {}
        self._header = {"version": _FORMAT_VERSION, "torch": torch.__version__, "sizes": asdict(plan.sizes)}
        self._output, self._lock, self._last_section = output, threading.Lock(), ""
        output.parent.mkdir(parents=True, exist_ok=True)

    def add(self, section: str, began: float, finding: Finding) -> None:
        with self._lock:
            self.findings[section].append(finding)
            self.seconds[section] = round(time.monotonic() - began, 1)
            if section != self._last_section:
                self._last_section = section
                print(section)
            print(f"  {finding.status:9}{finding.name}: {finding.summary}", flush=True)
            body = {name: [asdict(each) for each in findings] for name, findings in self.findings.items()}
            content = {**self._header, "sections": body, "section_seconds": self.seconds}
            self._output.write_text(json.dumps(content, indent=1, default=str))


def _run_section(report: _Report, seconds_left: Callable[[], float], section: Section) -> bool:
    """Return whether its process was lost in a check, so that its other checks need a new one."""
    name, seconds, checks = section
    add = partial(report.add, name, time.monotonic() - report.seconds.get(name, 0))
    done, running = {each.name for each in report.findings[name]}, _SETTING_UP
    messages = iter(iterate_isolated(partial(_run_checks, checks, done), seconds))  # Dropping it ends the child.
    try:
        while seconds_left() > seconds:
            if (message := next(messages, None)) is None:
                return False
            if isinstance(message, Finding):
                add(message)
            running = message if isinstance(message, str) else _SETTING_UP
    except IsolatedError as error:
        add(verdict(running, False, str(error)))
        return running != _SETTING_UP
    summary = f"the ten minutes are nearly up; run it with --only {name!r}"
    add(Finding(name="the rest of the section", status="skipped", summary=summary))
    return False


def run(
    plan: Plan,
    output: Path,
    chosen: list[Section] | None = None,
    seconds_left: Callable[[], float] = lambda: math.inf,
    num_cores: int = 1,
) -> bool:
    """Return whether every check passed; a missed speed target is not a failure."""
    report, queue = _Report(plan, output), deque(chosen or sections(plan))
    while queue:
        group = [queue.popleft()]
        while queue and group[0][0].startswith(_UNTIMED) and queue[0][0].startswith(_UNTIMED):
            group.append(queue.popleft())
        for name, _, _ in group:
            report.findings.setdefault(name, [])
        with ThreadPoolExecutor(num_cores) as pool:
            # Those that need a new process get it after the sections that have not had one.
            queue += compress(group, pool.map(partial(_run_section, report, seconds_left), group))
    statuses = [each.status for findings in report.findings.values() for each in findings]
    print(f"{statuses.count('FAILED')} failed, and {statuses.count('skipped')} skipped. The report is {output}.")
    return "FAILED" not in statuses
