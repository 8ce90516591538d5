"""Parses the flags of `serve` and `worker`, from the command line and `--config`, in Trunkline's or vLLM's spelling.

argparse declares the flags, but it stops at the first mistake. So they are applied one by one, and all are reported.
"""

import argparse
import json
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from trunkline.options.config_file import read_entries
from trunkline.options.given import Given, Takes, read_flag
from trunkline.options.vllm import translate as vllm
from trunkline.options.vllm.table import RULES
from trunkline_loadtest.errors import BenchError
from trunkline_protos.flags.values import BadValueError, switch, utf8

_FLAG = re.compile(r"(--[^\s=]+|-[A-Za-z][\w.+-]*)(=|$)")
_MAX_KEYS = 32
_NAMES = "served-model-name"
_LISTS = (_NAMES, "lora-modules")  # These take several values, as in vLLM.
_SEVERAL = (*_LISTS, "allowed-media-domains")  # This one may also have none.


class UsageError(BenchError):
    """Some flags are refused. The message lists all of them."""


def parse_server_flags(
    parser: argparse.ArgumentParser, arguments: list[str], without: Collection[str] = ()
) -> argparse.Namespace:
    """A flag on the command line replaces the config file's. The flags named in `without` are left out of both.

    The result's `notice` lists the flags that are not applied, and `arguments` is the same command in plain flags.
    """
    return _Reader(parser, without).read(arguments)


def parse_plain_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """For the other commands. A switch that has a `--no-` form also takes `=true` or `=false`, as a worker's does."""
    words = list(arguments)
    for index, word in enumerate(takewhile(lambda each: each != "--", arguments)):
        name, equals, value = word.partition("=")
        if equals and isinstance(action := parser._option_string_actions.get(name), argparse.BooleanOptionalAction):
            (opposite,) = (each for each in action.option_strings if each != name)
            try:
                words[index] = name if switch(value) else opposite
            except BadValueError as error:
                parser.error(f"argument {name}: {error}")
    return parser.parse_args(words)


def _all_models(positional: list[str], flags: list[Given]) -> list[str]:
    """Adds those of `--model`. The config file's count only if the command line has none."""
    named = [each for each in flags if each.name == "model" and not (positional and each.where)]
    return [*positional, *(model for each in named for model in each.values if model not in positional)]


def _join_names(flags: list[Given]) -> list[Given]:
    """Several models may each have their own --served-model-name. With one model, the last use wins, as in vLLM."""
    names = tuple(name for each in flags if each.name == _NAMES for name in each.values)
    return [replace(each, values=names) if each.name == _NAMES else each for each in flags]


class _Reader:
    def __init__(self, parser: argparse.ArgumentParser, without: Collection[str]) -> None:
        self._parser, self._without = parser, without
        # argparse has no public way to look up a flag.
        self._actions = {name.lstrip("-"): action for name, action in parser._option_string_actions.items()}
        self._args = parser.parse_args([])
        self._args.arguments = []
        self._problems: list[str] = []

    def read(self, arguments: list[str]) -> argparse.Namespace:
        models, flags = self._split(arguments)
        if any(each.name == "help" for each in flags):
            self._parser.parse_args(["--help"])
        flags = [each for each in (*self._from_file(flags), *flags) if each.name not in self._without]
        flags = self._merge_keys([each for each in flags if self._is_well_formed(each)])
        self._args.models = models = _all_models(models, flags)
        if len(models) > 1:
            flags = _join_names(flags)

        translator = vllm.Translator(models, {each.name: each for each in flags}, "workers" in self._actions)
        # Translations go last, because one may be computed from a flag of our own that it replaces.
        for given in sorted(flags, key=lambda each: each.name not in self._actions):
            try:
                if given.name in self._actions:
                    self._apply(given)
                elif given.name != "model":
                    for translated in translator.translate(given):
                        self._apply(translated)
            except (BadValueError, vllm.RefusalError) as error:
                self._refuse(given, f": {error}")
        for model in models:
            try:
                utf8(model)
            except BadValueError as error:
                self._problems.append(f"MODEL: {error}")

        if problems := list(dict.fromkeys(self._problems)):
            heading = [f"{len(problems)} flags cannot be used:"] if len(problems) > 1 else []
            raise UsageError("\n  ".join([*heading, *problems]))
        self._args.notice = translator.notice
        return self._args

    def _split(self, words: list[str]) -> tuple[list[str], list[Given]]:
        """Returns the models that the command line names without a flag, and its flags."""
        models: list[str] = []
        flags: list[Given] = []
        has_model = any(re.match("--model(=|$)", word) for word in words)
        index = 0
        while index < len(words):
            word, index = words[index], index + 1
            if word == "--":
                return [*models, *words[index:]], flags
            if joined := re.match(r"--[\w.-]+(?=\s)", word):  # As from one entry of a manifest's `args`.
                self._problems.append(f"{joined[0]} and its value are one argument; separate them, or use =")
                continue
            if not _FLAG.match(word):
                models.append(word)
                continue
            name, equals, value = re.sub("^-O([0-9])$", r"-O=\1", word).partition("=")
            given = self._respell(read_flag(name, (value,) if equals else ()), is_short=not name.startswith("--"))
            takes = self._takes(given.name) or Takes.SEVERAL
            # Until there is a model, a second word is one, as in `--served-model-name NAME MODEL`.
            takes_several = takes is Takes.SEVERAL and (has_model or bool(models))
            # A switch takes a value only as in `--enable-chunked-prefill False`, which older releases of vLLM read.
            takes_none = takes is Takes.NONE and "".join(words[index : index + 1]).lower() not in ("true", "false")
            end, last = index, index if equals or takes_none else len(words) if takes_several else index + 1
            while end < min(last, len(words)) and words[end] != "--" and not _FLAG.match(words[end]):
                end += 1
            flags.append(replace(given, values=(*given.values, *words[index:end])))
            index = end
        return models, flags

    def _from_file(self, flags: list[Given]) -> list[Given]:
        paths = [path for each in flags if each.name == "config" for path in each.values]
        entries = [self._respell(each) for each in read_entries(Path(paths[-1]))] if paths else []
        replaced = {each.name for each in flags if not each.keys}
        # One key of a JSON flag stays, since it may have a name of its own, such as rope-scaling.
        return [each for each in entries if each.keys or each.name not in replaced]

    def _respell(self, given: Given, is_short: bool = False) -> Given:
        """Gives a flag its one name. `--no-x` becomes `--x false`."""
        name = vllm.SHORT_NAMES.get(given.name, given.name) if is_short else given.name
        name, *keys = vllm.OTHER_NAMES.get(name, name).split(".")
        given = replace(given, name=name, keys=(*keys, *given.keys))
        if name.startswith("no-") and self._takes(name[3:]) is Takes.NONE and len(given.values) < 2:
            try:
                return replace(given, name=name[3:], values=(str(not given.is_on),))
            except BadValueError:  # It is reported with the other mistakes.
                return replace(given, name=name[3:])
        return given

    def _takes(self, name: str) -> Takes | None:
        if name not in self._actions:
            return vllm.takes_of(name)
        return Takes.SEVERAL if name in _SEVERAL else Takes.NONE if self._actions[name].nargs == 0 else Takes.ONE

    def _is_well_formed(self, given: Given) -> bool:
        takes, action = self._takes(given.name), self._actions.get(given.name)
        may_be_a_list = takes is Takes.SEVERAL or given.name == "model" or isinstance(action, argparse._AppendAction)
        if takes is None:
            self._refuse(given, f": `{self._parser.prog}` has no flag --{given.name}{self._suggestion(given.name)}")
        elif len(given.values) > 1 and (action or given.name not in RULES) and not may_be_a_list:
            self._refuse(given, " takes one value")
        elif not given.values and (takes is Takes.ONE or given.name in _LISTS or given.keys):
            self._refuse(given, " needs a value")
        elif given.keys and action and action.metavar != "JSON":
            self._refuse(given, " does not take a JSON object, so it has no keys")
        elif len(given.keys) > _MAX_KEYS:
            self._refuse(given, f" has keys more than {_MAX_KEYS} levels deep")
        else:
            return True
        return False

    def _suggestion(self, name: str) -> str:
        import difflib

        names = [each for each in self._actions if each.startswith(name)]
        names = names or difflib.get_close_matches(name, [*self._actions, *RULES], n=1, cutoff=0.8)
        return f"; did you mean --{names[0]}?" if names else ""

    def _merge_keys(self, flags: list[Given]) -> list[Given]:
        for name in dict.fromkeys(each.name for each in flags if each.keys):
            parts = [each for each in flags if each.name == name]
            flags = [each for each in flags if each.name != name]
            try:
                # The value of a flag that is not applied need not be understood.
                flags.append(vllm.merge_keys(parts) if name in self._actions or name not in RULES else parts[-1])
            except BadValueError as error:
                self._refuse(parts[-1], f": {error}")
        return flags

    def _apply(self, given: Given) -> None:
        action, option = self._actions[given.name], f"--{given.name}"
        if action.nargs == 0:
            option = option if given.is_on else f"--no-{given.name}"
            action(self._parser, self._args, None, option)
            self._args.arguments.append(option)
            return
        for text in [json.dumps(given.values)] if given.name == _NAMES and len(given.values) > 1 else given.values:
            value: Any = action.type(text) if callable(action.type) else text
            if action.choices and value not in action.choices:
                raise BadValueError(text, f"one of {', '.join(action.choices)}")
            action(self._parser, self._args, value, option)
            if given.name != "config":
                self._args.arguments.append(f"{option}={text}")

    def _refuse(self, given: Given, problem: str) -> None:
        self._problems.append(f"{given.where}: {given.name}{problem}" if given.where else f"--{given.name}{problem}")
