"""Decides which of a worker's language models are in memory. It does no I/O and is told the time.

Models that are wanted wake in the order in which they were first asked for, so none starves. A model that has requests
keeps its place for a turn that is several times as long as a wake, so a busy worker spends little of its time loading.
Requests of the batch pool take turns in the same way, but only in the places that interactive requests do not use.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trunkline_protos.residency import ModelState, Residency

TURN_WAKES = 4  # A turn lasts this many of the next model's wakes, so loading takes at most a fifth of a busy worker.
MIN_TURN_SECONDS = 1.0
# A model whose turn is over gets this long, or another turn, to finish its requests. The rest resume later.
MIN_FINISH_SECONDS = 10.0
RETRY_SECONDS = 10.0  # After a failed wake, for which another model may have had to sleep.
QUIET_SECONDS = 30.0  # For this long after an interactive request, batch requests cannot displace its model.
_LINGER_WAKES = 0.1  # An idle model stays for this part of its wake time, since a client's next request often follows.
_MEMORY_SECONDS = 60.0  # How long a request counts towards its model's usefulness.


@dataclass(eq=False, kw_only=True)
class Place:
    """One model's standing on the worker. Its service sets the first five fields, and `Turns` the others."""

    is_busy: bool = False  # It has running requests.
    runs_only_batch: bool = False  # It is busy, and all of those requests are of the batch pool.
    is_spare: bool = False  # The routers say that other workers can take its load.
    wanted_since: float | None = None  # When a request began to wait for it.
    holds_only_batch: bool = False  # It is wanted, and all the requests that wait are of the batch pool.

    name: str
    state: ModelState = ModelState.ASLEEP
    since: float = 0.0  # When it entered that state.
    wake_seconds: float = 0.0
    error: str = ""
    used_at: float = -math.inf  # When it last had a request.
    interactive_at: float = -math.inf  # When it last had an interactive one.
    _requests: float = 0.0  # Each counts for less as it ages.
    _counted_at: float = 0.0

    @property
    def runs_interactive(self) -> bool:
        return self.is_busy and not self.runs_only_batch

    @property
    def holds_interactive(self) -> bool:
        return self.wanted_since is not None and not self.holds_only_batch

    def count_request(self, now: float, *, is_batch: bool) -> None:
        self.used_at = now
        if not is_batch:
            self._requests, self._counted_at, self.interactive_at = self._recent_requests(now) + 1, now, now

    def is_reserved(self, now: float) -> bool:
        """Whether interactive requests have a claim to a place for it."""
        has_place = self.state not in (ModelState.ASLEEP, ModelState.FAILED)
        return self.holds_interactive or (has_place and not self.is_spare and now - self.interactive_at < QUIET_SECONDS)

    def usefulness(self, now: float) -> float:
        """The seconds that interactive clients are expected to lose if it sleeps: a wake for each recent request."""
        return 0.0 if self.is_spare else self._recent_requests(now) * self.wake_seconds

    def _recent_requests(self, now: float) -> float:
        return self._requests * math.exp((self._counted_at - now) / _MEMORY_SECONDS) if self._requests else 0.0


@dataclass(frozen=True, eq=False)
class Move:
    model: Place
    is_wake: bool  # Otherwise it goes to sleep.
    began: float


class Turns:
    """Call `advance` after any change to a place, and a few times a second."""

    def __init__(self, models: Sequence[Place], max_loaded: int) -> None:
        self.models = models
        self.max_loaded = max_loaded
        self.move: Move | None = None  # One runs at a time, so that a load never competes for the memory being freed.

    def advance(self, now: float) -> Move | None:
        """Update the states. If it returns a move, make it, and then call `finish`."""
        for model in self.models:
            if model.is_busy:
                model.used_at = now
            if model.runs_interactive:
                model.interactive_at = now
            if model.state is ModelState.FAILED and now - model.since >= RETRY_SECONDS:
                model.state, model.error = ModelState.ASLEEP, ""
        waiting, leaving = self._waiting(now), self._in(ModelState.YIELDING)
        lacking = waiting[self._num_free() :]
        for model in leaving[len(lacking) :]:  # The requests that it was making room for are gone.
            if self.move is None or self.move.model is not model:
                model.state, model.since = ModelState.AWAKE, now - _turn_seconds(model)
        for wanted in lacking[len(leaving) :]:
            victims = self._victims(now)
            if not victims or _free_at(victims[0], wanted, now, is_batch=wanted.holds_only_batch) > now:
                break
            victims[0].state, victims[0].since = ModelState.YIELDING, now
        if self.move is not None:
            return None
        if waiting and self._num_free():
            return self.begin(waiting[0], is_wake=True, now=now)
        idle = [model for model in self._in(ModelState.YIELDING) if not model.is_busy]
        return self.begin(idle[0], is_wake=False, now=now) if idle else None

    def begin(self, model: Place, *, is_wake: bool, now: float) -> Move:
        model.state, model.since = ModelState.WAKING if is_wake else ModelState.YIELDING, now
        self.move = Move(model, is_wake, now)
        return self.move

    def finish(self, now: float, error: str = "") -> None:
        """End the move. `error` says why a wake failed."""
        assert self.move is not None
        move, model, self.move = self.move, self.move.model, None
        model.since, model.error = now, error
        if not move.is_wake:
            model.state = ModelState.ASLEEP
            if model.wanted_since is not None:
                model.wanted_since = now  # It has just had a turn, so it goes behind all that wait.
            return
        if model.holds_interactive:
            model.interactive_at = now
        model.state, model.wanted_since = ModelState.FAILED if error else ModelState.AWAKE, None
        if not error:
            seconds = now - move.began
            model.wake_seconds, model.used_at = (seconds + (model.wake_seconds or seconds)) / 2, now

    def is_overdue(self, model: Place, now: float) -> bool:
        """Whether a model has taken so long to finish its requests that they should be interrupted."""
        allowed = max(MIN_FINISH_SECONDS, _turn_seconds(model))
        may_interrupt = model.runs_only_batch or self._holds_interactive()
        return model.state is ModelState.YIELDING and may_interrupt and now - model.since >= allowed

    def is_preempted(self, model: Place) -> bool:
        """Whether only batch requests keep a model from making room, while an interactive request waits."""
        return model.state is ModelState.YIELDING and model.runs_only_batch and self._holds_interactive()

    def residency(self, model: Place, now: float) -> Residency:
        """Tell a router what it would cost to send the model an interactive request."""
        if model.state in (ModelState.AWAKE, ModelState.FAILED):
            return Residency(state=model.state, wake_seconds=model.wake_seconds, error=model.error)
        found = Residency(state=model.state, wake_seconds=model.wake_seconds)
        if model.state is ModelState.WAKING:
            return found._replace(is_wanted=True, wait_seconds=max(0.0, model.since + model.wake_seconds - now))
        refuses_batch = self._refuses_batch(model, now)
        found = found._replace(
            is_wanted=model.wanted_since is not None and not refuses_batch, refuses_batch=refuses_batch
        )
        waiting, waking = [each for each in self._wanted() if each.holds_interactive], self._in(ModelState.WAKING)
        ahead = waiting[: waiting.index(model)] if model in waiting else waiting
        wait = sum(each.wake_seconds for each in (*waking, *ahead, model))
        # Each model ahead takes a place: a free one, then one that is being given up, then the least useful model's.
        position = len(ahead) - self._num_free() - len(self._in(ModelState.YIELDING))
        victims = [*self._victims(now), *waking, *ahead]
        if position < 0 or not victims:
            return found._replace(wait_seconds=wait)
        victim = victims[position]
        is_awake = victim.state is ModelState.AWAKE
        wait += max(0.0, _free_at(victim, model, now, is_batch=False) - now) if is_awake else _turn_seconds(model)
        return found._replace(
            wait_seconds=wait + position // self.max_loaded * _turn_seconds(model),
            displaced_seconds=victim.usefulness(now),
            displaces_busy_model=not is_awake or (victim.runs_interactive and not victim.is_spare),
            displaces_batch_work=victim.runs_only_batch and not victim.is_spare,
        )

    def _in(self, state: ModelState) -> list[Place]:
        return [model for model in self.models if model.state is state]

    def _holds_interactive(self) -> bool:
        return any(model.holds_interactive for model in self.models)

    def _refuses_batch(self, model: Place, now: float) -> bool:
        """Batch requests may always join an interactive one that waits for the same model."""
        num_reserved = sum(other.is_reserved(now) for other in self.models if other is not model)
        return not model.holds_interactive and num_reserved >= self.max_loaded

    def _waiting(self, now: float) -> list[Place]:
        """The models that will wake, in order."""
        return [model for model in self._wanted() if not self._refuses_batch(model, now)]

    def _wanted(self) -> list[Place]:
        wanted = [model for model in self._in(ModelState.ASLEEP) if model.wanted_since is not None]
        return sorted(wanted, key=lambda model: (model.holds_only_batch, model.wanted_since or 0.0))

    def _num_free(self) -> int:
        return self.max_loaded - sum(model.state not in (ModelState.ASLEEP, ModelState.FAILED) for model in self.models)

    def _victims(self, now: float) -> list[Place]:
        """The awake models, in the order in which they give way.

        Those that are not reserved go first. Within each kind, spare and idle ones go first, the least useful before
        the others, and busy ones go as their turns end.
        """

        def rank(model: Place) -> tuple[bool, bool, float, float]:
            is_reserved = model.is_reserved(now)
            is_needed = model.runs_interactive if is_reserved else model.is_busy and not model.is_spare
            return is_reserved, is_needed, model.since if is_needed else model.usefulness(now), model.used_at

        return sorted(self._in(ModelState.AWAKE), key=rank)


def _free_at(model: Place, wanted: Place, now: float, *, is_batch: bool) -> float:
    """When an awake model must give its place up, to a batch request or to an interactive one."""
    if is_batch and model.is_reserved(now):
        return math.inf
    is_busy, used_at = (model.is_busy, model.used_at) if is_batch else (model.runs_interactive, model.interactive_at)
    end_of_turn = model.since + _turn_seconds(wanted)
    return end_of_turn if is_busy else min(end_of_turn, used_at + _LINGER_WAKES * model.wake_seconds)


def _turn_seconds(following: Place) -> float:
    return max(MIN_TURN_SECONDS, TURN_WAKES * following.wake_seconds)
