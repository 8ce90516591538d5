"""Checks and times the candidates for a model's shapes in a child process, once for each card, driver and version."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from trunkline_kernels.cuda.choices import Problem, Result, Results
from trunkline_kernels.cuda.choosing.timing import Timer
from trunkline_kernels.cuda.jit.compiler import Compiler
from trunkline_kernels.cuda.launcher import Launcher
from trunkline_kernels.driver import Driver
from trunkline_worker.models.weights.checkpoint import Gather
from trunkline_worker.startup.device.isolation import IsolatedError, iterate_isolated

logger = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 120.0  # For one candidate in one shape, with its compilation.
_LOST_IN_A_ROW = 4  # After this many children that gave no result, no more are started.
_FORMAT_VERSION = 1

_Entry = tuple[Problem[Launcher], str]  # A problem, and the name of one of its candidates.


def find_results(driver: Driver, launcher: Launcher, cache_dir: Path) -> dict[str, Results]:
    """The results of the launcher's problems, by operation and shape."""
    if driver.clock is None:
        return {}
    cache, choices = Compiler(cache_dir).cache, launcher.choices
    keys = {problem: _key(launcher, problem) for problem in choices.problems}
    results = {
        problem: read_results(cache.folder / _file_name(key), len(problem.sizes)) for problem, key in keys.items()
    }
    entries = [
        (problem, candidate.name)
        for problem in keys
        for candidate in choices.allowed(problem)
        if candidate.name not in results[problem]
    ]
    if entries:
        logger.info("Checking and timing %d kernels in the model's shapes; later starts skip this", len(entries))
    settings = launcher.gpu.device.index or 0, launcher.dtype, launcher.batch_invariant
    lost = []  # A crash, a hang or an error may be the machine's fault, so is not stored.
    for (problem, name), result in _run_children(partial(_measure, driver, *settings, cache_dir), entries):
        if isinstance(result, IsolatedError):
            lost.append((problem, name, Result(fault=f"its check {result}")))
            continue
        results[problem][name] = result
        found = {name: asdict(result) for name, result in results[problem].items()}
        stored = {"version": _FORMAT_VERSION, "results": found, **keys[problem]}
        cache.write_file(_file_name(keys[problem]), json.dumps(stored).encode())
    for problem, name, result in lost:
        results[problem][name] = result
    for problem in {problem for problem, _, _ in lost}:
        if not launcher.batch_invariant and all(result.fault for result in results[problem].values()):
            # The library's kernel fails too, so the child is at fault. It may have found too little free memory.
            logger.warning("The kernels for %s %s could not be timed", problem.operation, problem.shape)
            results[problem] = read_results(cache.folder / _file_name(keys[problem]), len(problem.sizes))
    return {f"{problem.operation} {problem.shape}": found for problem, found in results.items()}


def share_results(own: dict[str, Results], gather: Gather) -> dict[str, Results]:
    """Each candidate gets any rank's fault, or else the first rank's times. Ranks can exchange only plain values."""
    rows = [(problem, name, asdict(result)) for problem, results in own.items() for name, result in results.items()]
    merged: dict[str, dict[str, Result]] = {}
    for problem, name, fields in chain.from_iterable(gather(rows)):
        if name not in merged.setdefault(problem, {}) or fields["fault"]:
            merged[problem][name] = Result(**fields)
    return dict(merged)


def read_results(path: Path, num_sizes: int) -> dict[str, Result]:
    """Empty when the file is missing, damaged or of another version."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _FORMAT_VERSION:
            return {}
        results = {
            name: Result(fault=str(each["fault"]), seconds=[float(seconds) for seconds in each["seconds"]])
            for name, each in stored["results"].items()
        }
        if any(len(result.seconds) not in (0, num_sizes) for result in results.values()):
            raise ValueError("they are for other sizes")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.warning("The kernels' times in %s cannot be used (%r); timing them again", path, error)
        return {}
    return results


def _key(launcher: Launcher, problem: Problem[Launcher]) -> dict[str, object]:
    return {
        "card": launcher.gpu.card.name,
        "driver": launcher.gpu.driver_version(),
        "torch": str(torch.__version__),
        "dtype": str(launcher.dtype),
        "batch_invariant": launcher.batch_invariant,
        "operation": problem.operation,
        "shape": problem.shape,
        "sizes": problem.sizes,
    }


def _file_name(key: dict[str, object]) -> str:
    return f"choices-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"


def _run_children(
    measure: Callable[[Sequence[_Entry]], Iterator[Result]], entries: Sequence[_Entry]
) -> Iterator[tuple[_Entry, Result | IsolatedError]]:
    """When a child is lost, the entry that it was measuring gets the error, and a new child takes the rest."""
    left, num_lost = list(entries), 0
    while left:
        try:
            for result in iterate_isolated(partial(measure, tuple(left)), TIME_LIMIT_SECONDS):
                num_lost = 0
                yield left.pop(0), result
        except IsolatedError as error:
            num_lost += 1
            yield left.pop(0), error
            while left and num_lost == _LOST_IN_A_ROW:
                yield left.pop(0), error


def _measure(
    driver: Driver, index: int, dtype: torch.dtype, batch_invariant: bool, cache_dir: Path, entries: Sequence[_Entry]
) -> Iterator[Result]:
    assert driver.clock is not None
    torch.set_num_threads(1)
    launcher = Launcher(driver.open(index), dtype, cache_dir, batch_invariant=batch_invariant)
    launcher.is_lazy = True
    timer = Timer(launcher, driver.clock)
    for problem, name in entries:
        yield timer.measure(problem, next(each for each in launcher.choices.allowed(problem) if each.name == name))
