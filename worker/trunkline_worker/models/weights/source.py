"""A model's files, from a folder or from the Hugging Face hub. No code of the model's is fetched or run."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trunkline_worker.config import StartupError
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.hub import fetch, fetch_more
from trunkline_worker.models.weights.names import text_model_name
from trunkline_worker.models.weights.overrides import apply_overrides
from trunkline_worker.models.weights.quantized_config import MODELOPT_FILE

GENERATION_FILE = "generation_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TEMPLATE, _TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", _TEMPLATE, _TOOL_TEMPLATE)
# Older files, which count only where the ones above lack their content.
_OLDER_TOKEN_FILES, _OLDER_TEMPLATE = ("special_tokens_map.json", "added_tokens.json"), "chat_template.json"


def read_eos_token_ids(settings: Settings) -> list[int]:
    value = settings.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise settings.refuse("eos_token_id", "expected a token id or a list of them")
    return ids


class ModelSource:
    """Small files are fetched at once and weights on demand, so that an unsupported model is refused early."""

    def __init__(self, model: str, hub: HubOptions | None = None, overrides: Mapping[str, Any] | None = None) -> None:
        needed = ["config.json", GENERATION_FILE, MODELOPT_FILE, _INDEX, *_TOKENIZER_FILES]
        self.folder = fetch(model, needed, hub, optional=[*_OLDER_TOKEN_FILES, _OLDER_TEMPLATE])
        self._model, self._hub = model, hub
        self.config = apply_overrides(Settings.read(self.folder / "config.json"), overrides or {})

    def generation_config(self) -> Settings:
        return self._read_if_present(GENERATION_FILE)

    def eos_token_ids(self) -> list[int]:
        """From config.json and generation_config.json: publishers often list a chat's end marker in only one."""
        text = Settings(self.config.get("text_config", {}), f"{self.config.source} (text_config)")
        places = self.config, text, self.generation_config()
        return sorted({token for settings in places for token in read_eos_token_ids(settings)})

    def tokenizer_files(self, chat_template: str | None = None) -> dict[str, bytes]:
        """`chat_template` replaces all of the model's own templates."""
        self._require_older_files(needs_template=chat_template is None)
        try:
            paths = self._present(*_TOKENIZER_FILES, *_OLDER_TOKEN_FILES, _OLDER_TEMPLATE)
            files = {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}
        except OSError as error:
            raise StartupError(f"{error.filename} cannot be read: {error.strerror}") from error
        if "tokenizer.json" not in files:
            hint = "transformers writes one with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            raise StartupError(f"{self.folder} has no tokenizer.json; {hint}")
        # Routers parse these files, so a worker must not report ready if they are not even valid JSON.
        for path in self._present(*(name for name in files if name.endswith(".json"))):
            Settings.read(path)
        if chat_template is not None:
            files.pop(_TOOL_TEMPLATE, None)
            files[_TEMPLATE] = chat_template.encode()
        return files

    def optional_files(self, names: Sequence[str]) -> list[Path]:
        """Fetch and return those of these files that the model has."""
        with contextlib.suppress(StartupError):  # An offline cache may have only some.
            if len(self._present(*names)) < len(names):
                fetch_more(self._model, self.folder, names, self._hub)
        return self._present(*names)

    def weight_files(self, unused_prefixes: tuple[str, ...] = ()) -> list[Path]:
        return self.files_with(text_model_name, unused_prefixes)

    def files_with(self, name_of: Callable[[str], str | None], unused_prefixes: tuple[str, ...] = ()) -> list[Path]:
        """As in transformers: model.safetensors, or else the files where the index has tensors that `name_of` takes."""
        names = [_WEIGHTS]
        if self._present(_INDEX) and not (self.folder / _WEIGHTS).is_file():
            index = Settings.read(self.folder / _INDEX)
            files = {name_of(key): str(file) for key, file in index.get("weight_map", {}).items()}
            names = sorted({file for name, file in files.items() if name and not name.startswith(unused_prefixes)})
            if not names or any(Path(name).name != name for name in names):
                raise index.refuse("weight_map", "expected the names of files beside it")
        if not all((self.folder / name).is_file() for name in names):
            fetch_more(self._model, self.folder, names, self._hub)
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.folder} has no {name}; weights must be complete and in safetensors")
        return [self.folder / name for name in names]

    def _require_older_files(self, needs_template: bool) -> None:
        """Fails if an offline cache lacks an older file that the repository has and this tokenizer depends on."""
        config = self._read_if_present("tokenizer_config.json").values
        names = [] if "added_tokens_decoder" in config else list(_OLDER_TOKEN_FILES)
        if needs_template and not config.get("chat_template") and not self._present(_TEMPLATE):
            names.append(_OLDER_TEMPLATE)
        if missing := [name for name in names if not self._present(name)]:
            fetch_more(self._model, self.folder, missing, self._hub)

    def _read_if_present(self, name: str) -> Settings:
        return Settings.read(self.folder / name) if self._present(name) else Settings({}, name)

    def _present(self, *names: str) -> list[Path]:
        """A broken link, as in a half-copied snapshot, must not pass for a file that the model does not have."""
        paths = [path for name in names if os.path.lexists(path := self.folder / name)]
        for path in paths:
            if not path.exists():
                raise StartupError(f"{path} is a broken link")
        return paths
