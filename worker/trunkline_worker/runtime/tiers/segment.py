"""The disk tier's file format. A segment is a header, a table of records and then pages. All numbers are little-endian.

Only a segment's creator writes to it: an entry's pages first, and then its record. Both have checksums, so
a reader needs no lock, and a crash or a power cut needs no recovery.
"""

import contextlib
import os
import stat
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 1

_MAGIC = b"TRUNKLKV"
_HEADER = struct.Struct("<8sIIQ16s")  # The magic, the version, the capacity in pages, a page's bytes, the identity.
_RECORD = struct.Struct("<18pIII")  # A `Record`. The CRC-32 of these bytes follows them.
_CHECKSUM = struct.Struct("<I")
_RECORD_BYTES = _RECORD.size + _CHECKSUM.size
_ALIGNMENT = 4096
_RECORDS_PER_READ = 4096


class DamagedError(OSError):
    """A file does not hold what it should."""


class Record(NamedTuple):
    key: bytes
    first_page: int
    num_pages: int
    checksum: int  # The CRC-32 of the identity, the key and the pages.


@dataclass(frozen=True, kw_only=True)
class SegmentFormat:
    identity: bytes  # A digest of all that decides a page's bytes, apart from its key.
    page_bytes: int

    def file_bytes(self, capacity: int) -> int:
        return self.page_offset(capacity, capacity)

    def capacity_within(self, num_bytes: int) -> int:
        return (num_bytes - _HEADER.size - _ALIGNMENT) // (self.page_bytes + _RECORD_BYTES)

    def page_offset(self, capacity: int, page: int) -> int:
        table_end = _HEADER.size + capacity * _RECORD_BYTES
        return table_end + -table_end % _ALIGNMENT + page * self.page_bytes

    def header(self, capacity: int) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, capacity, self.page_bytes, self.identity)

    def checksum(self, key: bytes, pages: Sequence[memoryview]) -> int:
        value = zlib.crc32(self.identity + key)
        for page in pages:
            value = zlib.crc32(page, value)
        return value


class Segment:
    """Opens its file anew for each use, so that the space of a file that another worker deleted is freed at once."""

    def __init__(self, path: Path, form: SegmentFormat) -> None:
        self.path = path
        self.capacity = 0  # 0 until the header has been read or written.
        self.records: list[Record] = []  # Those that have been read so far.
        self._form = form
        self._num_appended = self._num_pages = 0

    def create(self, capacity: int) -> None:
        """The file is sparse and has its full size from the start, which is how other workers count it."""
        with self._opened(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            os.ftruncate(file, self._form.file_bytes(capacity))
            _write(file, self._form.header(capacity), 0)
        self.capacity = capacity

    def has_room(self, num_pages: int) -> bool:
        return self._num_pages + num_pages <= self.capacity

    def append(self, key: bytes, pages: Sequence[memoryview]) -> None:
        record = _RECORD.pack(key, self._num_pages, len(pages), self._form.checksum(key, pages))
        with self._opened(os.O_WRONLY) as file:
            for index, page in enumerate(pages, self._num_pages):
                _write(file, page, self._form.page_offset(self.capacity, index))
            _write(file, record + _CHECKSUM.pack(zlib.crc32(record)), _record_offset(self._num_appended))
        self._num_appended += 1
        self._num_pages += len(pages)

    def trim(self) -> None:
        """Give back the room that was never used. Nothing may be appended after this."""
        with self._opened(os.O_WRONLY) as file:
            os.ftruncate(file, self._form.page_offset(self.capacity, self._num_pages))

    def read_new_records(self) -> list[Record]:
        """Stops at the first record that is invalid: it is either damaged, or still being written."""
        start = len(self.records)
        with self._opened(os.O_RDONLY) as file:
            self.capacity = self.capacity or self._read_capacity(file)
            while count := min(_RECORDS_PER_READ, self.capacity - len(self.records)):
                found = list(_parse(os.pread(file, count * _RECORD_BYTES, _record_offset(len(self.records)))))
                self.records += found
                if len(found) < count:
                    break
        return self.records[start:]

    def read(self, record: Record, pages: Sequence[memoryview]) -> None:
        with self._opened(os.O_RDONLY) as file:
            offsets = (self._form.page_offset(self.capacity, record.first_page + i) for i in range(len(pages)))
            num_bytes = sum(os.preadv(file, [page], offset) for page, offset in zip(pages, offsets, strict=True))
            if num_bytes != record.num_pages * self._form.page_bytes:
                raise DamagedError(f"{self.path.name} is too short")
        if self._form.checksum(record.key, pages) != record.checksum:
            raise DamagedError(f"an entry of {self.path.name} does not match its checksum")

    def _read_capacity(self, file: int) -> int:
        header = os.pread(file, _HEADER.size, 0)
        if len(header) < _HEADER.size or header != self._form.header(capacity := _HEADER.unpack(header)[2]):
            raise DamagedError(f"{self.path.name} has no header of format {FORMAT_VERSION} for this model")
        return int(capacity)

    @contextlib.contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        file = os.open(self.path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
                raise DamagedError(f"{self.path.name} is not a plain file of this user")
            yield file
        finally:
            os.close(file)


def _record_offset(index: int) -> int:
    return _HEADER.size + index * _RECORD_BYTES


def _parse(table: bytes) -> Iterator[Record]:
    for start in range(0, len(table) - _RECORD_BYTES + 1, _RECORD_BYTES):
        fields = table[start : start + _RECORD.size]
        if (zlib.crc32(fields),) != _CHECKSUM.unpack_from(table, start + _RECORD.size):
            return
        yield Record(*_RECORD.unpack(fields))


def _write(file: int, data: bytes | memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(file, data, offset)
        data, offset = data[count:], offset + count
