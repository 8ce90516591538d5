"""Renders chat templates with the same Jinja settings, filters and functions as transformers."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trunkline_protos.errors import TrunklineError, context_too_long, invalid
from trunkline_router.text.cancellation import stop_if_cancelled

# A step reads an attribute or an item, calls a function or writes some text. Most templates take about 20 a message,
# but some scan the whole chat for each message.
MAX_TEMPLATE_STEPS = 5_000_000

_PROBE = "a probe"


def chat_too_long(max_chars: int) -> TrunklineError:
    problem = f"the chat has more than {max_chars} characters, which cannot fit the context limit"
    return context_too_long("messages", problem)


@dataclass(slots=True)
class _Budget:
    """The limits of one rendering."""

    max_chars: int
    steps: int = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps % 256 == 0:
            stop_if_cancelled()
        if self.steps > MAX_TEMPLATE_STEPS:
            raise invalid("messages", f"the chat template takes more than {MAX_TEMPLATE_STEPS} steps to render this")

    def join(self, parts: Iterable[str]) -> str:
        kept, length = [], 0
        for part in parts:
            self.step()
            if (length := length + len(part)) > self.max_chars:
                raise chat_too_long(self.max_chars)
            kept.append(part)
        return "".join(kept)


_BUDGET = ContextVar[_Budget]("budget")


class _CountingSandbox(ImmutableSandboxedEnvironment):
    """Counts a template's steps at the sandbox's hooks, so that a loop that writes nothing can be stopped too."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _BUDGET.get().step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _BUDGET.get().step()
        return super().getitem(obj, argument)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _BUDGET.get().step()
        return super().call(context, function, *args, **kwargs)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        parser.stream.skip()
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML and sorts keys."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options)
    # Indentation multiplies the length by the depth, so it is checked as it grows.
    return encoder.encode(value) if indent is None else _BUDGET.get().join(encoder.iterencode(value))


class ChatTemplate:
    """A compiled chat template. It runs in a sandbox, because it is code that came with the model."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], now: Callable[[], datetime]) -> None:
        environment = _CountingSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _raise_exception, "strftime_now": lambda pattern: now().strftime(pattern)}
        self._template = environment.from_string(source, {**functions, **special_tokens})
        self.source = source
        self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        # Some vision models' templates read only lists of parts, and would leave a string out.
        self._wants_parts = False
        self._wants_parts = not self._renders(_PROBE) and self._renders(_as_parts(_PROBE))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        max_chars: int = sys.maxsize,
    ) -> str:
        """Return the prompt for these messages. Any error in the template is reported as INVALID_ARGUMENT."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        if self._wants_parts:
            messages = [{**each, "content": _as_parts(each.get("content"))} for each in messages]
        token = _BUDGET.set(budget := _Budget(max_chars))
        try:
            return budget.join(self._template.generate({**defaults, **(variables or {}), "messages": messages}))
        except TrunklineError:
            raise
        except Exception as error:  # A template can raise anything when given messages that it does not expect.
            raise invalid("messages", f"the chat template raised an error: {error}") from error
        finally:
            _BUDGET.reset(token)

    def _renders(self, content: object) -> bool:
        try:
            return _PROBE in self.render([{"role": "user", "content": content}], max_chars=1 << 18)
        except TrunklineError:
            return False


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
