"""The parts that ranks talk through. tests/e2e/check_ranks.py runs whole models on real processes."""

import itertools
import pickle
import random
import socket
import weakref

import pytest
import torch

from trunkline_kernels.operations import Kernels
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.parallel.group import _Reader
from trunkline_worker.parallel.local_sockets import LocalPeer
from trunkline_worker.parallel.sharded_kernels import ShardedKernels


def test_sharding_spells_out_every_operation():
    members = {name for name in vars(Kernels) if not name.startswith("_")}
    assert {"linear", "attend", "fallbacks"} <= members <= set(vars(ShardedKernels))
    assert not hasattr(ShardedKernels, "__getattr__")


def test_a_buffer_that_a_graph_may_hold_outlives_a_larger_step():
    kernels, like = ShardedKernels(TorchKernels(torch.device("cpu"), torch.float32), None), torch.empty(0)
    first = weakref.ref(kernels._buffer("inputs", like, 2, 8)._base)
    assert kernels._buffer("inputs", like, 64, 8)._base is not first()
    assert first() is not None


def test_local_peers_may_both_send_more_than_a_socket_holds_before_either_reads():
    ends, messages = (
        list(map(LocalPeer, socket.socketpair())),
        [random.Random(size).randbytes(size) for size in (9_000_000, 5, 70_000)],
    )
    for end, message in itertools.product(ends, messages):
        end.send(memoryview(message))
    for end, message in itertools.product(ends, messages):
        end.receive(memoryview(found := bytearray(len(message))))
        assert found == message


def test_a_message_can_hold_nothing_but_plain_data(tmp_path):
    (tmp_path / "message").write_bytes(pickle.dumps(print))
    with (tmp_path / "message").open("rb") as file, pytest.raises(pickle.UnpicklingError, match=r"builtins\.print"):
        _Reader(file).load()
