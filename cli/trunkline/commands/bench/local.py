"""What the benchmarks that start their own routers and workers have in common."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from trunkline.commands.serve import DEFAULT_MODEL
from trunkline.options.tools import MODEL_HELP
from trunkline_protos.flags.values import utf8

if TYPE_CHECKING:
    from trunkline_loadtest.bench.processes import Program

_MODEL_FLAGS = {
    "generate": ("model", "the language model", DEFAULT_MODEL),
    "embed": ("embedder", "the embedding model, or '' for none", "sentence-transformers/all-MiniLM-L6-v2"),
    "rerank": ("reranker", "the reranker, or '' for none", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}
# The tool makes its own keys and secret, and its traces are of no use to the user's collector.
_NOT_INHERITED = ("VLLM_API_KEY", "TRUNKLINE_API_KEY", "TRUNKLINE_WORKER_SECRET", "OTEL_")


def add_model_flag(parser: argparse.ArgumentParser, default: str = DEFAULT_MODEL) -> None:
    """For a benchmark of one model."""
    parser.add_argument(
        "--model", type=utf8, default=default, metavar="MODEL", help=f"{MODEL_HELP} (default: {default})"
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("models", f"Each is {MODEL_HELP}.")
    for name, text, default in _MODEL_FLAGS.values():
        kind = utf8 if name == "model" else str
        group.add_argument(
            f"--{name}", type=kind, default=default, metavar="MODEL", help=f"{text} (default: {default})"
        )


def models_by_task(args: argparse.Namespace) -> dict[str, str]:
    models = {task: getattr(args, name) for task, (name, _, _) in _MODEL_FLAGS.items()}
    return {task: model for task, model in models.items() if model or task == "generate"}


def attached_program() -> "Program":
    from trunkline_loadtest.bench.processes import Program

    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return Program((sys.executable, "-P", "-m", "trunkline.attached"), environment)
