"""Keeps, for each operation and shape, which of its candidates runs at each size."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

ANY_SIZE = range(1 << 62)
# Always Launcher, which holds the choices and so imports this file.
_Launcher = TypeVar("_Launcher", contravariant=True)


class NoCandidateError(Exception):
    """Every candidate that the mode allows has failed, or a required one has."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One way to run an operation. A problem's candidates all take the same arguments, and any size."""

    name: str
    run: Callable[..., None]
    is_invariant: bool = False  # A row's bits depend on neither the size nor the row's place in the batch.
    expected: range = ANY_SIZE  # Until they are timed, the first candidate that is expected to win at a size runs.
    can_capture: bool = True  # Otherwise it is timed outside a CUDA graph, and its caller must not capture it.
    is_required: bool = False  # The operation runs it whatever the choice, so if it fails, none can be used.
    load: Callable[[], object] | None = None  # If it wins at any size, this is called before any request waits for it.
    prepare: Callable[[Any], object] | None = None  # If it wins at any size, it is first given each layer's weights.


@dataclass(frozen=True)
class Trial:
    """Random arguments of one size. After a candidate has run on them, `check` raises MismatchError if it is wrong."""

    arguments: tuple[object, ...]
    check: Callable[[Candidate], None]


class Problem(Hashable, Protocol[_Launcher]):
    """An operation in one shape. It holds no tensors, because it is pickled for the process that times it."""

    @property
    def operation(self) -> str: ...

    @property
    def shape(self) -> str:
        """Tells it from the operation's other problems, in the log and in the cache."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes to time, in rising order. The winner at each also runs the sizes down to the one before."""

    def candidates(self, launcher: _Launcher) -> Sequence[Candidate]: ...

    def trial(self, launcher: _Launcher, size: int) -> Trial: ...


@dataclass(frozen=True, kw_only=True)
class Result:
    """One candidate's fault, or else its seconds at each of the problem's sizes. In invariant mode it has none."""

    fault: str = ""
    seconds: Sequence[float] = ()


Results = Mapping[str, Result]  # By candidate.


@dataclass
class _Entry:
    candidates: Sequence[Candidate]
    results: Results = field(default_factory=dict)
    picks: dict[int, Candidate] = field(default_factory=dict)  # By size.
    weights: WeakValueDictionary[int, Any] | None = None


def full_name(problem: Problem[_Launcher], candidate: Candidate) -> str:
    return f"{problem.operation}/{candidate.name}"


class Choices(Generic[_Launcher]):
    """Learns a model's problems as its first steps ask for them. Start-up then times those, and calls `freeze`."""

    def __init__(self, launcher: _Launcher, batch_invariant: bool) -> None:
        self._launcher, self._batch_invariant = launcher, batch_invariant
        self._entries: dict[Problem[_Launcher], _Entry] = {}
        self.disabled: set[str] = set()
        self._is_frozen = False
        self.on_pick: Callable[[str], None] | None = None  # Told the full name of each candidate that is picked.

    @property
    def problems(self) -> list[Problem[_Launcher]]:
        """Those whose weights are gone, or whose whole operation is disabled, are left out."""
        alive = (problem for problem, entry in self._entries.items() if entry.weights is None or entry.weights)
        return [problem for problem in alive if problem.operation not in self.disabled]

    def pick(self, problem: Problem[_Launcher], size: int, weights: object = None) -> Candidate:
        entry = self._entry(problem)
        if not self._is_frozen:
            if weights is not None:
                entry.weights = entry.weights or WeakValueDictionary()
                entry.weights[id(weights)] = weights
            if self._batch_invariant and not any(each.is_invariant for each in entry.candidates):
                return entry.candidates[-1]  # The start goes on until `describe` refuses it.
        if (candidate := entry.picks.get(size)) is None:
            candidate = entry.picks[size] = self._best(problem, size)
        if self.on_pick:
            self.on_pick(full_name(problem, candidate))
        return candidate

    def allowed(self, problem: Problem[_Launcher]) -> list[Candidate]:
        """In invariant mode that is the first invariant one, so that all cards of one model sum in the same order."""
        candidates = self._entry(problem).candidates
        if self._batch_invariant:
            candidates = [each for each in candidates if each.is_invariant][:1]
        return [each for each in candidates if full_name(problem, each) not in self.disabled]

    def disable(self, name: str) -> None:
        """Rule out an operation, or a candidate by its full name, in every shape."""
        self._change()
        self.disabled.add(name)

    def settle(self, problem: Problem[_Launcher], results: Results) -> None:
        self._change()
        self._entry(problem).results = results

    def failed_operations(self) -> dict[str, str]:
        """Those that have no working candidate in some shape, each with the reason."""
        reasons = {}
        for problem in self.problems:
            try:
                self._usable(problem)
            except NoCandidateError as error:
                reasons[problem.operation] = str(error)
        return reasons

    def freeze(self) -> None:
        """CUDA graphs hold the choices that they were captured with, so none may change from now on."""
        self._is_frozen = True
        for problem in self.problems:
            for winner in {self._best(problem, size) for size in problem.sizes}:
                if winner.load:
                    winner.load()
                if winner.prepare:
                    for weights in list((self._entries[problem].weights or {}).values()):
                        winner.prepare(weights)

    def describe(self, problem: Problem[_Launcher]) -> str:
        """For example "linear int4 4096x4096: numba up to 256, then cublas"."""
        picks = [(self._best(problem, size).name, size) for size in problem.sizes]
        *early, (last, _) = [list(run)[-1] for _, run in groupby(picks, key=lambda pick: pick[0])]
        ranges = [f"{name} up to {size}" for name, size in early] + [f"then {last}" if early else last]
        return f"{problem.operation} {problem.shape}: {', '.join(ranges)}"

    def _entry(self, problem: Problem[_Launcher]) -> _Entry:
        if (entry := self._entries.get(problem)) is None:
            entry = self._entries[problem] = _Entry(problem.candidates(self._launcher))
        return entry

    def _change(self) -> None:
        if self._is_frozen:
            raise RuntimeError("the choice of kernels is frozen")
        for entry in self._entries.values():
            entry.picks.clear()

    def _usable(self, problem: Problem[_Launcher]) -> list[Candidate]:
        candidates, results = self._entry(problem).candidates, self._entry(problem).results
        usable = [each for each in self.allowed(problem) if not results.get(each.name, Result()).fault]
        if not usable or any(each.is_required and each not in usable for each in candidates):
            kind = "batch-invariant kernel" if self._batch_invariant else "kernel"
            faults = "".join(f"; {name}: {result.fault}" for name, result in results.items() if result.fault)
            raise NoCandidateError(f"{problem.operation} {problem.shape} has no working {kind}{faults}")
        return usable

    def _best(self, problem: Problem[_Launcher], size: int) -> Candidate:
        usable, results = self._usable(problem), self._entry(problem).results
        if timed := [each for each in usable if results.get(each.name, Result()).seconds]:
            place = min(bisect_left(problem.sizes, size), len(problem.sizes) - 1)
            return min(timed, key=lambda each: results[each.name].seconds[place])
        return next((each for each in usable if size in each.expected), usable[0])
