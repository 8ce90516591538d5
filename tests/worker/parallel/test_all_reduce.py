"""The choice of all-reduce, with threads for ranks and a Python stand-in for torch's symmetric memory."""

import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.core.step import Sampling
from trunkline_worker.parallel.group import Group, _Reader
from trunkline_worker.parallel.sharded_kernels import _sum_in_pairs
from trunkline_worker.parallel.symmetric import find_symmetric_sum

SIZE = 3


class Ranks:
    def __init__(self):
        self._barrier, self._values, self.local = threading.Barrier(SIZE, timeout=60), {}, threading.local()

    def gather(self, own):
        self._values[self.local.rank] = own
        self._barrier.wait()
        values = [self._values[rank] for rank in range(SIZE)]
        self._barrier.wait()
        return values

    def run(self, function):
        def as_rank(rank):
            self.local.rank = rank
            return function(rank)

        with ThreadPoolExecutor(SIZE) as pool:
            return list(pool.map(as_rank, range(SIZE)))


@pytest.mark.parametrize("fault", [None, "no memory on one rank", "wrong on one rank", "no operator"])
def test_symmetric_memory_is_used_by_every_rank_or_by_none(monkeypatch, fault):
    ranks = Ranks()

    def empty(count, dtype, device):
        if fault == "no memory on one rank" and ranks.local.rank == 1:
            raise RuntimeError(fault)
        return torch.empty(count, dtype=dtype)

    def two_shot(tensor, operation, group_name):
        tensor.copy_(sum(ranks.gather(tensor.clone())) + (fault == "wrong on one rank" and ranks.local.rank == 2))

    library = SimpleNamespace(empty=empty, rendezvous=lambda *_: SimpleNamespace(multicast_ptr=0))
    monkeypatch.setitem(sys.modules, "torch.distributed._symmetric_memory", library)
    operators = {} if fault == "no operator" else {"two_shot_all_reduce_": two_shot}
    monkeypatch.setattr(torch.ops, "symm_mem", SimpleNamespace(**operators))

    def summed(rank):
        group = SimpleNamespace(group_name="stage", rank=lambda: rank, size=lambda: SIZE)
        if (found := find_symmetric_sum(group, torch.device("cpu"), torch.bfloat16, ranks.gather)) is None:
            return None
        found(tensor := torch.full((2, 8), rank + 1, dtype=torch.bfloat16))
        return tensor.unique().tolist(), [found.takes(each) for each in (tensor, tensor.float(), tensor[0, :7])]

    assert ranks.run(summed) == [None if fault else ([6], [True, False, False])] * SIZE


def test_an_invariant_sum_adds_in_rank_order():
    ranks, values = Ranks(), [1.0, 2.0**-8, 2.0**-8]  # In bfloat16, any other order gives more than 1.

    def summed(rank):
        group = Group.__new__(Group)
        vars(group).update(_stage_ranks=range(SIZE), _is_stage_local=False, _are_stages_on_one_machine=True)
        vars(group).update(_symmetric_sum=None, all_gather=lambda own, out: torch.stack(ranks.gather(own + 0), out=out))
        group.choose_all_reduce(torch.device("cpu"), torch.bfloat16, is_invariant=True)
        group.all_reduce(tensor := torch.tensor([values[rank]], dtype=torch.bfloat16))
        return float(tensor)

    assert ranks.run(summed) == [1.0] * SIZE


def test_a_sum_in_pairs_takes_any_width():
    x = torch.arange(2 * 37.0).view(2, 37)
    assert [_sum_in_pairs(x[:, :width]).tolist() for width in (1, 37)] == [[[0], [37]], [[666], [2035]]]


def test_bad_words_reach_the_other_ranks():
    sampling = Sampling(banned=BadWords.of([[1, 2], [3]]))
    assert _Reader(io.BytesIO(pickle.dumps(sampling))).load() == sampling
