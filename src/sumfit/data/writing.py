"""Writing a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sumfit.data.numbers import marks_fitting
from sumfit.storage.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def inert(value: object) -> str:
    """Text that a spreadsheet would run gets a leading apostrophe. Numbers stay numbers."""
    text = "" if value is None else str(value)
    risky = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not marks_fitting(text) else text


@contextmanager
def csv_rows(path: Path, delimiter: str) -> Iterator[Callable[[Iterable[object]], None]]:
    """Gives a function that writes a row, to ``-`` or a file that appears only when whole."""
    with _text_file(path) as file:
        # Every cell is quoted, so that no other delimiter inside one can start a new cell.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n")
        yield lambda cells: writer.writerow(map(inert, cells))


@contextmanager
def _text_file(path: Path) -> Iterator[io.TextIOBase]:
    if str(path) == "-":
        yield sys.stdout  # type: ignore[misc]
        return
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # the mark tells Excel it is UTF-8
        yield text
        text.detach()
