"""`--config FILE`: a command's flags in a YAML file, such as the one that `trunkline tune` writes."""

import argparse
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trunkline.options.given import Given, read_flag
from trunkline_loadtest.datasets.text import open_text
from trunkline_loadtest.errors import BenchError

CONFIG_VERSION = 1
_MAX_CHARACTERS = 1 << 16


def add_config_file_flag(parser: argparse.ArgumentParser) -> None:
    """Lets the command take any of its flags from a file. command_line.py applies it."""
    text = "a YAML file with any of this command's flags, as `trunkline tune` writes; the command line overrides it"
    parser.add_argument("--config", type=Path, metavar="FILE", help=text)
    parser.set_defaults(has_config_file=True)


def read_config(path: Path) -> dict[str, Any]:
    """Maps flag names, without dashes, to their text. `model` and flags with several values map to lists."""
    return {
        _full_name(entry): list(entry.values) if entry.name == "model" or len(entry.values) > 1 else entry.values[0]
        for entry in read_entries(path)
    }


def to_config(model: str, flags: Mapping[str, Any]) -> str:
    import yaml

    return yaml.safe_dump({"version": CONFIG_VERSION, "model": model, **flags}, sort_keys=False)


def as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """The command-line form of these flags. A bool is a switch, a list is a repeated flag, and None is left out."""
    arguments = []
    for name, value in flags.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, bool):
                arguments.append(f"--{name}" if item else f"--no-{name}")
            elif item is not None:
                arguments.append(f"--{name}={json.dumps(item) if isinstance(item, Mapping) else item}")
    return arguments


def read_entries(path: Path) -> list[Given]:
    """A mapping in the file becomes the text of a JSON object."""
    import yaml  # Imported here because a router-only install does not have it.

    try:
        with open_text(path, None, lambda _: None) as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise BenchError(f"{path} is longer than {_MAX_CHARACTERS:,} characters")
        root = yaml.compose(text, yaml.SafeLoader)  # Nodes keep line numbers, repeated keys and values as text.
    except (yaml.YAMLError, RecursionError) as error:
        raise BenchError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise BenchError(f"{path} must map flags to their values, as in `max-num-seqs: 16`")

    entries: dict[str, Given] = {}
    for key, value in root.value:
        entry = read_flag(str(key.value), where=f"{path}, line {key.start_mark.line + 1}")
        name = _full_name(entry)
        if name in entries:
            raise BenchError(f"{entry.where}: {name[:64]!r} is repeated; to give several values, use a list")
        if name in ("config", "help") or not re.fullmatch(r"[a-z0-9-]+(\.[\w+-]+)*", name):
            raise BenchError(f"{entry.where}: {name[:64]!r} cannot be set in a config file")
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not items or any(isinstance(item, yaml.SequenceNode) or item.value in ("", "null", "~") for item in items):
            raise BenchError(f"{entry.where}: {name} needs a value, or a list of values")
        try:
            seen: set[int] = set()
            values = [item.value if item.id == "scalar" else json.dumps(_plain(item, seen)) for item in items]
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise BenchError(f"{entry.where}: {name} cannot be read as JSON: {error}") from None
        entries[name] = replace(entry, values=tuple(values))
    if (version := entries.pop("version", None)) and version.values != (str(CONFIG_VERSION),):
        found = ", ".join(version.values)
        raise BenchError(f"{path} is of version {found}, but this release reads only version {CONFIG_VERSION}")
    return list(entries.values())


def _full_name(entry: Given) -> str:
    return ".".join((entry.name, *entry.keys))


def _plain(node: Any, seen: set[int]) -> object:
    """A YAML node as JSON data. Aliases are refused, because a few of them can expand to gigabytes."""
    import yaml

    if id(node) in seen:
        raise ValueError("it repeats a YAML alias")
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        return {str(_plain(key, seen)): _plain(value, seen) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, seen) for item in node.value]
    is_text = node.tag.rpartition(":")[2] not in ("int", "float", "bool", "null")
    return node.value if is_text else yaml.constructor.SafeConstructor().construct_object(node)
