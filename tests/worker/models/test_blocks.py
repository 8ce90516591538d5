"""The seam itself: a family made of blocks, the costs that they declare, and recordings of their passes."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import engines
from tests.support.checkpoints import make_checkpoint
from tests.support.families import VARIANTS
from trunkline_kernels.cases.common import Setup, make_batch
from trunkline_worker.models.decoder import Workspace
from trunkline_worker.models.families import registry

ONE_OF_EACH = dict(VARIANTS.values())


@pytest.fixture(scope="module", params=registry.FAMILIES)
def folder(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), request.param, **ONE_OF_EACH[request.param])


def load(folder, **options):
    """These tests give every block the same page table."""
    return engines.load(folder, disable_hybrid_kv_cache_manager=True, **options)


def replay_equals_a_direct_call(decoder, kv_pool):
    """Record a pass, then change its tokens, positions and pages before the replay."""
    setup, space = Setup(decoder.kernels, torch.float32), Workspace(decoder, 5)
    batch = make_batch(setup, [(0, 0, 3), (1, 0, 2)], setup.ints([1, 2]).view(2, 1))
    batch = replace(
        batch, token_ids=setup.ints([3, 4, 5, 6, 7]), spans=None, state_positions=setup.ints([0, 3, 0, 2]).view(2, 2)
    )

    def forward():
        decoder.forward(batch, kv_pool.caches, space)

    def outcome(run):
        kv_pool.write_pages([3, 4], torch.zeros(2, kv_pool.page_bytes, dtype=torch.uint8))
        run()
        return space.hidden.clone(), kv_pool.read_pages([3, 4])

    replay = decoder.kernels.record(forward)
    batch.token_ids.copy_(setup.ints([90, 80, 70, 60, 50]))
    batch.positions.copy_(setup.ints([0, 0, 1, 2, 3]))
    batch.rows.copy_(setup.ints([0, 1, 1, 1, 1]))
    batch.page_table.add_(2)
    batch.state_positions.copy_(setup.ints([0, 1, 0, 4]).view(2, 2))
    return all(map(torch.equal, outcome(replay), outcome(forward)))


def test_a_recording_skips_nothing(folder):
    model = load(folder)
    assert replay_equals_a_direct_call(model.decoder, model.kv_pool)


def test_a_block_that_calls_torch_directly_is_noticed(tmp_path):
    @dataclass
    class Halved:
        block: object

        def forward(self, kernels, x, out, *rest):
            self.block.forward(kernels, x, out, *rest)
            out.mul_(0.5)

    model = engines.load(make_checkpoint(tmp_path))
    first, *others = model.decoder.sublayers
    decoder = replace(model.decoder, sublayers=[replace(first, block=Halved(first.block)), *others])
    assert not replay_equals_a_direct_call(decoder, model.kv_pool)


def test_the_declared_costs_are_what_is_allocated_and_computed(folder):
    model = load(folder, kernels="torch")
    decoder, costs, count = model.decoder, model.decoder.costs, 7
    stored = costs.layer_weights + costs.table_weights + costs.position_weights
    assert stored == sum(matrix.data.numel() for matrix in decoder.matrices)
    assert costs.page_bytes(decoder.kernels, torch.float32) == model.kv_pool.page_bytes
    assert costs.kv_values_per_token * 4 == model.costs.kv_token_bytes

    setup = Setup(decoder.kernels, torch.float32)
    batch = make_batch(setup, [(0, 0, count)], setup.ints([1]).view(1, 1))
    batch = replace(batch, state_positions=setup.ints([0, count])[None])
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        decoder.forward(batch, model.kv_pool.caches, Workspace(decoder, count))
    num_keys = count + any(getattr(block, "sinks_name", None) for block in decoder.config.blocks)  # A sink is one more.
    assert counter.get_total_flops() == count * (costs.token_flops + num_keys * costs.attention_pair_flops)
