"""The prompts of the standard workloads."""

import random

import pytest

from trunkline_loadtest.bench.synthetic.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("name", "count", "length", "prefixes"), [("single", 3, 128, 3), ("batch", 32, 128, 32), ("rag", 32, 1056, 4)]
)
def test_prompts_are_distinct_and_share_only_their_prefixes(name, count, length, prefixes):
    prompts = WORKLOADS[name].prompts(49152, random.Random(0))
    assert [len(prompt) for prompt in prompts] == [length] * count
    assert len({tuple(prompt) for prompt in prompts}) == count
    assert len({tuple(prompt[:1024]) for prompt in prompts}) == prefixes
