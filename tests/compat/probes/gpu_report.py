"""Writes the report of `make gpu-check` to the given path. Every section is there, and none of them runs."""

import sys
from pathlib import Path

from moved import import_any

plan = import_any("trunkline_loadtest.gpu.plan", "gpu_check.plan")
report = import_any("trunkline_loadtest.gpu.report", "gpu_check.report")
report.call_isolated = report.iterate_isolated = lambda *_: [plan.against_target("a finding", 0.5, 0.7, "the peak")]
output = Path(sys.argv[1])
report.run(plan.Plan(driver=None, sizes=plan.Sizes(), cache_dir=output.parent), output)
