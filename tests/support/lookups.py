"""Gives a fake runner what a GPU's has: it looks up drafts itself, and moves chunks back after rejected ones."""

from dataclasses import replace


class LookingUp:
    def __init__(self, runner):
        self._runner = runner
        self._tokens = {}  # By row, up to the last one that was kept.
        self._chunks = ()

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def launch(self, plan):
        self._tokens |= {new.row: list(new.token_ids) for new in plan.new_sequences}
        self._chunks = tuple(map(self._complete, plan.chunks))
        self._runner.launch(replace(plan, chunks=self._chunks))
        if not plan.has_grammar:
            self._keep_tokens()

    def sample_tokens(self, masks):
        self._runner.sample_tokens(masks)
        self._keep_tokens()

    def _complete(self, chunk):
        tokens = self._tokens[chunk.row]
        if chunk.max_rejected:
            num_rejected = chunk.start + 1 - len(tokens)
            assert 0 <= num_rejected <= chunk.max_rejected
            chunk = chunk._replace(start=chunk.start - num_rejected, end=chunk.end - num_rejected)
        if chunk.num_drafts and not chunk.tail_token_ids:
            known = tokens[: chunk.start + 1]
            source = max((end for end in range(1, len(known)) if known[end - 1] == known[-1]), default=chunk.start)
            chunk = chunk._replace(tail_token_ids=tuple((known[source:] * chunk.num_drafts)[: chunk.num_drafts]))
        return chunk

    def _keep_tokens(self):
        for chunk, result in zip(self._chunks, self._runner._results[-1].chunks, strict=True):
            if chunk.samples:
                self._tokens[chunk.row][chunk.end - chunk.num_drafts :] = result.token_ids
