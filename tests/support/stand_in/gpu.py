"""A driver that interprets kernels. It keeps the awkward parts of the real one: frozen graphs and late copies."""

import operator
from collections import Counter, deque
from functools import cache, partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support.ptx.machine import Kernel, Order
from tests.support.stand_in import flash  # noqa: F401
from tests.support.stand_in.device import makes_the_host_wait, on_device
from tests.support.uninitialized import poison_new_tensors
from trunkline_kernels.driver import Card, Driver, Memory

SMALL_CARD = Card(name="Stand-in", architecture=90, num_multiprocessors=2, shared_bytes=228 * 1024)
_GARBAGE = 0xA5
_WRITES = ("__setitem__", "__iadd__", "all_reduce", "all_gather")

_parse = cache(Kernel)


def driver_of(gpu):
    """Made of parts that can be pickled for a child process."""
    return Driver(partial(int, 1), partial(operator.getitem, [gpu]))


def _words(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.nbytes % 4:  # A copy, which `_copy_back` returns to the tensor.
            tensor = torch.nn.functional.pad(tensor.view(-1).view(torch.uint8), (0, -tensor.nbytes % 4))
        return tensor.view(-1).view(torch.int32).numpy().view("u4")


def _copy_back(value, words):
    with torch._C.DisableTorchFunction():
        if isinstance(value, Tensor) and value.nbytes % 4:
            value.view(-1).view(torch.uint8).numpy()[:] = words.view("u1")[: value.nbytes]


def _argument(value):
    if hasattr(value, "pointees"):
        return [None if each is None else _words(each) for each in value.pointees]
    return _words(value) if isinstance(value, Tensor) else value


class _Capture(TorchFunctionMode):
    """Keeps what writes or exchanges, without running it.

    A new tensor is made at once, and filled by each replay. So is an empty one, since graphs share their memory.
    """

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        call = partial(function, *args, **kwargs)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if makes_the_host_wait(name, tensors):
            raise RuntimeError(f"{name} waits for the GPU, which a capture forbids")
        if "out" in kwargs or name in _WRITES or (name.endswith("_") and not name.endswith("__")):
            self.nodes.append(call)
            return kwargs.get("out", args[0])
        result = call()
        sources = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        if name == "_flash_attention_forward":
            self.nodes.append(lambda: result[0].copy_(call()[0]))
        elif isinstance(result, Tensor) and result.untyped_storage().data_ptr() not in sources:
            self.nodes.append(lambda: result.copy_(call()))
        return result


class StandInGpu:
    """Use it with the CPU as its device, or with DEVICE under PretendDevice. `edit` changes PTX as it is loaded."""

    def __init__(self, device="cpu", card=SMALL_CARD, order=Order.FORWARD, edit=None, memories=None):
        self.device, self.card = torch.device(device), card
        self.counts = Counter()
        self.grids = {}  # Each kernel's last.
        self.most_marks_ahead = 0
        self._order, self._edit = order, edit
        self._memories = deque(memories or [Memory(total=2**30, free=2**30, held=0, peak=0)])
        self._capture = None
        self._copies = deque()  # What finishes each copy in flight.
        self._num_copies_done = 0

    def __setstate__(self, state):
        """A child process has no fixtures."""
        poison_new_tensors()
        vars(self).update(state)

    def driver_version(self):
        return 13000

    def load(self, binary):
        kernel = _parse(self._edit(binary) if self._edit else binary.ptx, binary.shared_bytes)

        def run(grid, threads, arguments):
            self.counts[binary.entry] += 1
            self.grids[binary.entry] = grid
            kernel.launch(grid, threads, passed := list(map(_argument, arguments)), self._order)
            for value, words in zip(arguments, passed, strict=True):
                _copy_back(value, words)

        def launch(*arguments):
            if self._capture is None:
                run(*arguments)
            else:
                self._capture.nodes.append(partial(run, *arguments))

        return launch

    def capture(self, operations):
        with _Capture() as self._capture:
            operations()
        nodes, self._capture = self._capture.nodes, None
        self.counts["captures"] += 1

        def replay():
            self.counts["replays"] += 1
            for node in nodes:
                node()

        return replay

    def addresses(self, tensors):
        """The interpreter gives out its addresses at each launch, so the table only remembers the tensors."""
        table = torch.tensor([0] * len(tensors), device=self.device)
        table.pointees = list(tensors)
        return table

    def pinned(self, num_bytes):
        memory = torch.full((num_bytes,), _GARBAGE, dtype=torch.uint8)
        memory.untyped_storage().is_pinned_here = True
        return memory

    def copy(self, source, target):
        """An upload's source must not change, and a download's target holds garbage, until a wait covers it."""
        is_upload = hasattr(source.untyped_storage(), "is_pinned_here")
        pinned, other = (source, target) if is_upload else (target, source)
        assert hasattr(pinned.untyped_storage(), "is_pinned_here"), "a copy with pageable memory would wait"
        assert on_device(other) == (self.device.type == "cuda")
        assert (source.dtype, source.shape) == (target.dtype, target.shape)
        sent, host = _words(source).copy(), _words(pinned)
        _words(target)[:] = sent if is_upload else _GARBAGE
        left = host.copy()

        def finish():
            assert (host == left).all(), "pinned memory was written while a copy was using it"
            host[:] = sent

        self._copies.append(finish)

    def mark(self):
        num_copies = self._num_copies_done + len(self._copies)
        self.counts["marks"] += 1
        self.most_marks_ahead = max(self.most_marks_ahead, self.counts["marks"] - self.counts["waits"])

        def wait():
            self.counts["waits"] += 1
            while self._num_copies_done < num_copies:
                self._copies.popleft()()
                self._num_copies_done += 1

        return wait

    def memory(self):
        """The given readings in turn, and then the last one for good."""
        return self._memories.popleft() if len(self._memories) > 1 else self._memories[0]
