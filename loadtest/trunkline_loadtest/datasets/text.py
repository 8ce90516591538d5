"""Opens text files in the encodings that editors, spreadsheets and Windows use, and handles byte-order marks."""

import codecs
import io
import re
from collections.abc import Callable
from pathlib import Path

from trunkline_loadtest.errors import BenchError

UNDECODED = re.compile("[\ud800-\udfff]")  # `open_text` replaces undecodable bytes with a lone surrogate.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NON_ASCII = re.compile("[^\0-\x7f\ud800-\udfff]")
_BLOCK_BYTES = 1 << 20


def _mark_undecoded(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


def open_text(path: Path, encoding: str | None, notify: Callable[[str], None]) -> io.TextIOWrapper:
    """Open a text file with universal newlines, detecting the encoding if it is None."""
    codecs.register_error("trunkline.mark", _mark_undecoded)
    try:
        if not path.is_file():
            raise BenchError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
        if encoding is None or codecs.lookup(encoding).name == "utf-8":
            found = _detect_encoding(path)
            if found == "cp1252" and encoding is None:
                notify(f"{path} is not UTF-8, so it is read as Windows-1252; override that with --encoding")
            encoding = found if encoding is None else "utf-8-sig"
        return path.open(encoding=encoding, errors="trunkline.mark")
    except LookupError:
        raise BenchError(f"--encoding {encoding} is not a text encoding") from None
    except OSError as error:
        raise BenchError(f"{path} cannot be read: {error.strerror}") from None


def replace_undecoded(text: str) -> str:
    return text if text.isascii() else UNDECODED.sub("\ufffd", text)


def strip_byte_order_mark(line: str) -> str:
    """Concatenating files leaves each file's byte-order mark at the start of its first line."""
    return line.removeprefix("\ufeff")


def strip_invisible(text: str) -> str:
    """Strip spaces, tabs, byte-order marks and the invisible spaces that spreadsheets leave around a cell."""
    return text.strip("\ufeff\u200b \xa0\t")


def normalize_name(column: object) -> str:
    """Normalize a column name, so that "Max Tokens" and "max-tokens" both become "max_tokens"."""
    return re.sub(r"[\s-]+", "_", strip_invisible(str(column)).lower())


def _detect_encoding(path: Path) -> str:
    """Use the byte-order mark if there is one. Otherwise guess UTF-16 from null bytes, or Windows-1252 from errors."""
    with path.open("rb") as file:
        head = file.read(4)
        for mark, encoding in _BYTE_ORDER_MARKS:
            if head.startswith(mark):
                return encoding
        if len(head) == 4 and head.count(0) == 2 and 0 in (head[0] | head[2], head[1] | head[3]):
            return "utf-16-le" if head[0] else "utf-16-be"
        file.seek(0)
        decoder, valid, invalid = codecs.getincrementaldecoder("utf-8")("trunkline.mark"), 0, 0
        while block := file.read(_BLOCK_BYTES):
            if not (text := decoder.decode(block)).isascii():
                valid, invalid = valid + len(_NON_ASCII.findall(text)), invalid + text.count("\udcff")
    return "cp1252" if invalid > valid else "utf-8"
