"""Reads a dataset's records one at a time, in any supported format. A bad record is yielded as a `BadRecord`."""

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from trunkline_loadtest.datasets.sheets import BLANK, Columns, Sheet
from trunkline_loadtest.datasets.text import UNDECODED, normalize_name, open_text, strip_byte_order_mark
from trunkline_loadtest.errors import BenchError

MAX_RECORD_CHARACTERS = 32 << 20
MAX_JSON_COLUMNS = 16_384  # For a table that is made from JSON records. Spreadsheets take no more.
_SUFFIXES = ".jsonl, .ndjson, .json, .csv, .tsv, .parquet or .txt"
_BLOCK = 1 << 16


class BadRecord(NamedTuple):
    message: str


Record = Any  # Any JSON value, or a BadRecord.


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def read_records(path: Path, columns: Columns, encoding: str | None, notify: Callable[[str], None]) -> Iterator[Record]:
    """Yield the file's records. An empty cell of a table is None."""
    if is_parquet(path):
        yield from _parquet_records(path, columns, notify)
        return
    with open_records(path, columns, encoding, notify) as records:
        yield from _sheet_records(path, records, columns) if isinstance(records, Sheet) else records


@contextlib.contextmanager
def open_records(
    path: Path, columns: Columns, encoding: str | None, notify: Callable[[str], None]
) -> Iterator[Sheet | Iterator[Record]]:
    """Open a file of any format but Parquet."""
    if (kind := path.suffix.lower()) not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"):
        hint = "; save the sheet as CSV" if kind in (".xlsx", ".xls", ".ods") else ""
        raise BenchError(f"{path}: expected a file name that ends in {_SUFFIXES}{hint}")
    try:
        with open_text(path, encoding, notify) as file:
            yield _text_records(path, file, columns, notify)
    except UnicodeError as error:
        raise BenchError(f"{path} cannot be read as {encoding}: {error}") from None


def _text_records(
    path: Path, file: io.TextIOWrapper, columns: Columns, notify: Callable[[str], None]
) -> Sheet | Iterator[Record]:
    kind, head = path.suffix.lower(), file.read(_BLOCK)
    file.seek(0)
    if head.count("\0") > 1 + len(head) // 100:
        raise BenchError(f"{path} is not a text file")
    first_line, _, rest = head.lstrip().partition("\n")
    is_tab_separated = kind == ".txt" and any(
        normalize_name(cell) in columns.prompts for cell in first_line.split("\t")
    )
    # If the first line is a complete JSON value and more lines follow, the file is JSON Lines.
    is_json_lines = rest.strip() and not isinstance(_parse(first_line), BadRecord)
    if kind in (".csv", ".tsv") or is_tab_separated:
        file.reconfigure(newline="")
        return Sheet(path, file, columns, MAX_RECORD_CHARACTERS, notify)
    if kind == ".txt":
        return (line if isinstance(line, BadRecord) else line.strip() for line in _lines(file))
    if first_line.strip() == "{" or (first_line.startswith("[") and not is_json_lines):
        return _json_values(path, file)
    return (line if isinstance(line, BadRecord) else _parse(line) for line in _lines(file))


def _lines(file: TextIO) -> Iterator[str | BadRecord]:
    while line := file.readline(MAX_RECORD_CHARACTERS):
        if len(line) == MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            while (rest := file.readline(_BLOCK)) and not rest.endswith("\n"):
                pass
            yield BadRecord(f"it is longer than {MAX_RECORD_CHARACTERS:,} characters")
        elif not BLANK.fullmatch(line):
            yield strip_byte_order_mark(line)


def _parse(line: str) -> Record:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return BadRecord(f"it is not JSON: {error}")


def _json_values(path: Path, file: TextIO) -> Iterator[Record]:
    """Yield the items of a JSON array, or a series of multi-line objects.

    A syntax error ends the whole file, because there is no way to find where the next item starts.
    """
    decoder, text, count = json.JSONDecoder(), file.read(_BLOCK).lstrip(), 0
    in_array, at = text.startswith("["), int(text.startswith("["))
    separator = re.compile(r"[\s,\x1a]*")
    while True:
        gap = separator.match(text, at)
        at = gap.end() if gap else at
        if in_array and text.startswith("]", at):
            in_array, at = False, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if len(text) - at < MAX_RECORD_CHARACTERS and (more := file.read(max(_BLOCK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            reason = getattr(error, "msg", error)
            raise BenchError(f"{path}: item {count + 1} is not JSON, or the file is truncated: {reason}") from None
        at, count = end, count + 1
        yield value


def _check_required(path: Path, header: list[str], columns: Columns) -> None:
    names = set(map(normalize_name, header))
    if missing := [name for name in columns.required if name not in names]:
        hint = ". In a template, write a literal brace as {{ or }}" if '"' in missing[0] else ""
        listed = ", ".join(map(repr, header))[:500]
        raise BenchError(f"{path} has no column named {missing[0]!r}; its columns are {listed}{hint}")


def _sheet_records(path: Path, sheet: Sheet, columns: Columns) -> Iterator[Record]:
    _check_required(path, sheet.header, columns)
    if repeated := [name for name in columns.unique if sheet.names.count(name) > 1]:
        raise BenchError(f"{path} has two columns named {repeated[0]!r}; rename the one that is not meant")
    places: dict[str, int] = {}
    for place, name in enumerate(sheet.names):
        places.setdefault(name, place)
    places.pop("", None)
    for cells, error in sheet:
        yield BadRecord(error) if error else {name: _cell_value(cells[place]) for name, place in places.items()}


def _cell_value(cell: str) -> str | None:
    return cell.strip().replace("\r\n", "\n").replace("\r", "\n") or None


def _parquet_records(path: Path, columns: Columns, notify: Callable[[str], None]) -> Iterator[Record]:
    from trunkline_loadtest.datasets import parquet

    header = parquet.read_schema(path).names
    _check_required(path, header, columns)
    names = list(map(normalize_name, header))
    for name in columns.unique:
        if names.count(name) > 1:
            notify(f"{path} has two columns named {name!r}, and the last is used")
    for values in parquet.read_values(path):
        yield dict(zip(header, values, strict=True))


def is_undecoded(record: Record) -> bool:
    """Whether the record holds bytes that could not be decoded."""
    return bool(UNDECODED.search(json.dumps(record, ensure_ascii=False, default=str, skipkeys=True)))
