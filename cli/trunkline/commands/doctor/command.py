"""The flags of `trunkline doctor`, which either watches a running deployment or sizes one for a model."""

import argparse

import uvloop

from trunkline.commands.doctor.planning import command as planning
from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import DEFAULT_URL, add_json_flag, refuse_flags
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import number, utf8

_DEFAULT_SECONDS = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("finding the bottleneck of a running deployment").add_argument
    url_help = "the URL of vLLM, SGLang or Triton, or a Trunkline router's URL or gRPC address"
    add("url", nargs="?", metavar="URL", help=f"{url_help} (default: {DEFAULT_URL})")
    add("--seconds", type=number(1, 3600), help=f"how long to watch its metrics (default: {_DEFAULT_SECONDS})")
    add("--metrics-url", type=utf8, metavar="URL", help="where the server's metrics are, if not at URL/metrics")
    add("--dcgm-url", type=utf8, metavar="URL", help="a DCGM exporter on the server's machine, for its GPUs' activity")
    gpu_help = "the index or UUID of a GPU that the server uses; may be repeated (default: all of the exporter's)"
    add("--dcgm-gpu", action="append", type=utf8, metavar="ID", help=gpu_help)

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
        refuse_flags(args, "cannot be used with --model", "metrics_url", "dcgm_url", "dcgm_gpu")
        planning.run(args)


def _watch(args: argparse.Namespace) -> None:
    """When interrupted, this still reports on the metrics that it has read."""
    from trunkline.commands.doctor.external.source import Options
    from trunkline.commands.doctor.watch import Watch

    if not args.dcgm_url:
        refuse_flags(args, "needs --dcgm-url", "dcgm_gpu")
    options = Options(metrics_url=args.metrics_url, dcgm_url=args.dcgm_url, dcgm_gpus=args.dcgm_gpu or [])
    watch = Watch(args.url or DEFAULT_URL, client_credentials(args), options)
    try:
        uvloop.run(watch.run(args.seconds or _DEFAULT_SECONDS, progress))
    finally:
        if report := watch.report(as_json=args.json):
            print(report)
