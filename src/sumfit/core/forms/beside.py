"""Memory for a text with other columns beside it: a summary of each, whose evidence is added.

So the text is read as well as it would be alone, and a column that says nothing costs nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, State, hash_rows
from sumfit.core.forms.exact import ClassSums
from sumfit.core.forms.linear_table import TermSums
from sumfit.core.forms.table_readout import NOT_EXPORTED
from sumfit.core.forms.wide import WideSums
from sumfit.core.forms.wide_table import WideTableSums
from sumfit.core.graph import Value
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.readout import Estimate, Readout, Scores, sharpened
from sumfit.core.summary import EXACT_LAWS, Summary
from sumfit.core.tally import Label, Targets
from sumfit.core.yardstick import Yardstick
from sumfit.errors import BudgetError, SumfitError, expect

TABLE_SHARE = 0.25
"""Of the budget."""

_PREFIX = "table."


@dataclass(frozen=True, eq=False)
class TextAndTable(Summary):
    """A row is the table's cells, followed by the text's embedding."""

    form = "text and table"
    method = None
    laws = EXACT_LAWS
    default_prior = "tempered"
    can_multilabel = tests_itself = takes_cells = keeps_tasks = True

    table: Summary
    text: Summary

    def __post_init__(self) -> None:
        object.__setattr__(self, "tally", self.text.tally)

    @classmethod
    def of(
        cls,
        table: Callable[[int | None], Summary],
        text: Callable[[int | None], Summary],
        room: int | None,
    ) -> Self:
        """From the functions that give each part for its own room."""
        with _share_of(room, TABLE_SHARE) as own:
            first = table(own)
        with _share_of(room, 1 - TABLE_SHARE) as own:
            return cls(first, text(own))

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        raise NotImplementedError("it is started from its two parts")

    def emptied(self, options: Mapping[str, Any], room: int | None) -> Self:
        return self.of(
            partial(self.table.emptied, options), partial(self.text.emptied, options), room
        )

    def state(self) -> State:
        table, text = self.table.state(), self.text.state()
        fields = {"table": [self.table.form, table.fields], "text": [self.text.form, text.fields]}
        return State(fields, text.arrays | {_PREFIX + k: v for k, v in table.arrays.items()})

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        def part(name: str, arrays: dict[str, Array], *forms: type[Summary]) -> Summary:
            form, fields = state.fields[name]
            return {own.form: own for own in forms}[form].from_state(
                State(fields, arrays), labels, options
            )

        own = {k.removeprefix(_PREFIX): v for k, v in state.arrays.items() if k.startswith(_PREFIX)}
        table, text = (
            part("table", own, TermSums, WideTableSums),
            part("text", state.arrays, ClassSums, WideSums),
        )
        expect(table.tally.rows == text.tally.rows, "the same rows in both parts")
        expect(np.array_equal(table.tally.counts, text.tally.counts), "the same rows in both parts")
        return cls(table, text)

    @property
    def dim(self) -> int:
        return self.table.dim + self.text.dim

    @property
    def width(self) -> int:
        return self.text.width

    @property
    def detail(self) -> int:
        return self.table.detail + self.text.detail

    @property
    def frozen(self) -> str | None:
        return self.table.frozen

    @property
    def kind(self) -> tuple[Any, ...]:
        return self.table.kind, self.text.kind

    def is_much_narrower(self, earlier: Self) -> bool:
        return self.table.is_much_narrower(earlier.table) or self.text.is_much_narrower(
            earlier.text
        )

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        cells, embedding = np.hsplit(x, [self.table.dim])
        rows, prints = zip(self.table.prepare(cells), self.text.prepare(embedding), strict=True)
        return np.hstack(rows), hash_rows(np.column_stack(prints))

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        cells, quantised = np.hsplit(rows, [self.table.dim])
        text = self.text.update(quantised.astype(np.int16), targets, weight, kernel)
        return type(self)(self.table.update(cells, targets, weight), text)

    def add(self, other: Self, weight: int = 1) -> Self:
        return type(self)(self.table.add(other.table, weight), self.text.add(other.text, weight))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.table.relabel(names), self.text.relabel(names))

    def reserve(self, rows: int, counts: Array, room: int | None) -> Self:
        return self.of(
            partial(self.table.reserve, rows, counts),
            partial(self.text.reserve, rows, counts),
            room,
        )

    def reserve_as_task(self, rows: int, counts: Array, own: int, room: int) -> Self:
        def within(part: Summary) -> Callable[[Any], Summary]:
            return lambda most: part.reserve_as_task(rows, counts, most * own // max(room, 1), most)

        return self.of(within(self.table), within(self.text), room)

    def narrow(self, room: int | None) -> Self:
        return self.of(self.table.narrow, self.text.narrow, room)

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        return BothReadouts(
            self.table.solve(),
            self.text.solve(kernel),
            self.table.dim,
            np.zeros(len(self.tally.labels)),
        )

    @classmethod
    def weighed(cls, tasks: Sequence[Self], weights: Array) -> Self:
        tables, texts = [task.table for task in tasks], [task.text for task in tasks]
        return cls(tables[0].weighed(tables, weights), texts[0].weighed(texts, weights))

    @classmethod
    def yardstick(cls, tasks: Sequence[Self], labels: Sequence[Label]) -> Yardstick:
        """That of the text."""
        own = tasks[0].text.yardstick([task.text for task in tasks], labels)
        return own._replace(sums=lambda task: own.sums(task.text))

    def solve_multilabel(self, kernel: Kernel = CPU, tuned: bool = True) -> Readout:
        counts, rows = self.tally.counts, self.tally.rows
        odds = np.log((counts + 0.5) / (rows - counts + 0.5))
        return BothReadouts(
            self.table.solve_multilabel(), self.text.solve_multilabel(kernel), self.table.dim, odds
        )


@contextmanager
def _share_of(room: int | None, share: float) -> Iterator[int | None]:
    try:
        yield None if room is None else int(room * share)
    except BudgetError as error:
        raise BudgetError(str(error), ceil(error.least / share)) from None


@dataclass(frozen=True, eq=False)
class BothReadouts(Readout):
    table: Readout
    text: Readout
    columns: int
    prior: Array
    """What both parts' logits hold, and must count once."""

    def read(self, x: Matrix, live: Array) -> Scores:
        cells, embedding = np.hsplit(x, [self.columns])
        logits, familiarity = self.text.read(embedding, live)
        logits = sharpened(logits, self.text.sharpening) if self.text.sharpening else logits
        if len(filled := np.flatnonzero(~np.isnan(cells).all(axis=1))):
            logits[filled] += self.table.read(cells[filled], live).logits - self.prior[live]
        return Scores(logits, familiarity)

    def thresholds(self, live: Array) -> Array:
        return self.text.thresholds(live)

    def export(self, x: Value, live: Array) -> Value:
        raise SumfitError(NOT_EXPORTED)

    def estimate(self, log_prior: Array) -> Estimate:
        table, text = self.table.estimate(log_prior), self.text.estimate(log_prior)
        return table._replace(like_chance=table.like_chance and text.like_chance)

    def without_cache(self) -> Self:
        return replace(self, text=self.text.without_cache())

    def softened(self, lead: float, share: float) -> Readout:
        return replace(self, text=self.text.softened(lead, share))
