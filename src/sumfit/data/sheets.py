"""The file formats that hold rows. Each gives a ``Sheet``, whose header is yet to be found."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from sumfit.errors import SumfitError, listed, quoted

Record: TypeAlias = tuple[int, list[Any]]  # a row's number in its file, and its cells
Objects: TypeAlias = Iterable[tuple[int, Mapping[str, Any]]]  # numbered rows with cells by name

DELIMITERS = ["\t", ",", ";", "|"]  # of two that fit alike, the first is taken
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += ["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5"]
MOST_CELL_CHARS = 2**27
HEAD_CHARS = 2**18  # how much of a file's start is kept in memory
JUDGED_ROWS = 100  # how many show the delimiter and the quotes
MOST_DEPTH = 32  # of lists and objects within each other
MOST_SPARSE_FIELDS, SPARSE = 1000, 0.01  # past this many, fields in so few rows may be left out

_DECIMAL_COMMA = re.compile(r"(?<![\d,])\d++,\d++(?!,)")


@dataclass(frozen=True)
class Sheet:
    """Rows that can be read again and again. ``place`` and a row's number name it in a message."""

    place: str
    records: Callable[[], Iterator[Record]]
    title: str = ""  # its name in a workbook
    delimiter: str = ""
    encoding: str = "utf"
    header: list[str] | None = None  # if the format itself names the columns
    notes: tuple[str, ...] = ()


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
            self.head = text.readlines(HEAD_CHARS)
            self._is_whole = not text.read(1)

    def lines(self) -> Iterator[str]:
        yield from self.head
        if not self._is_whole:
            file = self._path.open(encoding=self.encoding, newline="")
            with self._check_decoding(), file:
                yield from islice(file, len(self.head), None)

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


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return all of a text file."""
    with path.open("rb") as file:
        return "".join(TextFile(path, str(path), file, encoding).lines())


def _detect_encoding(file: BinaryIO) -> str:
    """Return the encoding that fits the lines that are not plain ASCII, wherever they are."""
    import chardet

    file.seek(0)
    lines = iter(partial(file.readline, 2**16), b"")
    telling = b"".join(islice((n for n in lines if not n.isascii() or b"\0" in n), 2000))
    return chardet.detect(telling, include_encodings=ENCODINGS)["encoding"] or "utf-8"


def delimited_sheets(file: TextFile, delimiter: str | None, has_quotes: bool) -> list[Sheet]:
    """Return a sheet for each way in which a CSV or TSV may be quoted, the likeliest first."""
    if delimiter is not None:
        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter, delimiter)
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise SumfitError(
                f"The delimiter is {delimiter!r}. Give one character, 'tab' or 'space'."
            )
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARS))
    delimiter = delimiter or _likeliest_delimiter(file)
    quotes = ["'", '"'] if _has_single_quotes(file, delimiter) else ['"']
    if delimiter == "\t":  # many programs write TSV with no quoting
        quotes.append("")
    sheet = partial(Sheet, f"{file.name} line", delimiter=delimiter, encoding=file.encoding)
    quotes = quotes if has_quotes else [""]
    return [sheet(partial(_delimited_records, file, delimiter, quote)) for quote in quotes]


def _likeliest_delimiter(file: TextFile) -> str:
    """Return the delimiter that gives the most regular rows, or a comma if there is one column."""
    if _is_split_by_spaces(head := file.head[:JUDGED_ROWS]):
        return " "
    fits = {mark: max(_regularity(file, mark, quote) for quote in "\"'") for mark in DELIMITERS}
    text = "".join(head)
    if len(_DECIMAL_COMMA.findall(text)) > 0.9 * text.count(","):
        fits[","] = 0
    return max(fits, key=fits.__getitem__) if any(fits.values()) else ","


def _has_single_quotes(file: TextFile, delimiter: str) -> bool:
    """Return whether more cells stand in single quotes than in double, in rows as regular."""
    edge, text = re.escape(delimiter), "".join(file.head[:JUDGED_ROWS])
    cells = (rf"(?:^|{edge} *+){q}(?:[^{q}]|{q}{q})*+{q}(?={edge}|\r?$)" for q in "'\"")
    single, double = (len(re.findall(cell, text, re.MULTILINE)) for cell in cells)
    return single > double and _regularity(file, delimiter, "'") >= _regularity(
        file, delimiter, '"'
    )


def _regularity(file: TextFile, delimiter: str, quote: str) -> float:
    """Return the share of the first rows that have the usual number of cells, if that is several.

    A first row that has that number counts for as much again, since it is likely the header.
    """
    widths: list[int] = []
    with suppress(csv.Error):  # then the rows so far must do
        rows = csv.reader(file.head, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        widths += islice(filter(None, map(len, rows)), JUDGED_ROWS)
    if not (several := Counter(width for width in widths if width > 1)):
        return 0
    usual, count = several.most_common(1)[0]
    has_header = usual == widths[0]
    return count / len(widths) + has_header if has_header or 2 * count > len(widths) else 0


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
        sheets = {title: _sheet_and_merged_cells(book, title) for title in book.sheet_names}
    filled = {title: _workbook_rows(*found) for title, found in sheets.items() if found[0].height}
    return [Sheet(f"{name} sheet {t!r} row", rows.__iter__, t) for t, rows in filled.items()]


def _sheet_and_merged_cells(book: Any, title: str) -> tuple[Any, list[Any]]:
    """Return a sheet with the corners of its merged ranges, which an .ods does not give."""
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = book.get_sheet_by_name(title, load_merged_cells=True)
        return sheet, sheet.merged_cell_ranges or []
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(title, load_merged_cells=False), []


def _workbook_rows(sheet: Any, merged: list[Any]) -> list[Record]:
    """Return a sheet's filled rows. Cells merged down a column all get its value, unlike a title's.

    A stray cell far away makes a sheet huge, and nearly all blank.
    """
    blank, numbered = [""] * sheet.width, enumerate(sheet.iter_rows())
    rows = {n: list(map(_workbook_cell, row)) for n, row in numbered if row != blank}
    for (top, left), (bottom, _) in merged:
        column = slice(left - sheet.start[1], left - sheet.start[1] + 1)
        for n in rows.keys() & range(top, bottom + 1) if top in rows else ():
            rows[n][column] = rows[top][column]
    margin = [None] * sheet.start[1]  # so that columns keep their numbers
    return [(n + 1, margin + cells) for n, cells in rows.items()]


def _workbook_cell(value: Any) -> Any:
    """Return a blank as None, and a date as text, since a column may mix days with moments."""
    if isinstance(value, date | time | timedelta):
        return str(value)
    return None if value == "" else value


def json_sheet(file: TextFile, label: Any) -> Sheet:
    """Return the rows of a file with an object on each line, or of a document that holds them.

    ``label`` is the name that the user gave the labels' column, or False if none is needed.
    """
    lines = list(islice(filter(str.strip, file.lines()), 2))
    first = _json_or_none(lines[0]) if lines else {}
    if isinstance(first, dict) and (len(lines) != 1 or not _lists_of_rows(first)):
        return _sheet_of_json(f"{file.name} line", lambda: _json_lines(file), file.name, label)
    with unreadable(file.name, "JSON", ValueError, RecursionError):
        found = _lists_of_rows(json.loads("".join(file.lines())))
    if len(found) != 1:
        raise SumfitError(
            f"{file.name} has {f'the lists {listed(found)}' if found else 'no list of rows'}. Save "
            'one array of objects, such as [{"text": "...", "label": "..."}].'
        )
    (rows,) = found.values()
    return _sheet_of_json(f"{file.name} item", lambda: enumerate(rows, 1), file.name, label)


def _sheet_of_json(place: str, objects: Callable[[], Objects], file: str, label: Any) -> Sheet:
    """Return the sheet of JSON objects. Label Studio's tasks give their data and one answer."""
    tasks = takewhile(is_label_studio_task, (row for _, row in objects()))
    with unreadable(file, "Label Studio", AttributeError, TypeError):
        questions = list({name: None for t in tasks for name in label_studio_answers(t)})
    question = "" if label is False else label_studio_question(questions, label, file)

    def flat_objects() -> Objects:
        for number, row in objects():
            if _is_too_deep(row):
                raise SumfitError(f"{place} {number} is nested over {MOST_DEPTH} deep. Flatten it.")
            if is_label_studio_task(row):
                choices = label_studio_answers(row).get(question)
                name = question if len(questions) > 1 or question == label else "label"
                row = {**row["data"], name or "label": label_cell(choices)}
            yield number, flat_fields(row)

    return _sheet_of_objects(place, flat_objects)


def _is_too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MOST_DEPTH):
        inner = chain(*(part.values() if isinstance(part, dict) else part for part in level))
        if not (level := [value for value in inner if type(value) in (dict, list)]):
            return False
    return True


def fasttext_sheet(file: TextFile) -> Sheet:
    """Return the rows of a file with labels and a text on each line."""

    def objects() -> Objects:
        filled = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
        return ((n, fasttext_row(line, f"{file.name} line {n}")) for n, line in filled)

    return _sheet_of_objects(f"{file.name} line", objects)


def rasa_sheet(file: TextFile) -> Sheet:
    """Return the examples of the intents in Rasa's YAML."""
    import yaml

    with unreadable(file.name, "Rasa YAML", yaml.YAMLError, KeyError, TypeError, RecursionError):
        source = "".join(file.lines())
        document = yaml.load(source, yaml.BaseLoader)  # where "no" stays a word
        rows = list(rasa_rows(document, source, file.name))
    return _sheet_of_objects(f"{file.name} example", lambda: enumerate(rows, 1))


def _sheet_of_objects(place: str, objects: Callable[[], Objects]) -> Sheet:
    """Return a sheet with a column for each field of the objects, unless most are hardly used."""
    uses = Counter(key for _, row in objects() for key in row)
    keys, notes, least = list(uses), list[str](), SPARSE * max(uses.values(), default=0)
    if len(keys) > MOST_SPARSE_FIELDS and uses.total() < least * len(keys):
        keys, rare = ([key for key in uses if (uses[key] >= least) == keep] for keep in (1, 0))
        notes.append(f"left out {len(rare):,} fields that hardly any row has: {listed(rare)}")

    def records() -> Iterator[Record]:
        return ((number, list(map(row.get, keys))) for number, row in objects())

    return Sheet(place, records, header=keys, notes=tuple(notes))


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


# What labelling tools write: Label Studio, doccano, Prodigy, fastText and Rasa

Row = Mapping[str, Any]
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{.*?\}\])")


def flat_fields(row: Row) -> Row:
    """Return a JSON object's values by name. An inner object's are named as in ``meta.source``."""
    if "_task_hash" in row and "answer" in row:
        row = _prodigy_row(row)
    elif isinstance(row.get("Comments"), list) and isinstance(row.get("label"), list):  # doccano's
        row = {**row, "label": label_cell(row["label"])}
    fields: dict[str, Any] = {}
    for key, value in row.items():
        if not isinstance(value, dict):
            fields[key] = value
        elif "choices" in value and len(value) == 1:  # in Label Studio's short form
            fields[key] = label_cell(value["choices"])
        else:
            fields |= {f"{key}.{name}": inner for name, inner in value.items()}
    return fields


def _prodigy_row(task: Row) -> Row:
    """Return a task's own fields, with its label or chosen options if it was accepted."""
    label = label_cell(task["accept"]) if "accept" in task else task.get("label")
    tool_fields = ("accept", "answer", "options", "score", "priority", "spans", "config")
    row = {key: value for key, value in task.items() if key[:1] != "_" and key not in tool_fields}
    return row | {"label": label if task["answer"] == "accept" else None}


def is_label_studio_task(row: Row) -> bool:
    return isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)


def label_studio_answers(task: Row) -> dict[str, list[Any]]:
    """Return the choices by question: of the ground truth, or else of the latest annotation."""
    done = [a for a in task["annotations"] if a.get("result") and not a.get("was_cancelled")]
    done.sort(key=lambda a: a.get("updated_at") or a.get("created_at") or "")
    done.sort(key=lambda a: bool(a.get("ground_truth")))
    answers: dict[str, list[Any]] = {}
    for result in done[-1]["result"] if done else []:
        if choices := result.get("value", {}).get("choices"):
            answers.setdefault(result.get("from_name", "label"), []).extend(choices)
    return answers


def label_studio_question(questions: list[str], asked: Any, file: str) -> str:
    """Return the question whose answer is the label. Raise if that is not clear."""
    if asked in questions or len(questions) < 2:
        return asked if asked in questions else "".join(questions)
    raise SumfitError(f"{file} answers the questions {listed(questions)}. Name one with --label.")


def fasttext_row(line: str, where: str) -> Row:
    """Return the text and labels of a line such as ``__label__billing I was charged twice``."""
    labels = [label.removesuffix(",") for label in FASTTEXT_LABEL.findall(line)]
    if joined := [label for label in labels if "," in label]:
        raise SumfitError(
            f"{where} has the label {quoted(joined[0])}, which may run on into its text. Put a "
            "space after each label, and no comma in it."
        )
    text = FASTTEXT_LABEL.sub("", line).partition("__comment__")[0]  # which doccano adds
    return {"text": text.strip(), "label": label_cell(labels)}


def rasa_rows(document: Any, source: str, file: str) -> Iterator[Row]:
    """Yield each intent's examples, less their entity marks. Raise if a line lacks its dash."""
    left = 10 * len(source)  # an alias repeats what it names, and aliases of aliases do so fast
    for entry in (entry for entry in document["nlu"] if "intent" in entry):
        examples, intent = entry.get("examples", ""), str.strip(entry["intent"])
        if isinstance(examples, str):
            lines = list(filter(None, map(str.strip, examples.splitlines())))
            if stray := next((line for line in lines if line[0] != "-"), None):
                number = source.count("\n", 0, max(source.find(stray), 0)) + 1
                raise SumfitError(f"{file} line {number} is no example. Begin it with a dash.")
            examples = [line[1:] for line in lines]
        for example in filter(None, examples):
            text = example if isinstance(example, str) else example["text"]
            if (left := left - len(text) - 1) < 0:
                raise SumfitError(f"{file} repeats its examples by aliases. Give each one once.")
            yield {"text": _RASA_ENTITY.sub(r"\1", text).strip(), "intent": intent}


def label_cell(labels: Any) -> Any:
    """Return one label by itself, several as a list, and none as a gap."""
    return labels[0] if isinstance(labels, list) and len(labels) == 1 else labels or None
