"""Calls a function in a spawned process, because a bad kernel poisons its CUDA context or never returns."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterable
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

_T = TypeVar("_T")


class IsolatedError(Exception):
    """The call raised, crashed or ran out of time."""


def call_isolated(function: Callable[[], _T], seconds: float) -> _T:
    """The function and its result are pickled."""
    (result,) = iterate_isolated(partial(_only_result, function), seconds)
    return result


def iterate_isolated(function: Callable[[], Iterable[_T]], seconds: float) -> Generator[_T, None, None]:
    """Yield the function's results as they come, so that a crash loses only the rest. Each may take `seconds`."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(function, sender, seconds), daemon=True)
    child.start()
    sender.close()
    try:
        while receiver.poll(seconds):
            if (message := receiver.recv()) is None:
                return
            result, error = message
            if error:
                raise IsolatedError(error)
            yield result
        raise IsolatedError(f"did not finish in {seconds:.0f} s")
    except EOFError:
        child.join(5)
        raise IsolatedError(f"crashed with exit status {child.exitcode}") from None
    finally:
        receiver.close()
        child.kill()
        child.join(5)  # A process that is stuck in the driver may outlive the signal.


def _only_result(function: Callable[[], _T]) -> list[_T]:
    return [function()]


def _answer(function: Callable[[], Iterable[object]], sender: Connection, seconds: float) -> None:
    extend_life = partial(signal.alarm, math.ceil(seconds) + 5)  # It ends even if the parent has been killed.
    extend_life()
    try:
        for result in function():
            sender.send((result, None))
            extend_life()
        sender.send(None)
    except Exception as error:
        sender.send((None, f"raised {type(error).__name__}: {' '.join(str(error).split())[:500]}"))
