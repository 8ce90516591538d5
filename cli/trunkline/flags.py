"""The command line's flags, and the configs that they become."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

from trunkline.client import DEFAULT_ADDRESS
from trunkline_loadtest.workloads import WORKLOADS
from trunkline_router.config import DNS_SCHEME, RouterConfig
from trunkline_worker.config import EngineConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "fp16": "float16", "fp32": "float32", "bf16": "bfloat16"}
_MODEL_HELP = "a Hugging Face id or a folder"


def _integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,20}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
        return text

    return parse


def _worker_address(text: str) -> str:
    _matching(rf"({DNS_SCHEME})?([\w.-]+|\[[\w:.%]+\]):[0-9]+", f"host:port or {DNS_SCHEME}name:port")(text)
    _integer(1, 65535)(text.rpartition(":")[2])
    return text


def _add_listening(parser: argparse.ArgumentParser, grpc_port: int, http_port: int) -> None:
    add = parser.add_argument_group("listening").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add(
        "--grpc-port",
        type=_integer(0, 65535),
        default=grpc_port,
        metavar="PORT",
        help="0 takes a free one (%(default)s)",
    )
    add("--port", type=_integer(0, 65535), default=http_port, help="for /health, /live and /metrics (%(default)s)")


def _add_routing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("routing").add_argument
    queue_help = "requests that may wait for each model; each choice counts (%(default)s)"
    add(
        "--max-queued-requests",
        type=_integer(0),
        default=RouterConfig.max_queued_requests,
        metavar="N",
        help=queue_help,
    )


def _add_engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument

    def count(flag: str, text: str, high: int = 2**31 - 1) -> None:
        add(flag, type=_integer(1, high), metavar="N", help=text)

    def dtype(flag: str, text: str) -> None:
        add(flag, type=lambda name: _DTYPE_ALIASES.get(name, name), choices=_DTYPES, default="auto", help=text)

    add("--served-model-name", metavar="NAME", help="the name that clients use (MODEL)")
    devices = "auto, cpu, cuda or cuda:N"
    add("--device", type=_matching(r"auto|cpu|cuda(:[0-9]{1,2})?", devices), default="auto", help=f"{devices} (auto)")
    add("--kernels", choices=("auto", "numba", "torch"), default="auto", help="auto is numba on a CPU, torch on a GPU")
    dtype("--dtype", "of the weights; auto keeps the checkpoint's")
    dtype("--kv-cache-dtype", "auto is 16 bits wide for 16-bit weights")
    count("--kv-cache-tokens", "the KV pool's size (from the memory available)")
    count("--max-model-len", "the context limit (the model's, or the pool's size if that is less)")
    count("--max-num-seqs", "sequences in a batch (64 on a CPU, 256 on a GPU)", 16384)
    count("--max-num-batched-tokens", "tokens in a step (512 on a CPU, 2048 on a GPU)", 2**20)
    count("--threads", "for each worker (the CPUs that the quota allows, shared among the workers)", 1024)


def _add_chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", nargs="?", default=DEFAULT_ADDRESS, metavar="ADDRESS", help="a router's gRPC port (%(default)s)")
    add("--model", default="", help="needed when the router serves several")
    add("--system", metavar="TEXT", help="a system message")
    add("--temperature", type=float, default=0.7, help="(%(default)s)")
    add("--max-tokens", type=_integer(1), metavar="N", help="for each answer (the rest of the context)")
    add("--seed", type=_integer(-(2**63), 2**63 - 1))


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    target_help = (
        f"host:port for Trunkline's gRPC, or an OpenAI-style http(s) URL; several are compared ({DEFAULT_ADDRESS})"
    )
    add("targets", nargs="*", default=[DEFAULT_ADDRESS], metavar="TARGET", help=target_help)
    add("--workload", action="append", choices=list(WORKLOADS), help="may be repeated (all)")
    add("--model", default="", help="needed when a server has several")
    add("--checkpoint", metavar="MODEL", help=f"{_MODEL_HELP}, read for the model's shape (the served name)")
    add("--repeat", type=_integer(1, 100), default=1, metavar="N", help="report the median of N runs (%(default)s)")
    add("--seed", type=_integer(0), help="for the prompts; a seed used before finds them cached (random)")
    add("--threads", type=_integer(1, 1024), metavar="N", help="for measuring this machine's limit (all allowed)")
    add("--json", action="store_true", help="print the report as JSON")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trunkline", description="An inference server.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"trunkline {version('trunkline')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    serve = command("serve", "Run a router and its workers on this machine.")
    serve.add_argument(
        "models", nargs="*", default=[DEFAULT_MODEL], metavar="MODEL", help=f"{_MODEL_HELP} ({DEFAULT_MODEL})"
    )
    serve.add_argument("--workers", type=_integer(1, 256), default=1, metavar="N", help="for each model (%(default)s)")
    _add_listening(serve, 50051, 8000)
    _add_routing(serve)
    _add_engine(serve)

    router = command("router", "Run a router for workers that run elsewhere.")
    worker_help = f"host:port, or {DNS_SCHEME}name:port for every address of a name; may be repeated"
    router.add_argument(
        "--worker", action="extend", nargs="+", type=_worker_address, required=True, metavar="ADDRESS", help=worker_help
    )
    _add_listening(router, 50051, 8000)
    _add_routing(router)

    worker = command("worker", "Run one worker.")
    worker.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_listening(worker, 50061, 8100)
    _add_engine(worker)

    _add_chat(command("chat", "Chat with a served model in the terminal."))
    _add_bench(command("bench", "Measure a server's speed."))
    return parser


def cache_dir() -> Path:
    if explicit := os.environ.get("TRUNKLINE_CACHE_DIR"):
        return Path(explicit)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trunkline"


def engine_config(args: argparse.Namespace, model: str) -> EngineConfig:
    given = {field.name: getattr(args, field.name) for field in fields(EngineConfig) if field.name in args}
    given.update(model=model, cache_dir=cache_dir())
    return EngineConfig(**given)


def router_config(args: argparse.Namespace) -> RouterConfig:
    return RouterConfig(
        **{field.name: getattr(args, field.name) for field in fields(RouterConfig) if field.name in args}
    )
