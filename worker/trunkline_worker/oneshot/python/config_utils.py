"""The parts of `triton_python_backend_utils` that concern a model's config and its log."""

import enum
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

_Json = dict[str, Any]


class Logger:
    """Writes to the worker's log. Verbose messages are dropped."""

    LogLevel = enum.Enum("LogLevel", "INFO WARNING ERROR VERBOSE")
    INFO, WARNING, ERROR, VERBOSE = LogLevel

    @staticmethod
    def log(message: object, level: LogLevel = LogLevel.INFO) -> None:
        if level is not Logger.LogLevel.VERBOSE:
            print(f"{level.name} {message}", file=sys.stderr, flush=True)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Logger.LogLevel.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Logger.LogLevel.ERROR)

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Logger.LogLevel.VERBOSE)


class ModelConfig:
    """What `auto_complete_config` gets. It may add to config.pbtxt, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: _Json = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> _Json:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if self._config["max_batch_size"] > max_batch_size:
            raise ValueError(f"config.pbtxt's max_batch_size is greater than {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, policy: _Json) -> None:
        self._config["model_transaction_policy"] = policy

    def add_input(self, tensor: _Json) -> None:
        self._add("input", tensor)

    def add_output(self, tensor: _Json) -> None:
        self._add("output", tensor)

    def _add(self, kind: str, tensor: _Json) -> None:
        if (declared := _find(self._config[kind], tensor["name"])) is None:
            self._config[kind].append(tensor)
        elif (declared["data_type"], declared["dims"]) != (tensor["data_type"], list(tensor["dims"])):
            raise ValueError(f"config.pbtxt has another data_type or other dims for {tensor['name']}")


def get_input_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _find(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _find(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: _Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    """Return the folder of the model's version."""
    return os.path.dirname(sys.argv[0])


def _find(tensors: Iterable[_Json], name: str) -> _Json | None:
    return next((each for each in tensors if each["name"] == name), None)
