"""The `trunkline` command. Only the chosen subcommand's module is imported, so the router never loads torch."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import version

from trunkline.options.command_line import UsageError, parse_plain_flags, parse_server_flags
from trunkline_loadtest.errors import BenchError
from trunkline_protos.errors import TrunklineError
from trunkline_protos.transport.tls import TlsError
from trunkline_worker.config import StartupError

# Each command's module in trunkline.commands, and its description. A module has `add_flags(parser)` and `run(args)`.
COMMANDS = {
    "serve": ("serve", "Serve models on this machine: run a router and its workers."),
    "router": ("router", "Run only a router, in front of workers that run elsewhere."),
    "worker": ("worker", "Run only a worker, for routers to connect to."),
    "chat": ("chat.command", "Chat with a served model in the terminal."),
    "bench": ("bench.throughput", "Measure a server's throughput and latency."),
    "bench sweep": ("bench.sweep", "Chart latency against throughput as the load grows, for one server or several."),
    "bench quality": ("bench.quality", "Measure the accuracy, speed and memory of quantized weights and KV cache."),
    "bench embed": ("bench.embed", "Compare an embedding server under load with other servers and an offline loop."),
    "bench fleet": ("bench.fleet", "Simulate a fleet with the real router and scheduler, and modelled step times."),
    "bench router": ("bench.router", "Measure the router's overhead, using fake workers that take no time."),
    "bench gpu-step": ("bench.gpu_step", "Measure the host's share of a GPU's step, with a driver that does nothing."),
    "bench scheduler": ("bench.scheduler", "Measure the overhead of the scheduler and radix cache, with a fake model."),
    "bench isolation": ("bench.isolation", "Measure what costly requests cost, and how they delay another tenant."),
    "bench offloading": ("bench.offloading", "Measure what KV offloading to host memory and disk gains and costs."),
    "bench images": ("bench.images", "Measure chats about images, against transformers and beside text streams."),
    "bench chaos": ("bench.chaos", "Check that no answer fails or changes as local workers are killed and frozen."),
    "doctor": ("doctor.command", "Find a deployment's bottleneck, or estimate the GPUs that a model needs."),
    "tune": ("tune.command", "Find the settings with the highest throughput within a latency target."),
    "batch": ("batch.command", "Generate, embed, rerank or classify every row of a file, offline."),
}


def main() -> None:
    try:
        args = parse_arguments(sys.argv[1:])
        args.run(args)
    except UsageError as error:
        print(f"trunkline: error: {error}", file=sys.stderr)
        sys.exit(2)  # As argparse does.
    except (TrunklineError, StartupError, TlsError, BenchError) as error:
        sys.exit(f"trunkline: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Finds the command here, because argparse cannot tell `bench sweep` from `bench TARGET`."""
    commands = [name.split() for name in COMMANDS]
    for words in (arguments[:2], arguments[:1]):
        if words in commands:
            parser, rest = command_parser(" ".join(words)), arguments[len(words) :]
            parse = parse_server_flags if parser.get_default("has_config_file") else parse_plain_flags
            return parse(parser, rest)
    _overview_parser().parse_args(arguments)  # This exits after printing the help, the version or an error.
    raise StartupError("COMMAND must be the first argument")


def command_parser(name: str) -> argparse.ArgumentParser:
    module_name, description = COMMANDS[name]
    module = import_module(f"trunkline.commands.{module_name}")
    parser = argparse.ArgumentParser(f"trunkline {name}", description=description, allow_abbrev=False)
    if variants := [each.split()[1] for each in COMMANDS if each.startswith(f"{name} ")]:
        parser.epilog = f"See also `trunkline {name} NAME --help`, where NAME is one of {', '.join(variants)}."
    parser.set_defaults(run=module.run)
    module.add_flags(parser)
    return parser


def _overview_parser() -> argparse.ArgumentParser:
    description = "An inference server with OpenAI and gRPC APIs. See `trunkline COMMAND --help` for a command's flags."
    parser = argparse.ArgumentParser("trunkline", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"trunkline {version('trunkline')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, text) in COMMANDS.items():
        if " " not in name:
            commands.add_parser(name, help=text)
    return parser
