"""The rows of a table file of any format, as numbered lists of text cells."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from sumfit.errors import SumfitError

Record: TypeAlias = tuple[int, list[str]]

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


def cell_text(value: Any) -> str:
    """A typed value as a person would type it, so that 1, 1.0 and "1" are one label."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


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


def delimited(file: TextFile, delimiter: str | None, quotes: bool) -> Sheet:
    from clevercsv import Detector

    if delimiter is None:
        sample = "".join(line[:2000] for line in islice(file.lines(), 100))
        dialect = Detector().detect(sample.replace("\0", ""), delimiters=DELIMITERS)
        delimiter = (dialect and dialect.delimiter) or ","

    def records() -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARS))
        lines = file.lines()
        # Strict, because a lenient reader lets one stray quote swallow the rows after it.
        quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
        reader = csv.reader(
            lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting
        )
        start = 1
        try:
            for cells in reader:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("a quote runs on over what look like other rows")
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise SumfitError(
                f"Cannot read the row at {file.name} line {start}: {error}. A cell that starts "
                'with a quote must end with one, and quotes inside it are doubled (""). If quotes '
                "in this file are plain text, pass --no-quoting."
            ) from None

    return Sheet(f"{file.name} line", records, delimiter=delimiter, encoding=file.encoding)


def json_lines(file: TextFile) -> Sheet:
    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(file.lines(), 1):
            if not line.strip():
                continue
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value = error
            if not isinstance(value, dict):
                raise SumfitError(
                    f"{file.name} line {number} is not a JSON object. JSON Lines has one whole "
                    'object on each line, such as {"text": "...", "label": "..."}.'
                )
            yield number, value

    keys = list({key: None for _, value in objects() for key in value})

    def records() -> Iterator[Record]:
        yield 0, keys
        for number, value in objects():
            yield number, [cell_text(value.get(key)) for key in keys]

    return Sheet(f"{file.name} line", records)


def parquet(path: Path, name: str) -> Sheet:
    import pyarrow.parquet

    def records() -> Iterator[Record]:
        with unreadable(name, "Parquet", pyarrow.ArrowException, OSError):
            file = pyarrow.parquet.ParquetFile(path, pre_buffer=False)
            yield 0, file.schema_arrow.names
            batches = file.iter_batches(1024)
            rows = (
                r for batch in batches for r in zip(*(c.to_pylist() for c in batch), strict=True)
            )
            for number, row in enumerate(rows, 1):
                yield number, [cell_text(value) for value in row]

    return Sheet(f"{name} row", records)


def workbook(file: BinaryIO, name: str) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    def records(sheet: Any) -> Iterator[Record]:
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield number, [cell_text(value) for value in row]

    with unreadable(name, "spreadsheet", CalamineError):
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        sheets = [
            book.get_sheet_by_name(title, load_merged_cells=False) for title in book.sheet_names
        ]
    return [
        Sheet(f"{name} sheet {sheet.name!r} row", partial(records, sheet), sheet.name)
        for sheet in sheets
        if sheet.height
    ]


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
