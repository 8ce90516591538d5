"""Under any order of arrivals, cancellations and pauses, each sequence gets the tokens that it would get alone.

It also gets them in time: no running sequence is passed over for more than a few steps.
"""

from collections import Counter

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.engines import Outcome, sequence
from tests.support.fakes import FakeRunner, HybridRunner, cache_for, fake_engine, hashed_token, solo_tokens
from tests.support.lookups import LookingUp
from trunkline_protos.cache_shape import PLAIN, STATE, CacheShape
from trunkline_worker.core.speculative.drafters import ModelDrafter, NgramDrafter
from trunkline_worker.core.speculative.speculation import Speculator, StepTimes

PAGE = 2
MAX_TOKENS = 9
TOKENS = st.lists(st.integers(3, 4), min_size=1, max_size=9)


def few_tokens(context, new_sequence):
    """Choose among three tokens, so that outputs and prompts often share prefixes."""
    return 3 + hashed_token(context, new_sequence) % 3


class NoRepeats:
    """A grammar whose mask depends on the last token, so that a stale mask changes the output."""

    failed = is_busy = False
    masks_from = 0

    def __init__(self, late_every=0):
        self.late_every, self.num_calls = late_every, 0

    def close(self):
        pass

    def mask(self, token_ids):
        return bytes([0b111000 & ~(1 << token_ids[-1])])

    def masks_after(self, drafts):
        return [self.mask([token]) for token in drafts[:3]]


def sometimes_late(requests):
    """Compute a step's masks. Some come too late, and their grammars stay busy until the end of the step."""
    for grammar, *_ in requests:
        grammar.num_calls += 1
        grammar.is_busy = bool(grammar.late_every) and grammar.num_calls % grammar.late_every == 1
    return [None if request.grammar.is_busy else request.compute() for request in requests]


def often_right(context, new_sequence):
    assert "wrong" not in context  # A draft model's mistakes would not show in any output.
    return 3 + hashed_token(context, new_sequence) % 3 * (len(context) % 5 > 0)


def drafter(kind, rows, has_state):
    if kind == "ngram":
        return NgramDrafter()
    runner = HybridRunner(PAGE, CacheShape(state_pages=2), often_right) if has_state else FakeRunner(PAGE, often_right)
    return ModelDrafter(
        runner=runner,
        cache=cache_for(runner, 9 + 4 * has_state, 5),
        step_times=StepTimes((1, 2), (0.01, 0.01)),
        max_num_seqs=rows,
        max_num_batched_tokens=5,
        max_model_len=17,
        vocab_size=9,
    )


class EngineMachine(RuleBasedStateMachine):
    shapes = st.just(PLAIN)

    @initialize(
        pages=st.integers(6, 16),
        rows=st.integers(1, 5),
        budget=st.integers(1, 14),
        depth=st.integers(1, 3),
        drafts=st.sampled_from([None, "ngram", "model", "lookups"]),
        is_pipeline=st.booleans(),
        data=st.data(),
    )
    def start(self, pages, rows, budget, depth, drafts, is_pipeline, data):
        shape, options = data.draw(self.shapes), {"depth": depth, "feeds_back": not is_pipeline or depth == 1}
        self.runner = FakeRunner(PAGE, few_tokens, **options)
        if shape.is_hybrid:
            max_pending = data.draw(st.sampled_from([3, 16])) if drafts else 1
            self.runner = HybridRunner(PAGE, shape, few_tokens, max_pending=max_pending, **options)
            pages = pages * shape.width + data.draw(st.sampled_from([0, 0, 8, 40]))
        looks_up = drafts == "lookups" and options["feeds_back"]
        self.engine = self.make_engine(LookingUp(self.runner) if looks_up else self.runner, pages, rows, budget)
        self.scheduler, self.cache, self.budget = self.engine.scheduler, self.engine.scheduler.cache, budget
        self.live, self.history, self.reported_hashes = {}, [[]], set()
        self.steps_passed_over = Counter()
        self.scheduler.compute_masks = sometimes_late
        self.unchecked_schedule, self.scheduler.schedule = self.scheduler.schedule, self.schedule_and_check_progress
        if drafts:
            self.scheduler.speculator = Speculator(
                drafter(drafts.replace("lookups", "ngram"), rows, shape.is_hybrid),
                StepTimes((1, 2), (1, 1.01)),
                context_weight=0,
                runner_looks_up=looks_up,
            )

    def make_engine(self, *arguments):
        return fake_engine(*arguments)

    def schedule_and_check_progress(self):
        ready = [running for running in self.scheduler.running.values() if running.has_work()]
        displaced, plan = self.scheduler.totals.tenant_preemptions, self.unchecked_schedule()
        chunks, config = plan.chunks if plan else (), self.scheduler.config
        rows = {chunk.row for chunk in chunks}
        passed_over = [each for each in ready if each.row not in rows and each in self.scheduler.running.values()]
        # A displaced sequence's share of the budget is lost for one step if the newcomer still lacks pages.
        is_settled = displaced == self.scheduler.totals.tenant_preemptions
        if config.num_stages == 1 and is_settled and sum(chunk.end - chunk.start for chunk in chunks) < self.budget:
            assert not passed_over
        # Batch work gets only what interactive work leaves, so a step that ran the latter is not held against it.
        ran_interactive = any(
            each.row in rows and not each.sequence.is_batch for each in self.scheduler.running.values()
        )
        counts = self.steps_passed_over
        self.steps_passed_over = Counter(
            {each: counts[each] + (not each.sequence.is_batch or not ran_interactive) for each in passed_over}
        )
        for running, count in self.steps_passed_over.items():
            # Decodes take turns. A prefill may have to wait for decodes that fill the budget to finish.
            assert count <= config.max_num_seqs * (MAX_TOKENS + 1 if running.is_prefilling else 1)
        return plan

    @rule(
        data=st.data(),
        tail=TOKENS,
        max_tokens=st.integers(0, MAX_TOKENS),
        copies=st.integers(1, 3),
        scored=st.booleans(),
    )
    def submit(self, data, tail, max_tokens, copies, scored):
        capacity = min(self.cache.max_length, 40)
        prompt = (data.draw(st.sampled_from(self.history)) + tail)[: capacity - max_tokens]
        for choice in range(copies):
            stops = data.draw(st.sampled_from([(), (5,)]))
            new = sequence(
                prompt, max_tokens, stops, choice=choice % 2, prompt_logprobs=0 if scored and not choice else None
            )
            new.root_hash = data.draw(st.sampled_from([b"", b"", b"tenant"]))
            new.priority, new.is_batch = data.draw(st.integers(0, 2)), data.draw(st.booleans())
            new.grammar = data.draw(st.sampled_from([None, None, NoRepeats(), NoRepeats(late_every=3)]))
            new.tenant, new.weight = data.draw(st.sampled_from([("a", 1), ("a", 1), ("b", 1), ("c", 2)]))
            self.live[new.id] = new, Outcome(), solo_tokens(new, few_tokens)
            self.history.append(new.token_ids)
            self.scheduler.add(new)

    @precondition(lambda self: self.live)
    @rule(data=st.data(), action=st.sampled_from(["cancel", "pause", "resume"]))
    def interfere(self, data, action):
        sequence_id = data.draw(st.sampled_from(sorted(self.live)))
        getattr(self.scheduler, action)(sequence_id)
        if action == "cancel":
            del self.live[sequence_id]

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            report = self.engine.step()
            assert self.reported_hashes.issuperset(report.evicted_hashes)
            assert self.reported_hashes.isdisjoint(report.stored_hashes)
            self.reported_hashes = self.reported_hashes - set(report.evicted_hashes) | set(report.stored_hashes)
            assert self.reported_hashes == self.cached_keys()
            assert len(self.reported_hashes) == report.load.cached_pages
            for output in report.outputs:
                self.check(output)
            self.pages_are_conserved()
            for submitted, *_ in self.live.values():
                if submitted.grammar:
                    submitted.grammar.is_busy = False

    def check(self, output):
        submitted, outcome, expected = self.live[output.sequence_id]
        outcome.add(output)
        assert outcome.token_ids == expected[: len(outcome.token_ids)]
        assert outcome.cached < submitted.num_prompt_tokens
        if output.finish:
            assert outcome.token_ids == expected
            scored = (
                submitted.token_ids[1 : submitted.num_prompt_tokens] if submitted.sampling.prompt_logprobs == 0 else []
            )
            assert [entry.token_id for entry in outcome.prompt_logprobs] == scored
            del self.live[output.sequence_id]

    def nodes(self):
        found = list(self.cache.tree.root.children.values())
        for node in found:
            found += node.children.values()
        return found

    def cached_keys(self):
        return {key for node in self.nodes() for key in node.hashes}

    def other_pages(self):
        return []

    def tables(self):
        return [running.table for running in self.scheduler.running.values()]

    @invariant()
    def pages_are_conserved(self):
        tables = self.tables()
        cached = [page for node in self.nodes() for page in node.pages]
        private = [page for table in tables for page in table.pages[table.num_shared :]]
        private += self.other_pages()
        assert len(set(cached + private)) == len(cached) + len(private) == self.cache.num_pages - self.cache.num_free
        locks = Counter(node for table in tables for node in table.last_node.path())
        assert all(node.num_locks == locks[node] for node in self.nodes())
        assert self.cache.tree.num_evictable == sum(len(node.pages) for node in self.nodes() if not locks[node])
        for table in tables:
            assert table.pages[: table.num_shared] == [
                page for node in table.last_node.path()[::-1] for page in node.pages
            ]

    def teardown(self):
        if not hasattr(self, "live"):
            return
        for sequence_id in self.live:
            self.scheduler.resume(sequence_id)
        for _ in range(120 * len(self.live) + 3):
            if self.engine.has_work:
                self.step(1)
        assert not self.live
        assert self.cache.num_available == self.cache.num_pages
        assert all(sum(chunk.end - chunk.start for chunk in plan.chunks) <= self.budget for plan in self.runner.plans)


class HybridMachine(EngineMachine):
    shapes = st.sampled_from(
        [CacheShape(0, 0, 1), CacheShape(0, 0, 3), CacheShape(1, 1, 0), CacheShape(2, 3, 0), CacheShape(2, 2, 2)]
    )

    def cached_keys(self):
        states = {key + STATE for key in self.cache.checkpoints.by_hash if self.cache.shape.state_pages}
        return super().cached_keys() | states | set(self.cache.windows.cached)

    def other_pages(self):
        tables = [running.table for running in self.scheduler.running.values()]
        checkpoints = [*self.cache.checkpoints.by_hash.values(), *(each for table in tables for each in table.saving)]
        windows = {*self.cache.windows.cached.values(), *(page for table in tables for page in table.window)}
        return [
            page
            for ids in (*(each.state_pages for each in checkpoints), *(each.ids for each in windows))
            for page in ids
        ]

    @invariant()
    def every_checkpoint_gives_a_hit(self):
        for checkpoint in self.cache.checkpoints.by_hash.values():
            hashes = list(checkpoint.node.hashes_before(checkpoint.depth))[::-1]
            assert (hashes[-1], self.cache.match(hashes, len(hashes))) == (checkpoint.page_hash, checkpoint.depth)

    @invariant()
    def pages_behind_the_window_are_given_back(self):
        for running in self.scheduler.running.values() if self.cache.shape.window_pages else ():
            assert running.table.window_start == max(0, running.table.num_shared - self.cache.shape.window_span)


TestEngineMachine, TestHybridMachine = EngineMachine.TestCase, HybridMachine.TestCase
# Shrinking a failure here takes many minutes, so it is off.
TestEngineMachine.settings = TestHybridMachine.settings = settings(
    max_examples=200, stateful_step_count=30, phases=[Phase.generate]
)
