"""`trunkline bench router`: the router's overhead for each routing decision and each streamed token."""

import argparse

import uvloop

from trunkline.options.tools import add_json_flag
from trunkline.processes.tool import print_figures, progress, set_up_tool


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline_loadtest.bench.overhead.routing import measure_routing_time
    from trunkline_loadtest.bench.overhead.streams import StreamLoad, measure_fronts, measure_streams

    figures = measure_routing_time()
    figures += uvloop.run(measure_streams(StreamLoad(128, 256, 3), StreamLoad(2000, 16, 8), progress))
    figures += uvloop.run(measure_fronts(StreamLoad(512, 256, 1), (None, 40_000, 100_000), progress))
    print_figures(figures, as_json=args.json)
