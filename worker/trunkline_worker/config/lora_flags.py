"""The flags for LoRA adapters. Those that vLLM has keep its spelling."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trunkline_protos.adapters import MAX_NAME_BYTES, is_valid_name
from trunkline_protos.flags.fields import Scope, changed_flags, flag
from trunkline_protos.flags.values import BadValueError, folder, integer, json_object, switch, utf8


class LoraModule(NamedTuple):
    """One value of --lora-modules."""

    name: str
    path: str  # A folder or a Hugging Face id.
    base_model_name: str = ""


class OwnAdapter(NamedTuple):
    """The adapter that was given as MODEL. Requests that name no other one use it."""

    folder: Path
    digest: str


def _module(value: object) -> LoraModule:
    expected = 'NAME=PATH, or {"name": NAME, "path": PATH, "base_model_name": MODEL}'
    if isinstance(value, str) and value.lstrip().startswith("{"):
        fields = {key: each for key, each in json_object(value).items() if each not in (None, False)}
        if unknown := fields.keys() - LoraModule._fields:
            raise BadValueError(value, f"{expected}; {min(unknown)[:64]} is not supported")
        parts = [fields.get(key, "") for key in LoraModule._fields]
    else:
        parts = list(value) if isinstance(value, tuple) else [each.strip() for each in utf8(value).split("=", 1)]
    if not (2 <= len(parts) <= 3 and all(isinstance(each, str) for each in parts) and parts[1]):
        raise BadValueError(value, expected)
    if not is_valid_name(parts[0]):
        raise BadValueError(value, f"{expected}, with a printable NAME of 1 to {MAX_NAME_BYTES} bytes")
    return LoraModule(*parts)


@dataclass(frozen=True, kw_only=True)
class LoraFlags:
    enable_lora: bool = flag(
        False, switch, "serve LoRA adapters, which requests name as their model", scope=Scope.LANGUAGE
    )
    lora_modules: tuple[LoraModule, ...] = flag(
        (),
        _module,
        "an adapter to serve, from a folder or a Hugging Face id; vLLM's JSON form works too",
        metavar="NAME=PATH",
        scope=Scope.LANGUAGE,
    )
    lora_dir: Path | None = flag(  # noqa: RUF009 (the default is None)
        None,
        folder,
        "serve each adapter under this folder by its relative path, and load it when a request names it",
        metavar="FOLDER",
        default_help="VLLM_LORA_RESOLVER_CACHE_DIR",
        scope=Scope.LANGUAGE,
    )
    max_loras: int = flag(
        8, integer(1, 255), "the maximum number of adapters in one batch", metavar="N", scope=Scope.LANGUAGE
    )
    max_lora_rank: int = flag(16, integer(1, 512), "the largest rank of an adapter", metavar="N", scope=Scope.LANGUAGE)
    max_cpu_loras: int | None = flag(
        None,
        integer(1, 4096),
        "the maximum number of adapters in host memory, including those in the batch",
        metavar="N",
        default_help="twice --max-loras",
        scope=Scope.LANGUAGE,
    )
    own_adapter: OwnAdapter | None = None
    other_models: frozenset[str] = frozenset()  # The command's other models, whose --lora-modules are left out.

    @property
    def num_lora_slots(self) -> int:
        return self.max_loras if self.enable_lora else int(self.own_adapter is not None)

    @property
    def num_host_loras(self) -> int:
        return self.max_cpu_loras or 2 * self.max_loras

    def check_lora(self, error_type: type[Exception]) -> None:
        """The sizes are accepted without --enable-lora, as in vLLM."""
        for given in changed_flags(self):
            if given.name in ("lora-modules", "lora-dir") and not self.enable_lora:
                raise error_type(f"--{given.name} needs --enable-lora")
        if self.enable_lora and self.num_host_loras < self.max_loras:
            raise error_type(f"--max-cpu-loras {self.max_cpu_loras} is less than --max-loras {self.max_loras}")
        names = [module.name for module in self.lora_modules]
        if len(set(names)) < len(names):
            raise error_type(f"--lora-modules: {max(names, key=names.count)} would name two adapters")
