"""`trunkline bench embed`: an embedding server under many clients, beside other servers and offline loops."""

import argparse
from pathlib import Path

from trunkline.client import DEFAULT_ADDRESS
from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import add_json_flag, add_repeat_flag, add_served_model_flag
from trunkline.processes.tool import print_figures, progress, set_up_tool
from trunkline_protos.flags.values import integer, number


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    targets_help = f"URLs or gRPC addresses; the first server is compared with the others (default: {DEFAULT_ADDRESS})"
    add("targets", nargs="*", default=[DEFAULT_ADDRESS], metavar="ADDRESS", help=targets_help)
    add_served_model_flag(parser)
    add("--seconds", type=number(0.1, 600), default=5.0, help="the duration of each measurement (default: %(default)g)")
    add_repeat_flag(parser, "the number of rounds")
    tokens_help = "the length of the texts; repeat it for several (default: 16 and 128)"
    add("--tokens", type=integer(3, 8192), action="append", metavar="N", help=tokens_help)
    onnx_help = "the model's ONNX file, for the ONNX Runtime and OpenVINO loops (default: export it)"
    add("--onnx", type=Path, metavar="FILE", help=onnx_help)
    add_json_flag(parser)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline_loadtest.bench.embeddings import LONG_TOKENS, SHORT_TOKENS, EmbedOptions, measure

    tokens = tuple(dict.fromkeys(args.tokens or (SHORT_TOKENS, LONG_TOKENS)))
    options = EmbedOptions(
        model=args.model, seconds=args.seconds, rounds=args.repeat, tokens=tokens, onnx_file=args.onnx
    )
    figures = measure(args.targets, client_credentials(args), options, progress)
    print_figures(figures, as_json=args.json)
