"""`trunkline bench images`: how fast chats about images are, and what they cost the text streams beside them."""

import argparse

import uvloop

from trunkline.commands.bench.local import add_model_flag, attached_program
from trunkline.options.tools import add_json_flag, add_repeat_flag, add_threads_flag
from trunkline.processes.tool import progress, set_up_tool
from trunkline_protos.flags.values import duration, integer, json_object

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ONE_TILE = {"size": {"longest_edge": 512}}
_CHECKS = ("second-question", "burst", "streams")
_BATCH_SIZES = (4, 8, 16)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_flag(parser, _MODEL)
    check_help = (
        "second-question asks about one image twice, burst compares 16 requests about 8 images with transformers, and "
        "streams times 4 text streams beside such a burst; may be repeated (default: all)"
    )
    add("--check", action="append", choices=_CHECKS, help=check_help)
    options_help = "the image processor's options on both sides (default: one tile for the default model)"
    add("--mm-processor-kwargs", type=json_object, metavar="JSON", help=options_help)
    size_help = "a batch size for transformers, of which the fastest counts; may be repeated (default: 4, 8 and 16)"
    add("--batch-size", action="append", type=integer(1, 16), metavar="N", help=size_help)
    add("--max-tokens", type=integer(1, 1024), default=32, metavar="N", help="each answer's length (default: 32)")
    add("--itl-p95", type=duration, default=0.05, metavar="TIME", help="the target of the streams (default: 50ms)")
    add_repeat_flag(parser, "the number of rounds; transformers runs one for each batch size")
    add_threads_flag(parser, "the number of CPU threads on both sides")
    add_json_flag(parser)
    parser.epilog = "The servers run on loopback and on the CPU, and are stopped before transformers runs."


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline_loadtest.bench.images import ImagesConfig, measure
    from trunkline_loadtest.reporting.figures import to_json, to_table
    from trunkline_worker.resources import count_threads

    default_options = _ONE_TILE if args.model == _MODEL else {}
    config = ImagesConfig(
        model=args.model,
        checks=args.check or _CHECKS,
        processor_options=default_options if args.mm_processor_kwargs is None else args.mm_processor_kwargs,
        batch_sizes=args.batch_size or _BATCH_SIZES,
        max_tokens=args.max_tokens,
        itl_p95=args.itl_p95,
        repeat=args.repeat,
        threads=args.threads or count_threads(),
    )
    figures = uvloop.run(measure(config, attached_program(), progress))
    print(to_json(figures) if args.json else to_table(figures))
