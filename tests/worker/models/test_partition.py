"""Which part of a model each rank holds."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SMOLLM, packers
from tests.support.checkpoints import make_checkpoint, reference_model
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.config import StartupError
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.decoder import load_decoder
from trunkline_worker.models.families import llama
from trunkline_worker.models.partition import check_shard, stage_layers, tensor_sizes
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.weights.checkpoint import Checkpoint
from trunkline_worker.models.weights.loader import Loader
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.quantized import QuantizationScheme
from trunkline_worker.models.weights.quantized_config import parse_scheme
from trunkline_worker.models.weights.source import ModelSource


def shape_of(**values):
    return llama.parse(
        Settings({"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 100, "head_dim": 8, **values}, "")
    )


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 40), st.booleans(), st.data())
def test_the_ranks_cover_the_model_once(kv_heads, group, layers, tied, data):
    sizes = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group, "num_hidden_layers": layers}
    shape = shape_of(**sizes, tie_word_embeddings=tied)
    width, depth = data.draw(st.sampled_from(tensor_sizes(shape))), data.draw(st.integers(1, layers))
    stages = [
        stage_layers(shape, Shard(tensor_size=width, num_stages=depth, rank=stage * width)) for stage in range(depth)
    ]
    assert all(stages)
    assert [index for stage in stages for index in stage] == list(range(layers))
    ranks = [Shard(tensor_size=width, num_stages=depth, rank=rank) for rank in range(width)]
    attention, mlp = shape.blocks[:2]
    assert [i for rank in ranks for i in range(100)[mlp.inner(rank).span]] == list(range(100))
    for rank in ranks:
        own_heads = range(attention.queries(rank).start // 8, attention.queries(rank).stop // 8)
        assert {head // group for head in own_heads} == set(
            range(attention.keys(rank).start // 8, attention.keys(rank).stop // 8)
        )


@pytest.mark.parametrize(("width", "depth"), [(2, 1), (8, 1), (1, 2), (1, 4), (4, 2), (8, 4)])
@pytest.mark.parametrize(("hidden", "layers", "inner"), [(4096, 32, 14336), (8192, 80, 28672)], ids=["8B", "70B"])
@pytest.mark.parametrize(
    "precision", [Precision(torch.bfloat16), Precision(torch.bfloat16, "awq", QuantizationScheme(method="awq", bits=4))]
)
def test_each_rank_holds_its_share_of_llama_3(width, depth, hidden, layers, inner, precision):
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": 8, "head_dim": 128}
    shape = shape_of(vocab_size=128256, hidden_size=hidden, intermediate_size=inner, num_hidden_layers=layers, **heads)

    def size(shape, shard):
        return model_costs(shape, shard).weight_bytes(precision)

    for rank in range(width * depth):
        assert size(
            shape, Shard(tensor_size=width, num_stages=depth, rank=rank, table_ratio=precision.table_ratio)
        ) == pytest.approx(size(shape, Shard()) / width / depth, rel=0.15)


@pytest.mark.parametrize("group_size", [32, 128])
def test_each_rank_holds_its_share_of_an_act_order_checkpoint(tmp_path, group_size):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    folder = make_checkpoint(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=1, **heads)
    packers.gptq(reference_model(folder), folder, 4, group_size, act_order=True)
    source, kernels = ModelSource(str(folder)), TorchKernels(torch.device("cpu"), torch.float16)
    precision = Precision(torch.float16, "gptq", parse_scheme(source.config, folder))

    def held(shard):
        checkpoint = Checkpoint(source.weight_files(), precision.scheme.skips, takes_samples=False)
        loader = Loader(checkpoint=checkpoint, kernels=kernels, precision=precision, max_model_len=16, shard=shard)
        return load_decoder(llama.parse(source.config), loader).num_bytes

    whole = held(Shard())
    for width in (2, 4, 8):
        for rank in range(width):
            assert held(Shard(tensor_size=width, num_stages=1, rank=rank)) == pytest.approx(whole / width, rel=0.1)


def test_a_degree_that_does_not_fit_is_refused_with_those_that_do():
    shape = llama.parse(ModelSource(SMOLLM).config)
    with pytest.raises(StartupError, match="9 heads and 3 KV heads; these do: 1, 3, 9"):
        check_shard(shape, Shard(tensor_size=2))
    with pytest.raises(StartupError, match="allows 1 to 30"):
        check_shard(shape, Shard(num_stages=31))


def test_stages_are_balanced_by_bytes_when_layers_differ():
    small, large = (shape_of(num_attention_heads=2, num_hidden_layers=6, intermediate_size=n) for n in (100, 2000))
    shape = replace(small, layers=(*large.layers[:2], *small.layers))
    assert [stage_layers(shape, Shard(num_stages=2, rank=rank)) for rank in (0, 1)] == [range(1), range(1, 8)]


@pytest.mark.parametrize(("layers", "expected"), [(3, [2, 1]), (5, [2, 3]), (95, [48, 47])])
def test_an_odd_layer_goes_where_earlier_releases_put_it(layers, expected):
    shape = shape_of(num_attention_heads=2, num_hidden_layers=layers)
    assert [len(stage_layers(shape, Shard(num_stages=2, rank=rank))) for rank in (0, 1)] == expected
