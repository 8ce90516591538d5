"""The flags of `trunkline doctor`, which either watches a running deployment or sizes one for a model."""

import argparse

import uvloop

from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import DEFAULT_URL, MODEL_HELP, add_json_flag, refuse_flags
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import integer, number, utf8
from trunkline_worker.config import EngineConfig
from trunkline_worker.telemetry.gpu_specs import GPU_SPECS

_DEFAULT_SECONDS = 20
_DEFAULT_GPUS = ("H100", "A100", "L40S", "L4")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("finding the bottleneck of a running deployment").add_argument
    url_help = "the URL of vLLM, SGLang or Triton, or a Trunkline router's URL or gRPC address"
    add("url", nargs="?", metavar="URL", help=f"{url_help} (default: {DEFAULT_URL})")
    add("--seconds", type=number(1, 3600), help=f"how long to watch its metrics (default: {_DEFAULT_SECONDS})")
    add("--metrics-url", type=utf8, metavar="URL", help="where the server's metrics are, if not at URL/metrics")
    add("--dcgm-url", type=utf8, metavar="URL", help="a DCGM exporter on the server's machine, for its GPUs' activity")
    gpu_help = "the index or UUID of a GPU that the server uses; may be repeated (default: all of the exporter's)"
    add("--dcgm-gpu", action="append", type=utf8, metavar="ID", help=gpu_help)

    add = parser.add_argument_group("sizing a deployment for a model").add_argument
    add("--model", type=utf8, help=f"{MODEL_HELP}; only its config.json is read")
    gpu_names = {spec.name.lower(): spec.name for spec in GPU_SPECS}
    add(
        "--gpu",
        action="append",
        type=lambda name: gpu_names.get(name.lower(), name),
        choices=list(gpu_names.values()),
        metavar="GPU",
        help=f"one of {', '.join(gpu_names.values())}; may be repeated (default: {', '.join(_DEFAULT_GPUS)})",
    )
    context_help = "the prompt and output tokens of each request (default: 4096, or the model's limit if smaller)"
    add("--context", type=integer(1), metavar="N", help=context_help)
    fraction_help = f"the fraction of each GPU's memory to use (default: {EngineConfig.gpu_memory_utilization})"
    add("--gpu-memory-utilization", type=number(0.01, 1), metavar="FRACTION", help=fraction_help)
    add_json_flag(parser)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    if not args.model:
        refuse_flags(args, "needs --model", "gpu", "context", "gpu_memory_utilization")
        _watch(args)
    elif args.url or args.seconds:
        raise BenchError("give a URL to watch or a --model to size, not both")
    else:
        refuse_flags(args, "cannot be used with --model", "metrics_url", "dcgm_url", "dcgm_gpu")
        _size(args)


def _watch(args: argparse.Namespace) -> None:
    """When interrupted, this still reports on the metrics that it has read."""
    from trunkline.commands.doctor.external.source import Options
    from trunkline.commands.doctor.watch import Watch

    if not args.dcgm_url:
        refuse_flags(args, "needs --dcgm-url", "dcgm_gpu")
    options = Options(metrics_url=args.metrics_url, dcgm_url=args.dcgm_url, dcgm_gpus=args.dcgm_gpu or [])
    watch = Watch(args.url or DEFAULT_URL, client_credentials(args), options)
    try:
        uvloop.run(watch.run(args.seconds or _DEFAULT_SECONDS, progress))
    finally:
        if report := watch.report(as_json=args.json):
            print(report)


def _size(args: argparse.Namespace) -> None:
    from trunkline.commands.doctor import sizing
    from trunkline_worker.models.settings import Settings
    from trunkline_worker.models.weights.hub import fetch
    from trunkline_worker.models.weights.quantized_config import MODELOPT_FILE

    folder = fetch(args.model, ["config.json", MODELOPT_FILE])
    config = Settings.read(folder / "config.json")
    gpus = [spec for name in dict.fromkeys(args.gpu or _DEFAULT_GPUS) for spec in GPU_SPECS if spec.name == name]
    fraction = args.gpu_memory_utilization or EngineConfig.gpu_memory_utilization
    result = sizing.size_model(args.model, config, gpus, args.context, fraction, folder)
    print(sizing.to_json(result) if args.json else sizing.to_table(result))
