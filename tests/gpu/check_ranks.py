"""Graphs that hold the exchanges between ranks: real processes, each on a stand-in GPU, with gloo for NCCL."""

import torch

from tests.support import packers, rank
from tests.support.checkpoints import make_checkpoint, reference_model
from tests.support.engines import load, run
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import logprobs_of, requests
from tests.support.uninitialized import poison_new_tensors
from trunkline_kernels.driver import Driver
from trunkline_worker.startup.device import self_check

SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "hidden_size": 64, "intermediate_size": 64}
OPTIONS = {"device": "cuda", "kernels": "numba", "kv_cache_dtype": "auto", "dtype": "float16", "max_num_seqs": 4}


def test_graphs_on_four_ranks_give_the_tokens_of_one_process(tmp_path):
    plain, packed = (make_checkpoint(tmp_path / name, dtype=torch.float16, **SHAPE) for name in ("plain", "packed"))
    packers.gptq(reference_model(packed), packed, 4, 16, act_order=True)  # Its ranks also join inputs and outputs.
    models = {folder: (folder, OPTIONS) for folder in (plain, packed)}
    for folder, (found, num_replays) in rank.run_group("tests.gpu.check_ranks", tmp_path, models, 2, 2, "gloo").items():
        expected = run(load(folder, kernels="torch", threads=1).engine, *requests())
        assert [each.token_ids for each in found] == [each.token_ids for each in expected]
        torch.testing.assert_close(logprobs_of(found), logprobs_of(expected), atol=0.05, rtol=0)
        assert num_replays >= 10


if __name__ == "__main__":
    self_check.find_fault = lambda *_: None  # Four of them would take minutes.
    poison_new_tensors()
    gpu = StandInGpu()
    driver = Driver(lambda: 4, lambda index: gpu)
    rank.main(lambda model: (run(model.engine, *requests()), gpu.counts.pop("replays")), lambda _: driver)
