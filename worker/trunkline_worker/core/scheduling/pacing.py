"""Implements `--itl-p95`: limits the prefill tokens per step to keep P95 inter-token latency under a target."""

import logging

from trunkline_protos.load import Speeds

logger = logging.getLogger(__name__)

_MIN_PREFILL_TOKENS = 8  # Prefill must make progress even when decoding alone misses the target.
_SCALE_DOWN = 0.95
_SCALE_UP = _SCALE_DOWN ** (-1 / 19)  # The two cancel out when one limited step in twenty is late, which is P95.
_MIN_SCALE, _MAX_SCALE = 0.5, 1.2


class PrefillLimiter:
    """Sizes prefill chunks from the fitted step speeds, and corrects their error from the steps' real times."""

    def __init__(self, target_seconds: float) -> None:
        self.speeds = Speeds()
        self.target_seconds = target_seconds
        self._scale = 0.9  # Steps are planned to take this multiple of the target.
        self._is_limiting = False
        self._has_warned = False

    def prefill_budget(self, *, num_decoding: int, context_tokens: int, position: int, limit: int) -> int:
        """Return how many prefill tokens, up to `limit`, fit in a step beside the decoding sequences.

        `context_tokens` is the total length of those sequences, and `position` is how far the prefill has got.
        """
        speeds = self.speeds
        spare_seconds = self.target_seconds * self._scale - speeds.step_seconds
        spare_seconds -= speeds.decode_seconds(num_decoding, context_tokens)
        spare_seconds -= position * speeds.context_token_seconds
        count = limit
        while count > _MIN_PREFILL_TOKENS and speeds.prefill_seconds(count, position + count) > spare_seconds:
            count = max(_MIN_PREFILL_TOKENS, count * 31 // 32)
        self._is_limiting = count < limit
        if spare_seconds < 0 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "--itl-p95 leaves prompts almost no time for prefill while %d sequences decode; "
                "raise it, or lower --max-num-seqs",
                num_decoding,
            )
        return count

    def observe(self, seconds: float, had_prefill: bool, speeds: Speeds) -> None:
        """After a limited step, aim lower if it was late and a little higher if it was not."""
        self.speeds = speeds
        if had_prefill and self._is_limiting:
            scale = self._scale * (_SCALE_DOWN if seconds > self.target_seconds else _SCALE_UP)
            self._scale = min(max(scale, _MIN_SCALE), _MAX_SCALE)
        self._is_limiting = False
