"""The flags of the commands that are clients of a server."""

import argparse

from trunkline.client import DEFAULT_ADDRESS
from trunkline.values import MODEL_HELP, integer, utf8
from trunkline_loadtest.workloads import WORKLOADS


def add_chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", nargs="?", default=DEFAULT_ADDRESS, metavar="ADDRESS", help="a router's gRPC port (%(default)s)")
    add("--model", default="", help="needed when the router serves several")
    add("--system", type=utf8, metavar="TEXT", help="a system message")
    add("--temperature", type=float, default=0.7, help="(%(default)s)")
    add("--max-tokens", type=integer(1), metavar="N", help="for each answer (the rest of the context)")
    add("--seed", type=integer(-(2**63), 2**63 - 1))


def add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    target_help = (
        f"host:port for Trunkline's gRPC, or an OpenAI-style http(s) URL; several are compared ({DEFAULT_ADDRESS})"
    )
    add("targets", nargs="*", default=[DEFAULT_ADDRESS], metavar="TARGET", help=target_help)
    add("--workload", action="append", choices=list(WORKLOADS), help="may be repeated (all)")
    add("--model", default="", help="needed when a server has several")
    add("--checkpoint", metavar="MODEL", help=f"{MODEL_HELP}, read for the model's shape (the served name)")
    add("--repeat", type=integer(1, 100), default=1, metavar="N", help="report the median of N runs (%(default)s)")
    add("--seed", type=integer(0), help="for the prompts; a seed used before finds them cached (random)")
    add("--threads", type=integer(1, 1024), metavar="N", help="for measuring this machine's limit (all allowed)")
    add("--json", action="store_true", help="print the report as JSON")
