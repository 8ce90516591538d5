"""The host tier's bytes, and the copies between them and the KV cache: on a thread for a CPU, on a stream for a GPU."""

from collections import deque
from concurrent.futures import Future
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.copy_stream import CopyStream, Queued
from trunkline_kernels.driver import Gpu
from trunkline_worker.core.tiers.copies import Copy
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.runtime.tiers.lane import Lane, Outcome

_BATCH_BYTES = 16 << 20  # Pages are gathered and scattered in batches of this size, which bounds the scratch memory.
_LARGEST_BLOCK = 1 << 30


class HostMemory(Protocol):
    @property
    def num_slots(self) -> int: ...

    def slot(self, index: int) -> memoryview:
        """A page's bytes in all layers, as `KVPool.read_pages` lays them out."""

    def start(self, copy: Copy) -> Future[Outcome]:
        """Start a save or a load."""

    def poll(self) -> None:
        """Complete the futures of the copies that have finished."""

    def hold_steps(self) -> None:
        """Keep later steps from running before the saves that have been started."""

    def close(self) -> None:
        """Wait for the copies, and let go of the KV cache and the slots."""


class CpuHostMemory:
    """NumPy copies without the GIL, and a step runs without it, so the two overlap."""

    def __init__(self, kv_pool: KVPool, num_bytes: int) -> None:
        self.num_slots = num_bytes // kv_pool.page_bytes
        self._slots = np.empty((self.num_slots, kv_pool.page_bytes), np.uint8)
        tensors = [each.numpy() for each in kv_pool.page_rows]
        bounds = pairwise(accumulate((each.shape[1] for each in tensors), initial=0))
        self._parts = [(each, self._slots[:, start:end]) for each, (start, end) in zip(tensors, bounds, strict=True)]
        self._batch = max(1, _BATCH_BYTES // kv_pool.page_bytes)
        self._lane = Lane("kv-copy")
        self._last_save: Future[Outcome] | None = None

    def slot(self, index: int) -> memoryview:
        view: memoryview = self._slots[index].data
        return view

    def start(self, copy: Copy) -> Future[Outcome]:
        future = self._lane.submit(partial(self._copy, copy))
        if copy.kind == "save":
            self._last_save = future
        return future

    def poll(self) -> None:
        pass

    def hold_steps(self) -> None:
        if self._last_save is not None:
            self._last_save.result()

    def close(self) -> None:
        self._lane.close(None)
        del self._slots, self._parts

    def _copy(self, copy: Copy) -> int:
        all_pages, all_slots = np.array(copy.pages), np.concatenate(copy.slots)
        for start in range(0, len(all_pages), self._batch):
            pages, slots = all_pages[start : start + self._batch], all_slots[start : start + self._batch]
            for in_cache, on_host in self._parts:
                if copy.kind == "save":
                    on_host[slots] = in_cache[pages]
                else:
                    in_cache[pages] = on_host[slots]
        return len(copy.keys)


class GpuHostMemory:
    """A page's layers are gathered on the GPU, so that each page crosses the bus as one transfer to pinned memory."""

    def __init__(self, kv_pool: KVPool, num_bytes: int, gpu: Gpu, stream: CopyStream) -> None:
        self._kv_pool, self._gpu, self._stream = kv_pool, gpu, stream
        self._slots: list[Tensor] = []
        page_bytes = kv_pool.page_bytes
        # torch rounds a pinned allocation up to a power of two, so only such sizes keep within the limit.
        while (size := min(_LARGEST_BLOCK, 1 << num_bytes.bit_length() >> 1)) >= page_bytes:
            self._slots += gpu.pinned(size)[: size // page_bytes * page_bytes].view(-1, page_bytes).unbind()
            num_bytes -= size
        self.num_slots = len(self._slots)
        self._batch = max(1, _BATCH_BYTES // page_bytes)
        # Each copy in flight, with the pinned ids that it reads.
        self._queued: deque[tuple[Copy, Queued, Future[Outcome], Tensor]] = deque()

    def slot(self, index: int) -> memoryview:
        return self._slots[index].numpy().data

    def start(self, copy: Copy) -> Future[Outcome]:
        ids, future = self._gpu.pinned(8 * len(copy.pages)).view(torch.int64), Future[Outcome]()
        ids.numpy()[:] = copy.pages
        self._queued.append((copy, self._stream.queue(partial(self._copy, copy, ids)), future, ids))
        return future

    def poll(self) -> None:
        while self._queued and (seconds := self._queued[0][1].seconds()) is not None:
            copy, _, future, _ = self._queued.popleft()
            future.set_result((len(copy.keys), seconds))

    def hold_steps(self) -> None:
        if saves := [queued for copy, queued, _, _ in self._queued if copy.kind == "save"]:
            saves[-1].hold_steps()

    def close(self) -> None:
        if self._queued:
            self._queued[-1][1].wait()
        del self._kv_pool, self._slots

    def _copy(self, copy: Copy, pinned_ids: Tensor) -> None:
        gpu, pool, slots = self._gpu, self._kv_pool, [self._slots[slot] for each in copy.slots for slot in each]
        gpu.copy(pinned_ids, ids := torch.empty(len(slots), dtype=torch.int64, device=gpu.device))
        for start in range(0, len(slots), self._batch):
            pages, on_host = ids[start : start + self._batch], slots[start : start + self._batch]
            if copy.kind == "save":
                for page, slot in zip(pool.gather_pages(pages).unbind(), on_host, strict=True):
                    gpu.copy(page, slot)
            else:
                data = torch.empty(len(on_host), pool.page_bytes, dtype=torch.uint8, device=gpu.device)
                for page, slot in zip(data.unbind(), on_host, strict=True):
                    gpu.copy(slot, page)
                pool.scatter_pages(pages, data)
