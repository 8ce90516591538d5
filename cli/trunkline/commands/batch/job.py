"""What a batch run is asked to do, and how far it has got."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trunkline.commands.batch.journal import Journal, holds_answers, saved_settings
from trunkline.commands.batch.tables.inputs import has_wrapped_header, read_table
from trunkline.commands.batch.tables.output import TableOutput, is_table
from trunkline_loadtest.datasets.rows import CHAT, DatasetSource, read_rows
from trunkline_loadtest.errors import BenchError


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    source: DatasetSource
    output: Path
    model: str = ""
    raw: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)  # Sampling parameters for rows that do not set their own.
    system: str | None = None
    schema: dict[str, Any] | None = None
    truncate: bool = False
    concurrency: int = 256
    server_flags: dict[str, Any] = field(default_factory=dict)
    patience_seconds: float = 300  # How long to wait for a server that is unreachable.


@dataclass(kw_only=True)
class Summary:
    """The token counts, the time and the first error cover only this run."""

    rows: int = 0
    done: int = 0
    failed: int = 0
    resumed: int = 0  # The rows that earlier runs finished.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    complete: bool = False
    first_error: str = ""


class Job:
    """A run's files. Opening them reads the whole input first, so a bad file fails early."""

    def __init__(self, config: BatchConfig, notify: Callable[[str], None]) -> None:
        self.config, self.summary, self._notify = config, Summary(), notify
        if config.output.resolve() == config.source.path.resolve():
            raise BenchError("INPUT and OUTPUT are the same file")
        if config.output.suffix.lower() in (".xlsx", ".xls", ".ods") and not config.output.exists():
            raise BenchError(f"{config.output.suffix} files cannot be written; use .csv, which spreadsheets open")
        self._table = TableOutput(config.output) if is_table(config.output) else None
        self._has_wrapped_header = has_wrapped_header(config.source)
        self._digest = self._input_digest()
        if self._has_wrapped_header and self._was_begun_with_one_line_header():
            self.config = replace(config, source=replace(config.source, one_line_header=True))
            self._has_wrapped_header = False
        self._check_input()
        self.journal = self._open_journal()
        if self.journal.num_failed >= self.summary.rows:  # Nothing is lost by trying them all again.
            self.journal.clear()
        self.count_resumed()

    def count_resumed(self) -> None:
        summary = self.summary
        summary.done = summary.resumed = self.journal.num_done
        summary.failed = self.journal.num_failed
        summary.complete = summary.done >= summary.rows

    def begin(self) -> None:
        """Call this before the first row is sent."""
        if self._table:
            self._table.mark_stale()

    def finish(self) -> None:
        """Writes the table. One that is up to date is left alone, because the user may have edited it."""
        if self._table is None or self._table.is_current:
            return
        self.summary.complete = False
        if self._input_digest() != self._digest:
            raise BenchError(f"{self.config.source.path} changed during the run; restore it and run again")
        self._notify(f"Writing {self._table.path}")
        self._table.write(self.config.source, self.config.schema, self._notify)
        self.summary.complete = True

    def close(self) -> None:
        self.journal.close()

    def _was_begun_with_one_line_header(self) -> bool:
        """A run must keep the row numbers that it began with."""
        output, saved = self.config.output, saved_settings(self.config.output)
        is_begun = output.exists() or (self._table is not None and self._table.journal_path.exists())
        is_same = saved.get("input") == self._digest and not self.config.source.template
        return is_begun and is_same and not saved.get("wrapped header")

    def _check_input(self) -> None:
        source, num_usable, first_error = self.config.source, 0, ""
        for row in read_rows(source, CHAT, self._notify, report_unused=not (self._table or source.template)):
            self.summary.rows = row.number
            num_usable += not row.error
            first_error = first_error or row.error
        if first_error and not num_usable:
            advice = "" if source.columns.required else ". Use --column to name the prompts' field"
            raise BenchError(f"no row of {source.path} can be used. Row 1: {first_error}{advice}")
        if self._table:
            read_table(source)

    def _input_digest(self) -> str:
        try:
            with self.config.source.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise BenchError(f"{self.config.source.path} cannot be read: {error.strerror}") from None

    def _settings(self) -> dict[str, Any]:
        """A setting that was added since version 1 is None by default, which matches a run that does not have it."""
        config, source = self.config, self.config.source
        return {
            "input": self._digest,
            "--model": config.model,
            "--column": source.column,
            "--encoding": source.encoding,
            "--raw": config.raw,
            "sampling": config.defaults,
            "--config": config.server_flags,
            "--prompt-template": source.template and source.template.text,
            "--system": config.system,
            "--id-column": source.id_column,
            "--json-schema": None if config.schema is None else json.dumps(config.schema),  # The keys' order matters.
            "--query": source.query and source.query.text,
            "--truncate": config.truncate or None,
            "wrapped header": self._has_wrapped_header or None,
        }

    def _open_journal(self) -> Journal:
        output, table = self.config.output, self._table
        if table is None or table.journal_path.exists() or not output.is_file():
            return Journal(output, self._settings(), table.journal_path if table else None)
        if not holds_answers(output):
            problem = f"cannot be resumed, because there is no {table.journal_path.name} beside it"
            raise BenchError(f"{output} exists but {problem}; choose another OUTPUT, or delete it")
        journal = Journal(output, self._settings())  # Release 0.1.0 wrote JSON Lines under any name.
        journal.move(table.journal_path)
        if journal.num_done:
            self._notify(f"{output} held JSON Lines from an earlier release; they are now in {table.journal_path.name}")
        return journal
