"""The flags that say which files a model comes from, what it is called, and how its requests are read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline_protos.flags.fields import Scope, flag
from trunkline_protos.flags.values import BadValueError, folder, json_object, json_value, switch, utf8

_MAX_TEMPLATE_BYTES = 1 << 20
_JINJA_TAGS = ("{{", "{%")
_REQUEST_VARIABLES = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class HubOptions:
    """How to fetch one model from Hugging Face."""

    revision: str | None = None
    download_dir: Path | None = None


def _names(value: object) -> tuple[str, ...]:
    """One name, or a JSON list of them."""
    names = json_value(value) if isinstance(value, str) and value.startswith('["') else value
    return tuple(dict.fromkeys(map(utf8, names if isinstance(names, list | tuple) and names else [names])))


def _chat_template(value: object) -> str:
    """Returns the template's text. It is read here, so that a restarted worker gets the same one."""
    if any(tag in (given := utf8(value)) for tag in _JINJA_TAGS):
        return given
    try:
        with open(os.path.expanduser(given), "rb") as file:
            data = file.read(_MAX_TEMPLATE_BYTES + 1)
        if len(data) > _MAX_TEMPLATE_BYTES:
            raise BadValueError(value, f"a file of up to {_MAX_TEMPLATE_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise BadValueError(value, f"a Jinja template, or a file that can be read ({reason})") from None
    if not any(tag in text for tag in _JINJA_TAGS):
        raise BadValueError(value, "a file with a Jinja template")
    return text


def _template_variables(value: object) -> dict[str, Any]:
    if (variables := json_object(value)).keys() & _REQUEST_VARIABLES:
        raise BadValueError(value, f"free of {', '.join(_REQUEST_VARIABLES)}, which only a request can set")
    return variables


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    served_model_name: tuple[str, ...] | None = flag(
        None,
        _names,
        "the model names that clients use in requests; replies have the first. Give them after MODEL, and with several "
        "models, write each as MODEL=NAME",
        metavar="NAME [NAME ...]",
        default_help="MODEL",
    )
    revision: tuple[str, ...] = flag(
        (),
        utf8,
        "the branch, tag or commit to fetch from Hugging Face; with several models, write MODEL=REVISION",
        metavar="REVISION",
        default_help="main",
    )
    download_dir: Path | None = flag(  # noqa: RUF009 (the default is None)
        None, folder, "where to keep downloaded models", metavar="FOLDER", default_help="the Hugging Face cache"
    )
    hf_overrides: Mapping[str, Any] | None = flag(
        None, json_object, "values that replace those of config.json", metavar="JSON", scope=Scope.LANGUAGE
    )
    generation_config: str = flag(
        "vllm",
        utf8,
        "where sampling defaults come from: auto is the model's generation_config.json, FOLDER has another such file, "
        "and vllm is temperature 1 with no top-k or top-p",
        metavar="auto|vllm|FOLDER",
        scope=Scope.LANGUAGE,
    )
    override_generation_config: Mapping[str, Any] | None = flag(
        None,
        json_object,
        "sampling defaults that replace those of --generation-config",
        metavar="JSON",
        scope=Scope.LANGUAGE,
    )
    chat_template: str | None = flag(
        None,
        _chat_template,
        "a Jinja chat template, as a file or as text",
        metavar="FILE|TEXT",
        default_help="the model's",
        scope=Scope.LANGUAGE,
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = flag(
        None,
        _template_variables,
        "the chat template's variables, for requests that do not set them",
        metavar="JSON",
        scope=Scope.LANGUAGE,
    )
    tool_call_parser: str | None = flag(
        None,
        utf8,
        "the format of the model's tool calls, under vLLM's name for it",
        metavar="NAME",
        default_help="detected from the chat template",
        scope=Scope.LANGUAGE,
    )
    reasoning_parser: str | None = flag(
        None,
        utf8,
        "the format of the model's reasoning, under vLLM's name for it",
        metavar="NAME",
        default_help="detected from the chat template",
        scope=Scope.LANGUAGE,
    )
    # Its scope is any model, because a one-shot model has no prefix cache to begin with.
    enable_prefix_caching: bool = flag(True, switch, "let a request reuse the KV cache of earlier requests")
