"""Examples from a table: which of its columns hold the input and the label, and their rows."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from sumfit.data.sheets import Record, Sheet, cell_text
from sumfit.data.source import ReadOptions, Source, chunked, label_text
from sumfit.data.table import Numbers, Table, marks_fitting
from sumfit.errors import SumfitError, listed, quoted
from sumfit.inputs.examples import LIST_ROLES, Examples, names_in_role
from sumfit.inputs.kinds import COLUMN_KINDS, IMAGE, INPUT_ROLES, TEXT, VECTOR
from sumfit.inputs.labels import folded, printed_list

FLAGS = {role: f"--{role}" for role in (*INPUT_ROLES, "label")}
FLAGS |= {"task": "--task-column", "values": "--target or --weight-column"}

# By rank: a column named as in the first group wins over those named as in the second.
_LABEL_NAMES = (
    {"label", "labels"},
    {"category", "categories", "class", "intent", "intents", "target", "tag", "tags", "topic", "y"},
)


_TEXT_NAMES = (
    {"text"},
    {"body", "comment", "content", "description", "message", "query", "question", "review"}
    | {"sentence", "ticket", "tweet", "utterance"},
)


_TITLE_NAMES = {"title", "subject", "headline", "summary"}
"""Beside a column of text, one of these is read too."""

LIKELY_NAMES = set().union(*_LABEL_NAMES, *_TEXT_NAMES, {"path", "image", "file"})


ID_NAMES = {"id", "index", "row", "unnamed: 0", "index level 0"}


class TableSource(Source):
    def __init__(self, sheet: Sheet, name: str, folder: Path, options: ReadOptions) -> None:
        given = {k: v for k, v in options.columns.items() if options.labelled or k != "label"}
        self.name, self._folder = name, folder
        self.table = table = Table(sheet, name, named_columns(given), LIKELY_NAMES)
        self.header, self._separator = table.header, options.separator
        self.roles = roles = _find_roles(table, given, options.labelled, options.numeric)
        self._kind = next((kind for role, kind in COLUMN_KINDS.items() if role in roles), VECTOR)
        self._at = {
            role: [table.column(name, FLAGS[role]) for name in names_in_role(roles[role])]
            for role in roles
            if role not in LIST_ROLES
        }
        features, values = (
            [table.column(name, FLAGS[role]) for name in roles.get(role, [])] for role in LIST_ROLES
        )
        used = [*chain(*self._at.values()), *features, *values]
        if len(set(used)) < len(used):
            twice = table.header[max(used, key=used.count)]
            raise SumfitError(f"The column {quoted(twice)} of {name} is named twice. Name another.")
        self._numbers = Numbers(table, features + values, options.decimal)
        self.notes = [
            f"{name}: {role} from {listed(names_in_role(names))}"
            for role, names in sorted(roles.items(), reverse=True)
            if role not in given
        ]
        if table.title_rows:
            title = f"{table.title_rows} taken for a title"
            self.notes.append(f"header at {sheet.place} {table.header_number}; rows above: {title}")
        if options.encoding is None and not sheet.encoding.lower().startswith("utf"):
            self.notes.append(
                f"{name}: read as {sheet.encoding}; if that is wrong, give --encoding"
            )

    def __iter__(self) -> Iterator[Examples]:
        return map(self._examples, chunked(self.table.rows(), self._kind.chunk_rows))

    def _examples(self, records: list[Record]) -> Examples:
        cells = {
            role: [itemgetter(*at)(row) for _, row in records] for role, at in self._at.items()
        }
        numbers, values = np.hsplit(
            self._numbers.read(records), [len(self.roles.get("features", []))]
        )
        items = [
            self._kind.from_cell(cell, self._folder) for cell in cells.get(self._kind.name, [])
        ]
        return Examples(
            self._kind,
            items or numbers,
            list(map(self._labels, cells["label"])) if "label" in cells else None,
            {**self.roles, **({"separator": self._separator} if self._separator else {})},
            typed=False,
            file=self.name,
            source=self.table.sheet.place,
            numbers=[number for number, _ in records],
            cells=[row for _, row in records],
            values=values,
            tasks=list(map(label_text, cells["task"])) if "task" in cells else None,
        )

    def _labels(self, cell: str) -> str | list[str]:
        """A cell's label, or its labels if it has the separator or is written as a list."""
        items = printed_list(cell)
        if items is not None:
            return [label_text(cell_text(item)) for item in items]
        if self._separator:
            return [label_text(part) for part in cell.split(self._separator) if part.strip()]
        return label_text(cell)


def named_columns(roles: Mapping[str, Any]) -> list[str]:
    used = (*COLUMN_KINDS, "label", "task", *LIST_ROLES)
    return [name for role in used if role in roles for name in names_in_role(roles[role])]


def _find_roles(
    table: Table, given: Mapping[str, Any], labelled: bool, numeric: bool
) -> dict[str, Any]:
    """Complete the given column names with those that are obvious, or else list the columns."""
    roles = dict(given)
    taken = {folded(name) for name in named_columns(roles)}
    free = {
        name: [row[column].strip() for row in table.sample]
        for column, name in enumerate(table.header)
        if name and folded(name) not in taken | ID_NAMES
    }
    if "label" not in roles and not numeric:
        label = _by_name(free, _LABEL_NAMES) or (_by_repeats(free) if labelled else None)
        if label:
            roles["label"] = label
            del free[label]
        elif labelled:
            raise _unclear(table, "label", "--label")
    if not labelled:
        roles.pop("label", None)
    if not any(role in roles for role in INPUT_ROLES):
        roles |= (
            {"features": list(free)}
            if numeric and free and not any(map(marks_fitting, free))
            else _find_input(table, free)
        )
    return roles


def _find_input(table: Table, free: dict[str, list[str]]) -> dict[str, Any]:
    images = [name for name, cells in free.items() if _mostly(cells, IMAGE.is_file_name)]
    worded = [name for name, cells in free.items() if _mostly(cells, _is_worded)]
    prose = [name for name in worded if _mostly(free[name], lambda cell: len(cell.split()) > 2)]
    if len(images) == 1 and not prose:
        return {IMAGE.name: images[0]}
    if not images:
        if text := _by_name(free, _TEXT_NAMES):
            varied = [n for n in worded if n in prose or 2 * len(set(free[n])) > len(free[n])]
            titles = [name for name in varied if folded(name) in _TITLE_NAMES]  # not Mr or Ms
            return {TEXT.name: [*titles, text] if titles else text}
        if len(prose) == 1 or len(worded) == len(free) == 1:
            return {TEXT.name: (prose or worded)[0]}
        if free and not worded and not any(map(marks_fitting, free)):
            return {"features": list(free)}
    raise _unclear(table, "input", "--text, --image or --features")


def _by_name(free: Mapping[str, Any], ranks: tuple[set[str], ...]) -> str | None:
    for names in ranks:
        if found := [name for name in free if folded(name) in names]:
            return found[0] if len(found) == 1 else None
    return None


def _by_repeats(free: dict[str, list[str]]) -> str | None:
    """The one column of a few repeated words. If its name is among them, there is no header."""
    found = [
        name
        for name, cells in free.items()
        if len(set(cells)) <= len(cells) / 2 and (_mostly(cells, _is_worded) or len(free) <= 2)
    ]
    headed = all(len(name.split()) <= 3 and name not in cells for name, cells in free.items())
    return found[0] if len(found) == 1 and headed else None


def _mostly(cells: list[str], test: Callable[[str], bool]) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(test, filled)) > len(filled)


def _is_worded(cell: str) -> bool:
    return not marks_fitting(cell)


def _unclear(table: Table, role: str, flags: str) -> SumfitError:
    return SumfitError(
        f"Cannot tell which column of {table.name} holds the {role}. Its columns are "
        f"{listed(table.names, 40)}. Name it with {flags}; if those are data, add a header row."
    )
