"""`trunkline bench offloading`: what keeping the KV cache in host memory or on disk gains, and what it costs."""

import argparse
import tempfile
from pathlib import Path

import uvloop

from trunkline.commands.bench.local import add_model_flag, attached_program
from trunkline.options.tools import add_json_flag, add_repeat_flag, add_threads_flag
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import integer, number, utf8

_CHECKS = ("rag", "no-reuse", "restart")
_TIERS = ("host", "disk")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_flag(parser)
    check_help = (
        "rag has documents that fill the KV cache four times, no-reuse has prompts that never repeat, and restart "
        "repeats a prompt of 4,096 tokens after a kill; may be repeated (default: all)"
    )
    add("--check", action="append", choices=_CHECKS, help=check_help)
    tier_help = "a tier to compare with none; restart always uses the disk; may be repeated (default: both)"
    add("--tier", action="append", choices=_TIERS, help=tier_help)
    add_repeat_flag(parser, "report the median of N rounds, or of 8N short ones for no-reuse")
    add("--seed", type=integer(0), default=0, metavar="N", help="the seed of the prompts (default: %(default)s)")
    size_help = "the host tier's size, which should hold 20,000 tokens; the disk gets an eighth (default: %(default)g)"
    add("--kv-offloading-size", type=number(0.01, 65536), default=0.5, metavar="GIB", help=size_help)
    folder_help = "an existing folder on the disk to measure; it is left as it was (default: the temporary folder)"
    add("--kv-offloading-dir", type=utf8, metavar="FOLDER", help=folder_help)
    add_threads_flag(parser, "the number of CPU threads for each worker")
    add_json_flag(parser)
    parser.epilog = "The servers run on loopback and on the CPU, and only one is busy at a time."


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline_loadtest.bench.offloading import OffloadingConfig, measure, to_figures, to_text
    from trunkline_loadtest.reporting.figures import to_json

    try:
        temporary = tempfile.TemporaryDirectory(prefix="trunkline-", dir=args.kv_offloading_dir)
    except OSError as error:
        raise BenchError(f"--kv-offloading-dir cannot be used: {error}") from None
    with temporary as folder:
        config = OffloadingConfig(
            model=args.model,
            checks=list(dict.fromkeys(args.check or _CHECKS)),
            tiers=list(dict.fromkeys(args.tier or _TIERS)),
            repeat=args.repeat,
            seed=args.seed,
            host_gib=args.kv_offloading_size,
            folder=Path(folder),
            threads=args.threads,
        )
        comparisons = uvloop.run(measure(config, attached_program(), progress))
    print(to_json(to_figures(comparisons)) if args.json else to_text(comparisons))
