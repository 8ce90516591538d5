"""A worker's load and speeds as plain data. worker.proto has messages with the same fields, and explains each."""

from typing import NamedTuple


class Work(NamedTuple):
    """What a step's time depends on."""

    steps: float
    tokens: float
    context_tokens: float  # Cached positions that are read.
    attention_pairs: float  # Each token times the positions that it attends to.


class Speeds(NamedTuple):
    """Seconds for one unit of each kind of `Work`."""

    step_seconds: float = 0.0
    token_seconds: float = 0.0
    context_token_seconds: float = 0.0
    attention_pair_seconds: float = 0.0

    def seconds(self, work: Work) -> float:
        return self[0] * work[0] + self[1] * work[1] + self[2] * work[2] + self[3] * work[3]

    def prefill_seconds(self, num_new: int, num_total: int) -> float:
        """What the last `num_new` tokens of a prompt add to the steps that compute them."""
        return num_new * (self.token_seconds + (num_total - num_new / 2) * self.attention_pair_seconds)

    def decode_seconds(self, sequences: float, context_tokens: float) -> float:
        """What decoding sequences add to each step."""
        per_position = self.context_token_seconds + self.attention_pair_seconds
        return sequences * self.token_seconds + context_tokens * per_position


class Load(NamedTuple):
    running_sequences: int = 0
    waiting_sequences: int = 0
    paused_sequences: int = 0
    used_pages: int = 0
    evictable_pages: int = 0
    cached_pages: int = 0
    waiting_pages: int = 0
    context_tokens: int = 0
    queued_tokens: int = 0
    background_sequences: int = 0
    background_pages: int = 0
