"""The rows of a table file of any format, as numbered lists of text cells."""

import csv
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from sumfit.errors import SumfitError

Record: TypeAlias = tuple[int, list[str]]

DELIMITERS = [",", ";", "\t", "|"]
ENCODINGS = [
    *["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"],
    *["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5"],
]
MOST_CELL_CHARS = 2**22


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


def encoding_of(path: Path) -> str:
    """Judged from the lines that are not plain ASCII, wherever in the file they are."""
    import chardet

    with path.open("rb") as file:
        lines = iter(partial(file.readline, 2**16), b"")
        telling = b"".join(islice((n for n in lines if not n.isascii() or b"\0" in n), 2000))
    return chardet.detect(telling, include_encodings=ENCODINGS)["encoding"] or "utf-8"


def text_lines(path: Path, name: str, encoding: str) -> Iterator[str]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield from file
    except UnicodeError as error:
        raise SumfitError(
            f"{name} is not {encoding} text throughout ({error}). Save it as UTF-8, or name its "
            "encoding with --encoding."
        ) from None
    except LookupError:
        raise SumfitError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from None


def delimited(path: Path, name: str, encoding: str, delimiter: str | None, quotes: bool) -> Sheet:
    from clevercsv import Detector

    if delimiter is None:
        sample = "".join(line[:2000] for line in islice(text_lines(path, name, encoding), 100))
        dialect = Detector().detect(sample.replace("\0", ""), delimiters=DELIMITERS)
        delimiter = (dialect and dialect.delimiter) or ","

    def records() -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARS))
        lines = text_lines(path, name, encoding)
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
                f"Cannot read the row at {name} line {start}: {error}. A cell that starts with a "
                'quote must end with one, and quotes inside it are doubled (""). If quotes in '
                "this file are plain text, pass --no-quoting."
            ) from None

    return Sheet(f"{name} line", records, delimiter=delimiter, encoding=encoding)


def json_lines(path: Path, name: str, encoding: str) -> Sheet:
    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(text_lines(path, name, encoding), 1):
            if not line.strip():
                continue
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value = error
            if not isinstance(value, dict):
                raise SumfitError(
                    f"{name} line {number} is not a JSON object. JSON Lines has one whole object "
                    'on each line, such as {"text": "...", "label": "..."}.'
                )
            yield number, value

    keys = list({key: None for _, value in objects() for key in value})

    def records() -> Iterator[Record]:
        yield 0, keys
        for number, value in objects():
            yield number, [cell_text(value.get(key)) for key in keys]

    return Sheet(f"{name} line", records)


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


def workbook(path: Path, name: str) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    def records(sheet: Any) -> Iterator[Record]:
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield number, [cell_text(value) for value in row]

    with unreadable(name, "spreadsheet", CalamineError), path.open("rb") as file:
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
