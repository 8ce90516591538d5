"""Summarizes the scheduler's queues and KV cache, for the routers' load balancing."""

from collections.abc import Collection, Iterable

from trunkline_protos.load import Load
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.images.scheduling import ImageScheduler
from trunkline_worker.core.scheduling.pool import Pool
from trunkline_worker.core.scheduling.running import RunningSequence
from trunkline_worker.core.scheduling.waiting import WaitingQueue
from trunkline_worker.core.sequence import Sequence


def summarize_load(
    cache: KVCache, running: Collection[RunningSequence], interactive: Pool, batch: Pool, num_paused: int
) -> Load:
    """Pages are counted across all layers, like the cache's size in tokens. Snapshots count as evictable."""
    shape = cache.shape

    def waiting_pages_of(queues: list[WaitingQueue]) -> int:
        """Counts each sequence at its queue's mean length."""
        return round(sum(len(queue) * shape.pages_for(queue.num_pages / len(queue)) for queue in queues) / shape.width)

    interactive_queues, batch_queues = interactive.queues, batch.queues
    context_tokens = sum(queue.num_tokens for queue in interactive_queues + batch_queues)
    queued_tokens = sum(queue.estimate_uncached_tokens() for queue in interactive_queues)
    batch_pages = waiting_pages_of(batch_queues)
    waiting_pages = batch_pages + waiting_pages_of(interactive_queues)
    for each in running:
        context_tokens += each.num_tokens
        if each.sequence.is_batch:
            batch_pages += int(shape.pages_for(len(each.table.pages))) // shape.width
        elif (num_queued := each.num_tokens - each.num_scheduled - 1) > 0:
            queued_tokens += num_queued
    largest = interactive.largest_tenant()
    host_page_seconds, disk_page_seconds = cache.tier_page_seconds()
    return Load(
        running_sequences=len(running),
        waiting_sequences=len(interactive.waiting) + len(batch.waiting),
        paused_sequences=num_paused,
        used_pages=-((cache.num_available - cache.num_pages) // shape.width),
        evictable_pages=(cache.num_available - cache.num_free) // shape.width,
        cached_pages=cache.tree.changes.num_stored,
        host_page_seconds=host_page_seconds,
        disk_page_seconds=disk_page_seconds,
        waiting_pages=waiting_pages,
        context_tokens=context_tokens,
        queued_tokens=queued_tokens,
        background_sequences=len(batch.waiting) + batch.num_running,
        background_pages=batch_pages,
        largest_tenant=largest.name,
        largest_tenant_weight=largest.weight,
        largest_tenant_surplus=largest.surplus,
    )


def with_images(load: Load, images: ImageScheduler, cache: KVCache) -> Load:
    """Add the sequences that wait for an image, and the tower's work as tokens to prefill."""
    if not (images.parked or images.queued_tokens):
        return load

    def pages_of(sequences: Iterable[Sequence]) -> int:
        pages = sum(cache.shape.pages_for(-(-len(each.token_ids) // cache.page_size)) for each in sequences)
        return round(pages / cache.shape.width)

    parked = images.parked.values()
    batch = [each for each in parked if each.is_batch]
    uncached = sum(
        len(each.token_ids) - each.num_matched_pages * cache.page_size for each in parked if not each.is_batch
    )
    return load._replace(
        waiting_sequences=load.waiting_sequences + len(parked),
        waiting_pages=load.waiting_pages + pages_of(parked),
        context_tokens=load.context_tokens + sum(len(each.token_ids) for each in parked),
        queued_tokens=load.queued_tokens + uncached + images.queued_tokens,
        background_sequences=load.background_sequences + len(batch),
        background_pages=load.background_pages + pages_of(batch),
    )
