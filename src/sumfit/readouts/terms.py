"""A table's terms as a regression's features, and what their sums say of each term.

Terms are centred and scaled, with far-off values set aside. `readouts.table` makes logits of them.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from sumfit.limits import MAX_TABLE_VALUE
from sumfit.linalg import Array, Matrix, dense, inner
from sumfit.readouts.regression import CanonicalVariates, Inverse, Regression, nystrom
from sumfit.sums.cells import (
    Indicators,
    Plan,
    Term,
    Terms,
    are_squares,
    column_of,
    find_keys,
    term_of,
)
from sumfit.sums.table import UNIT, TermSums

INDICATOR_SCALE = 0.5
"""An indicator is measured in the deviation of a fair coin, so that a rare one gets no more say."""
TWO_LEVELS_TOLERANCE = Fraction(1, 9)
"""A column is swamped if it is this near to having two levels. Uniform values are at 0.8."""
ROUNDING_VARIANCE = UNIT**2 >> 80
"""What the square leaves is rounding alone if its deviation is under about 1e-12."""

# These were chosen on held-out training rows of a dozen tables.
FULL_LIFT = 2.0
"""An indicator counts in full for a class that has it up to this much more often than all do.
Past that, its weight is cut."""
TRUSTED_ROWS = 60
"""In a class with fewer rows than this, that cut is mostly chance, and so is held back."""
LEAST_WEIGHT_CUT, TRUSTED_WEIGHT_CUT = 0.5, 0.75
"""The cut is of at most this many times the weight that an indicator would have alone."""


class _Standardised(NamedTuple):
    """Some of a table's terms, centred and scaled. Centring in integers costs no digits."""

    features: "TermFeatures"
    scatter: Array
    """It has a row for each term that the plan pairs."""
    diagonal: Array
    means: Array
    sizes: Array

    @classmethod
    def of(cls, sums: TermSums, keys: Array) -> Self:
        """Standardise the terms with these keys, and the squares that set far-off values aside."""
        filled = sums.with_gaps_filled()
        slopes = {key: slope for key, slope in _swamped_values(filled).items() if key - 1 in keys}
        keys = np.union1d(keys, np.array([*slopes], np.int64))
        used = _with_far_values_aside(filled.in_terms(sums.plan, keys), slopes)
        tally, terms, paired = used.tally, term_of(keys), len(used.products)
        rows, total, counts = tally.rows, tally.total, tally.counts.astype(object)[:, None]
        squares = (used.squares * rows - total**2).astype(float) / rows
        scale = np.where(terms < Term.GAP, np.sqrt(squares.clip(1) / rows), INDICATOR_SCALE)
        scatter = (used.products * rows - np.outer(total[:paired], total)).astype(float) / rows
        scatter /= np.outer(scale[:paired], scale) * sums.copies
        scatter[:, squares == 0] = scatter[squares[:paired] == 0] = 0  # which rounding may miss
        offsets = (tally.sums * rows - total * counts).astype(float)
        means = offsets / np.outer(tally.counts, rows * scale)
        units = np.where(terms == Term.VALUE, float(UNIT), 1)
        origin, by_key = total.astype(float) / rows / units, [slopes.get(k, 0) for k in keys]
        features = TermFeatures(sums.plan, keys, origin, scale / units, np.array(by_key, float))
        diagonal = squares / scale**2 / sums.copies
        return cls(features, scatter, diagonal, means, tally.counts / sums.copies)


def term_regression(sums: TermSums, keys: Array) -> tuple["TermFeatures", Regression]:
    """Return the features of the terms with these keys, and the classes' regression on them."""
    features, scatter, diagonal, means, sizes = _Standardised.of(sums, keys)
    invert, terms = partial(Inverse.of_square, scatter), term_of(features.keys)
    if len(scatter) < len(terms):
        between = means * np.sqrt(sizes)[:, None]
        invert = partial(Inverse.of_factor, *nystrom(scatter, diagonal, between))
    rows, groups = sums.tally.rows / sums.copies, features.keys >> 32
    return features, Regression(invert, means, sizes, rows, groups, terms, terms == Term.VALUE)


def _swamped_values(sums: TermSums) -> dict[int, Fraction]:
    """Return, by its square's key, the slope on that square of each value that a far one swamps.

    Beside a far-off value, such as the date 9999-12-31, all a column's others are as good as equal.
    But the square then marks those rows, and what it leaves of the value is the value of the rest.
    """
    slopes, rows, total = {}, sums.tally.rows, sums.tally.total
    for s in np.flatnonzero(are_squares(sums.keys[1:]) & (np.diff(sums.keys) == 1)) + 1:
        xx, xs, ss = (
            sums.products[a, b] * rows - total[a] * total[b]
            for a, b in [(s - 1, s - 1), (s - 1, s), (s, s)]
        )
        left, unit = xx * ss - xs * xs, rows * UNIT
        if left <= ss * rows**2 * ROUNDING_VARIANCE:  # it has two values, or one
            continue
        # kurtosis - 1 - skew^2 is zero for just two values, and is `left unit^2 / xx^3`.
        squared_skew = Fraction((xs * unit - 2 * total[s - 1] * xx) ** 2, xx**3)
        over_two_levels = Fraction(left * unit**2, xx**3)
        has_two_levels = over_two_levels < TWO_LEVELS_TOLERANCE * (1 + squared_skew)
        is_clipped = sums.squares[s] >= (int(MAX_TABLE_VALUE) * UNIT) ** 2  # which spoils those
        if has_two_levels or is_clipped:
            slopes[int(sums.keys[s])] = Fraction(xs, ss)
    return slopes


def _with_far_values_aside(sums: TermSums, slopes: dict[int, Fraction]) -> TermSums:
    """Return the sums with each square ``s`` replaced by ``x - slope s``, for its value ``x``."""
    if not slopes:
        return sums
    products, squares = sums.products.copy(), sums.squares.copy()
    tally = replace(sums.tally, sums=sums.tally.sums.copy(), total=sums.tally.total.copy())
    for s, slope in zip(np.searchsorted(sums.keys, [*slopes]), slopes.values(), strict=True):
        for table in (products, products.T, tally.sums, tally.total[None]):
            table[:, s] = table[:, s - 1] - table[:, s] * slope.numerator // slope.denominator
        squares[s] = products[s, s]
    return replace(sums, products=products, squares=squares, tally=tally)


@dataclass(frozen=True, eq=False)
class TermFeatures:
    """The map from a table's rows to their terms, centred and scaled."""

    plan: Plan
    keys: Array
    origin: Array
    scale: Array
    slopes: Array | float = 0
    """For the key of a square ``s``, its term is ``x - slope s``."""

    def __call__(self, x: Matrix) -> Array:
        cells, at = dense(x), np.flatnonzero(self.slopes)
        terms = Terms.of(cells, self.plan).matrix(self.plan, self.keys)
        terms[:, at] = terms[:, at - 1] - np.take(self.slopes, at) * terms[:, at]
        is_measure = np.isin(term_of(self.keys), [Term.VALUE, Term.LOG])
        gaps = np.isnan(cells)[:, column_of(self.keys)] & is_measure
        return np.where(gaps, 0, (terms - self.origin) / self.scale)

    def unknown_terms(self, x: Matrix) -> Array:
        """Return a mask of the terms that each row says nothing of, for a gap or a new category."""
        cells, columns = dense(x), column_of(self.keys)
        rows, keys = Indicators.of(cells, False)
        terms, is_unknown = term_of(keys), np.zeros(cells.shape, bool)
        new = ~find_keys(self.plan.apply(keys), self.keys)[1] & (terms != Term.CALENDAR)
        # Among categories, a gap that the model has met is one more of them.
        measured = np.isin(column_of(keys), columns[term_of(self.keys) == Term.VALUE])
        blank = new | (terms == Term.GAP) & measured
        is_unknown[rows[blank], column_of(keys[blank])] = True
        return is_unknown[:, columns] & (term_of(self.keys) != Term.GAP)

    def indicators(self, means: Array) -> "IndicatorLifts":
        """Return the indicators' lifts, from the class means of the features."""
        places = np.flatnonzero(term_of(self.keys) >= Term.GAP)
        keys, shares, means = self.keys[places], self.origin[places], means[:, places]
        # A date has three indicators on at once, so each stands alone.
        groups = np.where(term_of(keys) == Term.CALENDAR, keys, -1 - column_of(keys))
        lifts = means * self.scale[places] / shares
        alone = lifts * self.scale[places] / (1 - shares) ** 2
        groups = np.unique(groups, return_inverse=True)[1]
        return IndicatorLifts(places, groups, shares, means, lifts, alone)


class IndicatorLifts(NamedTuple):
    """How often each class has each indicator, to correct the weights of rare ones.

    Where a class has a rare one ``1 + lift`` times as often as all rows do, discriminant analysis
    counts about the lift itself as evidence, and the truth is about its logarithm.
    """

    places: Array
    groups: Array
    """A number from 0 for each. Those of one group are never on together."""
    shares: Array
    means: Array
    """The classes' means of these features."""
    lifts: Array
    alone: Array
    """By class, the weight that each would have if there were no other feature."""

    def excess(self, weights: Array, trust: Array) -> Array:
        """Return what the weights on the indicators overstate. ``trust`` is from 0 to 1."""
        by_group = np.zeros((self.groups.max(initial=0) + 1, len(weights)))
        np.add.at(by_group, self.groups, (weights * self.shares).T)
        against_others = (weights - by_group[self.groups].T) / (1 - self.shares)
        # A much larger weight only offsets other features', which would run wild without it.
        most = (LEAST_WEIGHT_CUT + TRUSTED_WEIGHT_CUT * trust[:, None]) * self.alone
        against_others = np.minimum(against_others, most)
        beyond = (self.lifts - FULL_LIFT).clip(0)
        kept = (FULL_LIFT + np.log1p(beyond / (1 + FULL_LIFT))) / (FULL_LIFT + beyond)
        return against_others.clip(0) * (1 - kept)

    def corrected(self, canonical: CanonicalVariates, counts: Array) -> tuple[Array, Array]:
        """Return the classes' weights and biases, without that excess."""
        weights = inner(canonical.centres, canonical.directions.T)
        trust = counts / (counts + TRUSTED_ROWS)
        excess = self.excess(weights[:, self.places], trust)
        # The rest of a class's distance from the centre must keep it from claiming usual rows.
        lost = (excess * self.means).sum(axis=1) / 2
        excess *= np.minimum(-(1 + trust) / 2 * canonical.bias / lost.clip(1e-12), 1)[:, None]
        weights[:, self.places] -= excess
        return weights, canonical.bias + (excess * self.means).sum(axis=1) / 2


def column_novelties(sums: TermSums, keys: Array) -> dict[int, float]:
    """Return, by counted column, the share of its evidence that the other terms do not have.

    A folded term pools some of the column's categories at random, and has its products with the
    others. So it shows how much of a category's effect is left once those are regressed out.
    """
    terms = _Standardised.of(sums, keys)
    is_counted = sums.plan.counted(terms.features.keys)
    if len(terms.scatter) < len(is_counted):  # not all those products are kept
        return {}
    others, shares = np.flatnonzero(~is_counted), sums.tally.counts / sums.tally.rows
    targets, scatter = terms.means * terms.sizes[:, None], terms.scatter
    weights = np.linalg.solve(
        scatter[np.ix_(others, others)] + np.eye(len(others)), targets[:, others].T
    ).T
    left, variance = targets - weights @ scatter[others], shares @ (1 - shares)
    unexplained = variance - (weights * targets[:, others]).sum() * sums.copies / sums.tally.rows
    found, columns = {}, column_of(terms.features.keys)
    for column in np.unique(columns[is_counted]).tolist():
        at = is_counted & (columns == column)
        # Each effect is less what sampling alone would give, and over the variance that it acts on.
        after, before = (
            ((part * targets)[:, at].sum(axis=0) / scatter.diagonal()[at]).mean() / max(noise, 1e-9)
            for part, noise in [(left, unexplained), (targets, variance)]
        )
        found[column] = float(np.clip((after - 1) / max(before - 1, 1e-9), 0, 1))
    return found
