"""The compiled kernels of latent attention, interpreted, against the reference."""

import re
from dataclasses import replace

import pytest
import torch

from tests.gpu.check_operations import kernels_in, make_kernels
from tests.support import CACHE_DIR
from tests.support.ptx.machine import Order
from tests.support.stand_in.gpu import StandInGpu, driver_of
from trunkline_kernels.cases.attention import Leftovers
from trunkline_kernels.cases.latent import LATENT_CASES, LatentCase
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.quantized import KV_LIMITS
from trunkline_worker.startup.device import self_check

UNSUPPORTED, SMALL, *OTHERS = LATENT_CASES


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("case", "dtype", "order"),
    [
        (SMALL, torch.bfloat16, Order.BACKWARD),
        (SMALL, torch.float16, Order.SHUFFLED),
        *((case, torch.bfloat16, Order.SHUFFLED) for case in OTHERS),
    ],
    ids=str,
)
def test_the_table(case, dtype, order):
    kernels = kernels_in(order, dtype)
    assert compare(kernels, case) <= 0.5
    assert not kernels.fallbacks


@pytest.mark.parametrize("kv_dtype", KV_LIMITS, ids=str)
def test_8_bit_pages(kv_dtype):
    kernels = kernels_in(Order.SHUFFLED, torch.bfloat16)
    case = LatentCase(heads=3, rank=512, rope_dim=64, lengths=(2, 35), is_exact=True, leftovers=Leftovers.RANDOM)
    assert compare(kernels, case, kv_dtype) <= 0.5
    assert not kernels.fallbacks


@pytest.mark.parametrize(("replacement", "verdict"), [(".x4.trans", ""), (".x4", "LatentCase(heads=5, rank=512")])
def test_the_self_check_covers_a_models_own_shape(replacement, verdict):
    gpu = StandInGpu(edit=lambda binary: binary.ptx.replace(".x4.trans", replacement))
    sizes = {"num_heads": 5, "num_kv_heads": 1, "head_dim": 576, "latent_rank": 512, "vocab_size": 53}
    shape = self_check.CheckedShape(dtype=torch.bfloat16, kv_dtype=torch.bfloat16, **sizes)
    assert self_check._compare(driver_of(gpu), 0, shape, CACHE_DIR / "kernels").partition(", rope_dim")[0] == verdict


@pytest.mark.parametrize(
    ("case", "reason"), [(UNSUPPORTED, "kv_lora_rank.*not 21"), (replace(SMALL, rope_dim=8), "qk_rope_head_dim.*not 8")]
)
def test_a_shape_with_no_kernel_runs_on_torch_and_says_why(case, reason):
    compare(kernels := make_kernels(StandInGpu()), case)
    assert (kernels.fallbacks.keys(), kernels.can_capture) == ({"store_latent", "attend"}, False)
    assert all(re.search(reason, each) for each in kernels.fallbacks.values())
