"""The file of answers, which also records progress: a row is done once its whole line has been written."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline_loadtest.errors import BenchError

# A release refuses a later version, and ignores settings that it does not know. So a run is saved as version 2 only if
# it has one of these settings, or a journal apart from its output.
_VERSION_2_SETTINGS = (
    "--prompt-template",
    "--system",
    "--id-column",
    "--json-schema",
    "--query",
    "--truncate",
    "wrapped header",
)
_SETTING_NAMES = {"sampling": "--max-tokens, --temperature or --seed"}  # Where the saved key is not a flag.
_SYNC_SECONDS = 5.0
_LAST_ROW = 1 << 32


class Journal:
    def __init__(self, output: Path, job: dict[str, Any], path: Path | None = None) -> None:
        """`job` has the settings that affect the answers. A resumed run must have the same ones.

        The answers go to `path`, or to `output` itself if none is given.
        """
        self.num_done = self.num_failed = 0
        self._output, self._path = output, path or output
        self._job_path = _job_path(output)
        self._done = bytearray()  # One bit for each row.
        self._synced = time.monotonic()
        if any(each.exists() and not each.is_file() for each in (output, self._path)):
            raise BenchError(f"{output} must be a regular file, so that a run can resume")
        with _writing(output):
            self._file = self._path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._job = self._read_job()
            self._recover()
            self.require(job)
        except BaseException as error:
            self._file.close()
            if isinstance(error, OSError):
                reason = "another run is writing it" if isinstance(error, BlockingIOError) else error.strerror
                raise BenchError(f"{output}: {reason}") from None
            raise

    def __contains__(self, number: int) -> bool:
        return number // 8 < len(self._done) and bool(self._done[number // 8] & 1 << number % 8)

    def add(self, entry: dict[str, Any]) -> None:
        with _writing(self._path):
            # Text that is not valid Unicode is written as a JSON escape.
            self._file.write(json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            self._file.flush()
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self._count(entry)

    def clear(self) -> None:
        self._file.truncate(0)
        self.num_done = self.num_failed = 0
        self._done.clear()

    def move(self, path: Path) -> None:
        """Renames the file of answers, which stays open and locked."""
        with _writing(path):
            self._path = self._path.replace(path)
        self.require({})

    def close(self) -> None:
        with _writing(self._path), self._file:
            os.fsync(self._file.fileno())

    def _count(self, entry: dict[str, Any]) -> None:
        number, failed = entry["row"], entry["error"] is not None
        if not 0 < number <= _LAST_ROW or number in self:
            raise ValueError(number)
        self._done += bytes(max(0, number // 8 + 1 - len(self._done)))
        self._done[number // 8] |= 1 << number % 8
        self.num_done, self.num_failed = self.num_done + 1, self.num_failed + failed

    def require(self, job: dict[str, Any]) -> None:
        """Checks these settings against the saved ones, and saves them for later runs to match."""
        if changed := [key for key, value in job.items() if self._job.get(key) != value]:
            if self.num_done > self.num_failed:
                files = "it" if self._path == self._output else f"it and {self._path.name}"
                setting = _SETTING_NAMES.get(changed[0], changed[0])
                raise BenchError(
                    f"{self._output} was begun with another {setting}; choose another OUTPUT, or delete {files}"
                )
            self.clear()  # It holds only errors, which the new settings may fix.
        self._job |= job
        version = 2 if self._path != self._output or any(map(self._job.get, _VERSION_2_SETTINGS)) else 1
        temporary = self._job_path.with_suffix(".progress-new")
        with _writing(self._job_path):
            with temporary.open("w") as file:
                json.dump({"format": "trunkline.batch", "version": version, "job": self._job}, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._job_path)

    def _read_job(self) -> dict[str, Any]:
        if self._file.seek(0, os.SEEK_END) == 0:
            return {}
        try:
            stored = json.loads(self._job_path.read_bytes())
            version, job = stored["version"], dict(stored["job"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            problem = f"cannot be resumed, because there is no {self._job_path.name} beside it"
            raise BenchError(f"{self._path} exists but {problem}; choose another OUTPUT") from None
        if version not in (1, 2):
            raise BenchError(f"{self._job_path} has format version {version}, which needs a newer release")
        return job

    def _recover(self) -> None:
        """Counts the rows that are already in the file, and drops an incomplete last line."""
        self._file.seek(0)
        size = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):  # An earlier run was killed while writing this line.
                break
            try:
                self._count(json.loads(line))
            except (ValueError, LookupError, TypeError):
                raise BenchError(
                    f"{self._path}, line {number}, is damaged or repeats a row; delete that line, and run again"
                ) from None
            size += len(line)
        self._file.truncate(size)


def _job_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.progress")


def saved_settings(output: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads(_job_path(output).read_bytes())["job"])
    return {}


def holds_answers(path: Path) -> bool:
    """Whether a file begins as a journal does, however little of its first line was written."""
    start = b'{"id": "batch_req_'
    with _writing(path), path.open("rb") as file:
        return start.startswith(file.read(len(start)))


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BenchError(f"{path} cannot be written: {error.strerror}") from None
