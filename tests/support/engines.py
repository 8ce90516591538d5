"""Helpers that load an engine and step it in the test's own process."""

import itertools
import random
from dataclasses import dataclass, field

from tests.support import CACHE_DIR, vocabularies
from trunkline_worker.config import EngineConfig
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.speculative.drafters import NgramDrafter
from trunkline_worker.core.speculative.speculation import Speculator, StepTimes
from trunkline_worker.core.step import Sampling

_ids = itertools.count()


def load(model, **options):
    from trunkline_worker.startup.engine import load_model

    defaults = {"device": "cpu", "kv_cache_tokens": 4096, "threads": 2}
    return load_model(EngineConfig(str(model), CACHE_DIR, **{**defaults, **options}))


def always_speculate(engine):
    """Make drafting look free and verification nearly free. Measured costs would depend on the machine's speed."""
    drafter = engine.scheduler.speculator.drafter if engine.scheduler.speculator else NgramDrafter()
    drafter.estimate_seconds = lambda requests: 0
    looks_up = bool(engine.scheduler.speculator and engine.scheduler.speculator.runner_looks_up)
    times = StepTimes((1, 2), (1, 1.01))
    engine.scheduler.speculator = Speculator(drafter, times, context_weight=0, runner_looks_up=looks_up)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, vocabularies.VOCAB_SIZE), k=count)


def sequence(prompt, max_tokens, stops=(), **sampling):
    return Sequence(
        id=next(_ids),
        token_ids=list(prompt),
        num_prompt_tokens=len(prompt),
        max_tokens=max_tokens,
        sampling=Sampling(**sampling),
        stop_token_ids=frozenset(stops),
    )


@dataclass(kw_only=True)
class Outcome:
    """Everything that one sequence generated, over all its steps."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: object = None
    cached: int = field(default=0, compare=False)

    def add(self, output):
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        self.finish, self.cached = output.finish, output.num_cached_tokens


def run(engine, *sequences, arrivals=(), before_step=lambda step: None, max_steps=5000):
    """Run until idle, and return each sequence's outcome. `arrivals` gives the step at which each is added."""
    outcomes = {each.id: Outcome() for each in sequences}
    for step in range(max_steps):
        for each, arrival in zip(sequences, arrivals or [0] * len(sequences), strict=True):
            if arrival == step:
                engine.scheduler.add(each)
        before_step(step)
        if not engine.has_work and step >= max(arrivals, default=0):
            return list(outcomes.values())
        for output in engine.step().outputs:
            outcomes[output.sequence_id].add(output)
    raise AssertionError(f"still busy after {max_steps} steps")
