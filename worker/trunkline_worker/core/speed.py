"""Fits a linear model of step time to the worker's own steps. Routers use it to predict latency."""

from collections.abc import Callable
from functools import partial

from trunkline_protos.load import Speeds, Work
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import Sampling

_STEPS_PER_FIT = 16
_DECAY = 0.98  # Each fit multiplies the weight of all earlier steps by this.
_OUTLIER_FACTOR = 4  # Caps a step at this multiple of its prediction, in case the process was suspended.
_PROBE_SECONDS = 0.15  # Calibration tries larger prompts until one takes this long.
_MAX_GROWTH = 5  # From one prompt's time to that of the next, which has four times the tokens.
_TERMS = range(len(Speeds._fields))


class SpeedMeter:
    """Estimates `Speeds` by non-negative least squares with exponential forgetting, solved by coordinate descent.

    Each fit starts from the previous solution. So when recent traffic cannot separate two terms, they keep their
    earlier values.
    """

    def __init__(self) -> None:
        self.speeds = Speeds()
        self._samples: list[tuple[Work, float]] = []
        # The normal equations are `_products @ speeds = _targets`.
        self._products = [[0.0 for _ in _TERMS] for _ in _TERMS]
        self._targets = [0.0 for _ in _TERMS]

    def start(self, samples: dict[Work, float]) -> None:
        """Make the first fit, from the seconds of the calibration steps."""
        self._samples = list(samples.items())
        self._fit(rounds=500)

    def observe(self, work: Work, seconds: float) -> None:
        self._samples.append((work, seconds))
        if len(self._samples) >= _STEPS_PER_FIT:
            self._fit(rounds=4)

    def _fit(self, rounds: int) -> None:
        products = self._products = [[value * _DECAY for value in row] for row in self._products]
        targets = self._targets = [value * _DECAY for value in self._targets]
        for work, seconds in self._samples:
            expected = self.speeds.seconds(work) or max(seconds, 1e-9)
            for i in _TERMS:
                weighted = work[i] / expected  # Without this, a few long steps would dominate the fit.
                targets[i] += weighted * min(seconds, _OUTLIER_FACTOR * expected)
                products[i] = [value + weighted * amount for value, amount in zip(products[i], work, strict=True)]
        self._samples.clear()
        terms = list(self.speeds)
        for _ in range(rounds):
            for i in _TERMS:
                if products[i][i]:
                    predicted = sum(value * term for value, term in zip(products[i], terms, strict=True))
                    terms[i] = max(0.0, terms[i] + (targets[i] - predicted) / products[i][i])
        self.speeds = Speeds._make(terms)  # The terms came from `self.speeds`, so they are in its order.


def calibrate(engine: Engine, max_model_len: int, clock: Callable[[], float]) -> SpeedMeter:
    """Time a few dummy requests on an idle engine's runner.

    They get their own scheduler and page allocator, so the engine's counters and prefix cache stay empty.
    """
    probe = Engine(Scheduler(engine.scheduler.config, engine.scheduler.cache.emptied()), engine.runner)
    fastest: dict[Work, float] = {}
    previous = 0.0
    for length in (1, 16, 64, 256, 1024, 4096):
        length = min(length, max(1, max_model_len - 2))
        run = partial(_time_prompt, probe, length, min(2, max_model_len - length), fastest, clock)
        total = latest = run(attempt=0)
        # The first attempt may pay for warm-up, such as page faults. A long one that is in line with the previous
        # prompt's did not, so it needs no repeat.
        if not _PROBE_SECONDS < latest <= _MAX_GROWTH * previous:
            latest = run(attempt=1)
            total += latest
        if total > _PROBE_SECONDS and length > 1:
            break
        previous = latest
    meter = SpeedMeter()
    meter.start(fastest)
    return meter


def _time_prompt(
    probe: Engine, length: int, max_tokens: int, fastest: dict[Work, float], clock: Callable[[], float], attempt: int
) -> float:
    """Run one request and return its seconds. `fastest` keeps the shortest time that each kind of step has taken."""
    began = clock()
    probe.scheduler.add(
        Sequence(
            id=0,
            token_ids=[0] * length,
            num_prompt_tokens=length,
            max_tokens=max_tokens,
            sampling=Sampling(),
            root_hash=f"{length} {attempt}".encode(),  # Keeps the prompt from hitting the prefix cache.
        )
    )
    while probe.has_work:
        started = clock()
        if work := probe.step().work:
            seconds = clock() - started
            fastest[work] = min(seconds, fastest.get(work, seconds))
    return clock() - began
