"""In batch-invariant mode, a token's keys, values and attention have the same bits however it is scheduled."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.support import CACHE_DIR
from tests.support.ptx.machine import Order
from tests.support.stand_in.gpu import SMALL_CARD, StandInGpu
from trunkline_kernels.cases.attention import PagedCase, all_options_case
from trunkline_kernels.cases.common import MismatchError, Setup
from trunkline_kernels.cases.contexts import ContextCase
from trunkline_kernels.cases.latent import LatentCase
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare

# Row 0 crosses a segment's end at 512: in chunks, then in decodes and in draft checks, beside row 1.
_EDGES = (0, 301, 509, 510, 515, 516, 540), (0, 1, 2, 20, 21, 26, 40)
_CHUNKS = [[(row, *edges) for edges in pairwise(each)] for row, each in enumerate(_EDGES)]
SCHEDULED = [list(step) for step in zip(*reversed(_CHUNKS), strict=True)]
COLD = [[(0, 0, 540)], [(1, 0, 40)]]
IMAGES = (27, 39), (330, 500), (517, 539)
PAGED = PagedCase(heads=2, kv_heads=1, head_dim=64, rotated=True, normed=True, lengths=(540, 40))


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


def make_kernels(multiprocessors, order=Order.FORWARD, batch_invariant=True, edit=None):
    gpu = StandInGpu(card=replace(SMALL_CARD, num_multiprocessors=multiprocessors), order=order, edit=edit)
    return CudaKernels(gpu, torch.bfloat16, CACHE_DIR / "kernels", batch_invariant=batch_invariant)


def bits(outputs):
    assert outputs.isfinite().all()
    return outputs.view(torch.int32)


@pytest.mark.parametrize(
    ("case", "kv_dtype", "is_invariant"),
    [
        (PAGED, None, True),
        (
            replace(all_options_case(128), heads=2, kv_heads=1, window=70, lengths=(540, 40), images=IMAGES),
            torch.int8,
            True,
        ),
        (LatentCase(heads=2, rank=32, rope_dim=16, lengths=(540, 40)), None, True),
        (PAGED, None, False),  # This shows that the schedules can tell the modes apart.
    ],
)
def test_a_token_has_the_same_bits_cold_chunked_decoded_or_speculated(case, kv_dtype, is_invariant):
    cold, scheduled = (
        bits(case.run(Setup(make_kernels(count, order, is_invariant), torch.bfloat16, kv_dtype), steps))
        for count, order, steps in ((1, Order.FORWARD, COLD), (8, Order.SHUFFLED, SCHEDULED))
    )
    assert torch.equal(cold, scheduled) == is_invariant


def test_the_bits_do_not_depend_on_how_many_segments_one_task_folds():
    """The long row has five segments. Its first task takes one of them, some or all, as the card gets smaller."""
    case = ContextCase(heads=4, kv_heads=2, head_dim=64, has_sinks=True, contexts=((2100, 20, 0), (2100, 20, 2096)))
    found = []
    for count, step in ((1, [(1, 2100, 2120), (0, 2100, 2120)]), (8, [(0, 2102, 2120)]), (2, [(0, 2119, 2120)])):
        found.append(bits(case.prepare(Setup(make_kernels(count), torch.bfloat16))(step)[-1][-1]))
    assert [torch.equal(found[0], other) for other in found[1:]] == [True, True]


@pytest.mark.parametrize(
    "shape", [{"head_dim": 64}, {"head_dim": 320, "latent_rank": 272, "contexts": ((510, 17, 0),)}]
)
def test_the_self_checks_case_matches_the_reference(shape):
    case = ContextCase(heads=2, kv_heads=1, is_invariant=True, **shape)
    assert compare(make_kernels(1, Order.BACKWARD), case) <= 0.5


def test_the_self_check_notices_a_kernel_that_is_close_but_not_invariant():
    def nudge(binary):
        pattern, scaled = r"rcp\.approx\.ftz\.f32 (%f\d+), %f\d+;", r"\g<0> mul.f32 \1, \1, 0f3F804000;"
        return re.sub(pattern, scaled, binary.ptx) if binary.entry == "prefill" else binary.ptx

    case = ContextCase(heads=2, kv_heads=1, head_dim=64, contexts=((30, 20, 0),), is_invariant=True)
    with pytest.raises(MismatchError, match="other bits alone"):
        compare(make_kernels(1, edit=nudge), case)
