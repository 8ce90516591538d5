"""The processes of one worker, on torch.distributed: NCCL for a GPU's tensors, and gloo for all else.

Ranks on the same machine use Unix sockets in place of gloo, which is faster: see local_sockets.py.
"""

import array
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

from trunkline_protos.images.layout import Grid
from trunkline_worker.config import RANK_BEAT_SECONDS
from trunkline_worker.core import step
from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.core.tiers import copies
from trunkline_worker.models.shard import Shard
from trunkline_worker.parallel.local_sockets import LocalPeer, find_local_peers
from trunkline_worker.parallel.symmetric import SymmetricSum, find_symmetric_sum

RANK_PROTOCOL_VERSION = 6  # Raise it when the messages between ranks, or their order, change.
SILENCE_SECONDS = 10
_JOINING = timedelta(minutes=30)  # Another machine may still be downloading.
_FOREVER = timedelta(days=10_000)  # An idle rank waits for its next plan. The heartbeat is what notices a loss.
_MESSAGES: dict[tuple[str, str], Any] = {
    (step.__name__, name): getattr(step, name)
    for name in (
        "AdapterLoad",
        "NewSequence",
        "Chunk",
        "ChunkResult",
        "ImageEmbeddings",
        "ImageSpan",
        "Logprob",
        "PackedAdapter",
        "Sampling",
        "StatePlan",
        "StepPlan",
        "StepResult",
        "WindowTable",
    )
} | {
    (BadWords.__module__, "BadWords"): BadWords,
    (Grid.__module__, "Grid"): Grid,
    **{(copies.__name__, name): getattr(copies, name) for name in ("Copy", "Copied", "Exchange")},
    ("array", "array"): array.array,
    ("array", "_array_reconstructor"): vars(array)["_array_reconstructor"],
}

_T = TypeVar("_T")
_dist: Any = distributed


class _Reader(pickle.Unpickler):
    """Messages may cross a network, so unpickling one may build only the step records, never arbitrary objects."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _MESSAGES:
            raise pickle.UnpicklingError(f"a message between ranks may not hold {module}.{name}")
        return _MESSAGES[module, name]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class RankListener(Protocol):
    """Tells the process about drains and lost ranks. The heartbeat thread calls it."""

    def is_draining(self) -> bool: ...

    def on_draining(self) -> None:
        """Some rank of the worker has begun to drain."""

    def on_loss(self, reason: str) -> None: ...


class Group:
    def __init__(
        self, shard: Shard, address: str, on_gpu: bool, events: RankListener, listener: int | None = None
    ) -> None:
        """Returns once every rank has joined.

        Rank 0 may pass a socket that already listens at `address`, because torch's own would listen on every interface.
        """
        self.shard, self.size = shard, shard.tensor_size * shard.num_stages
        place, store = urlsplit(address), None
        if place.scheme == "tcp":
            store = _dist.TCPStore(
                place.hostname, place.port, self.size, shard.rank == 0, _JOINING, master_listen_fd=listener
            )
        _dist.init_process_group("gloo", None if store else address, _JOINING, self.size, shard.rank, store)
        self._heartbeat_group = _dist.new_group(timeout=timedelta(seconds=SILENCE_SECONDS))
        self._control = _dist.new_group(timeout=_FOREVER)
        backend, width = "nccl" if on_gpu else "gloo", shard.tensor_size

        def own_group(members: Iterable[range]) -> Any:
            """The group that has this rank. torch needs every rank to take part in creating every group."""
            made = {ranks: _dist.new_group(list(ranks), _FOREVER, backend) for ranks in members}
            return next(group for ranks, group in made.items() if shard.rank in ranks)

        self._stage = own_group(range(first, first + width) for first in range(0, self.size, width))
        self._pipe = own_group(range(first, self.size, width) for first in range(width))
        _dist.barrier(self._control)
        self._sending: defaultdict[int, deque[tuple[Any, Tensor]]] = defaultdict(deque)
        self._local_peers: dict[int, LocalPeer] = {}
        self._local_peers = find_local_peers(shard.rank, self.gather)
        self._stage_ranks = range(shard.stage * width, (shard.stage + 1) * width)
        self._are_stages_on_one_machine = all(
            self.gather(len(self._local_peers.keys() & self._stage_ranks) == width - 1)
        )
        self._is_stage_local = self._are_stages_on_one_machine and not on_gpu
        self.is_invariant = False
        self._symmetric_sum: SymmetricSum | None = None
        threading.Thread(target=self._send_heartbeats, args=(events,), name="heartbeat", daemon=True).start()

    def post(self, message: object, ranks: Iterable[int]) -> None:
        """Send a message to these ranks without waiting for them."""
        data = pickle.dumps(message)
        size = len(data).to_bytes(8)
        for rank in ranks:
            if rank in self._local_peers:
                self._local_peers[rank].send(memoryview(size + data))
            else:
                for part in (size, data):
                    self._send(torch.frombuffer(bytearray(part), dtype=torch.uint8), rank, self._control)

    def take(self, rank: int) -> Any:
        """Wait for the next message that `rank` posted to this one."""

        def read(count: int) -> bytearray:
            data = bytearray(count)
            if rank in self._local_peers:
                self._local_peers[rank].receive(memoryview(data))
            else:
                _dist.recv(torch.frombuffer(data, dtype=torch.uint8), rank, self._control)
            return data

        return _Reader(io.BytesIO(read(int.from_bytes(read(8))))).load()

    def gather(self, own: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        self.post(own, (rank for rank in range(self.size) if rank != self.shard.rank))
        return [own if rank == self.shard.rank else self.take(rank) for rank in range(self.size)]

    def choose_all_reduce(self, device: torch.device, dtype: torch.dtype, *, is_invariant: bool) -> None:
        """For ranks on GPUs, which must all call it. NCCL's order of summing depends on a tensor's size."""
        self.is_invariant = is_invariant
        if len(self._stage_ranks) > 1 and self._are_stages_on_one_machine and not is_invariant:
            self._symmetric_sum = find_symmetric_sum(self._stage, device, dtype, self.gather)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum a tensor in place over the ranks of this stage. On a CPU, or if invariant, that is in rank order."""
        if self._symmetric_sum is not None and self._symmetric_sum.takes(tensor):
            self._symmetric_sum(tensor)
            return
        # Two values have the same sum in either order.
        if not self._is_stage_local and not (self.is_invariant and len(self._stage_ranks) > 2):
            _dist.all_reduce(tensor, group=self._stage)
            return
        self.all_gather(tensor, parts := tensor.new_empty(len(self._stage_ranks), *tensor.shape))
        first, second, *others = parts.unbind()
        torch.add(first, second, out=tensor)
        for part in others:
            tensor += part

    def all_gather(self, own: Tensor, parts: Tensor) -> None:
        """parts[i] = the tensor of this stage's rank i"""
        if not self._is_stage_local:
            _dist.all_gather(list(parts), own, self._stage)
            return
        data, into = _bytes_of(own), _bytes_of(parts)
        for rank in self._stage_ranks:
            if rank != self.shard.rank:
                self._local_peers[rank].send(data)
        for index, rank in enumerate(self._stage_ranks):
            place = into[index * len(data) : (index + 1) * len(data)]
            if rank == self.shard.rank:
                place[:] = data
            else:
                self._local_peers[rank].receive(place)

    def receive_from_previous(self, states: Tensor) -> None:
        if (rank := self.shard.rank - self.shard.tensor_size) in self._local_peers and states.is_cpu:
            self._local_peers[rank].receive(_bytes_of(states))
        elif not self.shard.is_first:
            _dist.recv(states, rank, self._pipe)

    def send_to_next(self, states: Tensor) -> None:
        if (rank := self.shard.rank + self.shard.tensor_size) in self._local_peers and states.is_cpu:
            self._local_peers[rank].send(_bytes_of(states))
        elif not self.shard.is_last:
            self._send(states.clone(), rank, self._pipe)

    def _send(self, tensor: Tensor, rank: int, group: Any) -> None:
        """Keep each tensor alive until its send is done. That is certain once it is older than any step in flight."""
        sending = self._sending[rank]
        sending.append((_dist.isend(tensor, rank, group), tensor))
        if len(sending) > 5 * (self.shard.num_stages + 2):
            sending.popleft()[0].wait()

    def _send_heartbeats(self, events: RankListener) -> None:
        try:
            while True:
                _dist.all_reduce(num_draining := torch.tensor([int(events.is_draining())]), group=self._heartbeat_group)
                if num_draining:
                    events.on_draining()
                time.sleep(RANK_BEAT_SECONDS)
        except RuntimeError as error:
            fate = f"been silent for {SILENCE_SECONDS} s" if "Timed out" in str(error) else "ended"
            events.on_loss(f"another rank has {fate}")
