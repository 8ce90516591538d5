"""Starts the given model on the stand-in GPU, up to where its self-check's verdict is in the given cache folder."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from moved import import_any

gpu = import_any("tests.support.stand_in.gpu", "tests.stand_in.gpu")
serving = import_any("tests.support.stand_in.serving", "tests.stand_in.serving")
self_check = import_any("trunkline_worker.startup.device.self_check", "trunkline_worker.runtime.self_check")
self_check.call_isolated = lambda *_: ""  # No mismatch. Interpreting the kernels would take minutes.

cache_dir = Path(sys.argv[2])
start = ThreadPoolExecutor().submit(serving.load_on, gpu.StandInGpu(), sys.argv[1], cache_dir)
while not any(cache_dir.glob("**/self-check-*.json")):
    if wait([start], timeout=0.1).done:
        sys.exit(f"The start left no verdict: {start.exception()!r}")
os._exit(0)
