"""The throughput limit that `trunkline bench` compares a server with."""

import pytest

from tests.support import SMOLLM
from trunkline_loadtest.bench.baselines.roofline import Ceilings, ModelSize, Roofline
from trunkline_loadtest.bench.synthetic.workloads import WORKLOADS
from trunkline_worker.models.families import llama
from trunkline_worker.models.weights.source import ModelSource


@pytest.mark.parametrize(("name", "expected"), [("single", 69), ("batch", 125), ("rag", 55)])
def test_the_limit_agrees_with_an_independent_calculation(name, expected):
    shape = llama.parse(ModelSource(SMOLLM).config)
    assert Roofline(ModelSize.of(shape), Ceilings(2, 22e9, 89e9)).limit(WORKLOADS[name]) == pytest.approx(
        expected, rel=0.03
    )
