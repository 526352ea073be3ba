"""The rows of a delimited file or a workbook, numbered, before it is known which is the header."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, time, timedelta
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from sumfit.errors import SumfitError

Record: TypeAlias = tuple[int, list[Any]]

DELIMITERS = [",", ";", "\t", "|"]
ENCODINGS = [
    *["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"],
    *["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5"],
]
MOST_CELL_CHARS = 2**27
HEAD_CHARS = 2**18


@dataclass(frozen=True)
class Sheet:
    """Rows that can be read again and again. ``place`` and a row's number name it in a message."""

    place: str
    records: Callable[[], Iterator[Record]]
    name: str = ""
    delimiter: str = ""
    encoding: str = "utf"
    header: list[str] | None = None
    """Where the format itself names the columns."""


class QuotingError(SumfitError):
    """A file's quotes do not pair up as was assumed."""


class TextFile:
    """Lines that can be read again and again.

    The first are kept, since working out a table's layout looks at them several times. So a small
    file is opened once, and a large one once more for each whole pass.
    """

    def __init__(self, path: Path, name: str, file: BinaryIO, encoding: str | None) -> None:
        self._path, self.name, self.encoding = path, name, encoding or _encoding_of(file)
        file.seek(0)
        with self._decoding(), io.TextIOWrapper(file, self.encoding, newline="") as text:
            self._head = text.readlines(HEAD_CHARS)
            self._is_whole = not text.read(1)

    def lines(self) -> Iterator[str]:
        yield from self._head
        if not self._is_whole:
            with self._decoding(), self._path.open(encoding=self.encoding, newline="") as file:
                yield from islice(file, len(self._head), None)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise SumfitError(
                f"{self.name} is not {self.encoding} text throughout ({error}). Save it as UTF-8, "
                "or name its encoding with --encoding."
            ) from None
        except LookupError:
            raise SumfitError(
                f"There is no encoding {self.encoding!r}. Try utf-8 or cp1252."
            ) from None


def _encoding_of(file: BinaryIO) -> str:
    """Judged from the lines that are not plain ASCII, wherever in the file they are."""
    import chardet

    file.seek(0)
    lines = iter(partial(file.readline, 2**16), b"")
    telling = b"".join(islice((n for n in lines if not n.isascii() or b"\0" in n), 2000))
    return chardet.detect(telling, include_encodings=ENCODINGS)["encoding"] or "utf-8"


def delimited(file: TextFile, delimiter: str | None, quotes: bool) -> list[Sheet]:
    """The ways to read a file, likeliest first. A later one is for when the quotes do not pair."""
    from clevercsv import Detector

    head = [line[:2000] for line in islice(file.lines(), 100)]
    delimiter = delimiter or (" " if _is_spaced(head) else None)
    among = [delimiter] if delimiter else DELIMITERS
    dialect = Detector().detect("".join(head).replace("\0", ""), delimiters=among)
    delimiter = delimiter or (dialect and dialect.delimiter) or ","
    marks = ["'"] if dialect and dialect.quotechar == "'" else []
    marks += ['"', *([""] if delimiter == "\t" else [])]  # many programs write TSV with no quoting
    return [
        Sheet(
            f"{file.name} line",
            partial(_parsed, file, delimiter, mark),
            "",
            delimiter,
            file.encoding,
        )
        for mark in (marks if quotes else [""])
    ]


def _is_spaced(lines: list[str]) -> bool:
    """Whether they are columns of numbers with nothing but spaces between them."""
    rows = [line.split() for line in lines if line.strip()]
    if not rows or any(mark in "".join(lines[:1]) for mark in DELIMITERS):
        return False
    cells = [cell for row in rows[1:] for cell in row]
    numbers = sum(cell.lstrip('-+."')[:1].isdigit() for cell in cells)
    return (
        len({*map(len, rows[1:])}) == 1
        and 1 < len(rows[0]) >= len(rows[1]) - 1
        and 2 * numbers >= len(cells) > 0
    )


def _parsed(file: TextFile, delimiter: str, quote: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARS))
    lines = (
        (line.replace("\t", " ").strip() + "\n" for line in file.lines())
        if delimiter == " "
        else file.lines()
    )
    quoting: Any = {"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE}
    # Strict, because a lenient reader lets one stray quote swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, **quoting)
    start, fault = 1, None
    try:
        for cells in reader:
            swallows = reader.line_num > start and (delimiter == "\t" or quote == "'")
            if swallows and any(delimiter in cell and "\n" in cell for cell in cells):
                fault = "a quote runs on over what look like other rows"
                break
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        fault = str(error)
    if fault:
        # Only a cell that goes on after its closing quote shows that quotes are plain text.
        is_clear = quote == "'" or (reader.line_num == start and "expected after" in fault)
        raise (QuotingError if is_clear else SumfitError)(
            f"Cannot read the row at {file.name} line {start}: {fault}. A cell that starts "
            'with a quote must end with one, and quotes inside it are doubled (""). If quotes '
            "in this file are plain text, pass --no-quoting."
        )


def workbook(file: BinaryIO, name: str) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    with unreadable(name, "spreadsheet", CalamineError):
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        sheets = [book.get_sheet_by_name(title) for title in book.sheet_names]
    return [
        Sheet(f"{name} sheet {sheet.name!r} row", partial(enumerate, _cells(sheet), 1), sheet.name)
        for sheet in sheets
        if sheet.height
    ]


def _cells(sheet: Any) -> list[list[Any]]:
    """Cells that are merged down a column all get its value. Those merged across are a title."""
    rows = [list(map(_plain, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row, column in product(rows[top : bottom + 1], range(len(rows[0]))[left : left + 1]):
            row[column] = rows[top][column]
    return rows


def _plain(value: Any) -> Any:
    if isinstance(value, date | time | timedelta):
        return str(value)  # a column may mix days with moments
    return None if value == "" else value


@contextmanager
def unreadable(name: str, form: str, *errors: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except SumfitError:
        raise
    except errors as error:
        raise SumfitError(
            f"{name} is not a readable {form} file ({error}). Save or copy it again."
        ) from None
