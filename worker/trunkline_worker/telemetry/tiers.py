"""The metrics of the cache tiers."""

from collections.abc import Iterator

from trunkline_protos.telemetry.metrics import LabeledValues, MetricRow
from trunkline_worker.core.tiers.totals import TierTotals


def tier_rows(totals: TierTotals | None) -> Iterator[MetricRow]:
    if totals is None:
        return
    tiers = {name: each for name, each in (("host", totals.host), ("disk", totals.disk)) if each.capacity}

    def by_tier(field: str, unit: int = totals.page_bytes) -> LabeledValues:
        return "tier", {name: getattr(counts, field) * unit for name, counts in tiers.items()}

    misses = "reason", dict(totals.misses)
    yield "kv_offload_capacity_bytes", "Size of the tier.", by_tier("capacity")
    yield "kv_offload_used_bytes", "What the tier holds of this model's KV cache.", by_tier("used")
    yield "kv_offload_stored_bytes_total", "Bytes copied to the tier.", by_tier("stored")
    yield "kv_offload_dropped_bytes_total", "Bytes left out because the tier lagged or failed.", by_tier("dropped")
    yield "kv_offload_loaded_bytes_total", "Bytes copied from the tier. The disk's pass the host.", by_tier("loaded")
    yield "kv_offload_load_seconds_total", "Time spent copying from the tier.", by_tier("load_seconds", 1)
    yield "kv_offload_hit_tokens_total", "Tokens that were loaded instead of computed.", totals.hit_tokens
    yield "kv_offload_misses_total", "Prefixes that a tier had, but that were not loaded in full.", misses
    if totals.disk.capacity:
        yield "kv_offload_disk_write_errors_total", "Writes to the disk that failed.", totals.write_errors
        yield "kv_offload_disk_stalled", "1 while a read from the disk is overdue.", int(totals.is_disk_stalled)
