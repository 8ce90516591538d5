"""The `trunkline` command. Each command imports only what it runs, so the router never loads torch."""

import argparse
import os
import sys
from functools import partial

from trunkline import flags, tool_flags
from trunkline_protos.errors import TrunklineError
from trunkline_worker.config import StartupError


def main() -> None:
    match sys.argv[1:]:
        case ["bench", name, *rest] if name in tool_flags.BENCHES:
            args = tool_flags.bench_parser(name).parse_args(rest)
        case _:
            args = flags.build_parser().parse_args()
    try:
        {"chat": _chat, "bench": _bench}.get(args.command.split()[0], _server)(args)
    except (TrunklineError, StartupError) as error:
        sys.exit(f"trunkline: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)


def _server(args: argparse.Namespace) -> None:
    from trunkline import roles
    from trunkline.process import run_server
    from trunkline_protos.endpoint import ListenConfig

    process = roles.ProcessConfig(ListenConfig(args.host, args.grpc_port, args.port), args.drain_seconds)
    if args.command == "worker":
        run_server(
            "worker", partial(roles.run_worker, flags.engine_config(args, args.model), process, args.pool == "batch")
        )
    elif args.command == "router":
        run_server("router", partial(roles.run_router, flags.router_config(args), process, args.worker))
    else:
        from trunkline.launcher import serve

        models = [flags.engine_config(args, model) for model in args.models]
        run_server("router", partial(serve, flags.router_config(args), process, models, args.workers))


def _bench(args: argparse.Namespace) -> None:
    from trunkline.benches import run_bench

    run_bench(args)


def _chat(args: argparse.Namespace) -> None:
    from trunkline.chat import chat

    chat(
        args.address,
        args.model,
        args.system,
        {"temperature": args.temperature, "max_tokens": args.max_tokens, "seed": args.seed},
    )
