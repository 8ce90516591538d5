"""Cache tiers for the fake runners. Copies finish late, so a page or a slot that is reused too soon changes a token."""

import random

from tests.support.fakes import fake_engine
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.tiers.cache import TieredCache
from trunkline_worker.core.tiers.copies import Copied
from trunkline_worker.core.tiers.hybrid import TieredHybridCache
from trunkline_worker.core.tiers.store import TierSizes


class FakeCopier:
    """At each exchange, a copy that is first in its queue finishes with probability `pace`. It has its own clock."""

    def __init__(self, runner, disk=None, pace=1.0, seed=0):
        self.disk, self.pace = {} if disk is None else disk, pace
        self.now, self.is_hung, self.is_full = 0.0, False, False
        self.page_seconds = dict.fromkeys(("save", "load", "read", "write"), 0.0)
        self._runner, self._rng, self._slots, self._reported = runner, random.Random(seed), {}, set()
        self._queues = {"memory": [], "read": [], "write": []}

    def exchange(self, message):
        memory = self._queues["memory"]
        for copy in message.copies:
            self._queues.get(copy.kind, memory).append(copy)
        finished = []
        while message.awaits_saves and any(copy.kind == "save" for copy in memory):
            finished.append(self._run(memory.pop(0)))
        for queue in [memory] if self.is_hung else self._queues.values():
            while queue and self._rng.random() < self.pace:
                finished.append(self._run(queue.pop(0)))
        if memory and memory[0].kind == "load":  # It has begun.
            self._runner._slots |= {(page, 0): "half loaded" for page in memory[0].pages}
        return finished

    def wait_for_copies(self):
        self.now += 0.3

    def take_disk_changes(self):
        before, self._reported = self._reported, set(self.disk)
        return {key: key in self.disk for key in sorted(before ^ self._reported)}

    def close(self):
        pass

    def _run(self, copy):
        pages, offsets, count = iter(copy.pages), range(self._runner.page_size), 0
        for key, slots in zip(copy.keys, copy.slots, strict=True):
            if copy.kind == "save":
                for slot, page in zip(slots, pages, strict=False):
                    self._slots[slot] = [self._runner._slots[page, offset] for offset in offsets]
            elif copy.kind == "load":
                for slot, page in zip(slots, pages, strict=False):
                    self._runner._slots |= {(page, offset): self._slots[slot][offset] for offset in offsets}
            elif copy.kind == "write" and not self.is_full:
                self.disk[key] = [self._slots[slot] for slot in slots]
                self._reported.discard(key)
            elif copy.kind == "read" and self.disk.get(key):
                self._slots |= dict(zip(slots, self.disk[key], strict=True))
            else:
                self._slots |= dict.fromkeys(slots if copy.kind == "read" else ())
                break
            count += 1
        return Copied(copy.id, count, self.page_seconds[copy.kind] * sum(map(len, copy.slots)))


def tiered_engine(runner, copier, num_pages=256, max_num_seqs=16, budget=64, *, host=1024, disk=0, **sizes):
    plain = fake_engine(runner, num_pages, max_num_seqs, budget).scheduler
    cache = TieredCache(num_pages, runner.page_size)
    if runner.shape.is_hybrid:
        options = {"pages_ahead": plain.cache._pages_ahead, "max_pending": runner.max_pending}
        cache = TieredHybridCache(num_pages, runner.page_size, runner.shape, **options)
    cache.attach(TierSizes(host=host, disk=disk, page_bytes=8 << 20, **sizes), copier, lambda: copier.now, max_num_seqs)
    scheduler = Scheduler(plain.config, cache)
    scheduler.totals.tiers = cache.store.totals
    return Engine(scheduler, runner)
