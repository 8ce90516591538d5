"""The `trunkline` command. Each command imports only what it runs, so the router never loads torch."""

import argparse
import os
import sys
from functools import partial

from trunkline import flags
from trunkline_protos.errors import TrunklineError
from trunkline_worker.config import StartupError


def main() -> None:
    args = flags.build_parser().parse_args()
    try:
        {"chat": _chat, "bench": _bench}.get(args.command, _server)(args)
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


def _chat(args: argparse.Namespace) -> None:
    from trunkline.chat import chat

    chat(
        args.address,
        args.model,
        args.system,
        {"temperature": args.temperature, "max_tokens": args.max_tokens, "seed": args.seed},
    )


def _bench(args: argparse.Namespace) -> None:
    from trunkline_loadtest import bench, report
    from trunkline_loadtest.targets import BenchError
    from trunkline_loadtest.workloads import WORKLOADS

    config = bench.BenchConfig(
        targets=args.targets,
        workloads=[WORKLOADS[name] for name in dict.fromkeys(args.workload or WORKLOADS)],
        model=args.model,
        checkpoint=args.checkpoint,
        repeat=args.repeat,
        seed=args.seed,
        threads=args.threads,
        cache_dir=flags.cache_dir(),
        api_key=os.environ.get("TRUNKLINE_BENCH_API_KEY"),
    )
    try:
        result = bench.run(config, lambda line: print(line, file=sys.stderr))
    except BenchError as error:
        sys.exit(f"trunkline: error: {error}")
    print(report.to_json(result) if args.json else report.to_table(result))
