"""Builds a complete ghz config and its data file from a scenario. The k6 script reads the same two files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline_loadtest.scenarios.data import CALLS, make_data
from trunkline_protos.transport.tls import Tls
from trunkline_protos.v1 import inference_pb2

SCENARIOS = ("steady", "ramp", "shared-prefix", "overload")
_RATES = ("rps", "load-start", "load-step", "load-end")
_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    sources: Path  # The folder that holds ghz/ and k6/.
    output: Path
    address: str
    model: str = ""
    tls: Tls | None = None
    scale: int = 1
    seconds: int | None = None


def write_config(run: RunConfig, scenario: str, call: str) -> Path:
    config: dict[str, Any] = json.loads((run.sources / "ghz" / f"{scenario}.json").read_text())
    config |= {key: config[key] * run.scale for key in _RATES if key in config}
    if run.seconds is not None:
        if "load-step-duration" in config:
            share = _seconds(config["load-step-duration"]) / _seconds(config["duration"])
            config["load-step-duration"] = f"{share * run.seconds:g}s"
        config["duration"] = f"{run.seconds}s"

    name = f"{scenario}-{call}"
    run.output.mkdir(parents=True, exist_ok=True)
    data_path, path = run.output.resolve() / f"{name}.data.json", run.output.resolve() / f"{name}.json"
    data_path.write_text(json.dumps(make_data(call, scenario == "shared-prefix", run.model), indent=1))
    config |= {
        "name": name,
        "host": run.address,
        "proto": str(Path(inference_pb2.__file__).with_name("inference.proto")),
        "call": f"{_SERVICE}.{CALLS[call]}",
        "data-file": str(data_path),
        "format": "json",
    }
    if run.tls is None:
        config["insecure"] = True
    elif run.tls.ca:
        config["cacert"] = str(run.tls.ca.resolve())
    path.write_text(json.dumps(config, indent=2))
    return path


def _seconds(duration: str) -> float:
    return float(duration.removesuffix("s"))
