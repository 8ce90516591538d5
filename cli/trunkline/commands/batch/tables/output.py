"""The files of a run whose output is a table, and the last step, which joins the journal to the input.

OUTPUT.partial is made before any row is sent, and becomes OUTPUT in one rename. So OUTPUT is never half written, and
it has every answer of the journal exactly when there is no OUTPUT.partial.
"""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from trunkline.commands.batch.tables.answers import Answers
from trunkline.commands.batch.tables.columns import Column, free_names
from trunkline.commands.batch.tables.csv_file import write_csv
from trunkline.commands.batch.tables.inputs import read_table
from trunkline_loadtest.datasets.records import is_parquet
from trunkline_loadtest.datasets.rows import DatasetSource
from trunkline_loadtest.datasets.text import normalize_name
from trunkline_loadtest.errors import BenchError


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".parquet")


class TableOutput:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal_path = path.with_name(f"{path.name}.journal")
        self._partial_path = path.with_name(f"{path.name}.partial")

    @property
    def is_current(self) -> bool:
        return self.path.exists() and not self._partial_path.exists()

    def mark_stale(self) -> None:
        try:
            self._partial_path.touch()
        except OSError as error:
            raise BenchError(f"{self._partial_path} cannot be written: {error.strerror}") from None

    def write(self, source: DatasetSource, schema: Mapping[str, Any] | None, notify: Callable[[str], None]) -> None:
        try:
            with (
                self._partial_path.open("wb") as file,
                self.journal_path.open("rb") as journal,
                tempfile.TemporaryFile(dir=self.path.parent) as index,
            ):
                self._join(file, source, Answers(journal, index, schema), notify)
                file.flush()
                os.fsync(file.fileno())
            self._partial_path.replace(self.path)
        except OSError as error:
            raise BenchError(f"{self.path} cannot be written: {error.strerror or error}; run again to resume") from None

    def _join(self, file: BinaryIO, source: DatasetSource, answers: Answers, notify: Callable[[str], None]) -> None:
        table = read_table(source)
        names = [column.name for column in table.columns]
        if is_parquet(self.path) and not is_parquet(source.path):  # Most readers refuse a name that is repeated.
            repeats = [place for place, name in enumerate(names) if not name or name in names[:place]]
            for place, name in zip(repeats, free_names((names[at] or "column" for at in repeats), names), strict=True):
                notify(f"Parquet needs distinct names, so the input's column {place + 1} is named {name!r}")
                names[place] = name
        added: list[Column] = []
        # In reverse, so that `error` keeps its name if a schema has such a field too.
        backwards = answers.columns[::-1]
        for column, name in zip(backwards, free_names((each.name for each in backwards), names), strict=True):
            if name != column.name:
                notify(f"There is already a column named {column.name!r}, so the new one is {name!r}")
            added.insert(0, replace(column, name=name))
        columns = [*(replace(column, name=name) for column, name in zip(table.columns, names, strict=True)), *added]
        rows = ([*given, *answer] for given, answer in zip(table.rows, answers, strict=True))
        if not is_parquet(self.path):
            delimiter = "\t" if self.path.suffix.lower() == ".tsv" else table.delimiter
            header = [column.name for column in columns]
            places = {normalize_name(name): place for place, name in enumerate(names)}
            id_place = places.get(normalize_name(source.id_column)) if source.id_column else None
            write_csv(file, chain([header], rows), delimiter, table.line_end, id_place)
            return
        from trunkline.commands.batch.tables import parquet_file

        if is_parquet(source.path):
            parquet_file.extend_parquet(file, source.path, added, iter(answers))
        else:
            parquet_file.write_parquet(file, columns, rows)
