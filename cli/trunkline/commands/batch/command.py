"""`trunkline batch`: its flags, and the summary that it prints."""

import argparse
import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import uvloop

from trunkline.commands.batch.job import BatchConfig, Job, Summary
from trunkline.commands.serve import temporary_server_flags
from trunkline.options.config_file import read_config
from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import DATASET_FORMATS, MODEL_HELP, add_dataset_flags, add_json_flag, refuse_flags
from trunkline.processes.temporary_server import temporary_server
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.datasets.rows import DatasetSource
from trunkline_loadtest.datasets.template import Template
from trunkline_loadtest.datasets.text import open_text
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import BadValueError, integer, json_object, number, utf8

_SUMMARY_VERSION = 1
_SCHEMA_CHARACTERS = 1 << 20  # Enough to see that a file is over the limit on a flag's JSON.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help=DATASET_FORMATS)
    output_help = "a .csv, .tsv or .parquet table of the input's columns and the answers, or else JSONL"
    add("output", type=Path, metavar="OUTPUT", help=f"{output_help}; an unfinished run is resumed")
    add("--url", help="a running router's URL or gRPC address (default: start a server for this run)")
    add("--model", type=utf8, help=f"the model to serve for this run, as {MODEL_HELP}; with --url, the served name")
    add("--config", type=Path, metavar="FILE", help="a YAML file of `trunkline serve` flags for this run's server")
    concurrency_help = "the maximum number of requests in flight (default: %(default)s)"
    add("--concurrency", type=integer(1, 10_000), default=BatchConfig.concurrency, metavar="N", help=concurrency_help)
    add_json_flag(parser)

    add = parser.add_argument_group("making a request from each row").add_argument
    template_help = "the prompt, with {column} for each cell to insert; write a literal brace as {{ or }}"
    add("--prompt-template", type=Template.parse, metavar="TEXT", help=template_help)
    add("--system", type=utf8, metavar="TEXT", help="the system message, for rows that have none")
    id_help = "the column of ids: a JSONL output's custom_id, and always text in a CSV output"
    add("--id-column", type=utf8, metavar="NAME", help=id_help)
    schema_help = "a JSON Schema for the answers, as a file or as JSON; in a table, its fields become columns"
    add("--json-schema", type=utf8, metavar="SCHEMA", help=schema_help)
    query_help = "for a reranker, the query to score each row's text against; it may use {column} (default: {query})"
    add("--query", type=Template.parse, metavar="TEXT", help=query_help)
    add("--truncate", action="store_true", help="shorten a text that is too long for the model, instead of failing it")

    add = parser.add_argument_group("sampling", "These apply to rows that do not set their own.").add_argument
    max_tokens_help = "the maximum number of output tokens (default: the rest of the context, or 16 with --raw)"
    add("--max-tokens", type=integer(1), metavar="N", help=max_tokens_help)
    add("--temperature", type=number(0, 2), metavar="T", help="the sampling temperature (default: 1)")
    add("--seed", type=integer(-(2**63), 2**63 - 1), help="the sampling seed (default: random)")
    add_dataset_flags(parser)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    config = _batch_config(args)
    server_flags = temporary_server_flags(args.config) if args.config else []
    with contextlib.closing(Job(config, progress)) as job:
        summary = job.summary
        if summary.resumed:
            progress(f"Resuming: {summary.resumed:,} of {summary.rows:,} rows are done")
        try:
            if not summary.complete:
                uvloop.run(_send_rows(args, server_flags, job))
            job.finish()
        except KeyboardInterrupt:
            progress("Run the same command again to resume.")
            raise
        finally:
            content = {"format": "trunkline.batch-summary", "version": _SUMMARY_VERSION, **asdict(summary)}
            print(json.dumps(content, indent=2) if args.json else _describe(summary))
    if summary.rows and summary.failed == summary.rows:
        raise BenchError(f"every row failed; the errors are in {config.output}")


def _batch_config(args: argparse.Namespace) -> BatchConfig:
    if args.url:
        refuse_flags(args, "configures the server that batch starts, so it cannot be used with --url", "config")
    elif not args.model:
        raise BenchError("give --url for a running server, or --model to start one")
    if args.prompt_template:
        refuse_flags(args, "cannot be used with --prompt-template, which names its own columns", "column")
        if not args.prompt_template.columns:
            raise BenchError("--prompt-template has no {column}, so every row would get the same prompt")
    if args.raw:
        refuse_flags(args, "needs the chat template, so it cannot be used with --raw", "system")
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
    return BatchConfig(
        source=DatasetSource(args.input, args.column, args.encoding, args.prompt_template, args.id_column, args.query),
        output=args.output,
        model=args.model or "",
        raw=args.raw,
        defaults={name: value for name, value in sampling.items() if value is not None},
        system=args.system,
        schema=_read_schema(args.json_schema) if args.json_schema else None,
        truncate=args.truncate,
        concurrency=args.concurrency,
        server_flags=read_config(args.config) if args.config else {},
    )


def _read_schema(text: str) -> dict[str, Any]:
    if not text.lstrip().startswith("{"):
        with open_text(Path(text), None, progress) as file:
            text = file.read(_SCHEMA_CHARACTERS)
    try:
        schema = json_object(text)
    except BadValueError as error:
        raise BenchError(f"--json-schema: {error}") from None
    if ("type" not in schema and "schema" in schema) or schema.get("type") == "json_schema":
        raise BenchError("--json-schema takes the schema itself, not the response_format that holds it")
    return schema


async def _send_rows(args: argparse.Namespace, server_flags: list[str], job: Job) -> None:
    from trunkline.commands.batch.runner import BatchRunner
    from trunkline_loadtest.client.addresses import http_address
    from trunkline_loadtest.client.http import HttpServer

    async with contextlib.AsyncExitStack() as stack:
        url, credentials = args.url, client_credentials(args)
        if url:
            url = await http_address(url, credentials)
        else:
            progress(f"Starting a server for {args.model}")
            url, credentials = await stack.enter_async_context(
                temporary_server([args.model, *server_flags, f"--served-model-name={args.model}"])
            )
        server = await stack.enter_async_context(contextlib.aclosing(HttpServer(url, credentials, keep_alive=True)))
        await BatchRunner(job, server, progress).run()


def _describe(summary: Summary) -> str:
    text = f"{summary.done:,} of {summary.rows:,} rows are done, {summary.failed:,} of them with an error."
    if summary.seconds and summary.prompt_tokens:
        tokens = summary.completion_tokens or summary.prompt_tokens
        cached = summary.cached_tokens / summary.prompt_tokens
        speed = f"{tokens / summary.seconds:,.0f} {'output' if summary.completion_tokens else 'input'} tokens/s"
        text += f" This run took {summary.seconds:.1f} s, at {speed}, with {cached:.0%} of prompt tokens cached."
    return f"{text} The first error was in {summary.first_error}" if summary.first_error else text
