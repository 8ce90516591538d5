"""A model's files, from a folder or from the Hugging Face hub. No code of the model's is fetched or run."""

from pathlib import Path

import huggingface_hub

from trunkline_worker.config import StartupError
from trunkline_worker.models.config import Settings

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


class ModelSource:
    """Small files are fetched at once and weights on demand, so that an unsupported model is refused early."""

    def __init__(self, model: str) -> None:
        path = Path(model).expanduser()
        self._hub_id: str | None = None
        if path.is_dir():
            self.folder = path
        elif path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise StartupError(f"{model} is not a folder; give a model's folder or its Hugging Face id")
        else:
            self._hub_id = model
            self.folder = _download(model, None, ["config.json", "generation_config.json", _INDEX, *_TOKENIZER_FILES])
        self.config = Settings.read(self.folder / "config.json")

    def eos_token_ids(self) -> list[int]:
        path = self.folder / "generation_config.json"
        found: set[int] = set()
        for settings in (self.config, *([Settings.read(path)] if path.exists() else [])):
            value = settings.values.get("eos_token_id")
            ids = [] if value is None else value if isinstance(value, list) else [value]
            if not all(type(token) is int and token >= 0 for token in ids):
                raise settings.refuse("eos_token_id", "expected a token id or a list of them")
            found.update(ids)
        return sorted(found)

    def tokenizer_files(self) -> dict[str, bytes]:
        files = {name: path.read_bytes() for name in _TOKENIZER_FILES if (path := self.folder / name).is_file()}
        if "tokenizer.json" not in files:
            hint = "transformers writes one with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            raise StartupError(f"{self.folder} has no tokenizer.json; {hint}")
        return files

    def weight_files(self) -> list[Path]:
        """The files that the index names, or else model.safetensors. Others are never read."""
        names = [_WEIGHTS]
        if (self.folder / _INDEX).exists():
            index = Settings.read(self.folder / _INDEX)
            names = sorted({str(name) for name in index.get("weight_map", {}).values()})
            if not names or any(Path(name).name != name for name in names):
                raise index.refuse("weight_map", "expected the names of files beside it")
        if self._hub_id and not all((self.folder / name).is_file() for name in names):
            _download(self._hub_id, self.folder.name, names)  # A snapshot's folder is named for its commit.
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.folder} has no {name}; weights must be complete and in safetensors")
        return [self.folder / name for name in names]


def _download(model: str, revision: str | None, names: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=names))
    except Exception as error:  # The hub's errors have no common base, and differ between its releases.
        reason = " ".join(str(error).split())
        raise StartupError(f"{model} is not a folder and could not be fetched from Hugging Face: {reason}") from error
