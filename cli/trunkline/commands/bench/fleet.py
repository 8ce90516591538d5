"""`trunkline bench fleet`: routing and admission on a simulated fleet."""

import argparse

from trunkline.options.environment import cache_dir
from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import add_json_flag
from trunkline.processes.tool import print_figures, progress, set_up_tool
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import integer

# The simulator's own table is too slow to import for --help.
_SCENARIOS = ("shared-prefixes", "zipf-prefixes", "chat", "no-sharing", "hot-prefix", "overload")
_DEFAULT_SEEDS = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scenario", action="append", choices=_SCENARIOS, help="a scenario to run; may be repeated (default: all)")
    seeds_help = f"the number of random seeds to run each scenario with (default: {_DEFAULT_SEEDS})"
    add("--seeds", type=integer(1, 100), metavar="N", help=seeds_help)
    against_help = "instead of the scenarios, compare the simulator with a real fleet that runs on this machine's CPU"
    add("--against", metavar="ADDRESS", help=against_help)
    add_json_flag(parser)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    if args.against is None:
        from trunkline_loadtest.simulator.run import simulate
        from trunkline_loadtest.simulator.scenarios import SCENARIOS

        figures = simulate(list(dict.fromkeys(args.scenario or SCENARIOS)), args.seeds or _DEFAULT_SEEDS, progress)
    elif args.scenario or args.seeds:
        raise BenchError("--against uses its own traffic, so it takes neither --scenario nor --seeds")
    else:
        from trunkline_loadtest.simulator.validation import compare_with_real_fleet

        figures = compare_with_real_fleet(args.against, client_credentials(args), cache_dir(), progress)
    print_figures(figures, as_json=args.json)
