"""What is summed: the forms of memory, and the methods and settings that choose among them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.errors import BudgetError, SumfitError, expect, listed, parse_size, quoted, whole_number
from sumfit.limits import MAX_WIDTH
from sumfit.linalg import Array, Matrix, hash_rows
from sumfit.linalg.state import JoinedCode, RowCode, State
from sumfit.sums.base import EXACT_LAWS, UNLIMITED, Label, Options, Room, Sums, Targets
from sumfit.sums.cells import Sample
from sumfit.sums.compact import ClassFactors
from sumfit.sums.exact import ClassSums
from sumfit.sums.papers import ClassMeans, InverseGram, LinearRidgeSums, RidgeSums
from sumfit.sums.private import PrivateMeans
from sumfit.sums.table import TableSums, TermSums
from sumfit.sums.wide import WideSums
from sumfit.sums.wide_table import ColumnEncoder, TableExpansion, WideTableSums

TABLE_SHARE = 0.25
"""The share of the room that the table has."""
_PREFIX = "table."

DEFAULT_BUDGET = 16 * 2**20


@dataclass(frozen=True, eq=False)
class TextAndTable(Sums):
    """The sums of rows that are a table's cells, followed by a text's embedding.

    So the text is read as well as it would be alone, and a column that says nothing costs nothing.
    """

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


class Option(NamedTuple):
    """A setting that a method takes. ``check`` converts a given value to its type, or raises."""

    default: Any
    check: Callable[[Any], Any]


class Method(NamedTuple):
    """A way to learn that users choose by name."""

    form: type[Sums]
    """The form in which it sums embeddings."""
    options: Mapping[str, Option] = {}
    """Its settings, besides the seed that every method has."""


def _width(default: int | None, least: int = 1) -> Option:
    """Return the option ``width`` with this default."""
    return Option(default, partial(whole_number, "width", least=least, most=MAX_WIDTH))


def _check_gamma(gamma: Any) -> float:
    if not (isinstance(gamma, Real) and 0 < float(gamma) < inf):
        raise SumfitError(f"The gamma is {quoted(gamma)}. Give a positive number.")
    return float(gamma)


SEED = Option(0, partial(whole_number, "seed", least=0, most=2**63 - 1))
BUDGET = Option(DEFAULT_BUDGET, parse_size)
PRIVATE = "private"
METHODS = {
    "exact": Method(ClassSums, {"width": _width(None, least=0), "budget": BUDGET}),
    "wide": Method(WideSums, {"width": _width(None), "budget": BUDGET}),
    "compact": Method(ClassFactors, {"width": _width(None), "budget": BUDGET}),
    "acil": Method(InverseGram, {"width": _width(8192), "gamma": Option(0.1, _check_gamma)}),
    "ranpac": Method(RidgeSums, {"width": _width(10_000)}),
    "ranpac-linear": Method(LinearRidgeSums),
    "ranpac-ncm": Method(ClassMeans),
    PRIVATE: Method(PrivateMeans),
}
TABLE_FORMS = (TermSums, WideTableSums, TextAndTable)
"""The forms that the methods with a budget hand tables to."""


def methods() -> dict[str, Method]:
    """Return the methods that users can learn with, by name."""
    return {name: method for name, method in METHODS.items() if name != PRIVATE}


def memories() -> list[str]:
    """Return the names of the methods that fit a budget."""
    return [name for name, method in METHODS.items() if "budget" in method.options]


def parts_of(sums: Sums) -> list[Sums]:
    """Return the table and the text of sums that have both, or else the sums alone."""
    return [sums.table, sums.text] if isinstance(sums, TextAndTable) else [sums]


def table_of(sums: Sums) -> TableSums | None:
    """Return the part of the sums that is over a table's cells, if there is one."""
    first = parts_of(sums)[0]
    return first if isinstance(first, TableSums) else None


def in_full(sums: Sums) -> Sums:
    """Return the sums with every class written out to the whole width, as a digest takes them."""
    if isinstance(sums, TextAndTable):
        return replace(sums, text=in_full(sums.text))
    if isinstance(sums, ClassSums):
        return replace(sums, classes={k: c.holding(sums.width) for k, c in sums.classes.items()})
    return sums


def column_encoder_hash(sums: Sums) -> str | None:
    """Return a hash of what the sums took from their first rows for good, if they took anything."""
    table = table_of(sums)
    return table.expansion.encoder.hash if isinstance(table, WideTableSums) else None


@dataclass(frozen=True)
class Settings:
    """A method, and a value for each of its options. A fixed width leaves no budget."""

    method: str
    options: Options

    @classmethod
    def of(cls, method: Any = "exact", **given: Any) -> Self:
        """Check what a user gave. None stands for the default.

        Options may also follow the method's name, as in ``"acil:width=2000:gamma=1"``, which is
        how every front end reaches those that only one method has.
        """
        name, given = _parse_method(method, given)
        if name not in METHODS:
            raise SumfitError(
                f"There is no method {quoted(name)}. Use one of {listed(methods())}, with any "
                "options after colons, as in acil:width=2000:gamma=1."
            )
        known = {"seed": SEED, **METHODS[name].options}
        if unknown := given.keys() - known.keys():
            raise SumfitError(
                f"The method {name!r} has no {min(unknown)}. Its options are {listed(known)}."
            )
        options = {key: option.default for key, option in known.items()}
        options |= {key: known[key].check(value) for key, value in given.items()}
        if "budget" in options and options.get("width") is not None:
            options["budget"] = None
        return cls(name, options)

    @property
    def form(self) -> type[Sums]:
        """The form in which the method sums embeddings."""
        return METHODS[self.method].form

    @property
    def budget(self) -> int | None:
        return self.options.get("budget")

    @property
    def is_private(self) -> bool:
        return self.method == PRIVATE

    @property
    def takes_tables(self) -> bool:
        """Whether the method sums raw columns. A paper's head takes all rows as embeddings."""
        return "budget" in self.options

    def record(self) -> dict[str, Any]:
        """Return the method and its options as one dict, ready for JSON."""
        return {"method": self.method, **self.options}

    def overridden(self, method: Any = None, **given: Any) -> Self:
        """Return these settings with those that a user names. A budget replaces a fixed width."""
        name, given = _parse_method(method or self.method, given)
        kept = dict(self.options) if name == self.method else {}
        return self.of(name, **kept | ({"width": None} if "budget" in given else {}) | given)

    def adjusted(self, asked: Self) -> Self:
        """Take over what may change once there are rows, which is only a larger budget."""
        if self.budget and asked.budget and asked.budget > self.budget:
            return self.overridden(budget=asked.budget)
        return self

    def for_several_labels(self) -> Self:
        """Return the settings for embeddings with several labels, where wide replaces exact."""
        return self.of("wide", **self.options) if self.method == "exact" else self

    def empty_sums(self, room: Room, dim: int, table: Sample | None, multilabel: bool) -> Sums:
        """Return the sums of no rows.

        A row has cells like those of the ``table``, if any, then an embedding of ``dim`` numbers.
        """
        form = self.for_several_labels().form if multilabel and dim else self.form
        if table is None:
            return form.empty(dim, self.options, room)
        empty_table: Callable[[Room], Sums] = partial(TermSums.empty, table.cells.shape[1], {})
        if self.form is WideSums:
            expansion = TableExpansion(ColumnEncoder.fit(*table), 0, self.options["seed"])
            empty_table = partial(WideTableSums.empty_over, expansion, self.options)
        if not dim:
            return empty_table(room)
        form = form if form.can_forget else ClassSums  # since the table's part can
        return TextAndTable.sharing(room, empty_table, partial(form.empty, dim, self.options))


def _parse_method(method: Any, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Split ``name:option=value`` into the name, and its options joined with the given ones."""
    name, *pairs = str(method).split(":")
    written = {key: number_or_text(text) for key, _, text in (p.partition("=") for p in pairs)}
    given = {key: value for key, value in given.items() if value is not None}
    if twice := given.keys() & written.keys():
        raise SumfitError(f"The {min(twice)} is given twice. Take it out of {quoted(method)}.")
    return name, given | written


def number_or_text(text: str) -> Any:
    """Return the text as an integer or a float if it is one, and otherwise as it is."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text
