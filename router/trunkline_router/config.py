"""The router's limits."""

from dataclasses import dataclass

DNS_SCHEME = "dns:///"


@dataclass(frozen=True)
class RouterConfig:
    max_queued_requests: int = 1024  # For each model. Each choice counts as one.
    max_unread_tokens: int = 512  # A stream with more pauses until its client reads.
    stall_seconds: float = 60.0  # A stream that stays paused for this long fails.
    silence_seconds: int = 10  # A worker that sends nothing for this long is dropped.
