"""What a language model did on another server, in the same terms for every server. Field names are JSON keys."""

from dataclasses import dataclass
from statistics import fmean

from trunkline.commands.doctor.verdicts import is_pool_full
from trunkline_loadtest.reporting.percentiles import Percentiles

_AT_THE_LIMIT = 0.75  # Gauges are set after a step's finished requests have left, so a full batch reads lower.


@dataclass(frozen=True, kw_only=True)
class Engine:
    """One scheduler, such as a data-parallel rank. Shares are fractions of the scrapes, and counts are means."""

    name: str
    busy: float  # Any request was running or waiting.
    running: float
    peak_running: int
    waiting: float
    kv_usage: float
    queue_share: float
    batch_full_share: float  # Requests waited while the batch was near its limit, or its peak if that is unknown.
    pool_full_share: float  # Requests waited while the KV cache was full.
    changed: bool  # Whether any of its gauges moved.


@dataclass(frozen=True, kw_only=True)
class LanguageModel:
    """None stands for what the server does not report."""

    model: str
    engines: list[Engine]
    requests: float
    refusals: float = 0
    prompt_tokens: float | None = None  # Including cached ones.
    generated_tokens: float | None = None
    hit_rate: float | None = None
    preemptions: float | None = None
    prefilling: float | None = None  # The mean number of requests in prefill on each engine.
    prefill_steps: float | None = None  # The mean number of steps that a prefill lasted.
    prefill_share: float | None = None  # The share of requests' running time that was prefill.
    step_tokens: float | None = None  # An upper bound on the tokens in a step.
    max_num_seqs: int | None = None
    kv_cache_tokens: int | None = None
    prefix_caching: bool | None = None
    adapter_slots: int | None = None
    adapters_full_share: float = 0  # The share of scrapes at which requests waited and every adapter slot was taken.
    first_token_seconds: Percentiles | None = None
    inter_token_seconds: Percentiles | None = None
    total_seconds: Percentiles | None = None

    @property
    def is_frozen(self) -> bool:
        """Whether it reports requests in flight, but none of its metrics moved."""
        moved = self.requests or self.prompt_tokens or self.generated_tokens or any(e.changed for e in self.engines)
        return not moved and any(engine.busy for engine in self.engines)


@dataclass(frozen=True, kw_only=True)
class Advice:
    """The change to make for each bottleneck, in one server's own flags."""

    batch_flag: str
    batch_cap: str  # With {twice} for twice the present limit.
    kv_pressure: str
    token_budget: str
    prefix_caching: str
    adapter_slots: str
    prefill_stalls: str
    host_bound: str
    capacity: str
    uneven: str
    share_gpu: str
    admission: str = ""  # For a scheduler that holds requests back although they would fit.
    is_stale_when_idle: bool = False  # Whether its gauges keep their last values while nothing runs.


def measure_engine(
    name: str, running: list[float], waiting: list[float], kv_usage: list[float], max_num_seqs: int | None
) -> Engine:
    states = list(zip(running, waiting, kv_usage, strict=True))
    full = _AT_THE_LIMIT * (max_num_seqs or max(running))
    return Engine(
        name=name,
        busy=fmean(count + queued > 0 for count, queued, _ in states),
        running=fmean(running),
        peak_running=int(max(running)),
        waiting=fmean(waiting),
        kv_usage=fmean(kv_usage),
        queue_share=fmean(queued > 0 for queued in waiting),
        batch_full_share=fmean(queued > 0 and count >= full > 0 for count, queued, _ in states),
        pool_full_share=fmean(queued > 0 and is_pool_full(count, used) for count, queued, used in states),
        changed=len(set(states)) > 1,
    )
