"""`trunkline worker`: one worker, for routers to connect to. `serve` shares its model flags."""

import argparse
import logging
from pathlib import Path

from trunkline.options import security
from trunkline.options.config_file import add_config_file_flag
from trunkline.options.environment import cache_dir
from trunkline.options.from_config import add_config_flags, config_from_args, limit_to
from trunkline.options.vllm.variables import apply_worker_variables
from trunkline.processes.config import MultiNodeConfig, ProcessConfig
from trunkline_protos.flags.fields import Scope
from trunkline_protos.flags.values import utf8
from trunkline_router.chat.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from trunkline_worker.config import BatchingConfig, EngineConfig, ServiceConfig, StartupError, WorkerConfig
from trunkline_worker.config.repository_flags import RepositoryFlags

logger = logging.getLogger(__name__)

MODELS_HELP = "a Hugging Face id, a folder, or an ONNX or PyTorch file"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models_help = f"{MODELS_HELP}; several language models need --max-loaded-models"
    add("models", nargs="*", type=utf8, metavar="MODEL", help=models_help)
    add_config_file_flag(parser)
    pool_help = "the worker pool to join; a worker in the batch pool runs only batch requests (default: %(default)s)"
    add("--pool", choices=("interactive", "batch"), default="interactive", help=pool_help)
    server = parser.add_argument_group("server")
    add_config_flags(server, ProcessConfig)
    add_config_flags(server, ServiceConfig)
    parser.set_defaults(grpc_port=50061, port=8100)  # Not the router's ports, so that both can run on one machine.
    add_model_flags(parser)
    note = "For a worker whose ranks span several machines. You can also start each rank with torchrun."
    add_config_flags(parser.add_argument_group("multi-node", note), MultiNodeConfig)
    security.add_server_flags(parser, "worker")


def run(args: argparse.Namespace) -> None:
    from trunkline.processes import roles
    from trunkline.processes.lifecycle import ServerContext, run_server
    from trunkline.processes.ranks import find_node

    async def serve(context: ServerContext) -> None:
        log_notice(args)
        security.check_worker_is_closed(args)
        # The HTTP port stays plain: on a worker it has only health probes and metrics.
        process = config_from_args(ProcessConfig, args, grpc_tls=security.listening_tls(args))
        service = config_from_args(
            ServiceConfig, args, batch_pool=args.pool == "batch", secret=security.worker_secret(args)
        )
        config = worker_config(args)
        node = find_node(config_from_args(MultiNodeConfig, args), config.engine.num_ranks)
        if node.own_rank == 0:
            await roles.run_worker(config, process, service, context, node=node)
        else:
            await roles.run_follower(config, process, node, context)

    run_server("worker", args.log_format, serve)


def log_notice(args: argparse.Namespace) -> None:
    if args.notice:
        logger.warning("%s", args.notice)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """The groups follow the flags' scopes, so --help shows which models a flag affects."""
    note = (
        "These models answer in one forward pass: embeddings, rerankers, classifiers, and ONNX or PyTorch files. "
        "Models in a repository take their batching settings from config.pbtxt instead."
    )
    groups = {
        Scope.ANY: parser.add_argument_group("all models"),
        Scope.LANGUAGE: parser.add_argument_group("language models"),
        Scope.ONE_SHOT: parser.add_argument_group("one-shot models", note),
    }
    groups[Scope.ONE_SHOT].add_argument(
        "--model-repository",
        type=Path,
        action="append",
        default=[],
        metavar="FOLDER",
        help="serve the models in a Triton model repository; may be repeated",
    )
    add_config_flags(parser.add_argument_group("Triton model repositories"), RepositoryFlags)
    for scope, group in groups.items():
        add_config_flags(group, EngineConfig, scope)
        add_config_flags(group, BatchingConfig, scope)
    limit_to(parser, "tool-call-parser", TOOL_CALL_PARSERS)
    limit_to(parser, "reasoning-parser", REASONING_PARSERS)


def worker_config(args: argparse.Namespace, default_model: str | None = None) -> WorkerConfig:
    models, repositories = tuple(args.models), tuple(args.model_repository)
    if not models and not repositories:
        if default_model is None:
            raise StartupError("give a MODEL or --model-repository")
        models = (default_model,)
    apply_worker_variables(args)
    return WorkerConfig(
        models=models,
        engine=config_from_args(EngineConfig, args, model="", cache_dir=cache_dir(), measures_peaks=True),
        repositories=repositories,
        repository_flags=config_from_args(RepositoryFlags, args),
        batching=config_from_args(BatchingConfig, args),
    )
