"""The cache tiers' counters, and their measured speeds."""

from dataclasses import dataclass, field

_MIN_SECONDS = 1e-9  # To routers, 0 means that there is no such tier.
_DECAY = 0.7  # Each measurement multiplies the weight of all earlier ones by this.
_HALF_LIFE_SECONDS = 60


@dataclass(slots=True, kw_only=True)
class TierCounts:
    """For one tier, in pages."""

    capacity: int = 0
    used: int = 0
    stored: int = 0
    dropped: int = 0  # Not stored, for lack of room or because the disk lags or fails.
    loaded: int = 0
    load_seconds: float = 0.0


@dataclass(slots=True, kw_only=True)
class TierTotals:
    page_bytes: int  # On all ranks together.
    host: TierCounts = field(default_factory=TierCounts)
    disk: TierCounts = field(default_factory=TierCounts)
    hit_tokens: int = 0
    # Prefixes that a tier had, but that were computed, by reason.
    misses: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("slower", "unreadable", "timeout"), 0))
    write_errors: int = 0
    is_disk_stalled: bool = False


class PageTime:
    """The recent seconds to copy one page. It fades while nothing is measured, so that a slow tier is tried again."""

    def __init__(self) -> None:
        self._seconds = self._pages = self._measured_at = 0.0

    def observe(self, seconds: float, num_pages: int, now: float) -> None:
        weight = _DECAY * self._fading(now)
        self._seconds, self._pages = self._seconds * weight + seconds, self._pages * weight + num_pages
        self._measured_at = now

    def estimate(self, now: float) -> float:
        return max(_MIN_SECONDS, self._seconds / max(1, self._pages) * self._fading(now))

    def _fading(self, now: float) -> float:
        return float(0.5 ** (max(0, now - self._measured_at) / _HALF_LIFE_SECONDS))
