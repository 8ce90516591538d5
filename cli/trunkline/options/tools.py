"""Flags and checks that several of bench, doctor, tune and batch share."""

import argparse
import asyncio
import contextlib
import os
import re
import sys
from pathlib import Path

from trunkline.options.security import client_credentials
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import integer, utf8

MODEL_HELP = "a Hugging Face id or a folder"
DEFAULT_URL = "http://127.0.0.1:8000"
DATASET_FORMATS = "JSONL, ShareGPT or other JSON, OpenAI batch lines, CSV, TSV, Parquet, or text with one prompt a line"


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_served_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="", help="the served model's name; needed only when a server has several")


def add_repeat_flag(parser: argparse.ArgumentParser, text: str, default: int = 3) -> None:
    parser.add_argument(
        "--repeat", type=integer(1, 100), default=default, metavar="N", help=f"{text} (default: {default})"
    )


def add_threads_flag(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--threads", type=integer(1, 1024), metavar="N", help=f"{text} (default: the whole CPU quota)")


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the file of prompts").add_argument
    column_help = "the column or field with the prompts (default: messages, prompt, text or a similar name)"
    add("--column", type=utf8, metavar="NAME", help=column_help)
    add("--encoding", metavar="NAME", help="the file's text encoding (default: detected)")
    add("--raw", action="store_true", help="send each text as a plain prompt, without the chat template")


def refuse_flags(args: argparse.Namespace, reason: str, *names: str) -> None:
    """Fails with "--flag `reason`" if any of the named flags was given."""
    if given := [name for name in names if getattr(args, name)]:
        raise BenchError(f"--{given[0].replace('_', '-')} {reason}")


def model_behind(model: str, args: argparse.Namespace) -> str:
    """Returns `model`, or if that is a router's address, the name of the one model that the router serves."""
    if not re.search(r"://|:[0-9]+(/|$)", model) or os.path.exists(model):
        return model
    from trunkline_loadtest.client.targets import connect_target  # It imports aiohttp, which would slow down --help.

    async def served() -> list[str]:
        async with contextlib.aclosing(await connect_target(model, client_credentials(args))) as target:
            return sorted({each.root or each.name for each in await target.models()})

    if len(names := asyncio.run(served())) != 1:
        raise BenchError(f"{model} serves {', '.join(names) or 'no model'}; give one model in place of the address")
    print(f"{model} serves {names[0]}, so that model is loaded on this machine", file=sys.stderr)
    return names[0]


def check_writable(path: Path, *inputs: Path | None) -> None:
    """Checks an output path before the work starts, so that the result of a long run is not lost."""
    if any(each and each.resolve() == path.resolve() for each in inputs):
        raise BenchError(f"{path} is also an input, and would be overwritten")
    existed = path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise BenchError(f"{path} cannot be written: {error.strerror}") from None
    if not existed:
        path.unlink()
