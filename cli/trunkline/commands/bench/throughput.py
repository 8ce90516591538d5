"""`trunkline bench`: the throughput and latency of one or more servers on the standard workloads."""

import argparse
from pathlib import Path

from trunkline.client import DEFAULT_ADDRESS
from trunkline.options.environment import cache_dir
from trunkline.options.security import add_client_flags, client_credentials
from trunkline.options.tools import MODEL_HELP, add_json_flag, add_repeat_flag, add_served_model_flag, add_threads_flag
from trunkline.processes.tool import progress, set_up_tool
from trunkline_loadtest.bench.synthetic.workloads import STANDARD, WORKLOADS
from trunkline_protos.flags.values import integer


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "targets",
        nargs="*",
        default=[DEFAULT_ADDRESS],
        metavar="TARGET",
        help="the host:port of a Trunkline gRPC server, or the URL of an OpenAI-compatible server; give several to "
        f"compare them (default: {DEFAULT_ADDRESS})",
    )
    workload_help = f"a workload to run; may be repeated (default: {', '.join(STANDARD)})"
    add("--workload", action="append", choices=list(WORKLOADS), help=workload_help)
    add_served_model_flag(parser)
    checkpoint_help = f"{MODEL_HELP} to read the model's dimensions from (default: the served model's name)"
    add("--checkpoint", metavar="MODEL", help=checkpoint_help)
    add_repeat_flag(parser, "report the median of N runs", default=1)
    seed_help = "the random seed for the prompts; repeating a seed hits the server's prefix cache (default: random)"
    add("--seed", type=integer(0), help=seed_help)
    add_threads_flag(parser, "the number of threads for measuring this machine's peak speed")
    modules_help = "also run each workload spread over these served LoRA adapters, and compare it with the base model"
    add("--lora-modules", nargs="+", default=[], metavar="NAME", help=modules_help)
    folder_help = "the same with random adapters, which are kept in the server's --lora-dir for the length of the run"
    add("--lora-dir", type=Path, metavar="FOLDER", help=folder_help)
    count_help = "the number of random adapters for --lora-dir (default: %(default)s)"
    add("--num-adapters", type=integer(1, 4096), default=16, metavar="N", help=count_help)
    add("--lora-rank", type=integer(1, 512), default=16, metavar="N", help="their rank (default: %(default)s)")
    add_json_flag(parser)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> None:
    set_up_tool()
    from trunkline_loadtest.bench import report, throughput

    config = throughput.BenchConfig(
        targets=args.targets,
        workloads=[WORKLOADS[name] for name in dict.fromkeys(args.workload or STANDARD)],
        model=args.model,
        checkpoint=args.checkpoint,
        repeat=args.repeat,
        seed=args.seed,
        threads=args.threads,
        cache_dir=cache_dir(),
        credentials=client_credentials(args),
        adapters=tuple(args.lora_modules),
        lora_dir=args.lora_dir,
        num_random_adapters=args.num_adapters,
        lora_rank=args.lora_rank,
    )
    result = throughput.run(config, progress)
    print(report.to_json(result) if args.json else report.to_table(result))
