"""Writes Parquet one row group at a time. A Parquet input's columns are copied as Arrow arrays, with their types."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from trunkline.commands.batch.tables.columns import Column, Kind
from trunkline_loadtest.datasets import parquet
from trunkline_loadtest.datasets.template import as_text
from trunkline_loadtest.datasets.text import replace_undecoded
from trunkline_loadtest.errors import BenchError

ROW_GROUP_BYTES = 16 << 20
_TYPES = {
    Kind.TEXT: pyarrow.string(),
    Kind.BOOLEAN: pyarrow.bool_(),
    Kind.INTEGER: pyarrow.int64(),
    Kind.LONG_INTEGER: pyarrow.int64(),
    Kind.NUMBER: pyarrow.float64(),
    Kind.VECTOR: pyarrow.list_(pyarrow.float32()),
}


def write_parquet(file: BinaryIO, columns: list[Column], rows: Iterator[Sequence[Any]]) -> None:
    chunks = iter(lambda: list(islice(rows, parquet.BATCH_ROWS)), [])
    _write(file, pyarrow.schema(_fields(columns)), (_arrays(columns, chunk) for chunk in chunks))


def extend_parquet(file: BinaryIO, original: Path, columns: list[Column], rows: Iterator[Sequence[Any]]) -> None:
    """Writes the original's columns, followed by `columns`."""
    schema = parquet.read_schema(original)
    batches = (
        [*batch.columns, *_arrays(columns, list(islice(rows, len(batch))))] for batch in parquet.read_batches(original)
    )
    _write(file, pyarrow.schema([*schema, *_fields(columns)], schema.metadata), batches)


def _fields(columns: list[Column]) -> list[Any]:
    return [pyarrow.field(replace_undecoded(column.name), _TYPES[column.kind]) for column in columns]


def _arrays(columns: list[Column], rows: list[Sequence[Any]]) -> list[Any]:
    arrays = []
    for place, column in enumerate(columns):
        values = [row[place] for row in rows]
        if column.kind is Kind.TEXT:
            values = [None if value is None else replace_undecoded(as_text(value)) for value in values]
        arrays.append(pyarrow.array(values, _TYPES[column.kind]))
    return arrays


def _write(file: BinaryIO, schema: Any, batches: Iterable[list[Any]]) -> None:
    try:
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            group, size = [], 0
            for arrays in batches:
                group.append(pyarrow.RecordBatch.from_arrays(arrays, schema=schema))
                if (size := size + group[-1].nbytes) >= ROW_GROUP_BYTES:
                    writer.write_table(pyarrow.Table.from_batches(group))
                    group, size = [], 0
            if group:
                writer.write_table(pyarrow.Table.from_batches(group))
    except pyarrow.ArrowException as error:
        raise BenchError(f"the table cannot be written as Parquet: {error}") from None
