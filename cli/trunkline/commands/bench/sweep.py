"""`trunkline bench sweep`: latency against throughput. When interrupted, it reports the points measured so far."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import DEFAULT_URL, add_json_flag, add_served_model_flag, check_writable
from trunkline.options.traffic import add_traffic_flags, traffic_config, traffic_seed
from trunkline.options.values import comma_separated
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import integer, number

if TYPE_CHECKING:
    from trunkline_loadtest.bench.sweep.run import SweepResult

_DEFAULT_CONCURRENCY = (1, 2, 4, 8, 16, 32)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, add_load = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add(
        "targets",
        nargs="*",
        default=[DEFAULT_URL],
        metavar="TARGET",
        help="the URL of an OpenAI-compatible server, or the host:port of a Trunkline gRPC server; give several to "
        f"compare them (default: {DEFAULT_URL})",
    )
    add_load(
        "--concurrency",
        type=comma_separated(integer(1, 10_000)),
        metavar="N,N",
        help="the numbers of concurrent clients to try; each client waits for its answer before it sends again "
        f"(default: {','.join(map(str, _DEFAULT_CONCURRENCY))})",
    )
    rate_help = "instead of --concurrency, the request rates to try, in random arrivals per second"
    add_load("--rate", type=comma_separated(number(0.001, 10_000)), metavar="R,R", help=rate_help)
    add_served_model_flag(parser)
    task_help = "the model's task, for a server that does not report it (default: generate)"
    add("--task", choices=("generate", "embed", "rerank"), help=task_help)
    price_help = "the hourly price of one target's machines, to add cost to the report"
    add("--price-per-hour", type=number(1e-6), metavar="PRICE", help=price_help)
    add("--html", type=Path, metavar="FILE", help="also write an HTML report with charts")
    from_help = "send no load, and show a report that --json wrote earlier, as a table or with --html"
    add("--from-json", type=Path, metavar="FILE", help=from_help)
    add_json_flag(parser)
    add_traffic_flags(parser, default_seconds=10)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    if args.from_json:
        _reopen(args)
    else:
        _measure(args)


def _reopen(args: argparse.Namespace) -> None:
    from trunkline_loadtest.bench.sweep.tables import from_json

    add_flags(defaults := argparse.ArgumentParser())
    for name, default in vars(defaults.parse_args([])).items():
        if name not in ("from_json", "html", "json") and getattr(args, name) != default:
            given = "TARGET" if name == "targets" else f"--{name.replace('_', '-')}"
            raise BenchError(f"{given} does not apply to --from-json, which measures nothing")
    if args.html:
        check_writable(args.html, args.from_json)
    _report(args, from_json(args.from_json))


def _measure(args: argparse.Namespace) -> None:
    from trunkline_loadtest.bench.sweep.load import LatencyGoal, LoadLevel
    from trunkline_loadtest.bench.sweep.run import SweepConfig, SweepResult, sweep

    if args.rate:
        levels = [LoadLevel(rate=rate) for rate in args.rate]
    else:
        levels = [LoadLevel(concurrency=clients) for clients in args.concurrency or _DEFAULT_CONCURRENCY]
    config = SweepConfig(
        targets=args.targets,
        levels=levels,
        traffic=traffic_config(args),
        goal=LatencyGoal(first_token=args.ttft_p95, inter_token=args.itl_p95),
        seconds=args.seconds,
        model=args.model,
        task=args.task,
        seed=traffic_seed(args),
        credentials=client_credentials(args),
    )
    if args.html:
        check_writable(args.html, args.prompts)
    result = SweepResult(goal=config.goal, seed=config.seed, price_per_hour=args.price_per_hour)
    try:
        uvloop.run(sweep(config, result, progress))
    finally:
        if result.points:
            _report(args, result)


def _report(args: argparse.Namespace, result: "SweepResult") -> None:
    from trunkline_loadtest.bench.sweep import page, tables

    if args.html:
        args.html.write_text(page.to_html(result), encoding="utf-8", errors="replace")
    print(tables.to_json(result) if args.json else tables.to_table(result))
