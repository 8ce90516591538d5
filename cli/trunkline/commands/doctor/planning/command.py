"""The flags of `trunkline doctor --model`, and the steps from them to a printed plan."""

import argparse
import logging
import sys
from collections.abc import Iterable

from trunkline.options.environment import cache_dir
from trunkline.options.tools import refuse_flags
from trunkline.processes.tool import progress
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import BadValueError, duration, integer, number, utf8
from trunkline_worker.config import EngineConfig
from trunkline_worker.telemetry.gpu_specs import GPU_SPECS, GpuSpec

# These need --model.
FLAGS = (
    *("gpu", "context", "gpu_memory_utilization", "rate", "prompt_tokens", "output_tokens", "ttft_p95", "itl_p95"),
    *("price_per_hour", "quantization", "device", "threads", "all"),
)
_CARDS = {spec.name.lower(): spec for spec in GPU_SPECS}
_TABLE_GPUS = ("H100", "A100", "L40S", "L4")
_PLAN_GPUS = ("B200", "H200", "H100", "A100", "RTX-PRO-6000", "L40S", "L4")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("planning a deployment for a model").add_argument
    add("--model", type=utf8, help="a Hugging Face id, a folder or a config.json; no weights are read")
    rate_help = "the requests per second to serve (default: show the smallest deployments, and what they serve)"
    add("--rate", type=number(0.001), metavar="R", help=rate_help)
    tokens = integer(1, 1 << 20)
    add("--prompt-tokens", type=tokens, metavar="N", help="the mean prompt length (default: 1024)")
    add("--output-tokens", type=tokens, metavar="N", help="the mean output length (default: 256)")
    add("--ttft-p95", type=duration, metavar="TIME", help="the target for P95 time to first token, such as 500ms")
    add("--itl-p95", type=duration, metavar="TIME", help="the target for P95 inter-token latency, such as 50ms")
    add(
        "--gpu",
        action="append",
        type=lambda name: _CARDS[name.lower()].name if name.lower() in _CARDS else name,
        choices=[spec.name for spec in GPU_SPECS],
        metavar="GPU",
        help=f"one of {', '.join(spec.name for spec in GPU_SPECS)}; may be repeated (default: those with a price, or "
        f"else {', '.join(_PLAN_GPUS)})",
    )
    price_help = "the hourly price of one GPU, such as H100=2.5, or of one CPU machine; may be repeated"
    add("--price-per-hour", action="append", type=_price, metavar="[GPU=]PRICE", help=price_help)
    add(
        "--quantization",
        action="append",
        choices=("none", "fp8", "int8", "int4"),
        help="the weights to consider; may be repeated (default: none and fp8, or only none on a CPU)",
    )
    device_help = "cpu plans for machines like this one, after timing its CPU (default: cuda)"
    add("--device", choices=("cuda", "cpu"), help=device_help)
    add("--threads", type=integer(1, 1024), metavar="N", help="with --device cpu, a worker's threads (default: all)")
    context_help = (
        "the prompt and output tokens of each request together, in place of the two lengths (default for --all: 4096, "
        "or the model's limit if smaller)"
    )
    add("--context", type=integer(1), metavar="N", help=context_help)
    fraction_help = f"the fraction of each GPU's memory to use (default: {EngineConfig.gpu_memory_utilization})"
    add("--gpu-memory-utilization", type=number(0.01, 1), metavar="FRACTION", help=fraction_help)
    add("--all", action="store_true", help="also list the memory and peak speed of each precision and parallel size")


def run(args: argparse.Namespace) -> None:
    """Exits with status 1 if there is no plan for --rate."""
    on_cpu = args.device == "cpu"
    if on_cpu:
        refuse_flags(args, "does not apply to --device cpu", "gpu", "gpu_memory_utilization", "all")
    else:
        refuse_flags(args, "needs --device cpu", "threads")
    if args.context:
        refuse_flags(args, "and --context both set a request's length; give one", "prompt_tokens", "output_tokens")
    prices = _prices(args)

    from trunkline.commands.doctor import sizing
    from trunkline.commands.doctor.planning import candidates, cpu, report, search
    from trunkline.commands.doctor.planning.question import Question, read_model
    from trunkline_loadtest.bench.sweep.load import LatencyGoal
    from trunkline_worker.core.scheduling import pacing

    pacing.logger.setLevel(logging.ERROR)  # Simulated workers would warn of plans that are then rejected.
    model = read_model(args.model)
    question = Question(
        model=model,
        lengths=model.lengths(args.prompt_tokens, args.output_tokens, args.context),
        rate=args.rate,
        goal=LatencyGoal(args.ttft_p95, args.itl_p95),
        prices=prices,
        quantizations=model.quantizations(args.quantization, default=("",) if on_cpu else ("", "fp8")),
        memory_share=args.gpu_memory_utilization or EngineConfig.gpu_memory_utilization,
    )
    if on_cpu:
        choices = cpu.cpu_candidates(question, args.threads, cache_dir(), progress)
    else:
        choices = candidates.gpu_candidates(question, _cards(args.gpu or prices or _PLAN_GPUS))
    advice = search.advise(question, choices)

    table = None
    if args.all or args.json:
        context = question.lengths.total if args.prompt_tokens or args.output_tokens else args.context
        cards = [] if on_cpu else _cards(args.gpu or prices or _TABLE_GPUS)
        table = sizing.size_model(args.model, model.config, cards, context, question.memory_share, model.folder)
    if table and args.json:
        print(sizing.to_json(table, report.to_fields(question, advice)))
    else:
        print(report.to_text(question, advice) + (f"\n\n{sizing.to_table(table)}" if table else ""))
    if args.rate and not advice.plans:
        sys.exit(1)


def _cards(names: Iterable[str]) -> list[GpuSpec]:
    return [_CARDS[name.lower()] for name in dict.fromkeys(names)]


def _price(text: str) -> tuple[str, float]:
    name, _, price = text.rpartition("=")
    if name and name.lower() not in _CARDS:
        raise BadValueError(name, "one of the GPUs that --gpu takes")
    return name and _CARDS[name.lower()].name, number(1e-6)(price)


def _prices(args: argparse.Namespace) -> dict[str, float]:
    """Every device that is compared has a price, or none has."""
    devices = ["CPU"] if args.device == "cpu" else list(dict.fromkeys(args.gpu or ()))
    prices: dict[str, float] = {}
    for given, price in args.price_per_hour or ():
        if not given and len(devices) != 1:
            raise BenchError(f"--price-per-hour {price:g} needs exactly one --gpu; otherwise write H100={price:g}")
        name = given or devices[0]
        if devices and name not in devices:
            raise BenchError(f"--price-per-hour names {name}, but the plan is for {', '.join(devices)}")
        if prices.setdefault(name, price) != price:
            raise BenchError(f"--price-per-hour gives {name} two prices")
    if prices and (unpriced := [name for name in devices if name not in prices]):
        raise BenchError(f"--gpu {unpriced[0]} has no price; add --price-per-hour {unpriced[0]}=PRICE")
    return prices
