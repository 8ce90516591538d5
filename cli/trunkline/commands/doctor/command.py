"""The flags of `trunkline doctor`, which either watches a running deployment or sizes one for a model."""

import argparse

import uvloop

from trunkline.commands.doctor.planning import command as planning
from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import DEFAULT_URL, add_json_flag, refuse_flags
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import number

_DEFAULT_SECONDS = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("finding the bottleneck of a running deployment").add_argument
    add("url", nargs="?", metavar="URL", help=f"a router's URL or gRPC address (default: {DEFAULT_URL})")
    add("--seconds", type=number(1, 3600), help=f"how long to watch its metrics (default: {_DEFAULT_SECONDS})")

    planning.add_flags(parser)
    add_json_flag(parser)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    if not args.model:
        refuse_flags(args, "needs --model", *planning.FLAGS)
        _watch(args)
    elif args.url or args.seconds:
        raise BenchError("give a URL to watch or a --model to size, not both")
    else:
        planning.run(args)


def _watch(args: argparse.Namespace) -> None:
    """When interrupted, this still reports on the metrics that it has read."""
    from trunkline.commands.doctor import watch
    from trunkline_loadtest.client.scrape import Scrape

    url, seconds = args.url or DEFAULT_URL, args.seconds or _DEFAULT_SECONDS
    scrapes: list[Scrape] = []
    try:
        uvloop.run(watch.watch(url, client_credentials(args), seconds, scrapes, progress))
    finally:
        if len(scrapes) > 1:
            diagnosis = watch.conclude(scrapes)
            print(watch.to_json(diagnosis) if args.json else watch.to_text(diagnosis))
