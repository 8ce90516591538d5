"""Another server's Prometheus samples, and what they did over time."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from prometheus_client.parser import text_string_to_metric_families

from trunkline.commands.doctor.verdicts import percentiles
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.percentiles import Percentiles

MAX_SERIES = 50_000
MAX_LINE_CHARACTERS = 8192
_MAX_VALUE = 1e30  # Sums and ratios of smaller values stay finite.

Key = tuple[str, tuple[tuple[str, str], ...]]  # A metric's name, with "_" for ":", and its labels.
Samples = dict[Key, float]


class Parser:
    """Parses only the metrics whose names match `pattern`, and keeps one copy of each key for all scrapes."""

    def __init__(self, pattern: str) -> None:
        self._lines = re.compile(rf"^(?:{pattern})[{{ ].*", re.MULTILINE)
        self._keys: dict[Key, Key] = {}

    def parse(self, text: str) -> Samples:
        samples = {}
        for count, line in enumerate(self._lines.finditer(text)):
            if max(count, len(self._keys)) >= MAX_SERIES:
                raise BenchError(f"the server has more than {MAX_SERIES:,} series of the metrics that doctor reads")
            if len(line[0]) > MAX_LINE_CHARACTERS:
                continue
            try:
                (family,) = text_string_to_metric_families(line[0])
                name, labels, value, *_ = family.samples[0]
            except (ValueError, LookupError):
                raise BenchError(f"this is not in the Prometheus text format: {line[0][:200]!r}") from None
            if 0 <= value < _MAX_VALUE:  # NaN and negative numbers stand for "unknown".
                key = name.replace(":", "_"), tuple(sorted(labels.items()))
                samples[self._keys.setdefault(key, key)] = float(value)
        return samples


@dataclass(frozen=True)
class Series:
    name: str
    labels: dict[str, str]
    values: dict[int, float]  # By the number of the scrape, for those that had it.

    def steps(self) -> Iterator[tuple[float, float]]:
        """Some servers create a counter at its first event, so one that appears later started from zero."""
        return pairwise([0.0] * (0 not in self.values) + list(self.values.values()))


class History:
    """A set of series. Methods that take several names use the first that exists, so list the newest name first."""

    def __init__(self, times: list[float], series: Iterable[Series]) -> None:
        self.times, self.seconds = times, times[-1] - times[0]
        self._series: dict[str, list[Series]] = {}
        for each in series:
            self._series.setdefault(each.name, []).append(each)

    @classmethod
    def of(cls, scrapes: list[tuple[float, Samples]]) -> "History":
        values: dict[Key, dict[int, float]] = defaultdict(dict)
        for index, (_, samples) in enumerate(scrapes):
            for key, value in samples.items():
                values[key][index] = value
        series = (Series(name, dict(labels), each) for (name, labels), each in values.items())
        return cls([at for at, _ in scrapes], series)

    def __iter__(self) -> Iterator[Series]:
        return (each for named in self._series.values() for each in named)

    def find(self, *names: str) -> list[Series]:
        return next((self._series[name] for name in names if name in self._series), [])

    def where(self, label: str, *values: str) -> "History":
        """A missing label counts as an empty one, as in Prometheus."""
        return History(self.times, (each for each in self if each.labels.get(label, "") in values))

    def split(self, *labels: str, having: tuple[str, ...]) -> dict[tuple[str, ...], "History"]:
        """Groups the series by these labels, and keeps the groups that have one of the metrics in `having`."""
        groups = defaultdict(list)
        for each in self:
            groups[tuple(each.labels.get(label, "") for label in labels)].append(each)
        parts = {key: History(self.times, groups[key]) for key in sorted(groups)}
        return {key: part for key, part in parts.items() if part.find(*having)}

    def gauge(self, *names: str) -> list[float]:
        """The sum of a gauge's series at each scrape."""
        found = self.find(*names)
        return [sum(each.values.get(index, 0.0) for each in found) for index in range(len(self.times))]

    def increase(self, *names: str) -> float:
        """How much a counter grew. After a drop, its process has restarted and counted from zero."""
        return sum(new - old if new >= old else new for each in self.find(*names) for old, new in each.steps())

    def num_resets(self, *names: str) -> int:
        return max((sum(new < old for old, new in each.steps()) for each in self.find(*names)), default=0)

    def percentiles(self, *names: str) -> Percentiles | None:
        buckets = tuple(f"{name}_bucket" for name in names)
        counts = {}
        for (bound,), part in History(self.times, self.find(*buckets)).split("le", having=buckets).items():
            with contextlib.suppress(ValueError):
                if float(bound) < _MAX_VALUE or float(bound) == math.inf:
                    counts[max(0.0, float(bound))] = part.increase(*buckets)
        return percentiles(counts)


def setting(config: object, *path: str | int) -> object:
    """The value at this path in a server's JSON, or None if the JSON has another shape."""
    for step in path:
        if isinstance(config, dict):
            config = config.get(step)
        elif isinstance(config, list) and isinstance(step, int) and step < len(config):
            config = config[step]
        else:
            return None
    return config


def positive(value: object) -> int | None:
    """A count from a label or from JSON, where protobuf writes 64-bit numbers as strings."""
    return int(str(value)) or None if re.fullmatch(r"[0-9]{1,15}", str(value)) else None
