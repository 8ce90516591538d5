"""`trunkline bench gpu-step`: the CPU time that a worker spends on each step of a GPU."""

import argparse

from trunkline.options.environment import cache_dir
from trunkline.options.tools import add_json_flag
from trunkline.processes.tool import print_figures, set_up_tool


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline_loadtest.bench.overhead.gpu_step import measure_gpu_step

    print_figures(measure_gpu_step(cache_dir()), as_json=args.json)
