"""Makes every read of uninitialized memory fail, where it would otherwise depend on what ran before."""

import pytest
import torch


def poison_new_tensors():
    """In this mode, `torch.empty` and its like fill floats with NaN, and integers with their largest value."""
    torch.set_deterministic_debug_mode("warn")


@pytest.fixture(autouse=True, scope="module")
def poisoned_memory():
    """A folder's conftest.py imports it."""
    poison_new_tensors()
    yield
    torch.set_deterministic_debug_mode("default")
