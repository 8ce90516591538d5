"""The options of peft's LoraConfig. Each one is applied, has no effect on inference, or is refused by name."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from trunkline_worker.models.lora.files import CONFIG_NAME, AdapterError
from trunkline_worker.models.lora.patterns import Patterns

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Names = str | frozenset[str] | None

# These matter only in training, or only together with an option that is checked.
NO_EFFECT = frozenset(
    (
        *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
        *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "velora_config"),
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        "fan_in_fan_out",  # It describes the base weight. A and B have the same shapes either way.
        *("merge_weights", "target_modules_to_tie"),  # Some releases of peft wrote these.
    )
)
_MERGE = "merge the adapter into its base model and serve that"
REFUSED = {
    "use_dora": f"DoRA is not supported; {_MERGE}",
    "lora_bias": f"a bias in lora_B is not supported; {_MERGE}",
    "modules_to_save": f"fully trained modules are not supported; {_MERGE}",
    "trainable_token_indices": f"trained token embeddings are not supported; {_MERGE}",
    "target_parameters": f"LoRA on experts and other bare parameters is not supported; {_MERGE}",
    "layer_replication": "replicated layers are not supported",
    "alora_invocation_tokens": "activated LoRA is not supported",
    "use_qalora": "QA-LoRA is not supported",
    "use_bdlora": f"block-diagonal LoRA is not supported; {_MERGE}",
    "arrow_config": "Arrow routing is not supported",
    "kasa_config": f"KaSA is not supported; {_MERGE}",
    "monteclora_config": f"MonteCLoRA is not supported; {_MERGE}",
}
# The other initializations, such as PiSSA, subtract from the base weights, so their adapters need that changed model.
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", None),  # Some trainers give the second for a model that reads images.
    "bias": ("none", None),
    "init_lora_weights": _PLAIN_INITIALIZATIONS,
}
_HINTS = {
    "bias": f"; {_MERGE}",
    "init_lora_weights": "; save it with path_initial_model_for_weight_conversion, so that it fits the original model",
}
_ALL_LINEAR = "all-linear"
_LAYER_INDEX = re.compile(r".*?\.[^.]*\.(\d+)\.")


class LoraOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options that are applied, with peft's defaults. Modules are named as in transformers."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: int | frozenset[int] | None = None
    layers_pattern: str | tuple[str, ...] | None = None
    ensure_weight_tying: bool = False

    def rank_and_scale(self, module: str, patterns: Patterns) -> tuple[int, float]:
        def first_match(option: str, values: Mapping[str, float] | None, default: float) -> float:
            found = (each for key, each in (values or {}).items() if _ends_with(module, key, option, patterns))
            return next(found, default)

        rank = int(first_match("rank_pattern", self.rank_pattern, self.r))
        alpha = first_match("alpha_pattern", self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def selects(self, module: str, patterns: Patterns) -> bool:
        """Whether peft would adapt the module. Where it chooses by the model's classes, any module may be chosen."""
        suffixes = {module.split(".", count)[-1] for count in range(1 + module.count("."))}

        def is_listed(option: str, names: str | frozenset[str]) -> bool:
            return patterns.matches(option, names, module) if isinstance(names, str) else bool(suffixes & names)

        if self.exclude_modules and is_listed("exclude_modules", self.exclude_modules):
            return False
        targets = self.target_modules
        if targets is None or (isinstance(targets, str) and targets.lower() == _ALL_LINEAR):
            return self._is_in_layers(module, patterns)
        if isinstance(targets, str) or module in targets:
            return is_listed("target_modules", targets)
        return is_listed("target_modules", targets) and self._is_in_layers(module, patterns)

    def _is_in_layers(self, module: str, patterns: Patterns) -> bool:
        layers = self.layers_to_transform
        if layers is None or layers == frozenset():
            return True
        if not self.layers_pattern:
            match = _LAYER_INDEX.match(module)
        else:
            lists = (self.layers_pattern,) if isinstance(self.layers_pattern, str) else self.layers_pattern
            numbers = list(re.finditer(r"\.(\d+)(?=\.)", module))
            found = (
                number
                for name in lists
                for number in numbers
                if _ends_with(module[: number.start()], name, "layers_pattern", patterns)
            )
            match = next(found, None)
        return match is not None and int(match[1]) in ({layers} if isinstance(layers, int) else layers)


def parse_options(values: Mapping[str, Any], max_rank: int) -> LoraOptions:
    if "peft_type" not in values:
        raise AdapterError(f"{CONFIG_NAME} has no peft_type, so peft did not write it")
    for name, allowed in ALLOWED_VALUES.items():
        if name in values and values[name] not in allowed:
            raise AdapterError(f"{CONFIG_NAME}: {name} {values[name]!r:.64} is not supported{_HINTS.get(name, '')}")
    known = {*NO_EFFECT, *ALLOWED_VALUES, *LoraOptions.__struct_fields__}
    for name, value in values.items():
        # Every option that peft has added is off when it is empty, so an unknown one is refused only if it is set.
        if value and name not in known:
            raise AdapterError(f"{CONFIG_NAME}: {name!r:.64} is set, and {REFUSED.get(name, 'it is not supported')}")
    try:
        options = msgspec.convert(values, LoraOptions)
    except msgspec.ValidationError as error:
        raise AdapterError(f"{CONFIG_NAME}: {error}") from error
    for name, rank in (("r", options.r), ("rank_pattern", max((options.rank_pattern or {}).values(), default=0))):
        if rank > max_rank:
            raise AdapterError(f"{CONFIG_NAME}: {name} has rank {rank}, which is over --max-lora-rank {max_rank}")
    return options


def _ends_with(module: str, pattern: str, option: str, patterns: Patterns) -> bool:
    """Whether the pattern matches some last components of the name."""
    return patterns.matches(option, rf"(.*\.)?({pattern})", module)
