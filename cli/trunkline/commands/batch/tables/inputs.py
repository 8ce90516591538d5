"""Reads the input again as a table, with one row for each of the run's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trunkline.commands.batch.tables.columns import Column
from trunkline_loadtest.datasets.records import MAX_JSON_COLUMNS, is_parquet, open_records, read_records
from trunkline_loadtest.datasets.rows import DatasetSource
from trunkline_loadtest.datasets.sheets import Sheet
from trunkline_loadtest.errors import BenchError


@dataclass(frozen=True, kw_only=True)
class InputTable:
    columns: list[Column]
    rows: Iterator[Sequence[Any]]
    delimiter: str = ","
    line_end: str = "\r\n"


def read_table(source: DatasetSource) -> InputTable:
    if is_parquet(source.path):
        from trunkline_loadtest.datasets import parquet

        names = parquet.read_schema(source.path).names
        return InputTable(columns=list(map(Column, names)), rows=parquet.read_values(source.path))
    with open_records(source.path, source.columns, source.encoding, _ignore) as records:
        if isinstance(records, Sheet):
            return InputTable(
                columns=list(map(Column, records.header)),
                rows=_sheet_rows(source),
                delimiter=records.delimiter if source.path.suffix.lower() == ".csv" else ",",
                line_end=records.line_end,
            )
    columns: dict[str, Column] = {}
    for record in _objects(source):
        for name, value in record.items():
            columns.setdefault(name, Column(name)).observe(value)
        if len(columns) > MAX_JSON_COLUMNS:
            raise BenchError(f"{source.path} has over {MAX_JSON_COLUMNS:,} different fields; use a .jsonl OUTPUT")
    rows = ([record.get(name) for name in columns] for record in _objects(source))
    return InputTable(columns=list(columns.values()), rows=rows)


def has_wrapped_header(source: DatasetSource) -> bool:
    if is_parquet(source.path):
        return False
    with open_records(source.path, source.columns, source.encoding, _ignore) as records:
        return isinstance(records, Sheet) and records.num_header_lines > 1


def _sheet_rows(source: DatasetSource) -> Iterator[Sequence[Any]]:
    with open_records(source.path, source.columns, source.encoding, _ignore) as sheet:
        yield from (row.cells for row in sheet)


def _objects(source: DatasetSource) -> Iterator[dict[str, Any]]:
    for record in read_records(source.path, source.columns, source.encoding, _ignore):
        yield record if isinstance(record, dict) else {source.text_field: record} if isinstance(record, str) else {}


def _ignore(notice: str) -> None:
    """The first reading of the file has shown its notices."""
