"""`trunkline serve`: a router and its workers on this machine."""

import argparse
from pathlib import Path

from trunkline.commands import router, worker
from trunkline.options import security
from trunkline.options.command_line import parse_server_flags
from trunkline.options.config_file import add_config_file_flag
from trunkline.options.from_config import add_config_flags
from trunkline.processes.config import ProcessConfig
from trunkline_protos.flags.values import integer, utf8

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A tool's own server has one client, which uses a key of its own, in plain text on loopback.
_CLIENT_FLAGS = ("api-keys-file", "tls-cert", "tls-key", "tenant-weight", "tenant-tokens-per-minute")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", type=utf8, metavar="MODEL", help=f"{worker.MODELS_HELP} (default: {DEFAULT_MODEL})")
    add_config_file_flag(parser)
    add(
        "--workers",
        type=integer(1, 256),
        default=1,
        metavar="N",
        help="the number of workers for each language model, or in all with --max-loaded-models; they are assigned to "
        "GPUs round-robin (default: %(default)s)",
    )
    add_config_flags(parser.add_argument_group("server"), ProcessConfig)
    worker.add_model_flags(parser)
    router.add_routing_flags(parser)
    security.add_server_flags(parser, "serve")


def temporary_server_flags(path: Path) -> list[str]:
    """A --config file's flags, for a tool that starts a server later. It refuses what `trunkline serve` would."""
    parser = argparse.ArgumentParser("trunkline serve", allow_abbrev=False)
    add_flags(parser)
    return list(parse_server_flags(parser, [f"--config={path}"], without=_CLIENT_FLAGS).arguments)


def run(args: argparse.Namespace) -> None:
    from trunkline.processes import supervisor
    from trunkline.processes.lifecycle import ServerContext, run_server
    from trunkline.processes.temporary_server import attach_to_parent

    async def serve(context: ServerContext) -> None:
        worker.log_notice(args)
        await supervisor.serve(
            on_ready=attach_to_parent(),
            process=router.process_config(args),
            router_config=router.router_config(args),
            worker_config=worker.worker_config(args, DEFAULT_MODEL),
            workers_per_model=args.workers,
            num_routers=args.api_server_count,
            context=context,
        )

    run_server("router", args.log_format, serve)
