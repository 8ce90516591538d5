"""`trunkline bench chaos`: checks that no answer fails or changes while workers are killed, frozen and drained."""

import argparse
import sys
import tempfile
from pathlib import Path

import uvloop

from trunkline.client import AsyncClient
from trunkline.commands.bench.local import add_model_flags, attached_program, models_by_task
from trunkline.options.tools import add_json_flag
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.chaos.variants import VARIANTS
from trunkline_loadtest.chaos.variants.base import Setup
from trunkline_protos.flags.values import integer, number


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    seconds_help = "how long to cause faults for; starting and stopping take further time (default: %(default)g)"
    add("--seconds", type=number(1, 86_400), default=600.0, help=seconds_help)
    rounds_help = "stop early, once every kind of fault has struck N times (default: no limit)"
    add("--rounds", type=integer(1), metavar="N", help=rounds_help)
    seed_help = "the seed of the requests and of the order of faults (default: %(default)s)"
    add("--seed", type=integer(0), default=0, metavar="N", help=seed_help)
    add("--workers", type=integer(2, 16), default=3, metavar="N", help="the number of workers (default: %(default)s)")
    tokens_help = "the most tokens to generate for a choice (default: %(default)s)"
    add("--max-tokens", type=integer(1, 1024), default=48, metavar="N", help=tokens_help)
    hybrid_help = "serve a small Qwen3.5 with random weights and --model's tokenizer, to include recurrent state"
    add("--random-hybrid", action="store_true", help=hybrid_help)
    variants = "; ".join(f"{name} {variant.help}" for name, variant in VARIANTS.items())
    add("--variant", choices=sorted(VARIANTS), help=f"turn a feature on: {variants}")
    add_json_flag(parser)
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model
        if args.random_hybrid:
            from trunkline_loadtest.chaos.hybrid import write_random_hybrid

            write_random_hybrid(model, hybrid := Path(folder, "random-hybrid"))
            model = str(hybrid)
        setup = VARIANTS[args.variant].prepare(model, Path(folder)) if args.variant else None
        _run(args, models_by_task(args) | {"generate": setup.model if setup else model}, setup)


def _run(args: argparse.Namespace, models: dict[str, str], setup: Setup | None) -> None:
    from trunkline_loadtest.chaos.report import Report, Settings, to_json, to_text
    from trunkline_loadtest.chaos.run import run_chaos

    settings = Settings(
        models=models,
        seed=args.seed,
        seconds=args.seconds,
        rounds=args.rounds,
        workers=args.workers,
        max_tokens=args.max_tokens,
        setup=setup,
    )
    report = Report(settings=settings)
    status = 1
    try:
        uvloop.run(
            run_chaos(report, attached_program(), lambda target, key: AsyncClient(target, api_key=key), progress)
        )
    except KeyboardInterrupt:
        report.fleet_problems.append("the run was interrupted")
        status = 130
    print(to_json(report) if args.json else to_text(report))
    if report.problems:
        sys.exit(status)
