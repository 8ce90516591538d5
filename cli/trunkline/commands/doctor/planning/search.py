"""Finds the cheapest candidate and number of workers that meet the targets.

Averages give each candidate a least number of workers. Only the candidate that is cheapest by that bound is simulated.
A miss raises its bound, and the search goes on until the cheapest one has passed.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from trunkline.commands.doctor.planning.candidates import Candidate, Candidates
from trunkline.commands.doctor.planning.question import Question
from trunkline_loadtest.simulator.arrivals import Service, simulate

MAX_WORKERS = 1024
LOAD_SHARE = 0.8  # A plan uses at most this much of its capacity, so it still holds if that is 25% too high.
TTFT_MARGIN = 1.5  # Real runs had at least this many times the predicted P95 TTFT, so a plan leaves room for that.
_STABLE_SHARE = 0.95  # Of the rate at saturation. Nearer to it, a queue grows for longer than is simulated.
_TOLERANCE, _ROUGH_TOLERANCE = 1.04, 1.2  # A bisection ends when its bounds are this close.
_GPU_REQUESTS, _CPU_REQUESTS = 300, 1000  # In one simulation. A CPU has few candidates, and small batches.
_IDLE_SHARE = 0.01  # A worker that misses a target while it is busy this seldom would miss it at any load.
_OTHER_DEVICES, _MAX_COST_RATIO, _ALTERNATIVE_RUNS = 3, 5, 6  # Bounds on the alternatives, which keep the search short.
_DEVICES_TRIED = 6
_USEFUL_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class Plan:
    candidate: Candidate
    workers: int
    rate: float
    capacity: float | None  # The highest rate within the targets. With --rate, only the first plan has it.
    service: Service


@dataclass(frozen=True)
class Advice:
    plans: list[Plan]  # The cheapest first.
    cause: str = ""  # With no plans: "memory", "ttft-p95", "itl-p95", "ttft-p95 and itl-p95" or "rate".
    problem: str = ""


class _Search:
    """Narrows down the workers that one candidate needs: at least `low`, and `high` is known to be enough."""

    def __init__(self, question: Question, candidate: Candidate) -> None:
        self.candidate, self._goal, self._rate = candidate, question.goal, question.rate
        self._ceiling = candidate.replica.max_rate * _STABLE_SHARE
        self._num_requests = _CPU_REQUESTS if candidate.threads else _GPU_REQUESTS
        self._lone_rate = _IDLE_SHARE / _lone_seconds(candidate)
        self.low = math.ceil(self._rate / LOAD_SHARE / self._ceiling) if self._rate else 1
        self.high: int | None = None
        self.missed: Service | None = None  # What it gave when nearly idle, if even that was too slow.
        self._growth = 0.0
        self._passed: dict[float, Service] = {}  # By one worker's rate.

    @property
    def is_possible(self) -> bool:
        return self.missed is None and self.low <= MAX_WORKERS

    @property
    def is_settled(self) -> bool:
        return self.high is not None and self.high <= self.low * _TOLERANCE

    @property
    def cost(self) -> tuple[int, float]:
        """With no rate, the fewest GPUs come first."""
        workers = self.high if self.high and self.is_settled else self.low
        return 0 if self._rate else self.candidate.size.num_devices, self.candidate.cost * workers

    def narrow(self) -> None:
        count = (self.low + self.high) // 2 if self.high else min(MAX_WORKERS, int(self.low * (1 + self._growth)))
        rate = self._rate / count if self._rate else self._lone_rate
        missed = self._miss(rate / LOAD_SHARE) if self._rate else None
        if (missed := missed or self._miss(rate, TTFT_MARGIN)) is None:
            self.high = count
        elif rate <= self._lone_rate:
            self.missed = missed
        else:
            self.low, self._growth = count + 1, 2 * self._growth + 0.05

    def plan(self, is_best: bool) -> Plan:
        assert self.high is not None
        capacity = (
            self.high * self._capacity(self.high, _TOLERANCE if is_best else _ROUGH_TOLERANCE)
            if is_best or not self._rate
            else None
        )
        rate = self._rate or LOAD_SHARE * (capacity or 0)
        each = rate / self.high
        service = self._passed.get(each) or simulate(self.candidate.replica, each, self._num_requests)
        return Plan(candidate=self.candidate, workers=self.high, rate=rate, capacity=capacity, service=service)

    def _capacity(self, workers: int, tolerance: float) -> float:
        low, high = self._rate / LOAD_SHARE / workers if self._rate else self._lone_rate, self._ceiling
        if self._miss(high) is None:
            return high
        while high > low * tolerance:
            middle = (low + high) / 2
            low, high = (middle, high) if self._miss(middle) is None else (low, middle)
        return low

    def _miss(self, rate: float, margin: float = 1) -> Service | None:
        """What one worker gives at this rate, if that misses a target."""
        goal = self._goal
        if not goal.first_token and not goal.inter_token:
            return None
        latest = (goal.first_token or math.inf) / margin
        service = simulate(self.candidate.replica, rate, self._num_requests, give_up_after=latest)
        if goal.latency_ratio(margin * service.first_token_p95, service.inter_token_p95) > 1:
            return service
        self._passed[rate] = service
        return None


def advise(question: Question, candidates: Candidates) -> Advice:
    """The best plan, then the best with 16-bit weights and on a few other devices."""
    quick = [each for each in candidates.fitting if _is_quick(question, each)]
    if not question.rate:  # Nothing then rules out a worker whose memory holds hardly any requests.
        roomy = {each.size.gpu for each in quick if each.size.concurrent_requests >= _USEFUL_BATCH}
        quick = [each for each in quick if each.size.concurrent_requests >= _USEFUL_BATCH or each.size.gpu not in roomy]
    searches = [_Search(question, each) for each in quick]
    if (best := _cheapest(searches)) is None:
        return _explain(question, candidates, searches)
    chosen = [best]
    limit = _MAX_COST_RATIO * best.cost[1] if question.rate else math.inf
    if best.candidate.size.weights != "16-bit":
        chosen += filter(
            None, [_cheapest([each for each in searches if each.candidate.size.weights == "16-bit"], limit)]
        )
    # Each device has its own simulations, so that one which never settles does not hide the others.
    by_device = defaultdict(list)
    for each in sorted(searches, key=attrgetter("cost")):
        if each.is_possible and each.candidate.size.gpu != best.candidate.size.gpu:
            by_device[each.candidate.size.gpu].append(each)
    others = (_cheapest(own, limit) for own in itertools.islice(by_device.values(), _DEVICES_TRIED))
    chosen += itertools.islice(filter(None, others), _OTHER_DEVICES)
    return Advice([each.plan(is_best=each is best) for each in sorted(dict.fromkeys(chosen), key=attrgetter("cost"))])


def _cheapest(searches: list[_Search], limit: float | None = None) -> _Search | None:
    """A search for an alternative has a `limit` on its cost, and gives up after a few simulations."""
    for count in itertools.count():
        best = min((each for each in searches if each.is_possible), key=attrgetter("cost"), default=None)
        if best is None or (limit and best.cost[1] > limit):
            break
        if best.is_settled:
            return best
        if limit and count >= _ALTERNATIVE_RUNS:
            break
        best.narrow()
    return None


def _is_quick(question: Question, candidate: Candidate) -> bool:
    first, gap = _lone_latencies(candidate)
    return question.goal.latency_ratio(TTFT_MARGIN * first, gap) <= 1


def _lone_latencies(candidate: Candidate) -> tuple[float, float]:
    return candidate.replica.lone_first_token_seconds, candidate.replica.lone_inter_token_seconds


def _lone_seconds(candidate: Candidate) -> float:
    first, gap = _lone_latencies(candidate)
    return first + gap * candidate.replica.lengths.output


def _explain(question: Question, candidates: Candidates, searches: list[_Search]) -> Advice:
    if not candidates.fitting:
        least = min(candidates.too_small, key=lambda size: size.weight_bytes_a_card)
        devices, count = ", ".join(dict.fromkeys(size.gpu for size in candidates.too_small)), least.num_devices
        problem = f"The model and one request of {question.longest:,} tokens do not fit the memory of {devices}. "
        problem += f"Its {least.weights} weights take {least.weight_bytes_a_card / 2**30:,.1f} GiB"
        return Advice([], "memory", problem + (f" on each of {count} GPUs." if count > 1 else "."))
    if any(each.missed is None for each in searches):
        return Advice([], "rate", f"--rate {question.rate:g} needs more than {MAX_WORKERS:,} workers.")

    latencies = {id(each): _lone_latencies(each) for each in candidates.fitting}
    for search in searches:
        assert search.missed is not None
        latencies[id(search.candidate)] = search.missed.first_token_p95, search.missed.inter_token_p95
    goal, causes, sentences = question.goal, [], []
    targets = ("ttft-p95", goal.first_token, TTFT_MARGIN), ("itl-p95", goal.inter_token, 1)
    for index, (flag, target, margin) in enumerate(targets):
        fastest = min(candidates.fitting, key=lambda each: latencies[id(each)][index])
        if target and margin * (seconds := latencies[id(fastest)][index]) > target:
            causes.append(flag)
            room = f", and a plan leaves room for {margin:g} times its estimate" * (margin > 1)
            sentences.append(
                f"--{flag} {1000 * target:g}ms cannot be met even on an idle worker. "
                f"The best is {1000 * seconds:,.1f} ms, on {describe_worker(fastest)}{room}."
            )
    together = "--ttft-p95 and --itl-p95 can each be met, but no worker meets both, even when it is idle."
    return Advice([], " and ".join(causes or ("ttft-p95", "itl-p95")), " ".join(sentences) or together)


def describe_worker(candidate: Candidate) -> str:
    size = candidate.size
    device = f"{candidate.threads} CPU threads" if candidate.threads else f"{size.num_devices} x {size.gpu}"
    return f"{device} with {size.weights} weights"
