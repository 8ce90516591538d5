"""The scheduler's counters, which become the worker's metrics."""

from dataclasses import dataclass

from trunkline_worker.core.image_parts import ImageTotals
from trunkline_worker.core.tiers.totals import TierTotals


@dataclass(slots=True, kw_only=True)
class Totals:
    """Counts since the worker started. A sequence's prompt is counted once, however often it is preempted."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    evicted_miss_tokens: int = 0  # Prompt tokens that missed the prefix cache because they were recently evicted.
    stateless_miss_tokens: int = 0  # Prompt tokens whose pages were cached, but with no state or window.
    generated_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    admission_preemptions: int = 0  # The preemptions of batch-priority sequences that let interactive ones start.
    tenant_preemptions: int = 0  # The preemptions that gave another tenant its share.
    tiers: TierTotals | None = None  # Shared with the cache, which keeps it.
    images: ImageTotals | None = None  # None for a model that reads only text.
    late_masks: int = 0  # Times that a sequence sat out a step because its grammar mask was not ready.
    invalid_logits: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    adapter_loads: int = 0  # Copies of a LoRA adapter into a slot.
    adapter_evictions: int = 0
