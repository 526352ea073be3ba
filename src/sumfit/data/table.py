"""A table in a file of any format: its header, its rows in chunks, and the examples they hold."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from sumfit.data import Examples, Reading, parsing
from sumfit.data import columns as record
from sumfit.data.columns import DATE, IGNORE, NUMBER, names_in_role
from sumfit.data.labels import folded, label_text
from sumfit.data.parsing import Column, Frame, cell_text, in_column, texts_of
from sumfit.data.recognition import COUNTING_ROWS, HEADER_NAMES, kind_of_column
from sumfit.data.schema import FileRules, check_column_count, infer_schema
from sumfit.data.sheets import Record, Sheet, unreadable
from sumfit.data.source import ReadOptions, Source, required_columns
from sumfit.encoders.kinds import is_unicode
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import Array, sampling_keys

HEAD_ROWS = 200  # how far down the header is looked for
NAME_CHARS = 99  # a longer cell is not compared with the header's names
FEWEST_ROWS = 64  # in a chunk or a sample, however wide the table
CHUNK_ROWS, CHUNK_CELLS, CHUNK_BYTES, CHUNK_ROWS_OF_LISTS = 16384, 2**18, 2**24, 1024
SAMPLE_ROWS, SAMPLE_CELLS = 8192, 2**20

_HEADINGS = {"number": "numbers", "category": "categories", "date": "dates", "empty": "only gaps"}
_WITHOUT_LABELS = (
    " If the rows have no labels, pass --no-labels to `embed` or `calibrate`, or label them with "
    "`sumfit label`."
)

# The ways in which a name may match a column's, strictest first.
_SPELLINGS: list[Any] = [str, folded, lambda name: name.removeprefix("column ")]


class Chunk(NamedTuple):
    """Some rows of a table, as Arrow columns, with each row's number in the file."""

    place: str
    numbers: Array
    columns: list[Column]

    def where(self, row: int) -> str:
        """Return a row's name for a message."""
        return f"{self.place} {self.numbers[row]}"

    def filter(self, mask: Array) -> "Chunk":
        """Return the rows where the mask is true."""
        rows = pa.array(np.flatnonzero(mask))
        return Chunk(self.place, self.numbers[mask], [column.take(rows) for column in self.columns])


class Table(ABC):
    """A file's columns by name, and its rows, which can be read again and again."""

    name: str
    header: list[str]
    notes: Sequence[str] = ()
    delimiter = ""
    is_numbered = False  # whether it has no header, so that its columns are named by number
    has_header_row = False  # whether one of its rows is taken for the names of its columns

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yield all the rows, a few megabytes at a time."""

    def rows_within(self, cells: int, most: int) -> int:
        """Return how many rows hold about this many cells, up to ``most``."""
        return min(max(cells // len(self.header), FEWEST_ROWS), most)

    @property
    def header_hint(self) -> str:
        """Return the end of a message about the columns, if their names may be a row of data."""
        is_in_doubt = self.has_header_row and HEADER_NAMES.isdisjoint(map(folded, self.header))
        return "; if those are data, pass --no-header" if is_in_doubt else ""

    def find(self, name: str) -> list[int]:
        """Return the positions of the columns that match a name, in the strictest way any does."""
        found = (positions.get(spell(name)) for spell, positions in self._positions.items())
        return next(filter(None, found), [])

    @cached_property
    def _positions(self) -> dict[Any, dict[str, list[int]]]:
        """Return, for each of the ``_SPELLINGS``, the columns' positions by name."""
        positions = {spell: dict[str, list[int]]() for spell in _SPELLINGS}
        for spell in _SPELLINGS:
            for at, name in enumerate(self.header):
                positions[spell].setdefault(spell(name), []).append(at)
        return positions

    def require_column(self, name: str, flag: str) -> int:
        """Return the position of the one column that matches a name, or raise, naming the flag."""
        found = self.find(name)
        if not found:
            raise SumfitError(
                f"{self.name} has no column {quoted(name)}. Its columns are "
                f"{listed(filter(None, self.header))}. Name one with {flag}{self.header_hint}."
            )
        if len(found) > 1:
            raise SumfitError(f"{self.name} has {len(found)} columns {quoted(name)}. Rename one.")
        return found[0]

    def refuse_unclear(self, role: str, flags: str) -> NoReturn:
        """Raise that no column obviously has this role, which these flags name."""
        raise SumfitError(
            f"Cannot tell which column of {self.name} holds the {role}. Its columns are "
            f"{listed(filter(None, self.header), 40)}. Name it with {flags}{self.header_hint}."
            + (_WITHOUT_LABELS if role == "label" else "")
        )

    def sample(self) -> Chunk:
        """Return the first rows and others from all over the table, which may well be sorted.

        Each row has a key below 1, and is kept if that is under a share that halves as rows come.
        """
        most, share, seen = self.rows_within(SAMPLE_CELLS, SAMPLE_ROWS), 1.0, 0
        parts: list[tuple[Array, Chunk]] = []
        for chunk in self.chunks():
            places = np.arange(seen, seen + len(chunk.numbers))
            seen += len(places)
            parts.append((sampling_keys(places) * (places >= COUNTING_ROWS), chunk))
            start = len(parts) - 1  # earlier parts are thinned again only if the share halves
            while seen * share > most:
                share, start = share / 2, 0
            thinned = [(k[k < share], part.filter(k < share)) for k, part in parts[start:]]
            parts[start:] = [(keys, part) for keys, part in thinned if len(keys)]
        if not parts:
            raise SumfitError(f"{self.name} has no rows. Add some, or leave it out.")
        numbers = np.concatenate([part.numbers for _, part in parts])
        columns = zip(*(part.columns for _, part in parts), strict=True)
        return Chunk(chunk.place, numbers, list(map(_concatenate, columns)))


def _concatenate(parts: Sequence[Column]) -> Column:
    """Return the parts of a column as one array, which is of texts if their types differ."""
    if len({part.type for part in parts}) == 1:
        return pa.concat_arrays(parts)
    return pa.array([text for part in parts for text in texts_of(part)], pa.string())


class ArrowTable(Table):
    """A Parquet or Arrow file, whose columns keep their types."""

    def __init__(self, path: Path, name: str, is_parquet: bool) -> None:
        from pyarrow.parquet import ParquetFile

        self.name, self._form = name, "Parquet" if is_parquet else "Arrow"
        open_parquet = partial(ParquetFile, buffer_size=2**16, pre_buffer=False)
        self._open = partial(open_parquet if is_parquet else pa.ipc.open_file, path)
        with unreadable(name, self._form, pa.ArrowException, OSError):
            self.header = (self._open().schema_arrow if is_parquet else self._open().schema).names
        if not self.header:
            raise SumfitError(f"{name} is empty. It needs columns and at least one row.")
        check_column_count(len(self.header), name)

    def chunks(self) -> Iterator[Chunk]:
        size, start = self.rows_within(CHUNK_CELLS, CHUNK_ROWS), 1
        with unreadable(self.name, self._form, pa.ArrowException, OSError):
            file = self._open()
            if self._form == "Parquet":
                has_lists = any(map(pa.types.is_nested, file.schema_arrow.types))
                batches = file.iter_batches(min(size, CHUNK_ROWS_OF_LISTS) if has_lists else size)
            else:
                batches = map(file.get_batch, range(file.num_record_batches))
            for piece in (b.slice(at, size) for b in batches for at in range(0, len(b), size)):
                chunk = Chunk(f"{self.name} row", start + np.arange(len(piece)), [])
                for name, column in zip(self.header, piece.columns, strict=True):
                    column.validate(full=True)  # or a damaged offset would kill the process
                    chunk.columns.append(parsing.column_from(column, in_column(chunk.where, name)))
                yield chunk
                start += len(piece)


class SheetTable(Table):
    """A table in a ``Sheet``, which may have a title above its header, or no header."""

    def __init__(self, sheet: Sheet, name: str, options: ReadOptions) -> None:
        self._sheet, self.name, self.delimiter = sheet, name, sheet.delimiter
        self._last_above_rows, self._is_ragged = 0, False
        check_column_count(len(sheet.header or next(self._filled_records(), (0, []))[1]), name)
        named, has_header = required_columns(options.columns, options.labelled), options.has_header
        if has_header is None:  # a model's later files are like its first, unless plainly not
            first: list[Any] = next((cells for _, cells in sheet.records() if cells), [])
            has_header = not options.unheaded or any(folded(str(c)) in HEADER_NAMES for c in first)
        head = list(islice(self._filled_records(), HEAD_ROWS))
        if not head:
            raise SumfitError(f"{name} is empty. It needs a header and at least one row.")
        if sheet.header:
            self.header, self.notes = sheet.header, [f"{name}: {note}" for note in sheet.notes]
            if not all(map(is_unicode, self.header)):
                raise SumfitError(f"A field's name in {name} is not valid Unicode. Correct it.")
        elif has_header:
            self._take_header(head, set(map(folded, named)))
        else:
            self._number_columns(head, () if options.labelled else options.unheaded)
        if options.encoding is None and not sheet.encoding.lower().startswith("utf"):
            note = f"{name}: read as {sheet.encoding}; if that is wrong, give --encoding"
            self.notes = [*self.notes, note]

    def _number_columns(self, head: list[Record], known_names: Sequence[str]) -> None:
        """Name the columns by number, or by the ``known_names`` if there are as many."""
        width, (first_number, first) = max(len(cells) for _, cells in head), head[0]
        names = known_names if len(known_names) == width else record.numbered_names(width)
        self.header, self.is_numbered = list(names), True
        if width > 2 and len(first) == 1:
            self._last_above_rows = first_number
            self.notes = [f"{self._sheet.place} {first_number} is taken for a title"]

    def _take_header(self, head: list[Record], named: set[str]) -> None:
        """Find the header among the first rows. Raise if those above it look like data."""
        rows = [[cell_text(cell).strip() for cell in cells] for _, cells in head]
        at = _header_position(rows, named)
        number, self.header, below = head[at][0], rows[at], rows[at + 1 :]
        self._last_above_rows, self.has_header_row = number, True
        has_row_names = below and all(len(r) == len(self.header) + 1 and r[-1] for r in below)
        if has_row_names and self.delimiter in (" ", "\t"):  # as R writes a table
            self.header = ["", *self.header]
        place, width = f"{self._sheet.place} {number}", len(self.header)
        above = [head[n][0] for n, row in enumerate(rows[:at]) if all(row) and len(row) == width]
        if width > 1 and len(above) > 1 and above[-1] == number - 1:
            raise SumfitError(
                f"The header is at {place}, but {len(above)} rows above it look like data. Give "
                "them the same header or remove them, or pass --no-header."
            )
        self.notes = [f"header at {place}; rows above: {at} taken for a title"] if at else []

    def chunks(self) -> Iterator[Chunk]:
        # The first few rows show how heavy a row is, as one with an embedding or an essay may be.
        rows, size = self._rows(), FEWEST_ROWS
        while records := list(islice(rows, size)):
            chunk = Chunk(self._sheet.place, np.array([number for number, _ in records]), [])
            for values in zip(*(cells for _, cells in records), strict=True):
                chunk.columns.append(parsing.column_from(values, chunk.where))
            yield chunk
            fitting = CHUNK_BYTES * len(records) // (sum(c.nbytes for c in chunk.columns) + 1) + 1
            size = min(self.rows_within(CHUNK_CELLS, CHUNK_ROWS), fitting)

    def _filled_records(self) -> Iterator[Record]:
        """Yield the rows that are not blank. Old Windows programs end a file with Ctrl-Z."""
        records = self._sheet.records()
        return (r for r in records if any(cell_text(cell).strip().strip("\x1a") for cell in r[1]))

    def _rows(self) -> Iterator[Record]:
        """Yield the rows below the header, less repeats of it. Raise if one is reordered."""
        names, width = [folded(name) for name in self.header], len(self.header)
        fold = lru_cache(4096)(folded)  # the last column is often the label
        for number, cells in self._filled_records():
            if number <= self._last_above_rows:
                continue
            if len(cells) != width:
                cells = self._fit_to_header(number, cells)
            last = cells[-1] if self.has_header_row and width > 1 else None
            is_short_text = isinstance(last, str) and len(last) < NAME_CHARS
            may_be_header = is_short_text and fold(last) in names
            texts = [folded(cell_text(cell)) for cell in cells] if may_be_header else None
            if texts is None or sorted(texts) != sorted(names):
                yield number, cells
            elif texts != names:
                raise SumfitError(
                    f"{self._sheet.place} {number} repeats the header in another order. Give the "
                    "rows from there on as a file of their own."
                )

    def _fit_to_header(self, number: int, cells: list[Any]) -> list[Any]:
        """Return a row padded or trimmed to the header's width. Raise if that would lose a cell."""
        width, place = len(self.header), f"{self._sheet.place} {number}"
        # Between spaces, nothing shows which cell is the missing one.
        if any(cell_text(cell).strip() for cell in cells[width:]) or self.delimiter == " ":
            raise SumfitError(
                f"{place} has {len(cells)} cells, but the header has {width}. Put quotes around a "
                "text that holds the delimiter, and write NA in a gap."
            )
        if len(cells) < width and not self._is_ragged:
            note = f"{place} is short of cells. They are gaps, here and in such rows"
            self.notes, self._is_ragged = [*self.notes, note], True
        return cells[:width] + [""] * (width - len(cells))


def _header_position(rows: list[list[str]], named: set[str]) -> int:
    """Return which row is the header: the first with all the ``named`` columns.

    With none named, it is the first full row, or one soon after that has a header's usual names.
    """
    names = [[folded(cell) for cell in cells if cell] for cells in rows]
    usual = Counter(map(len, reversed(names))).most_common(1)[0][0]
    # The header may leave one column unnamed, as pandas does for its index.
    full = [at for at, row in enumerate(names) if len(row) >= max(usual - 1, min(usual, 2))]
    if usual == 2 and [cells[0] for cells in rows[:3]] == ["", "0", "1"]:  # beside just one column
        return 0
    if named:
        found = [at for at in [*full, *range(len(rows))] if named <= set(names[at])]
    else:
        needed = {at: 1 if at == full[0] else 2 for at in full[:4]}  # one may be a word of the data
        found = [at for at in needed if len(set(names[at]) & HEADER_NAMES) >= needed[at]]
    return (found or full)[0]


class TableSource(Source):
    """Examples from a table, read by the schema that a sample of its rows gives."""

    def __init__(self, table: Table, folder: Path, options: ReadOptions) -> None:
        self.name, self.header, self._table, self._folder = table.name, table.header, table, folder
        sample, self._keeps_unlabelled = table.sample(), options.partly_labelled
        frame, reading = self._spelled_alike(sample, options)
        check_header = partial(self._check_header, sample, options)
        repeated = {name for name in frame if len(table.find(name)) > 1}
        self._id_at = (
            table.require_column(name, "--id, or give --id none")
            if (name := options.id_column)
            else None
        )
        rules = FileRules(
            options.labelled,
            options.partly_labelled,
            options.uses_extra_columns,
            table.refuse_unclear,
            check_header,
            repeated,
            None if self._id_at is None else table.header[self._id_at],
        )
        schema = infer_schema(frame, reading, file=rules)
        self.roles = roles = schema.columns
        self.declared = options.declared or schema.declared
        self._labels, self._values = names_in_role(roles.get("label", [])), roles.get("values", [])
        if table.is_numbered and options.is_new:
            roles["unheaded"] = [n for n in table.header if n not in self._labels + self._values]
        used = filter(table.find, [*required_columns(roles), *roles.get("beside", [])])
        self._positions = {name: table.require_column(name, "--features") for name in used}
        self.label_columns = [table.header[self._positions[name]] for name in self._labels]

        frame, self._separator = self._frame(sample), options.separator
        mark = self._decimal_mark(frame, sample, options)
        self._mark = mark or options.usual_decimal or "."
        notation = {"separator": options.separator, "decimal": "," if mark == "," else None}
        notation["id"] = options.id_column
        columns = roles | {key: value for key, value in notation.items() if value}
        self._schema = replace(schema, columns=columns, declared=self.declared, notes=())
        self._is_one_hot = len(self._labels) == 1 and parsing.is_one_hot(frame[self._labels[0]])
        self._time_format, self._sample = "", None
        if time := roles.get("time"):
            kind = kind_of_column(time, frame[time], options.kinds.get(time, DATE))
            self._time_format = kind.partition(":")[2]
        if record.cell_kinds(roles):
            self._sample = self._labelled_inputs(sample, self._read_labels(sample))
        self.notes = [
            *self._remarks(options),
            *(f"{self.name}: {n}" for n in schema.notes),
            *table.notes,
        ]

    def _spelled_alike(self, sample: Chunk, options: ReadOptions) -> tuple[Frame, Reading]:
        """Return the sample and what is known of its columns, with one spelling of each name.

        That is the flag's or the model's if they give the column a role, and else the header's.
        """
        table = self._table

        def in_full(names: Any) -> Any:  # with no header, "2" stands for "column 2"
            if isinstance(names, list):
                return list(map(in_full, names))
            return f"column {names}" if table.is_numbered and str(names).isdigit() else names

        roles = dict(options.columns)
        has_labels = all(map(table.find, names_in_role(roles.get("label", []))))
        if not (options.labelled or (options.partly_labelled and has_labels)):
            roles.pop("label", None)
        if isinstance(label := roles.get("label"), str) and "," in label and not table.find(label):
            roles["label"] = [name.strip() for name in label.split(",")]
        roles = {role: in_full(names) for role, names in roles.items()}
        required = {n: table.require_column(n, flag) for n, flag in required_columns(roles).items()}
        if len(set(required.values())) < len(required):
            raise SumfitError(
                f"Two of {listed(required)} are one column of {table.name}. Name another."
            )
        known = {n: found[0] for n in record.all_kinds(roles) if (found := table.find(n))}
        names = dict(enumerate(table.header)) | {at: n for n, at in (known | required).items()}

        def position(name: str, kind: str) -> int:  # one name may leave out several columns
            found = table.find(name) if kind == IGNORE else []
            return found[0] if found else table.require_column(name, f"--{record.base_kind(kind)}")

        declared = {
            names[position(name, kind)]: kind
            for name, kind in options.kinds.items()
            if name != roles.get("time")  # which --date only gives a format
        }
        positions = {name: at for at, name in names.items() if name} | known
        frame = {name: sample.columns[at] for name, at in positions.items()}
        return frame, Reading(None, roles, declared, options.is_new, "values" not in roles)

    def _check_header(self, sample: Chunk, options: ReadOptions, label: str) -> None:
        """Raise if a header was only assumed, and the label's name is like the values below it."""
        if options.has_header is not None or not self._table.has_header_row:
            return
        at = self._table.require_column(label, "--label")
        name = self._table.header[at]
        is_value = name in map(str.strip, texts_of(sample.columns[at]))
        is_fraction = parsing.is_clearly_number(name) and not name.isdigit()
        if (is_value or is_fraction) and folded(name) not in HEADER_NAMES:
            raise SumfitError(
                f"{self.name} seems to have no header: {quoted(name)} is like the other values of "
                "its column. Pass --no-header and name columns by number, as in --label "
                f"{at + 1}. If that row is a header, pass --header."
            )

    def _decimal_mark(self, frame: Frame, sample: Chunk, options: ReadOptions) -> str | None:
        """Return the mark that was given or that the sample's numbers need, if there is one."""
        if options.decimal:
            return options.decimal
        kinds = record.cell_kinds(self.roles)
        names = [name for name in kinds if record.base_kind(kinds[name]) == NUMBER]
        numbers = {name: frame[name] for name in [*names, *self._values] if name in frame}
        delimiter = self._table.delimiter
        return parsing.decimal_mark(numbers, sample.where, delimiter, options.usual_decimal)

    def _remarks(self, options: ReadOptions) -> Iterator[str]:
        """Yield how each column was read, unless the user or the model had said so."""
        given, found = record.all_kinds(options.columns), defaultdict[str, list[str]](list)
        for role in ("label", "image"):
            if role in self.roles and role not in options.columns:
                found[f"{role} from"] = names_in_role(self.roles[role])
        for name, kind in record.all_kinds(self.roles).items():
            kind, _, form = kind.partition(":")
            if kind == IGNORE and self._table.find(name) == [self._id_at]:
                continue
            if name not in self._positions and kind != IGNORE:
                found["gaps in place of"].append(name)
            elif record.base_kind(given.get(name, "")) != kind:
                heading = f"{_HEADINGS.get(kind, kind)}{f' ({form})' if form else ''} from"
                found["left out" if kind == IGNORE else heading].append(name)
        for heading, names in found.items():
            yield f"{self.name}: {heading} {listed(names, 40)}"
        if self._is_one_hot:
            yield f"{self.name}: each list of 0 and 1 gives the labels at its positions, from 0"

    def __iter__(self) -> Iterator[Examples]:
        self.unlabelled = self.blank = 0
        self.ids_left_out = ids_left_out = list[str]()
        for chunk in self._table.chunks():
            frame = self._frame(chunk)
            values = parsing.number_matrix(frame, self._values, self._mark, chunk.where)
            labels = self._read_labels(chunk)
            # A regression's label is its first target, and rows to predict have neither.
            known: Any = ~np.isnan(values[:, :1]).any(axis=1) if labels is None else labels != ""
            known |= self._keeps_unlabelled
            if not known.all():
                self.unlabelled += int((~known).sum())
                ids_left_out += filter(str.strip, self._read_ids(chunk.filter(~known)) or [])
                chunk = chunk.filter(known)
            if not known.any():
                continue
            examples = replace(
                self._labelled_inputs(chunk, None if labels is None else labels[known]),
                typed=False,
                file=self.name,
                source=chunk.place,
                numbers=chunk.numbers.tolist(),
                whole_rows=pa.table(chunk.columns, self.header),
                sample=self._sample,
                values=values[known],
                tasks=self._read_tasks(chunk),
                ids=self._read_ids(chunk),
            )
            is_to_learn = labels is not None and not self._keeps_unlabelled
            if is_to_learn and (is_blank := examples.are_blank()).any():
                self.blank += int(is_blank.sum())
                ids_left_out += filter(str.strip, compress(examples.ids or [], is_blank))
                examples = examples.take(np.flatnonzero(~is_blank))
            yield from examples.pieces(examples.kind.chunk_rows)

    def _frame(self, chunk: Chunk) -> Frame:
        """Return the columns of a chunk that are read, by their names in the schema."""
        return {name: chunk.columns[at] for name, at in self._positions.items()}

    def _labelled_inputs(self, chunk: Chunk, labels: Array | None) -> Examples:
        """Return a chunk's inputs as a batch with these labels."""
        inputs = self._schema.read_inputs(self._frame(chunk), chunk.where, self._mark, self._folder)
        return replace(inputs, labels=None if labels is None else labels.tolist())

    def _read_labels(self, chunk: Chunk) -> Array | None:
        """Return each row's label or list of labels, which is "" if it has none."""
        frame, names = self._frame(chunk), self._labels
        if len(names) == 1:
            labels = parsing.label_column(frame[names[0]], self._separator, self._is_one_hot)
            if self._keeps_unlabelled:  # a blank cell is then not an empty list of labels
                labels[[not cell.strip() for cell in texts_of(frame[names[0]])]] = ""
            return labels
        return parsing.flagged_labels(frame, names, self._mark, chunk.where) if names else None

    def _read_ids(self, chunk: Chunk) -> list[str] | None:
        return None if self._id_at is None else texts_of(chunk.columns[self._id_at])

    def _read_tasks(self, chunk: Chunk) -> list[Any] | None:
        """Return each row's task, or its day. Raise if a row has none."""
        if not (name := self.roles.get("task") or self.roles.get("time")):
            return None
        column, where = self._frame(chunk)[name], in_column(chunk.where, name)
        if "task" in self.roles:
            tasks = parsing.map_texts(column, partial(map, label_text))
        else:
            tasks = parsing.days_of(column, self._time_format, where).astype(object)
        if blank := np.flatnonzero(~tasks.astype(bool)).tolist():
            raise SumfitError(f"{where(blank[0])} is blank, so the row has no task. Fill it in.")
        return tasks.tolist()
