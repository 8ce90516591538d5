"""Writes CSV for spreadsheets: text is quoted, numbers are not, and no cell is a formula."""

import codecs
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

from trunkline_loadtest.datasets.template import as_text
from trunkline_loadtest.datasets.text import replace_undecoded

_FORMULA = re.compile(r"\s*(=|[-+@＝＋－＠]\s*\S)")  # noqa: RUF001 (some locales read the full-width signs too)
# A signed amount in any locale's style, such as -1.234,50 €, -$5 or +3%. It has nothing for a formula to call.
_SIGNED_NUMBER = re.compile(r" *[-+][$€£¥]?[.,]?[0-9][0-9.,'\xa0\u202f ]*([eE][-+]?[0-9]+)?[ \xa0]?[%$€£¥]? *")
# What a spreadsheet can read as a number and lose nothing: not 007, +49, 12E3 or an integer of over 15 digits.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14}|(?=[.,][0-9]))([.,][0-9]+)*([eE][-+][0-9]+)?%?")


def write_csv(
    file: BinaryIO, rows: Iterable[Sequence[Any]], delimiter: str, line_end: str, id_place: int | None = None
) -> None:
    """The cells of the column at `id_place` are text, whatever they look like."""
    file.write(codecs.BOM_UTF8)  # Without it, Excel reads the file in the system's code page.
    for row in rows:
        line = delimiter.join(_cell(value, delimiter, place == id_place) for place, value in enumerate(row))
        file.write(replace_undecoded(line + line_end).encode())


def _cell(value: Any, delimiter: str, is_id: bool) -> str:
    """The csv module cannot quote by what a text looks like."""
    text = as_text(value)
    if not text or isinstance(value, bool) or (not is_id and _PLAIN_NUMBER.fullmatch(text) and delimiter not in text):
        return text
    if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"'
