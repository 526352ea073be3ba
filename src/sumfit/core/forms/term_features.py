"""A table's rows as the default readout takes them."""

from dataclasses import dataclass

import numpy as np

from sumfit.core.arrays import Array, Matrix, dense
from sumfit.core.cells import (
    LARGEST_WHOLE,
    LOG_STEPS,
    Indicators,
    Term,
    column_of,
    find,
    term_of,
    which_of,
)
from sumfit.core.forms.table_readout import NOT_EXPORTED, Levels
from sumfit.core.graph import Value
from sumfit.core.terms import Plan, Terms
from sumfit.errors import SumfitError


@dataclass(frozen=True, eq=False)
class TermFeatures:
    """The terms of rows, centred and scaled."""

    plan: Plan
    keys: Array
    origin: Array
    scale: Array

    def __call__(self, x: Matrix) -> Array:
        cells = dense(x)
        terms = Terms.of(cells, self.plan.detail).matrix(self.plan, self.keys)
        is_measure = np.isin(term_of(self.keys), [Term.VALUE, Term.LOG])
        gaps = np.isnan(cells)[:, column_of(self.keys)] & is_measure
        return np.where(gaps, 0, (terms - self.origin) / self.scale)

    def unknown(self, x: Matrix) -> Array:
        """For each row, the terms that it says nothing of: those of a gap, or of a new category."""
        cells, columns = dense(x), column_of(self.keys)
        rows, keys = Indicators.of(cells, False)
        terms, unknown = term_of(keys), np.zeros(cells.shape, bool)
        new = ~find(self.plan.apply(keys), self.keys)[1] & (terms != Term.CALENDAR)
        # Among categories, a gap that the model has met is one more of them.
        measured = np.isin(column_of(keys), columns[term_of(self.keys) == Term.VALUE])
        blank = new | (terms == Term.GAP) & measured
        unknown[rows[blank], column_of(keys[blank])] = True
        return unknown[:, columns] & (term_of(self.keys) != Term.GAP)

    def levels(self, means: Array) -> Levels:
        """From the class means of the features."""
        places = np.flatnonzero(term_of(self.keys) >= Term.GAP)
        keys, shares, means = self.keys[places], self.origin[places], means[:, places]
        # A date has three indicators on at once, so each stands alone.
        groups = np.where(term_of(keys) == Term.CALENDAR, keys, -1 - column_of(keys))
        lifts = means * self.scale[places] / shares
        alone = lifts * self.scale[places] / (1 - shares) ** 2
        groups = np.unique(groups, return_inverse=True)[1]
        return Levels(places, groups, shares, means, lifts, alone)

    def export(self, x: Value) -> Value:
        terms = term_of(self.keys)
        if np.isin(terms, [Term.CATEGORY, Term.CALENDAR]).any():
            raise SumfitError(NOT_EXPORTED)
        values = x.cast(np.float64).columns(column_of(self.keys))
        sizes = abs(values) + values.equals(0)
        # The nudge puts an exact power of two on the right side of the floor.
        exponents = (sizes.op("Log") / np.log(2) + 1e-11).op("Floor")
        logs = ((exponents + sizes / sizes.like(2).op("Pow", exponents) - 1) * LOG_STEPS).round()
        wholes = values.equals(which_of(self.keys) - LARGEST_WHOLE)
        found = values * (terms == Term.VALUE) + logs * (terms == Term.LOG)
        found += wholes * (terms == Term.WHOLE)
        return (found - self.origin) / self.scale
