import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from trunkline_kernels.driver import DRIVER
from trunkline_loadtest.gpu.plan import Plan, Sizes
from trunkline_loadtest.gpu.report import TOTAL_SECONDS, compile_ahead, run, sections

deadline = time.monotonic() + TOTAL_SECONDS
parser = argparse.ArgumentParser(prog="make gpu-check", description="Check and time the GPU path.")
parser.add_argument("--output", type=Path, default=Path("dist/gpu-check.json"), help="the report (%(default)s)")
parser.add_argument("--only", action="append", metavar="TEXT", help="run only the sections whose names contain TEXT")
args = parser.parse_args()
if DRIVER.count() == 0:
    sys.exit("gpu-check needs a GPU, and torch sees none. `make kernel-check` runs without one.")
with tempfile.TemporaryDirectory() as cache_dir:
    plan = Plan(DRIVER, Sizes(), Path(cache_dir) / "kernels", dict(os.environ))
    if not (chosen := [each for each in sections(plan) if any(text in each[0] for text in args.only or [""])]):
        parser.error(f"--only matches none of: {'; '.join(name for name, _, _ in sections(plan))}")
    num_cores = min(len(os.sched_getaffinity(0)), 16)  # Each process imports torch and opens the GPU.
    compile_ahead(plan, num_cores)
    sys.exit(0 if run(plan, args.output, chosen, lambda: deadline - time.monotonic(), num_cores) else 1)
