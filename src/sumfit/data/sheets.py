"""The file formats that hold rows. Each gives a ``Sheet``, whose header is yet to be found."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, time, timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from sumfit.errors import SumfitError, listed

Record: TypeAlias = tuple[int, list[Any]]  # a row's number in its file, and its cells
Objects: TypeAlias = Iterable[tuple[int, Mapping[str, Any]]]  # numbered rows with cells by name

DELIMITERS = [",", ";", "\t", "|"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += ["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5"]
MOST_CELL_CHARS = 2**27
HEAD_CHARS = 2**18  # how much of a file's start is kept in memory
JUDGED_LINES, JUDGED_CHARS = 100, 2000  # what shows the delimiter: this much of so many lines

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{.*?\}\])")


@dataclass(frozen=True)
class Sheet:
    """Rows that can be read again and again. ``place`` and a row's number name it in a message."""

    place: str
    records: Callable[[], Iterator[Record]]
    title: str = ""  # its name in a workbook
    delimiter: str = ""
    encoding: str = "utf"
    header: list[str] | None = None  # if the format itself names the columns


class QuotingError(SumfitError):
    """A file's quotes do not pair up as was assumed, so another way to read them may work."""


@contextmanager
def unreadable(name: str, form: str, *errors: type[BaseException]) -> Iterator[None]:
    """Turn a library's ``errors`` into a refusal that says the file is not of this ``form``."""
    try:
        yield
    except SumfitError:
        raise
    except errors as error:
        raise SumfitError(
            f"{name} is not a readable {form} file ({error}). Save or copy it again."
        ) from None


class TextFile:
    """Lines that can be read again and again.

    The first are kept, since working out a table's layout looks at them several times. So a small
    file is opened once, and a large one once more for each whole pass.
    """

    def __init__(self, path: Path, name: str, file: BinaryIO, encoding: str | None) -> None:
        self._path, self.name, self.encoding = path, name, encoding or _detect_encoding(file)
        file.seek(0)
        with self._check_decoding(), io.TextIOWrapper(file, self.encoding, newline="") as text:
            self._head = text.readlines(HEAD_CHARS)
            self._is_whole = not text.read(1)

    def lines(self) -> Iterator[str]:
        yield from self._head
        if not self._is_whole:
            file = self._path.open(encoding=self.encoding, newline="")
            with self._check_decoding(), file:
                yield from islice(file, len(self._head), None)

    @contextmanager
    def _check_decoding(self) -> Iterator[None]:
        """Turn a failure to decode the file into a refusal that names the remedy."""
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


def _detect_encoding(file: BinaryIO) -> str:
    """Return the encoding that fits the lines that are not plain ASCII, wherever they are."""
    import chardet

    file.seek(0)
    lines = iter(partial(file.readline, 2**16), b"")
    telling = b"".join(islice((n for n in lines if not n.isascii() or b"\0" in n), 2000))
    return chardet.detect(telling, include_encodings=ENCODINGS)["encoding"] or "utf-8"


def delimited_sheets(file: TextFile, delimiter: str | None, has_quotes: bool) -> list[Sheet]:
    """Return a sheet for each way in which a CSV or TSV may be quoted, the likeliest first."""
    from clevercsv import Detector

    if delimiter is not None:
        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter, delimiter)
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise SumfitError(
                f"The delimiter is {delimiter!r}. Give one character, 'tab' or 'space'."
            )
    head = [line[:JUDGED_CHARS] for line in islice(file.lines(), JUDGED_LINES)]
    delimiter = delimiter or (" " if _is_split_by_spaces(head) else None)
    among = [delimiter] if delimiter else DELIMITERS
    dialect = Detector().detect("".join(head).replace("\0", ""), delimiters=among)
    delimiter = delimiter or (dialect and dialect.delimiter) or ","
    quotes = ["'", '"'] if dialect and dialect.quotechar == "'" else ['"']
    if delimiter == "\t":  # many programs write TSV with no quoting
        quotes.append("")
    sheet = partial(Sheet, f"{file.name} line", delimiter=delimiter, encoding=file.encoding)
    quotes = quotes if has_quotes else [""]
    return [sheet(partial(_delimited_records, file, delimiter, quote)) for quote in quotes]


def _is_split_by_spaces(lines: list[str]) -> bool:
    """Return whether the lines are columns of numbers with nothing but spaces between them."""
    rows = [line.split() for line in lines if line.strip()]
    if len({len(row) for row in rows[1:]}) != 1 or any(mark in lines[0] for mark in DELIMITERS):
        return False
    cells = [cell for row in rows[1:] for cell in row]
    numbers = sum(cell.lstrip('-+."')[:1].isdigit() for cell in cells)
    return len(rows[0]) >= max(2, len(rows[1]) - 1) and 2 * numbers >= len(cells)


def _delimited_records(file: TextFile, delimiter: str, quote: str) -> Iterator[Record]:
    """Yield each row with the number of its first line. Raise if a quote is out of place."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARS))
    lines = file.lines()
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    quoting: Any = {"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE}
    # Strict, because a lenient reader lets one stray quote swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, **quoting)
    start = 1
    try:
        for cells in reader:
            may_swallow = reader.line_num > start and (delimiter == "\t" or quote == "'")
            if may_swallow and any(delimiter in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quote runs on over what look like other rows")
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as fault:
        # Only a cell that goes on after its closing quote shows that quotes are plain text.
        is_clear = quote == "'" or (reader.line_num == start and "expected after" in str(fault))
        raise (QuotingError if is_clear else SumfitError)(
            f"Cannot read the row at {file.name} line {start}: {fault}. A cell that starts "
            'with a quote must end with one, and quotes inside it are doubled (""). If quotes '
            "in this file are plain text, pass --no-quoting."
        ) from None


def workbook_sheets(file: BinaryIO, name: str) -> list[Sheet]:
    """Return the sheets of a spreadsheet that are not empty."""
    from python_calamine import CalamineError, CalamineWorkbook

    with unreadable(name, "spreadsheet", CalamineError):
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        sheets = [book.get_sheet_by_name(title) for title in book.sheet_names]
    filled = {sheet.name: _workbook_rows(sheet) for sheet in sheets if sheet.height}
    return [Sheet(f"{name} sheet {t!r} row", partial(enumerate, filled[t], 1), t) for t in filled]


def _workbook_rows(sheet: Any) -> list[list[Any]]:
    """Return a sheet's rows. Cells merged down a column all get its value, unlike a title's."""
    rows = [list(map(_workbook_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _workbook_cell(value: Any) -> Any:
    """Return a blank as None, and a date as text, since a column may mix days with moments."""
    if isinstance(value, date | time | timedelta):
        return str(value)
    return None if value == "" else value


def json_sheet(file: TextFile) -> Sheet:
    """Return the rows of a file with an object on each line, or of a document that holds them."""
    lines = list(islice(filter(str.strip, file.lines()), 2))
    first = _json_or_none(lines[0]) if lines else {}
    if isinstance(first, dict) and (len(lines) != 1 or not _lists_of_rows(first)):
        return _sheet_of_objects(f"{file.name} line", lambda: _json_lines(file))
    with unreadable(file.name, "JSON", ValueError, RecursionError):
        found = _lists_of_rows(json.loads("".join(file.lines())))
    if len(found) != 1:
        raise SumfitError(
            f"{file.name} has {f'the lists {listed(found)}' if found else 'no list of rows'}. Save "
            'one array of objects, such as [{"text": "...", "label": "..."}].'
        )
    (rows,) = found.values()
    return _sheet_of_objects(f"{file.name} item", lambda: enumerate(rows, 1))


def fasttext_sheet(file: TextFile) -> Sheet:
    """Return the texts and labels of lines such as ``__label__billing I was charged twice``."""

    def objects() -> Objects:
        for number, line in enumerate(file.lines(), 1):
            labels, text = FASTTEXT_LABEL.findall(line), FASTTEXT_LABEL.sub("", line).strip()
            if text or labels:
                yield number, {"text": text, "label": _label_cell(labels)}

    return _sheet_of_objects(f"{file.name} line", objects)


def rasa_sheet(file: TextFile) -> Sheet:
    """Return the examples of each intent in Rasa's YAML, less their entity marks."""
    import yaml

    with unreadable(file.name, "Rasa YAML", yaml.YAMLError, KeyError, TypeError, RecursionError):
        document = yaml.load("".join(file.lines()), yaml.BaseLoader)  # where "no" stays a word
        rows = [
            {"text": _RASA_ENTITY.sub(r"\1", text).strip(), "intent": entry["intent"]}
            for entry in document["nlu"]
            if "intent" in entry
            for text in _rasa_examples(entry["examples"])
        ]
    return _sheet_of_objects(f"{file.name} example", lambda: enumerate(rows, 1))


def _rasa_examples(examples: Any) -> list[str]:
    """Return an intent's texts, from a block of dashed lines or from a list."""
    if isinstance(examples, str):
        return re.findall(r"^\s*- +(.+)", examples, re.MULTILINE)
    return [example if isinstance(example, str) else example["text"] for example in examples]


def _sheet_of_objects(place: str, objects: Callable[[], Objects]) -> Sheet:
    """Return a sheet with a column for each field that any of the objects has."""
    keys = list({key: None for _, row in objects() for key in _flat_fields(row)})

    def records() -> Iterator[Record]:
        return ((number, list(map(_flat_fields(row).get, keys))) for number, row in objects())

    return Sheet(place, records, header=keys)


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _json_lines(file: TextFile) -> Objects:
    """Yield the object on each line that is not blank. Raise if a line holds something else."""
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        if not isinstance(value := _json_or_none(line), dict):
            raise SumfitError(
                f"{file.name} line {number} is not a JSON object. JSON Lines has one whole "
                'object on each line, such as {"text": "...", "label": "..."}.'
            )
        yield number, value


def _lists_of_rows(value: Any, name: str = "") -> dict[str, list[Any]]:
    """Return each list of rows in a JSON document, by the name that it stands under."""
    if isinstance(value, list):
        rows = value if name else [{"text": v} if isinstance(v, str) else v for v in value]
        return {name: rows} if set(map(type, rows)) == {dict} else {}
    if not isinstance(value, dict) or isinstance(value.get("text"), str):
        return {}  # a row itself, whatever lists it holds
    inner = (_lists_of_rows(part, key) for key, part in value.items() if key != "schema")
    found = {key: rows for lists in inner for key, rows in lists.items()}
    return found or ({name: rows} if (rows := _rows_of_columns(value)) else {})


def _rows_of_columns(value: dict[str, Any]) -> list[Any]:
    """Return the rows of a table written by column or apart from its header, as pandas may."""
    names, rows = value.get("columns"), value.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and set(map(type, rows)) == {list}):
        columns = [
            list(part.values()) if isinstance(part, dict) and all(map(str.isdigit, part)) else part
            for part in value.values()
        ]
        if set(map(type, columns)) != {list} or len(set(map(len, columns))) > 1:
            return []
        if all(isinstance(cell, list) for column in columns for cell in column[:1]):
            return []  # several sets of rows
        names, rows = list(value), list(zip(*columns, strict=True))
    return [dict(zip(map(str, names), row, strict=False)) for row in rows]


def _flat_fields(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return an object's values by name. An inner object's are named as in ``meta.source``."""
    if isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list):
        return {**row["data"], "label": _label_studio_choice(row["annotations"])}
    fields: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            fields |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            fields[key] = value
    return fields


def _label_studio_choice(annotations: list[Any]) -> Any:
    """Return the label or labels of the last annotation that was not skipped."""
    with unreadable("The file", "Label Studio", AttributeError, TypeError):
        done = [entry.get("result") for entry in annotations if not entry.get("was_cancelled")]
        results: list[Any] = next(filter(None, reversed(done)), [])
        return _label_cell([c for r in results for c in r.get("value", {}).get("choices", [])])


def _label_cell(labels: list[Any]) -> Any:
    """Return one label by itself, several as a list, and none as a gap."""
    return labels[0] if len(labels) == 1 else labels or None
