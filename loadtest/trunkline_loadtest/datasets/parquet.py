"""Reads a Parquet file a few rows at a time. Importing it loads pyarrow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from trunkline_loadtest.errors import BenchError

BATCH_ROWS = 256


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise BenchError(f"{path} cannot be read as Parquet: {error}") from None


def read_schema(path: Path) -> Any:
    with _opened(path) as file:
        return file.schema_arrow


def read_batches(path: Path) -> Iterator[Any]:
    with _opened(path) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def read_values(path: Path) -> Iterator[tuple[Any, ...]]:
    """Yield each row's values, in the order of the columns."""
    with _opened(path) as file:
        for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
            yield from zip(*map(_python_values, batch.columns), strict=True)


def _python_values(column: Any) -> list[Any]:
    """Python has no type for nanoseconds or far-off dates, so those come as text."""
    with contextlib.suppress(ValueError, OverflowError):
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    with contextlib.suppress(pyarrow.ArrowException, ValueError):
        return list(column.cast(pyarrow.string()).to_pylist())
    whole = {"container_window": 1 << 30, "element_size_limit": 1 << 30, "skip_new_lines": True}
    return [column.slice(index, 1).to_string(**whole) for index in range(len(column))]
