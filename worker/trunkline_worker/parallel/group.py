"""The processes of one worker, on torch.distributed. Messages go over gloo, and a GPU's tensors over NCCL."""

import io
import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import torch
from torch import Tensor, distributed

from trunkline_worker.core import step
from trunkline_worker.models.shard import Shard

SILENCE_SECONDS = 10
BEAT_SECONDS = 0.5
_JOINING = timedelta(minutes=30)  # Another machine may still be downloading.
_FOREVER = timedelta(days=10_000)  # An idle rank waits for its next plan. The heartbeat is what notices a loss.
_MESSAGES = {
    name: getattr(step, name)
    for name in ("Admission", "Chunk", "ChunkResult", "Logprob", "Sampling", "StepPlan", "StepResult")
}

_T = TypeVar("_T")
_dist: Any = distributed


class _Reader(pickle.Unpickler):
    """Messages may cross a network, so they can make nothing but plain data."""

    def find_class(self, module: str, name: str) -> Any:
        if module != step.__name__ or name not in _MESSAGES:
            raise pickle.UnpicklingError(f"a message between ranks may not hold {module}.{name}")
        return _MESSAGES[name]


class Lifeline(Protocol):
    """The heartbeat calls it, on a thread of its own."""

    def is_draining(self) -> bool: ...

    def on_draining(self) -> None:
        """Some rank is."""

    def on_loss(self, reason: str) -> None: ...


class Group:
    def __init__(
        self, shard: Shard, address: str, on_gpu: bool, lifeline: Lifeline, listener: int | None = None
    ) -> None:
        """Returns once every rank has come.

        Rank 0 may bring the socket that listens at `address`. torch's own listens on every interface.
        """
        self.shard, self.size = shard, shard.tensor_size * shard.num_stages
        place, store = urlsplit(address), None
        if place.scheme == "tcp":
            store = _dist.TCPStore(
                place.hostname, place.port, self.size, shard.rank == 0, _JOINING, master_listen_fd=listener
            )
        _dist.init_process_group("gloo", None if store else address, _JOINING, self.size, shard.rank, store)
        self._pulse = _dist.new_group(timeout=timedelta(seconds=SILENCE_SECONDS))
        self._control = _dist.new_group(timeout=_FOREVER)
        backend, width = "nccl" if on_gpu else "gloo", shard.tensor_size

        def own_group(members: Iterable[range]) -> Any:
            """Every rank must take part in making each."""
            made = {ranks: _dist.new_group(list(ranks), _FOREVER, backend) for ranks in members}
            return next(group for ranks, group in made.items() if shard.rank in ranks)

        self._stage = own_group(range(first, first + width) for first in range(0, self.size, width))
        self._pipe = own_group(range(first, self.size, width) for first in range(width))
        _dist.barrier(self._control)
        self._sending: defaultdict[int, deque[tuple[Any, Tensor]]] = defaultdict(deque)
        threading.Thread(target=self._beat, args=(lifeline,), name="heartbeat", daemon=True).start()

    def post(self, message: object, ranks: Iterable[int]) -> None:
        """It does not wait."""
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for rank in ranks:
            for part in (torch.tensor([len(data)]), data):
                self._send(part, rank, self._control)

    def take(self, rank: int) -> Any:
        _dist.recv(size := torch.zeros(1, dtype=torch.int64), rank, self._control)
        _dist.recv(data := torch.empty(int(size), dtype=torch.uint8), rank, self._control)
        return _Reader(io.BytesIO(data.numpy().tobytes())).load()

    def gather(self, own: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        self.post(own, (rank for rank in range(self.size) if rank != self.shard.rank))
        return [own if rank == self.shard.rank else self.take(rank) for rank in range(self.size)]

    def add_up(self, tensor: Tensor) -> None:
        """In place, over the ranks of this stage."""
        _dist.all_reduce(tensor, group=self._stage)

    def join(self, own: Tensor, parts: Tensor) -> None:
        """parts[i] = the tensor of this stage's rank i"""
        _dist.all_gather(list(parts), own, self._stage)

    def receive(self, states: Tensor) -> None:
        if not self.shard.is_first:
            _dist.recv(states, self.shard.rank - self.shard.tensor_size, self._pipe)

    def pass_on(self, states: Tensor) -> None:
        if not self.shard.is_last:
            self._send(states.clone(), self.shard.rank + self.shard.tensor_size, self._pipe)

    def _send(self, tensor: Tensor, rank: int, group: Any) -> None:
        """A tensor must outlive its send. Those of more steps ago than can be in flight are done."""
        sending = self._sending[rank]
        sending.append((_dist.isend(tensor, rank, group), tensor))
        if len(sending) > 5 * (self.shard.num_stages + 2):
            sending.popleft()[0].wait()

    def _beat(self, lifeline: Lifeline) -> None:
        try:
            while True:
                _dist.all_reduce(num_draining := torch.tensor([int(lifeline.is_draining())]), group=self._pulse)
                if num_draining:
                    lifeline.on_draining()
                time.sleep(BEAT_SECONDS)
        except RuntimeError as error:
            fate = f"been silent for {SILENCE_SECONDS} s" if "Timed out" in str(error) else "ended"
            lifeline.on_loss(f"another rank has {fate}")
