"""Rewrites vLLM's flags as Trunkline's own."""

import json
import re
from dataclasses import dataclass, field, replace

from trunkline.options.given import Given, Takes
from trunkline.options.vllm.table import LORA_RULES, RULES
from trunkline_protos.flags.values import BadValueError, integer, json_object
from trunkline_router.config import content_format

SHORT_NAMES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "dc": "diffusion-config",
    "asc": "api-server-count",
    "O": "optimization-level",
    "h": "help",
}
# A flag's other names. After a dot comes a key of the JSON object that the flag takes.
OTHER_NAMES = {
    "tensor-parallel": "tensor-parallel-size",
    "device-memory-utilization": "gpu-memory-utilization",
    "max-num-queued-tokens": "max-queued-tokens",
    "shutdown-timeout": "drain-seconds",
    "ssl-certfile": "tls-cert",
    "ssl-keyfile": "tls-key",
    "rope-scaling": "hf-overrides.rope_scaling",
    "rope-theta": "hf-overrides.rope_theta",
    "spec-method": "speculative-config.method",
    "spec-model": "speculative-config.model",
    "spec-tokens": "speculative-config.num_speculative_tokens",
    "speculative-model": "speculative-config.model",
    "num-speculative-tokens": "speculative-config.num_speculative_tokens",
}
_TRANSLATED = ("model", "data-parallel-size", "speculative-config", "structured-outputs-config")
_ROUTER_ONLY = {
    "api-server-count": Takes.ONE,
    "allowed-media-domains": Takes.SEVERAL,
    "media-io-kwargs": Takes.ONE,
    "chat-template-content-format": Takes.ONE,
}
_DRAFT_HEADS = (
    "(?i)eagle|medusa|mtp|speculator|dflash|-assistant"  # In the names of drafters that are not whole models.
)


def takes_of(name: str) -> Takes | None:
    """None if vLLM has no such flag."""
    if name in _TRANSLATED:
        return Takes.ONE
    return RULES[name].takes if name in RULES else _ROUTER_ONLY.get(name)


class RefusalError(Exception):
    """The message says what to use instead of the flag."""


@dataclass
class Translator:
    """Translates the flags of one command, and keeps what its notice should say."""

    models: list[str]
    latest: dict[str, Given]  # Every flag that was given, by name.
    has_workers: bool  # Whether the command can start several workers.
    _reasons: dict[str, dict[str, None]] = field(default_factory=dict)  # The flags that each reason applies to.

    @property
    def notice(self) -> str:
        groups = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in self._reasons.items())
        return groups and f"These vLLM flags are not applied as given: {groups}"

    def translate(self, given: Given) -> list[Given]:
        """Returns the flags that do the same here. Raises RefusalError or BadValueError."""
        match given.name:
            case "data-parallel-size":
                return self._data_parallel(given)
            case "speculative-config":
                return self._speculative(given)
            case "structured-outputs-config":
                return self._structured_outputs(given)
            case name if name in _ROUTER_ONLY:
                if name == "chat-template-content-format":
                    content_format(given.values[0])  # A worker refuses the values that no router takes.
                return self._note(given, "it is for `trunkline serve` and `trunkline router`")
            case "tokenizer" if list(given.values) == self.models:
                return self._note(given, "it is the model's own")
            case "tokenizer-revision" if list(given.values) == [self._value("revision", "main")]:
                return self._note(given, "it is the model's own")
        has_lora = given.name in LORA_RULES and "enable-lora" in self.latest and self.latest["enable-lora"].is_on
        rule = (LORA_RULES if has_lora else RULES)[given.name]
        is_harmless = not given.is_on if rule.takes is Takes.NONE else " ".join(given.values) in rule.harmless
        if not rule.is_refused:
            return self._note(given, rule.text)
        if not is_harmless:
            raise RefusalError(rule.text)
        return self._note(given, "that is how Trunkline works anyway")

    def _note(self, given: Given, reason: str) -> list[Given]:
        self._reasons.setdefault(reason, {})[f"--{given.name}"] = None
        return []

    def _rename(self, given: Given, name: str, value: str) -> list[Given]:
        """If our own flag is given too, it wins, unless only the other one is on the command line."""
        if name in self.latest and (given.where or not self.latest[name].where):
            return self._note(given, f"--{name} is given too")
        return [replace(given, name=name, values=(value,))]

    def _value(self, name: str, default: str) -> str:
        return self.latest[name].values[-1] if name in self.latest and self.latest[name].values else default

    def _data_parallel(self, given: Given) -> list[Given]:
        if (size := integer(1, 256)(given.values[0])) == 1:
            return []
        if (experts := self.latest.get("enable-expert-parallel")) and experts.is_on:
            # vLLM then splits the experts over all of these GPUs, and a whole copy might not fit on fewer.
            size *= integer(1, 256)(self._value("tensor-parallel-size", "1"))
            self._note(given, f"with expert parallelism, it becomes --tensor-parallel-size {size}")
            return [replace(given, name="tensor-parallel-size", values=(str(size),))]
        if not self.has_workers:
            raise RefusalError("start that many workers, or use `trunkline serve --workers`")
        return self._rename(given, "workers", str(size))

    def _speculative(self, given: Given) -> list[Given]:
        """Speculation changes no answer, so a method that is missing here only gets a notice."""
        config = json_object(given.values[0])
        method, model = config.get("method"), str(config.get("model") or "")
        if method in ("ngram", "ngram_gpu", "suffix") or model in ("ngram", "[ngram]"):
            model = "ngram"
        elif not model or (method != "draft_model" and (method or re.search(_DRAFT_HEADS, model))):
            return self._note(given, "that method is not supported, so speculation is off; try --speculative ngram")
        self._note(given, f"it becomes --speculative {model}, which chooses its own number of draft tokens")
        return self._rename(given, "speculative", model)

    def _structured_outputs(self, given: Given) -> list[Given]:
        config = json_object(given.values[0])
        parser = config.pop("reasoning_parser", None)
        if config.pop("backend", None):
            self._note(given, RULES["guided-decoding-backend"].text)
        if others := [key for key, value in config.items() if value]:
            raise RefusalError(f"{others[0][:64]} is not supported; put that rule in the request's schema or grammar")
        return self._rename(given, "reasoning-parser", str(parser)) if parser else []


def merge_keys(parts: list[Given]) -> Given:
    """Joins `--flag JSON` and `--flag.a.b VALUE` into one flag. `--flag.a+ X,Y` sets a list."""
    merged: dict[str, object] = {}
    for part in parts:
        if not part.keys:
            merged |= json_object(part.values[0])
            continue
        *path, last = part.keys
        target = merged
        for key in path:
            if not isinstance(inner := target.setdefault(key, {}), dict):
                raise BadValueError(inner, f"an object, so {key} has no keys")
            target = inner
        target[last.removesuffix("+")] = part.values[0].split(",") if last.endswith("+") else _typed(part.values[0])
    return replace(parts[-1], values=(json.dumps(merged),), keys=())


def _typed(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
