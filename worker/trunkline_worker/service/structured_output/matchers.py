"""One request's llguidance matchers, and the CPU time that their masks may take."""

import threading
import time

from llguidance import LLMatcher

from trunkline_worker.core.sequence import Sequence
from trunkline_worker.service.structured_output.thinking import ThinkingLimit

# A typical mask takes 0.1 ms. A request has one bucket of CPU time for all its choices, which refills with every
# mask, and its grammar fails if that runs out.
_SECONDS_PER_MASK = 0.005
_BURST_SECONDS = 1.0
# Steps stop waiting for a request whose masks have taken this much more than a quick mask's time.
_QUICK_MASK_SECONDS = 0.001
_SLOW_DEBT_SECONDS = 0.05
# A matcher keeps the lexer states that it builds, up to about 7 MB for each second of work. A request's matchers start
# afresh once they have worked for this long in all.
_LEXER_SECONDS = 20.0


class RequestGrammar:
    """The grammar of one request. Its choices share one allowance, so that more choices buy no more slack."""

    def __init__(self, matcher: LLMatcher, tenant: str, num_choices: int) -> None:
        self.matcher = matcher  # It is only ever copied.
        self.tenant = tenant
        self.num_choices = num_choices
        self.failed = False
        self.lock = threading.Lock()  # Held while one of its masks is computed.
        self.is_new = True  # No step has asked for its masks yet.
        self.probation_masks = 0  # It counts as slow for this many more masks.
        self._budget_seconds = _BURST_SECONDS
        self._debt_seconds = 0.0

    @property
    def is_slow(self) -> bool:
        return self.is_in_debt or self.probation_masks > 0

    @property
    def is_in_debt(self) -> bool:
        """Whether its own masks have been slow."""
        return self._debt_seconds > _SLOW_DEBT_SECONDS

    def charge_mask(self, seconds: float) -> None:
        self._budget_seconds = min(_BURST_SECONDS, self._budget_seconds + _SECONDS_PER_MASK) - seconds
        self.failed |= self._budget_seconds < 0
        self.probation_masks = max(0, self.probation_masks - 1)
        self.charge_extra(seconds - _QUICK_MASK_SECONDS)

    def charge_extra(self, seconds: float) -> None:
        """Count time that the request did not ask for, which can make it slow but never makes it fail."""
        self._debt_seconds = max(0.0, self._debt_seconds + seconds)


class SequenceGrammar:
    """Implements the core's `Grammar` protocol for one sequence."""

    masks_from = 0

    def __init__(
        self, request: RequestGrammar, sequence: Sequence, mask_bytes: int, thinking: ThinkingLimit | None = None
    ) -> None:
        self.request = request
        self._thinking = thinking
        self.is_busy = False
        self.is_closed = False
        self._num_prompt_tokens = sequence.num_prompt_tokens
        self._empty_mask = bytes(mask_bytes)
        self._last_mask = -1, b""  # The number of tokens that it follows, and the mask.
        self._restart(sequence.token_ids)  # It has an output already if it failed over from another worker.

    @property
    def failed(self) -> bool:
        return self.request.failed

    def has_mask(self, token_ids: list[int]) -> bool:
        """Whether `mask` would return at once."""
        return self.failed or self._last_mask[0] == len(token_ids)

    def mask(self, token_ids: list[int]) -> bytes:
        if not self.has_mask(token_ids):
            self._last_mask = len(token_ids), self._compute_mask(token_ids)
        return self._empty_mask if self.failed else self._last_mask[1]

    def masks_after(self, drafts: tuple[int, ...]) -> list[bytes]:
        if self.failed or self.request.is_slow:
            return []
        began = time.thread_time()
        matcher = self._matcher.deep_copy()
        masks = []
        for token in drafts:
            is_allowed = time.thread_time() - began < _SECONDS_PER_MASK and matcher.consume_token(token)
            mask = matcher.compute_bitmask() if is_allowed else b""
            if not is_allowed or matcher.is_error():
                break
            masks.append(mask)
        self.request.charge_extra(time.thread_time() - began)
        return self._thinking.restrict_after(drafts, masks) if self._thinking else masks

    def close(self) -> None:
        self.is_closed = True

    def _compute_mask(self, token_ids: list[int]) -> bytes:
        if self._lexer_seconds > _LEXER_SECONDS / self.request.num_choices:
            began = time.thread_time()
            self._restart(token_ids)
            self.request.charge_extra(time.thread_time() - began)
        began = time.thread_time()
        self._consume(token_ids)
        mask = self._matcher.compute_bitmask()
        seconds = time.thread_time() - began
        self._lexer_seconds += seconds
        self.request.charge_mask(seconds)
        # After an error, a matcher allows the EOS token, which would make a broken output look complete.
        self.request.failed |= self._matcher.is_error()
        return self._thinking.restrict(token_ids, mask) if self._thinking else mask

    def _restart(self, token_ids: list[int]) -> None:
        self._matcher = self.request.matcher.deep_copy()
        self._num_consumed, self._lexer_seconds = self._num_prompt_tokens, 0.0
        self._consume(token_ids)

    def _consume(self, token_ids: list[int]) -> None:
        if new := token_ids[self._num_consumed :]:
            self._matcher.consume_tokens(new)
            self._num_consumed = len(token_ids)
