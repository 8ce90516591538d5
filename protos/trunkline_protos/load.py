"""A worker's load and speed as plain data. worker.proto has messages with the same fields, and documents them."""

from typing import NamedTuple


class Work(NamedTuple):
    """The quantities that the duration of an engine step depends on."""

    steps: float
    tokens: float
    context_tokens: float  # KV cache positions that are read.
    attention_pairs: float  # The sum, over all tokens, of the positions that each attends to.


class Speeds(NamedTuple):
    """A linear model of step time: the seconds for one unit of each field of `Work`."""

    step_seconds: float = 0.0
    token_seconds: float = 0.0
    context_token_seconds: float = 0.0
    attention_pair_seconds: float = 0.0

    def seconds(self, work: Work) -> float:
        """Predict the duration of this work."""
        return self[0] * work[0] + self[1] * work[1] + self[2] * work[2] + self[3] * work[3]

    def prefill_seconds(self, num_new: int, num_total: int) -> float:
        """Predict the time to prefill the last `num_new` tokens of a prompt of `num_total` tokens."""
        return num_new * (self.token_seconds + (num_total - num_new / 2) * self.attention_pair_seconds)

    def decode_seconds(self, sequences: float, context_tokens: float) -> float:
        """Predict the time that these decoding sequences add to each step."""
        per_position = self.context_token_seconds + self.attention_pair_seconds
        return sequences * self.token_seconds + context_tokens * per_position


class Load(NamedTuple):
    """The sequences and KV pages on a worker, from all routers.

    The `background_` fields count the batch pool's part.
    """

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
    largest_tenant: str = ""
    largest_tenant_weight: float = 0.0
    largest_tenant_surplus: int = 0
    host_page_seconds: float = 0.0
    disk_page_seconds: float = 0.0
