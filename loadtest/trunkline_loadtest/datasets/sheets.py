"""Reads a spreadsheet's CSV or TSV export: finds its header and delimiter, and keeps each cell as it was written."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from trunkline_loadtest.datasets.text import normalize_name
from trunkline_loadtest.errors import BenchError

BLANK = re.compile(r"[\s\x1a]*")
_DELIMITERS = ",\t;|"
_HEADER_LINES = 50


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The normalized names that a table is read for."""

    prompts: Collection[str]  # A CSV or TSV file's header is the first line that has one of these.
    required: Collection[str] = ()
    unique: Collection[str] = ()  # It would be a guess which of two columns with such a name is meant.
    one_line_header: bool = False


class SheetRow(NamedTuple):
    cells: list[str]  # One for each column.
    error: str = ""


class Sheet:
    def __init__(
        self, path: Path, file: TextIO, columns: Columns, max_characters: int, notify: Callable[[str], None]
    ) -> None:
        """`file` must not translate line ends."""
        csv.field_size_limit(max_characters)
        head = list(islice(iter(lambda: file.readline(max_characters), ""), _HEADER_LINES))
        # A header that lacks a required column is still found, so that the error can list what it has.
        found = _find_header(path, head, columns, columns.required) or _find_header(path, head, columns, ())
        if found is None:
            advice = "" if set(columns.prompts) <= set(columns.required) else "; choose the prompt column with --column"
            start = f"It begins {head[0].strip()[:200]!r}" if head else "It is empty"
            raise BenchError(f"{path} has no column named {' or '.join(sorted(columns.prompts))}{advice}. {start}")
        index, self.delimiter, self.header, self.num_header_lines = found
        if any(line.strip(",;| \t\r\n") and not _is_separator_line(line) for line in head[:index]):
            notify(f"{path}: line {index + 1} is the header, so the lines above it are ignored")
        end = index + self.num_header_lines
        self.names = list(map(normalize_name, self.header))
        self.line_end = head[end - 1][len(head[end - 1].rstrip("\r\n")) :] or "\n"
        self._path, self._lines, self._lines_above = path, chain(head[end:], file), end
        self._taken: list[str] = []  # The lines of the record that was last read.
        self._reader = csv.reader(self._take(), delimiter=self.delimiter, skipinitialspace=True, strict=True)

    def __iter__(self) -> Iterator[SheetRow]:
        """Blank rows and repeats of the header are skipped. A malformed row's text is still kept in its cells."""
        width = len(self.names)
        while True:
            try:
                cells = self._next_cells()
            except StopIteration:
                return
            except csv.Error as error:
                if len(self._taken) > 1:  # An unclosed quote has consumed later rows.
                    raise BenchError(f"{self._path}, line {self._line_number}: a quotation is not closed") from None
                cells = self._fitted(self._taken[0].rstrip("\r\n").split(self.delimiter))
                yield SheetRow(cells, f"line {self._line_number} is not CSV: {error}")
                continue
            if any(cell.strip() for cell in cells[width:]):
                advice = f"put quotes around cells that contain {self.delimiter!r}"
                problem = f"line {self._line_number} has {len(cells)} cells, not {width}; {advice}"
                yield SheetRow(self._fitted(cells), problem)
            elif not BLANK.fullmatch("".join(cells)) and not self._is_header(cells):
                yield SheetRow(self._fitted(cells[:width]))

    @property
    def _line_number(self) -> int:
        return self._lines_above + self._reader.line_num - len(self._taken) + 1

    def _take(self) -> Iterator[str]:
        for line in self._lines:
            self._taken.append(line)
            yield line

    def _next_cells(self) -> list[str]:
        """Spaces before a quote must be skipped for it to count as one. Any other leading spaces are kept."""
        self._taken.clear()
        cells = next(self._reader)
        if any(line.startswith(" ") or f"{self.delimiter} " in line for line in self._taken):
            exact = next(csv.reader(self._taken, delimiter=self.delimiter))
            if [cell.lstrip(" ") for cell in exact] == [cell.lstrip(" ") for cell in cells]:
                return exact
        return cells

    def _is_header(self, cells: list[str]) -> bool:
        is_as_wide = len(cells) == len(self.names) > 1
        return is_as_wide and all(normalize_name(cell) == name for cell, name in zip(cells, self.names, strict=True))

    def _fitted(self, cells: list[str]) -> list[str]:
        last = len(self.names) - 1
        return [*cells[:last], *[""] * (last - len(cells)), self.delimiter.join(cells[last:])]


def _is_separator_line(line: str) -> bool:
    return line[:4].lower() == "sep="


def _first_row(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Return its cells and its number of lines. If its quotes are malformed, it is only the first line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True)), 1


def _find_header(
    path: Path, head: list[str], columns: Columns, required: Collection[str]
) -> tuple[int, str, list[str], int] | None:
    """Return the header's line index, its delimiter, its cells and its number of lines.

    Title lines may come before the header. They are told from data by having fewer cells than it does.
    """

    def num_named(cells: list[str]) -> int:
        return sum(bool(normalize_name(cell)) for cell in cells)

    def is_header(cells: list[str]) -> bool:
        names = set(map(normalize_name, cells))
        return names.issuperset(required) and not names.isdisjoint(columns.prompts)

    prefers_tab = path.suffix.lower() != ".csv"
    for index in range(len(head)):
        rows = {
            each: _first_row(head[index : index + 1 if columns.one_line_header else None], each) for each in _DELIMITERS
        }
        if candidates := [each for each in rows if is_header(rows[each][0])]:
            delimiter = max(candidates, key=lambda each: (len(rows[each][0]), each == "\t" and prefers_tab))
            titles = (_first_row([line], delimiter)[0] for line in head[:index] if not _is_separator_line(line))
            if max(map(num_named, titles), default=0) < num_named(rows[delimiter][0]):
                return index, delimiter, *rows[delimiter]
    return None
