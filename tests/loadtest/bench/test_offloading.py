"""The table of `trunkline bench offloading`. tests/e2e/check_offloading.py runs the command itself."""

import re

from trunkline_loadtest.bench.offloading import Comparison, to_text


def test_an_effect_is_the_median_of_the_rounds_ratios():
    rag = Comparison(check="rag", tier="host", measure="time", without_tier=[8, 20, 9], with_tier=[4, 5, 3])
    cost = Comparison(check="no-reuse", tier="disk", measure="time", without_tier=[1, 2, 4], with_tier=[1.1, 2.04, 3.8])
    assert [re.split(r"\s{2,}", line.strip()) for line in to_text([rag, cost]).splitlines()[1:]] == [
        ["rag", "host", "time", "9.000", "4.000", "3.0x as fast", "4.0x as fast, 2.0x as fast"],
        ["no-reuse", "disk", "time", "2.000", "2.040", "+2.0%", "-5.0%, +10.0%"],
    ]
