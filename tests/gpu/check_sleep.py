"""A model that sleeps and wakes on the CUDA kernels, with only the driver replaced."""

import gc
import weakref

import torch

from tests.gpu.check_worker import SHAPE
from tests.support import CACHE_DIR
from tests.support.checkpoints import make_checkpoint
from tests.support.stand_in.gpu import StandInGpu, driver_of
from trunkline_worker.config import EngineConfig, WorkerConfig
from trunkline_worker.startup import rank
from trunkline_worker.startup.cache import kv_size
from trunkline_worker.startup.device import self_check
from trunkline_worker.startup.models import load_models


class GraphCountingGpu(StandInGpu):
    def __init__(self):
        super().__init__()
        self.graphs = weakref.WeakSet()

    def capture(self, operations):
        self.graphs.add(replay := super().capture(operations))
        return replay


def test_a_wake_passes_its_check_through_graphs_and_a_sleep_frees_them_with_the_weights_and_kv(tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    for module in (rank, kv_size):
        monkeypatch.setattr(module, "bucket_sizes", lambda _: [8])
    folder, gpu = make_checkpoint(tmp_path, num_hidden_layers=1, **SHAPE), GraphCountingGpu()
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_model_len": 16, "threads": 1}
    engine = EngineConfig("", CACHE_DIR, kernels="numba", max_loaded_models=1, **limits)
    (source,) = load_models(WorkerConfig(models=(str(folder),), engine=engine), driver=driver_of(gpu)).on_demand
    before = {id(each): each for each in gc.get_objects() if type(each) is torch.Tensor}
    gpu.counts.clear()

    model = source.wake()
    assert (len(gpu.graphs), gpu.counts["replays"] >= 2) == (1, True)
    gpu.mark()()  # The stand-in keeps the tensors of a copy until it is waited for.
    del model
    source.release()
    assert len(gpu.graphs) == 0
    assert [each.shape for each in gc.get_objects() if type(each) is torch.Tensor and id(each) not in before] == []
