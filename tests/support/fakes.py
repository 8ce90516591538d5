"""A fake runner with no model, which turns any mistake in the page tables into a wrong token."""

import zlib
from collections import deque

from tests.support import vocabularies
from trunkline_protos.cache_shape import PLAIN
from trunkline_worker.core.cache.hybrid import HybridCache
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler, SchedulerConfig
from trunkline_worker.core.step import Logprob, StepResult, verify_drafts


def hashed_token(context, new_sequence):
    """Choose a token that depends on the seed, the choice index and every token of the context."""
    key = repr((context, new_sequence.sampling.seed, new_sequence.sampling.choice))
    return 3 + zlib.crc32(key.encode()) % (vocabularies.VOCAB_SIZE - 3)


def scripted(*token_ids):
    """Return a chooser that repeats these tokens. None stands for NaN logits."""
    return lambda context, new_sequence: token_ids[(len(context) - new_sequence.num_prompt_tokens) % len(token_ids)]


def instant(context, new_sequence):
    """Choose a fixed token. The runner then skips reading the context, which keeps routing tests fast."""
    return 5


def nearest_allowed(token, mask):
    """Return the token if the mask allows it, or else the next one that it does."""
    bits = int.from_bytes(mask, "little")
    order = [*range(token, 8 * len(mask)), *range(token)]
    return next((each for each in order if bits >> each & 1), None)


class FakeRunner:
    """Stores token ids in place of KV, and reads each context back through the page table."""

    shape = PLAIN

    def __init__(self, page_size, choose=hashed_token, depth=1, feeds_back=True):
        self.page_size, self.choose, self.depth = page_size, choose, depth
        self.feeds_back = feeds_back  # False imitates a pipeline, whose first stage never sees the sampled tokens.
        self.num_computed = 0
        self.plans = deque(maxlen=1000)
        self._slots, self._tables, self._tokens, self._sequences = {}, {}, {}, {}
        self._results, self._unsampled = deque(), None

    def launch(self, plan):
        assert len(self._results) < self.depth
        assert self._unsampled is None
        self.plans.append(plan)
        for new_sequence in plan.new_sequences:
            self._sequences[new_sequence.row], self._tokens[new_sequence.row] = (
                new_sequence,
                list(new_sequence.token_ids),
            )
        written = set()
        for chunk in plan.chunks:
            if chunk.tail_token_ids:
                first, tokens = chunk.end - len(chunk.tail_token_ids), self._tokens[chunk.row]
                tokens[first : chunk.end] = chunk.tail_token_ids
            if chunk.pages is not None:
                self._tables[chunk.row] = chunk.pages
            for position in range(chunk.start, chunk.end):
                slot = self._slot(chunk.row, position)
                assert slot not in written
                written.add(slot)
                self._slots[slot] = self._tokens[chunk.row][position]
        self.num_computed += len(written)
        self._forward(plan)
        self._unsampled = plan
        if not plan.has_grammar:
            self.sample_tokens({})

    def sample_tokens(self, masks):
        plan, self._unsampled = self._unsampled, None
        self._results.append(StepResult(tuple(self._finish(chunk, masks) for chunk in plan.chunks)))

    def wait(self):
        return self._results.popleft()

    def _forward(self, plan):
        pass

    def _context(self, row, end):
        return [self._slots[self._slot(row, position)] for position in range(end)]

    def _slot(self, row, position):
        page = self._tables[row][position // self.page_size]
        assert row > 0
        assert page > 0
        return page, position % self.page_size

    def _finish(self, chunk, masks):
        new_sequence, tokens = self._sequences[chunk.row], self._tokens[chunk.row]
        scored = range(chunk.start + 1, chunk.start + 1 + chunk.num_scored)
        has_ranks = new_sequence.sampling.prompt_ranks  # Only then does a prompt token have alternatives.
        top = tuple((token, -0.25) for token in range(has_ranks * (new_sequence.sampling.prompt_logprobs or 0)))
        prompt_logprobs = tuple(Logprob(tokens[at], -float(at), top, rank=at * has_ranks) for at in scored)
        sampled = []
        for end in chunk.sampled_positions:
            token = self.choose([] if self.choose is instant else self._context(chunk.row, end), new_sequence)
            if token is not None and (chunk.row, end) in masks:
                token = nearest_allowed(token, masks[chunk.row, end])
            tokens[end:] = [(token or 0) if self.feeds_back else "unknown"]
            sampled.append(-1 if token is None else token)
        count = new_sequence.sampling.logprobs
        logprobs = [] if count is None else [Logprob(token, -0.5, ((token, -0.5),) * count) for token in sampled]
        return verify_drafts(chunk, sampled, logprobs, prompt_logprobs, False)


class HybridRunner(FakeRunner):
    """Adds windowed layers, and a recurrent state that is the tuple of all the tokens that it has taken in.

    Windows and snapshots live in the same slots as KV, so a page that is put to two uses loses one of them. Where the
    state or a window disagrees with the KV, the context gets a token that no sequence has.
    """

    def __init__(self, page_size, shape, *args, max_pending=16, **options):
        super().__init__(page_size, *args, **options)
        self.shape, self.max_pending = shape, max_pending
        self._states, self._pending, self._seen, self._windows = {}, {}, {}, {}

    def launch(self, plan):
        for new in plan.new_sequences:
            if new.state_pages:
                copies = {self._slots[page, offset] for page in new.state_pages for offset in range(self.page_size)}
                (state,) = copies if len(copies) == 1 else [()]
                self._states[new.row] = state if isinstance(state, tuple) else ()
        super().launch(plan)

    def _forward(self, plan):
        for chunk in plan.chunks if self.shape.is_hybrid else ():
            self._windows[chunk.row] = chunk.window or self._windows.get(chunk.row)
            for position in range(chunk.start, chunk.end):
                for slot in self._window_slots(chunk.row, position):
                    self._slots[slot] = self._tokens[chunk.row][position]
            if self.shape.state_pages:
                self._recur(chunk)
        for chunk in plan.chunks:
            for page in chunk.state.save_pages if chunk.state else ():
                self._slots |= {(page, offset): self._states[chunk.row] for offset in range(self.page_size)}

    def _recur(self, chunk):
        (stored, commit), row, capacity = chunk.state_positions, chunk.row, self.max_pending
        assert stored <= chunk.start
        assert max(stored, chunk.end - capacity) <= commit <= chunk.end
        replayed = [self._pending.get((row, position % capacity)) for position in range(stored, chunk.start)]
        own = self._tokens[row][chunk.start : chunk.end]
        self._seen[row] = (*(self._states.get(row, ()) if stored else ()), *replayed, *own)
        self._states[row] = self._seen[row][: len(self._seen[row]) - (chunk.end - commit)]
        for position in range(max(commit, chunk.start), chunk.end):
            self._pending[row, position % capacity] = own[position - chunk.start]

    def _window_slots(self, row, position):
        if not (count := self.shape.window_pages):
            return []
        index, offset = divmod(position - self._windows[row].start * self.page_size, self.page_size)
        pages = self._windows[row].ids[index * count : (index + 1) * count]
        assert index >= 0
        assert len(pages) == count
        return [(page, offset) for page in pages]

    def _context(self, row, end):
        context = super()._context(row, end)
        if not self.shape.is_hybrid:
            return context
        window = range(max(0, end - 1 - self.shape.window_span * self.page_size), end)
        agrees = all(self._slots[slot] == context[i] for i in window for slot in self._window_slots(row, i))
        agrees &= not self.shape.state_pages or list(self._seen[row][:end]) == context
        return context if agrees else [*context, "wrong"]


def cache_for(runner, num_pages, budget):
    if not runner.shape.is_hybrid:
        return KVCache(num_pages, runner.page_size)
    ahead = 1 + -(-max(2, runner.depth) * budget // runner.page_size)
    return HybridCache(num_pages, runner.page_size, runner.shape, pages_ahead=ahead, max_pending=runner.max_pending)


def fake_engine(runner, num_pages=256, max_num_seqs=16, budget=64):
    config = SchedulerConfig(
        max_num_seqs=max_num_seqs, max_num_batched_tokens=budget, num_stages=1 if runner.feeds_back else runner.depth
    )
    return Engine(Scheduler(config, cache_for(runner, num_pages, budget)), runner)


def solo_tokens(sequence, choose=hashed_token):
    """Compute the output that a fake runner must give a sequence, without any scheduler or pages."""
    tokens = sequence.token_ids[: sequence.num_prompt_tokens]
    while len(tokens) < sequence.max_length:
        tokens.append(choose(tokens, sequence))
        if sequence.grammar is not None:
            tokens[-1] = nearest_allowed(tokens[-1], sequence.grammar.mask(tokens[:-1]))
        if tokens[-1] in sequence.stop_token_ids:
            break
    return tokens[sequence.num_prompt_tokens :]
