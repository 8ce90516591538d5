"""Formats a search's result as text, JSON or Helm values."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path

import yaml

from trunkline.commands.tune.search import Setting, Trial, Tuning, describe
from trunkline.options.config_file import as_arguments
from trunkline_loadtest.bench.sweep.tables import describe_goal

FORMAT_VERSION = 1
_MODEL_VOLUME = Path("/models")
# The chart has values of its own for these flags. Its autoscaler finds a model's queue by servedModelName.
_MODEL_VALUES = {"served-model-name": "servedModelName", "revision": "revision"}


def _path_in_pod(local_model: str) -> str:
    """Where a worker's pod finds a local model, once it is on the chart's modelVolume."""
    path = Path(os.path.abspath(os.path.expanduser(local_model)))
    return str(path if path.is_relative_to(_MODEL_VOLUME) else _MODEL_VOLUME / path.name)


def to_helm_values(model: str, setting: Setting, on_gpu: bool, options: frozenset[str], is_local: bool = False) -> str:
    """The flags in `options` become the chart's `worker.options`, and the others become `extraArgs`."""
    flags = {flag: value for flag, value in setting.items() if flag not in ("workers", "device", *_MODEL_VALUES)}
    worker = {
        "model": _path_in_pod(model) if is_local else model,
        **{key: str(setting[flag]).removeprefix(f"{model}=") for flag, key in _MODEL_VALUES.items() if flag in setting},
        "device": "cuda" if on_gpu else "cpu",
        "replicas": setting.get("workers", 1),
        "options": {
            re.sub("-(.)", lambda found: found[1].upper(), flag): flags[flag] for flag in flags if flag in options
        },
        "extraArgs": as_arguments({flag: value for flag, value in flags.items() if flag not in options}),
    }
    return yaml.safe_dump({"worker": worker}, sort_keys=False)


def _figures(trial: Trial) -> str:
    point = trial.point
    times = (("TTFT", point.first_token_seconds), ("inter-token latency", point.inter_token_seconds))
    latencies = " and ".join(f"P95 {name} {1000 * each.p95:.0f} ms" for name, each in times if each)
    rates = f"{point.tokens_per_second:.0f} tokens/s and {point.requests_per_second:.1f} requests/s"
    return f"  {describe(trial.setting)}\n  {rates} with {point.level}; {latencies}"


def to_text(tuning: Tuning) -> str:
    goal = describe_goal(tuning.goal)
    if tuning.confirmed:
        lines = [f"The best setting for {goal}, confirmed on a new server:", _figures(tuning.confirmed)]
        if defaults := [trial for trial in tuning.passing_trials() if not trial.setting]:
            return "\n".join(
                [*lines, f"The defaults met the target up to {defaults[0].point.tokens_per_second:.0f} tokens/s."]
            )
        return "\n".join([*lines, "The defaults did not meet the target at any load tried."])
    if not tuning.complete and (passing := tuning.passing_trials()):
        return f"The search stopped early. The best so far, not confirmed:\n{_figures(passing[0])}"
    if passing := tuning.passing_trials():
        return f"No setting met {goal} in the longer confirmation run. A short run gave:\n{_figures(passing[-1])}"
    closest = tuning.closest()
    return f"No setting tried meets {goal}." + (
        f" This is what can be met:\n{_figures(closest)}" if closest else " Every run had failures."
    )


def to_json(tuning: Tuning) -> str:
    closest = tuning.closest()
    content = {"format": "trunkline.tune", "version": FORMAT_VERSION, **asdict(tuning)}
    return json.dumps(content | {"closest": closest and asdict(closest)}, indent=2)
