"""The flags of `trunkline tune`."""

import argparse
from pathlib import Path

from trunkline.options.security import add_client_flags
from trunkline.options.tools import MODEL_HELP, add_json_flag, model_behind
from trunkline.options.traffic import add_traffic_flags
from trunkline.processes.tool import set_up_tool
from trunkline_protos.flags.values import number, utf8


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=utf8, metavar="MODEL", help=f"{MODEL_HELP}, or a router's address to tune the model it serves")
    add(
        "--output",
        type=Path,
        default=Path("tuned.yaml"),
        metavar="FILE",
        help="where to write the best settings, for `trunkline serve --config`; Helm values are written beside it "
        "(default: %(default)s)",
    )
    add("--config", type=Path, metavar="FILE", help="a YAML file of worker flags to hold fixed during the search")
    add(
        "--minutes",
        type=number(0.1, 1440),
        default=10,
        help="the time budget; settings that do not fit in it are skipped, but the defaults are always measured and "
        "the result is always confirmed (default: %(default)s)",
    )
    add("--draft", type=utf8, metavar="MODEL", help="also try speculative decoding with this model; needs --prompts")
    add(
        "--allow-quantization",
        action="append",
        default=[],
        choices=("int8", "int4", "fp8"),
        help="also try this quantization, which changes the model's answers; may be repeated",
    )
    add_json_flag(parser)
    add_traffic_flags(parser, default_seconds=6)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline.commands.tune.tuner import tune

    args.model = model_behind(args.model, args)
    tune(args)
