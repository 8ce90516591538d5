"""`trunkline bench quality`: how far quantization moves a model's predictions on the user's own text."""

import argparse
from dataclasses import replace
from pathlib import Path

from trunkline.options.environment import cache_dir
from trunkline.options.tools import MODEL_HELP, add_json_flag, add_threads_flag
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.datasets.text import UNDECODED, open_text
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import device_name, integer, utf8
from trunkline_worker.config import EngineConfig

_WEIGHT_TYPES = ("int8", "fp8", "int4")
_KV_CACHE_TYPES = ("int8", "fp8")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=utf8, metavar="MODEL", help=f"the unquantized model: {MODEL_HELP}")
    add("--text", type=Path, required=True, metavar="FILE", help="text that is typical of your prompts and answers")
    add("--encoding", metavar="NAME", help="the file's text encoding (default: detected)")
    max_tokens_help = "score only the first N tokens of the text (default: %(default)s)"
    add("--max-tokens", type=integer(2, 1 << 20), default=8192, metavar="N", help=max_tokens_help)
    add("--device", type=device_name, default="auto", help="auto, cpu, cuda or cuda:N (default: %(default)s)")
    add_threads_flag(parser, "the number of CPU threads")
    add_json_flag(parser)

    note = "Each flag may be repeated. If none is given, every weight type and KV cache type is measured."
    add = parser.add_argument_group("variants to compare with MODEL", note).add_argument
    add("--quantization", action="append", default=[], choices=_WEIGHT_TYPES, help="quantize the weights")
    add("--kv-cache-dtype", action="append", default=[], choices=_KV_CACHE_TYPES, help="quantize the KV cache")
    add("--checkpoint", action="append", default=[], type=utf8, metavar="MODEL", help="a quantized checkpoint")


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline_loadtest.bench import quality

    with open_text(args.text, args.encoding, progress) as file:
        text = file.read(quality.characters_needed(args.max_tokens))
    if UNDECODED.search(text) or "\0" in text:
        raise BenchError(f"{args.text} is not text in the encoding {file.encoding}")
    baseline = EngineConfig(args.model, cache_dir(), device=args.device, threads=args.threads)
    variants = _variants(args, baseline)
    results = []
    try:
        for result in quality.compare(baseline, variants, text, args.max_tokens, progress):
            results.append(result)  # One at a time, so that an interrupted run still prints the finished ones.
    finally:
        if results:
            print(quality.to_json(results, len(results) > len(variants)) if args.json else quality.to_table(results))


def _variants(args: argparse.Namespace, baseline: EngineConfig) -> dict[str, EngineConfig]:
    weight_types, kv_cache_types = args.quantization, args.kv_cache_dtype
    if not (weight_types or kv_cache_types or args.checkpoint):
        weight_types, kv_cache_types = _WEIGHT_TYPES, _KV_CACHE_TYPES
    variants = {f"{name} weights": replace(baseline, quantization=name) for name in weight_types}
    variants |= {f"{name} KV": replace(baseline, kv_cache_dtype=name) for name in kv_cache_types}
    return variants | {name: replace(baseline, model=name) for name in args.checkpoint}
