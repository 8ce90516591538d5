"""The command behind `make loadtest`."""

import argparse
import itertools
import os
import sys
from pathlib import Path

from trunkline_loadtest.scenarios.configs import SCENARIOS, RunConfig, write_config
from trunkline_loadtest.scenarios.data import CALLS
from trunkline_loadtest.scenarios.tools import ToolError, run_ghz, run_k6
from trunkline_loadtest.scenarios.verdict import find_problems


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def threshold(text: str) -> float:
    if not float(text) >= 0:  # Also NaN, which nothing would exceed.
        raise ValueError(text)
    return float(text)


def _parse() -> argparse.Namespace:
    description = "Load a running server. An API key is read from TRUNKLINE_API_KEY."
    parser = argparse.ArgumentParser(prog="make loadtest", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--address", default="127.0.0.1:50051", help="the router's gRPC port (%(default)s)")
    add("--model", default="", help="needed when several are served")
    add("--cacert", type=Path, metavar="FILE", help="use TLS, and trust this authority")
    add("--tool", choices=("ghz", "k6", "none"), default="ghz", help="none only writes the configs (%(default)s)")
    add("--scenario", nargs="+", choices=SCENARIOS, default=SCENARIOS, help="(all)")
    add("--call", nargs="+", choices=list(CALLS), default=list(CALLS), help="(all)")
    add("--scale", type=positive, default=1, metavar="N", help="multiplies every rate (%(default)s)")
    add("--seconds", type=positive, metavar="S", help="how long each run sends for (its config's duration)")
    add("--max-p95-seconds", type=threshold, default=20, metavar="S", help="for a whole call (%(default)s)")
    add("--min-cached-share", type=threshold, default=0.4, metavar="SHARE", help="shared-prefix, k6 only (%(default)s)")
    add("--sources", type=Path, default=Path("loadtest"), metavar="DIR", help="holds ghz/ and k6/ (%(default)s)")
    add("--output", type=Path, default=Path("build/loadtest"), metavar="DIR", help="for configs, reports (%(default)s)")
    return parser.parse_args()


def _run_all(args: argparse.Namespace) -> bool:
    run = RunConfig(args.sources, args.output, args.address, args.model, args.cacert, args.scale, args.seconds)
    key = os.environ.get("TRUNKLINE_API_KEY", "").strip()
    metadata = {"authorization": f"Bearer {key}"} if key else {}
    passed = True
    for scenario, call in itertools.product(args.scenario, args.call):
        config = write_config(run, scenario, call)
        if args.tool == "none":
            print(config)
            continue
        script = run.sources / "k6" / "scenario.js"
        outcome = run_ghz(config, metadata) if args.tool == "ghz" else run_k6(config, metadata, script)
        problems = find_problems(scenario, outcome, args.max_p95_seconds, args.min_cached_share)
        print(f"{'FAIL' if problems else 'pass'}  {config.stem:22} {outcome}", *problems, sep="\n      ", flush=True)
        passed = passed and not problems
    return passed


if __name__ == "__main__":
    try:
        sys.exit(0 if _run_all(_parse()) else 1)
    except (ToolError, OSError) as error:
        sys.exit(f"loadtest: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
