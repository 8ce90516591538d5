"""Runs `trunkline tune`: sets up the search with real servers, and writes the best settings to files."""

import argparse
import contextlib
import math
import os
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop

from trunkline.commands.tune import axes, outputs
from trunkline.commands.tune.search import Axis, Search, Setting, Tuning
from trunkline.options.config_file import as_arguments, read_config, to_config
from trunkline.options.tools import check_writable, refuse_flags
from trunkline.options.traffic import traffic_config, traffic_seed
from trunkline.processes.temporary_server import temporary_server
from trunkline.processes.tool import progress
from trunkline_kernels.driver import DRIVER
from trunkline_loadtest.bench.sweep.load import LatencyGoal
from trunkline_loadtest.bench.sweep.traffic import Traffic
from trunkline_loadtest.client.targets import GENERATE, OpenAITarget, Target
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.fields import flags_of
from trunkline_protos.flags.values import BadValueError, switch
from trunkline_worker.config import BatchingConfig, EngineConfig
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.oneshot.loading.kinds import find_kind
from trunkline_worker.resources import count_threads

_PARALLEL_SIZES = ("tensor-parallel-size", "pipeline-parallel-size")


def tune(args: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * args.minutes
    goal = LatencyGoal(first_token=args.ttft_p95, inter_token=args.itl_p95)
    if not (goal.first_token or goal.inter_token):
        raise BenchError("give a latency target: --ttft-p95, --itl-p95 or both")
    values_path = args.output.with_name(f"{args.output.stem}.values.yaml")
    for path in (args.output, values_path):
        check_writable(path, args.prompts, args.config)
    fixed = _read_fixed_flags(args.config) if args.config else {}
    traffic = Traffic(traffic_config(args), find_kind(args.model, _hub_options(args.model, fixed)).value, progress)
    num_gpus = 0 if fixed.get("device") == "cpu" else DRIVER.count()
    if traffic.task == GENERATE:
        all_axes = _language_axes(args, goal, fixed, num_gpus)
    else:
        refuse_flags(args, "is only for language models", "itl_p95", "draft", "allow_quantization")
        all_axes = axes.one_shot_axes()

    @contextlib.asynccontextmanager
    async def launch(setting: Setting) -> AsyncIterator[tuple[Target, str]]:
        async with (
            temporary_server([args.model, *as_arguments(setting | fixed)]) as (url, credentials),
            contextlib.aclosing(OpenAITarget(url, credentials)) as target,
        ):
            yield target, str(fixed.get("served-model-name", args.model)).removeprefix(f"{args.model}=")

    result = Tuning(model=args.model, goal=goal)
    search = Search(
        result=result,
        launch=launch,
        traffic=traffic,
        seconds=args.seconds,
        deadline=deadline,
        seed=traffic_seed(args),
        progress=progress,
        fixed=fixed,
    )
    try:
        uvloop.run(search.run([[choice for choice in axis if not choice.keys() & fixed.keys()] for axis in all_axes]))
    finally:
        if result.trials:
            print(outputs.to_json(result) if args.json else outputs.to_text(result))
    if result.confirmed is None:
        raise BenchError("the latency target was not met, so no file was written")
    setting = result.confirmed.setting | fixed
    args.output.write_text(to_config(args.model, setting))
    chart_options = frozenset({*result.confirmed.setting, *_PARALLEL_SIZES})
    is_local = os.path.exists(os.path.expanduser(args.model))
    values_path.write_text(outputs.to_helm_values(args.model, setting, num_gpus > 0, chart_options, is_local))
    chart = f"install the Helm chart with `-f {values_path}`" + " and a modelVolume that holds the model" * is_local
    progress(f"Run `trunkline serve --config {args.output}`, or {chart}.")


def _hub_options(model: str, fixed: Setting) -> HubOptions:
    revision, folder = str(fixed.get("revision", "")), fixed.get("download-dir")
    return HubOptions(revision.removeprefix(f"{model}=") or None, Path(str(folder)) if folder else None)


def _language_axes(args: argparse.Namespace, goal: LatencyGoal, fixed: Setting, num_gpus: int) -> list[Axis]:
    if not args.prompts:
        refuse_flags(args, "needs --prompts, because draft acceptance on random text is misleading", "draft")
    num_ranks = math.prod(int(fixed.get(flag, 1)) for flag in _PARALLEL_SIZES)
    space = axes.SearchSpace(
        on_gpu=num_gpus > 0,
        max_workers=(num_gpus or count_threads()) // num_ranks,
        has_real_text=bool(args.prompts),
        draft_model=args.draft,
        quantizations=tuple(dict.fromkeys(args.allow_quantization)),
    )
    return axes.language_axes(goal, space)


def _read_fixed_flags(path: Path) -> Setting:
    flags = {flag.name: flag for config in (EngineConfig, BatchingConfig) for flag in flags_of(config).values()}
    fixed: Setting = {}
    for name, value in read_config(path).items():
        if name == "model":
            continue
        if name not in (*flags, "workers") or not isinstance(value, str):
            raise BenchError(f"{path}: tune takes only worker flags with one value each; add {name} to its output")
        if name in flags and flags[name].is_switch:
            try:
                fixed[name] = switch(value)
            except BadValueError as error:
                raise BenchError(f"{path}: {name}: {error}") from None
        else:
            fixed[name] = int(value) if re.fullmatch("[0-9]{1,10}", value) else value
    return fixed
