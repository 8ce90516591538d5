"""Collects the results of one call to an `LLM`, with its progress bar and its failures."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from trunkline_protos.errors import TrunklineError

_Result = TypeVar("_Result")
UseTqdm = bool | Callable[..., Any]


class PromptError(TrunklineError, ValueError):
    """Some prompts failed, and the others were answered.

    `outputs` has every prompt's result, or None if it failed. `errors` maps those prompts' positions to their errors.
    """

    def __init__(self, outputs: list[Any], errors: dict[int, TrunklineError]) -> None:
        first = errors[min(errors)]
        message = f"prompt {min(errors)}: {first.message}"
        if len(errors) == len(outputs) > 1:
            message += f" (all {len(outputs)} prompts failed)"
        elif len(outputs) > 1:
            message += f" ({len(errors)} of {len(outputs)} prompts failed; this error's `outputs` has the others)"
        super().__init__(first.code, message, first.field, first.retry_delay)
        self.outputs, self.errors = outputs, errors

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.outputs, self.errors)


class Results(Generic[_Result]):
    """Leaving its `with` block raises PromptError if a prompt failed."""

    def __init__(self, count: int, use_tqdm: UseTqdm) -> None:
        from tqdm import tqdm

        self.outputs: list[Any] = [None] * count
        self._errors: dict[int, TrunklineError] = {}
        self._prompt_tokens = self._output_tokens = 0
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = make_bar(total=count, desc="Processed prompts", dynamic_ncols=True) if use_tqdm else None

    def add(self, index: int, output: _Result) -> None:
        self.outputs[index] = output
        if self._bar is not None:
            self._bar.update()

    def count_tokens(self, prompt_tokens: int, output_tokens: int) -> None:
        self._prompt_tokens += prompt_tokens
        self._output_tokens += output_tokens
        if self._bar is not None and (seconds := self._bar.format_dict.get("elapsed")):
            rates = f"input: {self._prompt_tokens / seconds:,.0f} tokens/s"
            rates += f", output: {self._output_tokens / seconds:,.0f} tokens/s" if self._output_tokens else ""
            self._bar.set_postfix_str(rates, refresh=False)

    def fail(self, index: int, error: TrunklineError) -> None:
        if self._bar is not None:
            if not self._errors and len(self.outputs) > 1:  # The exception may be hours away.
                self._bar.write(f"Prompt {index} failed, and the others continue: {error}", file=sys.stderr)
            self._bar.update()
        self._errors[index] = error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._errors and kind is None:
            raise PromptError(self.outputs, dict(sorted(self._errors.items())))
