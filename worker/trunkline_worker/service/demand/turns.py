"""Decides which of a worker's language models are in memory. It does no I/O and is told the time.

Models that are wanted wake in the order in which they were first asked for, so none starves. A model that has requests
keeps its place for a turn that is several times as long as a wake, so a busy worker spends little of its time loading.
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
_LINGER_WAKES = 0.1  # An idle model stays for this part of its wake time, since a client's next request often follows.
_MEMORY_SECONDS = 60.0  # How long a request counts towards its model's usefulness.


@dataclass(eq=False, kw_only=True)
class Place:
    """One model's standing on the worker. Its service sets the first three fields, and `Turns` the others."""

    is_busy: bool = False  # It has running requests.
    is_spare: bool = False  # The routers say that other workers can take its load.
    wanted_since: float | None = None  # When a request began to wait for it.

    name: str
    state: ModelState = ModelState.ASLEEP
    since: float = 0.0  # When it entered that state.
    wake_seconds: float = 0.0
    error: str = ""
    used_at: float = -math.inf  # When it last had a request.
    _requests: float = 0.0  # Each counts for less as it ages.
    _counted_at: float = 0.0

    def count_request(self, now: float) -> None:
        self._requests, self._counted_at, self.used_at = self._recent_requests(now) + 1, now, now

    def usefulness(self, now: float) -> float:
        """The seconds that its clients are expected to lose if it sleeps: a wake for each recent request."""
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
            if model.state is ModelState.FAILED and now - model.since >= RETRY_SECONDS:
                model.state, model.error = ModelState.ASLEEP, ""
        waiting, leaving = self._waiting(), self._in(ModelState.YIELDING)
        lacking = waiting[self._num_free() :]
        for model in leaving[len(lacking) :]:  # The requests that it was making room for are gone.
            if self.move is None or self.move.model is not model:
                model.state, model.since = ModelState.AWAKE, now - _turn_seconds(model)
        for wanted in lacking[len(leaving) :]:
            victims = self._victims(now)
            if not victims or _free_at(victims[0], wanted) > now:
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
        model.state, model.wanted_since = ModelState.FAILED if error else ModelState.AWAKE, None
        if not error:
            seconds = now - move.began
            model.wake_seconds, model.used_at = (seconds + (model.wake_seconds or seconds)) / 2, now

    def is_overdue(self, model: Place, now: float) -> bool:
        """Whether a model has taken so long to finish its requests that they should be interrupted."""
        allowed = max(MIN_FINISH_SECONDS, _turn_seconds(model))
        return model.state is ModelState.YIELDING and now - model.since >= allowed

    def residency(self, model: Place, now: float) -> Residency:
        """Tell a router what it would cost to send the model a request."""
        if model.state in (ModelState.AWAKE, ModelState.FAILED):
            return Residency(state=model.state, wake_seconds=model.wake_seconds, error=model.error)
        is_wanted = model.wanted_since is not None or model.state is ModelState.WAKING
        found = Residency(state=model.state, wake_seconds=model.wake_seconds, is_wanted=is_wanted)
        if model.state is ModelState.WAKING:
            return found._replace(wait_seconds=max(0.0, model.since + model.wake_seconds - now))
        waiting, waking = self._waiting(), self._in(ModelState.WAKING)
        ahead = waiting[: waiting.index(model)] if model in waiting else waiting
        wait = sum(each.wake_seconds for each in (*waking, *ahead, model))
        # Each model ahead takes a place: a free one, then one that is being given up, then the least useful model's.
        position = len(ahead) - self._num_free() - len(self._in(ModelState.YIELDING))
        victims = [*self._victims(now), *waking, *ahead]
        if position < 0 or not victims:
            return found._replace(wait_seconds=wait)
        victim = victims[position]
        is_awake = victim.state is ModelState.AWAKE
        wait += max(0.0, _free_at(victim, model) - now) if is_awake else _turn_seconds(model)
        return found._replace(
            wait_seconds=wait + position // self.max_loaded * _turn_seconds(model),
            displaced_seconds=victim.usefulness(now),
            displaces_busy_model=not is_awake or (victim.is_busy and not victim.is_spare),
        )

    def _in(self, state: ModelState) -> list[Place]:
        return [model for model in self.models if model.state is state]

    def _waiting(self) -> list[Place]:
        wanted = [model for model in self._in(ModelState.ASLEEP) if model.wanted_since is not None]
        return sorted(wanted, key=lambda model: model.wanted_since or 0.0)

    def _num_free(self) -> int:
        return self.max_loaded - sum(model.state not in (ModelState.ASLEEP, ModelState.FAILED) for model in self.models)

    def _victims(self, now: float) -> list[Place]:
        """The awake models, in the order in which they give way.

        Spare and idle ones go first, the least useful before the others. Busy ones go as their turns end.
        """

        def rank(model: Place) -> tuple[bool, float, float]:
            is_needed = model.is_busy and not model.is_spare
            return is_needed, model.since if is_needed else model.usefulness(now), model.used_at

        return sorted(self._in(ModelState.AWAKE), key=rank)


def _free_at(model: Place, wanted: Place) -> float:
    """When an awake model must give its place up."""
    end_of_turn = model.since + _turn_seconds(wanted)
    return end_of_turn if model.is_busy else min(end_of_turn, model.used_at + _LINGER_WAKES * model.wake_seconds)


def _turn_seconds(following: Place) -> float:
    return max(MIN_TURN_SECONDS, TURN_WAKES * following.wake_seconds)
