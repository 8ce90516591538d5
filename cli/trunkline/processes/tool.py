"""What the processes of bench, doctor, tune and batch have in common."""

import io
import signal
import sys
from typing import TYPE_CHECKING

from trunkline_protos.transport.limits import raise_file_limit

if TYPE_CHECKING:
    from trunkline_loadtest.reporting.figures import Figure


def set_up_tool() -> None:
    """Makes SIGINT and SIGTERM raise KeyboardInterrupt, so that a stopped tool can still print partial results."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job starts with it ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    raise_file_limit()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A result may quote users' text, which the locale may not encode.
        sys.stdout.reconfigure(errors="backslashreplace")


def progress(line: str) -> None:
    """Prints to standard error, which keeps standard output for the result."""
    print(line, file=sys.stderr, flush=True)


def print_figures(figures: list["Figure"], *, as_json: bool) -> None:
    from trunkline_loadtest.reporting.figures import to_json, to_table

    print(to_json(figures) if as_json else to_table(figures))
