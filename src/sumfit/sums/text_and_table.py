"""Memory for a text with other columns beside it: separate sums of each, whose evidence is added.

So the text is read as well as it would be alone, and a column that says nothing costs nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Self

import numpy as np

from sumfit.errors import BudgetError, expect
from sumfit.linalg import Array, Matrix, hash_rows
from sumfit.linalg.row_codes import JoinedCode, RowCode
from sumfit.linalg.state import State
from sumfit.sums.base import EXACT_LAWS, UNLIMITED, Label, Options, Room, Sums, Targets
from sumfit.sums.exact import ClassSums
from sumfit.sums.table import TermSums
from sumfit.sums.wide import WideSums
from sumfit.sums.wide_table import WideTableSums

TABLE_SHARE = 0.25
"""The share of the room that the table has."""
_PREFIX = "table."


@dataclass(frozen=True, eq=False)
class TextAndTable(Sums):
    """The sums of rows that are a table's cells, followed by a text's embedding."""

    form = "text and table"
    laws = EXACT_LAWS
    default_prior = "tempered"

    table: Sums
    text: Sums

    def __post_init__(self) -> None:
        object.__setattr__(self, "tally", self.text.tally)

    @classmethod
    def sharing(
        cls, room: Room, table: Callable[[Room], Sums], text: Callable[[Room], Sums]
    ) -> Self:
        """Build each part by calling its function on its share of the room."""
        return cls(_within(room, TABLE_SHARE, table), _within(room, 1 - TABLE_SHARE, text))

    @property
    def dim(self) -> int:
        return self.table.dim + self.text.dim

    @property
    def width(self) -> int:
        return self.text.width

    @property
    def detail(self) -> int:
        return self.table.detail + self.text.detail

    def emptied(self, options: Options, room: Room) -> Self:
        return self.sharing(room, *(partial(s.emptied, options) for s in (self.table, self.text)))

    @property
    def row_code(self) -> RowCode:
        return JoinedCode(self.dim, self.table.row_code, self.text.row_code)

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        cells, embedding = np.hsplit(x, [self.table.dim])
        rows, prints = zip(self.table.prepare(cells), self.text.prepare(embedding), strict=True)
        return np.hstack(rows), hash_rows(np.column_stack(prints))

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        cells, integers = np.hsplit(rows, [self.table.dim])
        text = self.text.update(integers.astype(np.int16), targets, weight, device)
        return type(self)(self.table.update(cells, targets, weight, device), text)

    def add(self, other: Self, weight: int = 1) -> Self:
        return type(self)(self.table.add(other.table, weight), self.text.add(other.text, weight))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.table.relabel(names), self.text.relabel(names))

    def truncate(self, room: Room) -> Self:
        return self.sharing(room, self.table.truncate, self.text.truncate)

    def state(self) -> State:
        table, text = self.table.state(), self.text.state()
        fields = {"table": [self.table.form, table.fields], "text": [self.text.form, text.fields]}
        return State(fields, text.arrays | {_PREFIX + k: v for k, v in table.arrays.items()})

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        def part(name: str, prefix: str, *forms: type[Sums]) -> Sums:
            saved_form, fields = state.fields[name]
            names = [name for name in state.arrays if name.startswith(prefix)]
            arrays = {name.removeprefix(prefix): state.arrays[name] for name in names}
            (form,) = (form for form in forms if form.form == saved_form)
            return form.from_state(State(fields, arrays), labels, options)

        table = part("table", _PREFIX, TermSums, WideTableSums)
        text = part("text", "", ClassSums, WideSums)
        expect(table.tally.rows == text.tally.rows, "the same rows in both parts")
        expect(np.array_equal(table.tally.counts, text.tally.counts), "the same rows in both parts")
        return cls(table, text)


def _within(room: Room, share: float, build: Callable[[Room], Sums]) -> Sums:
    """Build sums in a share of the room. If that is too small, the error is for the whole room."""
    if room.size >= UNLIMITED:
        return build(room)
    size = int(room.size * share)
    guaranteed = room.guaranteed and size * room.guaranteed // max(room.size, 1)
    try:
        return build(replace(room, size=size, guaranteed=guaranteed))
    except BudgetError as error:
        raise BudgetError(str(error), ceil(error.least / share)) from None
