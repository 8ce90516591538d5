import subprocess
import sys

import pytest

from trunkline_loadtest.bench.isolation.meter import Meter

HOLDER = """
import sys
for line in sys.stdin:
    held = None
    held = b"x" * (int(line) * 1_000_000)
    print(flush=True)
"""


@pytest.mark.parametrize("megabytes_at_start", [0, 100])
def test_growth_is_seen_even_in_a_process_that_has_shrunk(megabytes_at_start):
    command = [sys.executable, "-c", HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def hold(megabytes):
            print(megabytes, file=child.stdin, flush=True)
            child.stdout.readline()

        hold(megabytes_at_start)
        meter = Meter(child.pid)
        hold(0)
        meter.reset_peak()
        hold(50)
        meter.sample_peak()
    assert meter.added_peak_bytes == pytest.approx(50e6, rel=0.2)
