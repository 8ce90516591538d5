"""The command behind `make loadtest`."""

import argparse
import asyncio
import itertools
import os
import sys
from pathlib import Path

from trunkline_loadtest.client.addresses import resolve
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.scenarios.configs import SCENARIOS, RunConfig, write_config
from trunkline_loadtest.scenarios.data import CALLS
from trunkline_loadtest.scenarios.tools import ToolError, run_ghz, run_k6
from trunkline_loadtest.scenarios.verdict import find_problems
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.transport.tls import Tls, TlsError


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def threshold(text: str) -> float:
    if not float(text) >= 0:  # This also rejects NaN, which would let every run pass.
        raise ValueError(text)
    return float(text)


def _parse() -> argparse.Namespace:
    description = "Load-test a running server. If it needs an API key, set TRUNKLINE_API_KEY."
    parser = argparse.ArgumentParser(prog="make loadtest", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--address", default="127.0.0.1:50051", help="the router's URL or gRPC address (default: %(default)s)")
    add("--model", default="", help="the model to call; required if the server has several")
    add("--cacert", type=Path, metavar="FILE", help="use TLS, and trust this CA certificate")
    add(
        "--tool",
        choices=("ghz", "k6", "none"),
        default="ghz",
        help="the load generator; 'none' only writes the configs (default: %(default)s)",
    )
    add("--scenario", nargs="+", choices=SCENARIOS, default=SCENARIOS, help="the scenarios to run (default: all)")
    add("--call", nargs="+", choices=list(CALLS), default=list(CALLS), help="the kinds of RPC to send (default: all)")
    add(
        "--scale", type=positive, default=1, metavar="N", help="multiply every request rate by N (default: %(default)s)"
    )
    add("--seconds", type=positive, metavar="S", help="the duration of each run (default: set by the scenario)")
    add(
        "--max-p95-seconds",
        type=threshold,
        default=20,
        metavar="S",
        help="fail if P95 end-to-end latency is above this (default: %(default)s)",
    )
    add(
        "--min-cached-share",
        type=threshold,
        default=0.4,
        metavar="SHARE",
        help="fail shared-prefix if the prefix cache hit rate is below this; k6 only (default: %(default)s)",
    )
    add(
        "--sources",
        type=Path,
        default=Path("loadtest"),
        metavar="DIR",
        help="the folder that holds ghz/ and k6/ (default: %(default)s)",
    )
    add(
        "--output",
        type=Path,
        default=Path("build/loadtest"),
        metavar="DIR",
        help="where to write configs and reports (default: %(default)s)",
    )
    return parser.parse_args()


def _run_all(args: argparse.Namespace) -> bool:
    key = os.environ.get("TRUNKLINE_API_KEY", "").strip()
    address, credentials = args.address, Credentials(key or None, Tls(ca=args.cacert) if args.cacert else None)
    if args.tool != "none" or "/" in address:  # Configs for a host:port can be written before its server runs.
        server = asyncio.run(resolve(address, credentials))
        address, credentials = server.grpc_address(), server.credentials
    run = RunConfig(
        sources=args.sources,
        output=args.output,
        address=address,
        model=args.model,
        tls=credentials.tls,
        scale=args.scale,
        seconds=args.seconds,
    )
    metadata = dict(credentials.metadata)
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
    except (ToolError, BenchError, TlsError, OSError) as error:
        sys.exit(f"loadtest: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
