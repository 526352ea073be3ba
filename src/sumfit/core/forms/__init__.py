"""The forms of memory, and the settings that choose among them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from sumfit.core.cells import Sample
from sumfit.core.forms import (
    acil,
    beside,
    compact,
    exact,
    linear_table,
    plain_columns,
    ranpac,
    wide,
    wide_table,
)
from sumfit.core.forms.private import Noisy as Noisy
from sumfit.core.forms.private import PrivateMeans as PrivateMeans
from sumfit.core.summary import Option, Summary
from sumfit.errors import SumfitError, listed, quoted, whole_number

FORMS: list[type[Summary]] = [
    exact.ClassSums,
    wide.WideSums,
    compact.ClassFactors,
    linear_table.TermSums,
    wide_table.WideTableSums,
    beside.TextAndTable,
    plain_columns.ColumnSums,
    acil.InverseGram,
    ranpac.RidgeSums,
    ranpac.LinearRidgeSums,
    ranpac.ClassMeans,
    PrivateMeans,
]

SEED = Option(0, partial(whole_number, "seed", least=0, most=2**63 - 1))


def methods() -> dict[str, type[Summary]]:
    """The forms that users can choose to learn in, by name."""
    return {form.method: form for form in FORMS if form.method and form.can_learn}


def _named() -> dict[str, type[Summary]]:
    return {form.method: form for form in FORMS if form.method}


def memories() -> list[str]:
    """The methods that fit a budget."""
    return [name for name, form in methods().items() if "budget" in form.options]


@dataclass(frozen=True)
class Settings:
    """A method, and a value for each of its options. A fixed width leaves no budget."""

    method: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, method: Any = "exact", **given: Any) -> Self:
        """Check what a user gave. None stands for the default.

        Options may also follow the method's name, as in ``"acil:width=2000:gamma=1"``, which is
        how every front end reaches a form's own.
        """
        name, given = _parse(method, given)
        if name not in _named():
            raise SumfitError(
                f"There is no method {quoted(name)}. Use one of {listed(methods())}, with any "
                "options after colons, as in acil:width=2000:gamma=1."
            )
        known = {"seed": SEED, **_named()[name].options}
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
    def form(self) -> type[Summary]:
        return _named()[self.method]

    @property
    def budget(self) -> int | None:
        return self.options.get("budget")

    def record(self) -> dict[str, Any]:
        return {"method": self.method, **self.options}

    def overridden(self, method: Any = None, **given: Any) -> Self:
        """These settings with the ones that a user now names. A budget replaces a fixed width."""
        name, given = _parse(method or self.method, given)
        kept = dict(self.options) if name == self.method else {}
        return self.of(name, **kept | ({"width": None} if "budget" in given else {}) | given)

    def adjusted(self, asked: Self) -> Self:
        """With what may change once there are rows, which is only a larger budget."""
        if self.budget and asked.budget and asked.budget > self.budget:
            return self.overridden(budget=asked.budget)
        return self

    def for_several_labels(self) -> Self:
        """Those that a model takes once its first rows prove to have lists of labels."""
        method = self.form.multilabel_method
        return self.of(method, **self.options) if method else self

    @property
    def takes_tables(self) -> bool:
        """Whether it has forms for raw columns. A paper's head takes all rows as embeddings."""
        return self.method in memories()

    def empty_table(self, sample: Sample, room: int | None) -> Summary:
        """For a table with rows like those of the ``sample``."""
        form = wide_table.WideTableSums if self.form is wide.WideSums else linear_table.TermSums
        return form.for_table(sample, self.options, room)

    def empty_beside(
        self, table: Callable[[int | None], Summary], dim: int, room: int | None
    ) -> Summary:
        """For a table beside a text whose embedding has ``dim`` numbers. Both are kept exactly."""
        form = self.form if self.form.can_forget else exact.ClassSums
        return beside.TextAndTable.of(table, partial(form.empty, dim, self.options), room)

    def saved_form(self, name: str) -> type[Summary]:
        """The form that a file with these settings calls by this name."""
        # A form with no method of its own is one that the memories hand some inputs to.
        own = (self.method, None) if self.takes_tables else (self.method,)
        return {form.form: form for form in FORMS if form.method in own}[name]


def _parse(method: Any, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    name, *pairs = str(method).split(":")
    written = {key: number_or_text(text) for key, _, text in (p.partition("=") for p in pairs)}
    given = {key: value for key, value in given.items() if value is not None}
    if twice := given.keys() & written.keys():
        raise SumfitError(f"The {min(twice)} is given twice. Take it out of {quoted(method)}.")
    return name, given | written


def number_or_text(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text
