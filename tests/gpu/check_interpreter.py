"""The interpreter and the pretend device refuse what they cannot vouch for."""

import numpy as np
import pytest
import torch

from tests.support.ptx.machine import Kernel, Order
from tests.support.ptx.program import PtxError
from tests.support.stand_in.device import DEVICE, PretendDevice

STORE = "mul.wide.u32 %rd2, %r1, 4; add.s64 %rd3, %rd1, %rd2; st.global.u32 [%rd3], %r2;"
FIRST_WARP_ONLY = "setp.ge.u32 %p1, %r1, 32; @%p1 bra END;"


def launch(body, threads=64, order=Order.FORWARD):
    """%r1 is the thread, and %rd1 points at the result."""
    ptx = f".entry k(.param .u64 out) {{ ld.param.u64 %rd1, [out]; mov.u32 %r1, %tid.x; {body} END: ret; }}"
    out = np.zeros(threads, np.uint32)
    Kernel(ptx).launch((1, 1, 1), threads, [out], order)
    return out.tolist()


def test_lanes_that_diverge_meet_again():
    count_to_lane = "mov.u32 %r3, 0; LOOP: add.s32 %r3, %r3, 1; setp.le.u32 %p1, %r3, %r1; @%p1 bra LOOP;"
    found = launch(f"{count_to_lane} shfl.sync.bfly.b32 %r2, %r3, 1, 31, -1; {STORE}")
    assert found == [(thread ^ 1) + 1 for thread in range(64)]


def test_lanes_that_leave_a_loop_keep_its_last_values():
    """%r2 is written before it is read on each pass, like a temporary, but is also read after the loop."""
    body = "mul.lo.s32 %r2, %r3, 2; add.s32 %r4, %r2, 2; shr.u32 %r3, %r4, 1; setp.le.u32 %p1, %r3, %r1;"
    assert launch(f"mov.u32 %r3, 0; LOOP: {body} @%p1 bra LOOP; {STORE}") == [2 * thread for thread in range(64)]


def test_a_multiply_add_carries_into_its_high_half():
    start, size = 0x5_FFFF_FF00, 0x9000_0001
    body = f"mov.b64 {{%r3, %r4}}, {start}; mad.lo.cc.u32 %r3, %r1, {size}, %r3; madc.hi.u32 %r4, %r1, {size}, %r4;"
    body += "mov.b64 %rd4, {%r3, %r4}; shr.u64 %rd4, %rd4, 16; cvt.u32.u64 %r2, %rd4;"
    assert launch(f"{body} {STORE}") == [start + thread * size >> 16 for thread in range(64)]


def test_the_orders_differ():
    last_warp = "shr.u32 %r2, %r1, 5; st.global.u32 [%rd1], %r2;"
    assert len({launch(last_warp, 256, order)[0] for order in Order}) == 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("atom.global.add.u32 %r2, [%rd1], 1;", "not modelled"),
        ("add.sat.s32 %r2, %r1, 1;", "not modelled"),
        ("add.f64 %fd1, %fd1, %fd1;", "not modelled"),
        ("ld.local.u32 %r2, [%rd1];", "not modelled"),
        ("mov.u32 %r2, %clock;", "not modelled"),
        ("shfl.sync.bfly.b32 %r2, %r1, 1, 31, 15;", "not modelled"),
        ("setp.ge.u32 %p1, %r1, 16; @%p1 bra END; shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1;", "only part of a warp"),
        (f"{FIRST_WARP_ONLY} bar.sync 0;", "same barrier"),
        ("st.global.u32 [%rd1+256], %r1;", "out of bounds"),
        ("st.global.u32 [%rd1+-4], %r1;", "out of bounds"),
        ("st.shared.u32 [%r1], %r1;", "misaligned"),
    ],
)
def test_what_is_undefined_or_not_modelled_raises(body, message):
    with pytest.raises(PtxError, match=message):
        launch(body)


def test_the_pretend_device_notices_waits_and_mix_ups():
    with PretendDevice() as device:
        x = torch.ones(3, device=DEVICE) * 2
        assert device.waits == []
        assert (x.sum().item(), x.cpu().tolist()) == (6, [2, 2, 2])
        assert device.waits == ["item", "cpu"]
        with pytest.raises(RuntimeError, match="mixes host and device"):
            x + torch.ones(3)
