"""`trunkline router`: a router for workers that run elsewhere. `serve` shares its routing flags."""

import argparse

from trunkline.options import security
from trunkline.options.from_config import add_config_flags, config_from_args
from trunkline.options.values import worker_address
from trunkline.options.vllm.variables import apply_router_variables
from trunkline.processes.config import ProcessConfig
from trunkline_protos.flags.values import integer
from trunkline_protos.transport.channels import Credentials
from trunkline_router.config import DNS_SCHEME, AdmissionConfig, CorsConfig, RouterConfig
from trunkline_worker.config import StartupError

MAX_ROUTER_PROCESSES = 64


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worker",
        action="extend",
        nargs="+",
        type=worker_address,
        required=True,
        metavar="ADDRESS",
        help=f"a worker's host:port, or {DNS_SCHEME}name:port for every address that the name resolves to; "
        "may be repeated",
    )
    add_config_flags(parser.add_argument_group("server"), ProcessConfig)
    add_routing_flags(parser)
    security.add_server_flags(parser, "router")


def run(args: argparse.Namespace) -> None:
    from trunkline.processes.lifecycle import ServerContext, run_server
    from trunkline.processes.roles import run_router

    async def serve(context: ServerContext) -> None:
        process = process_config(args)
        config = router_config(args, security.worker_credentials(args))
        await run_router(config, process, args.api_server_count, args.worker, context)

    run_server("router", args.log_format, serve)


def add_routing_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("routing and admission", "With several routers, each applies these on its own.")
    group.add_argument(
        "--api-server-count",
        type=integer(1, MAX_ROUTER_PROCESSES),
        default=1,
        metavar="N",
        help="the number of router processes behind the ports, each of which uses up to one core; they share rate "
        "and queue limits (default: %(default)s)",
    )
    add_config_flags(group, RouterConfig)
    add_config_flags(group, AdmissionConfig)
    cors = parser.add_argument_group("CORS", "Off by default. A LIST is JSON, or values with commas between them.")
    add_config_flags(cors, CorsConfig)


def process_config(args: argparse.Namespace) -> ProcessConfig:
    tls = security.listening_tls(args)
    return config_from_args(ProcessConfig, args, grpc_tls=tls, http_tls=tls)


def router_config(args: argparse.Namespace, worker_credentials: Credentials | None = None) -> RouterConfig:
    admission, accounts = config_from_args(AdmissionConfig, args), security.accounts(args)
    apply_router_variables(args)
    try:
        return config_from_args(
            RouterConfig,
            args,
            admission=admission,
            cors=config_from_args(CorsConfig, args),
            accounts=accounts,
            worker_credentials=worker_credentials or Credentials(),
        )
    except ValueError as error:  # Each flag is valid, but two of them conflict.
        raise StartupError(str(error)) from None
