"""A table's terms as a regression's features, and what their sums say of each term.

Terms are centred and scaled, with far-off values set aside. `readouts.table` makes logits of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from sumfit.limits import MAX_TABLE_VALUE
from sumfit.linalg import Array, Matrix, dense, inner, inner_by_row
from sumfit.readouts.base import CHANCE_NATS, Estimate, Readout, Scores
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


PRIOR_ROWS = np.geomspace(0.02, 1e6, 26)
"""The values that the ``a`` of ``WithCounts`` may take."""


@dataclass(frozen=True, eq=False)
class WithCounts(Readout):
    """A readout of a table's terms, and the evidence of its other categories by key and class.

    If ``n`` rows have a category, and ``n[k]`` of those are of a class that has the share
    ``p[k]``::

        evidence[k] = log((n[k] + a p[k]) / (n + a)) - log(p[k])

    A column's ``a`` is the one under which each row's class is likeliest when that row is left out.
    So a column of noise gets a large one, and says nothing.

    Two columns that group the rows alike, such as a customer's number and code, cite the same rows
    as evidence. A row's *mates* in a column are the other rows of its category. With ``m[i]`` mates
    to a row in column i, and ``m[i, j]`` that are mates in column j too, their evidence has the
    correlation

        overlap[i, j] = m[i, j] / sqrt(m[i] m[j]).

    A column's strength ``s`` is the root of the nats that it gains. Its evidence is multiplied by
    ``s[i] / sum overlap[i, j] s[j]``, over the columns j in which the row has a known category.
    That is a half for each of two copies, and 1 beside a column that is independent or says
    nothing.
    """

    of_terms: Readout
    keys: Array
    evidence: Array
    owners: Array
    """For each key, the position of its column among those that are counted."""
    repeats: Array
    """By pair of those columns, ``overlap[i, j] s[j] / s[i]``."""
    nats: float
    """How much of the labels the categories explain, over all the rows."""

    @classmethod
    def of(
        cls, of_terms: Readout, sums: TermSums, novelties: Mapping[int, float], several: bool
    ) -> Self:
        """Weigh the counts as evidence. Each of ``several`` labels is set against its own absence.

        A column's evidence is scaled by its novelty, so that what the terms say counts only once.
        """
        keys, tally = sums.counted.keys, sums.counted.tally
        table, shares = tally.sums.T[:, None] / sums.copies, tally.counts[None] / tally.rows
        if several:
            table = np.stack([tally.total - tally.sums, tally.sums]).T / sums.copies
            shares = np.column_stack([1 - shares[0], shares[0]]).clip(1e-9)
        columns, starts, owners = np.unique(column_of(keys), return_index=True, return_inverse=True)
        parts, nats = zip(*(_evidence(p, shares) for p in np.split(table, starts[1:])), strict=True)
        evidence = np.concatenate(parts)
        evidence = evidence[..., 1] - evidence[..., 0] if several else evidence[:, 0]
        novelty = np.array([novelties.get(column, 1) for column in columns.tolist()])
        evidence *= novelty[owners, None]
        strengths = (novelty * np.sqrt(np.maximum(nats, 0))).clip(1e-9)
        repeats = _overlaps(sums, owners) * strengths / strengths[:, None]
        return cls(of_terms, keys, evidence.astype(np.float32), owners, repeats, float(sum(nats)))

    def read(self, x: Matrix, live: Array) -> Scores:
        scores, (rows, keys) = self.of_terms.read(x, live), Indicators.of(dense(x), False)
        places, is_known = find_keys(keys, self.keys)
        rows, places = rows[is_known], places[is_known]
        has_category = np.zeros((len(scores.logits), len(self.repeats)))
        has_category[rows, self.owners[places]] = 1
        times_told = inner_by_row(has_category, self.repeats)[rows, self.owners[places]]
        np.add.at(scores.logits, rows, self.evidence[places][:, live] / times_told[:, None])
        return scores

    def estimate(self, log_prior: Array) -> Estimate:
        found = self.of_terms.estimate(log_prior)
        return found._replace(like_chance=found.like_chance and self.nats < CHANCE_NATS)


def _evidence(counts: Array, shares: Array) -> tuple[Array, float]:
    """Return the evidence of counts by category, question and answer, and the nats it gains."""
    rows, seen = counts.sum(axis=-1, keepdims=True), counts > 0
    n, of_category, share = (np.broadcast_to(a, counts.shape)[seen] for a in (counts, rows, shares))
    others, all_others = (n - 1).clip(0), (of_category - 1).clip(0)
    gains = [n @ np.log((others / share + a) / (all_others + a)) for a in PRIOR_ROWS]
    best = PRIOR_ROWS[np.argmax(gains)] if max(gains) > CHANCE_NATS else PRIOR_ROWS[-1]
    return np.log((counts / shares + best) / (rows + best)), max(gains)


def _overlaps(sums: TermSums, owners: Array) -> Array:
    """Return the ``overlap`` of each two counted columns, or 0 if their products are not kept.

    A category that is larger than an average folded term is left out, with that term. Otherwise its
    pairs of rows would outnumber all others, and one shared "guest" would make two columns copies.
    """
    sizes = sums.counted.tally.total / sums.copies
    places, is_term = find_keys(sums.plan.apply(sums.counted.keys), sums.keys)
    usual_term = np.bincount(owners, sizes) / sums.plan.resolution.categories
    is_used = is_term & ~np.isin(places, places[sizes - 1 > usual_term[owners]])
    sizes = sizes * is_used
    mates = np.bincount(owners, sizes * (sizes - 1)) / np.bincount(owners, sizes).clip(1)
    overlaps = np.eye(len(mates))
    for i, j in combinations(np.flatnonzero(mates > 0), 2):
        first, second = (np.unique(places[is_used & (owners == column)]) for column in (i, j))
        if first[-1] < len(sums.products):
            shared = _shared_mates(sums.products[np.ix_(first, second)].astype(float) / sums.copies)
            overlaps[i, j] = overlaps[j, i] = np.clip(shared / (mates[i] * mates[j]) ** 0.5, 0, 1)
    return overlaps


def _shared_mates(table: Array) -> float:
    """Estimate ``m[i, j]`` from the rows that have each pair of two columns' folded terms.

    Folding joins categories at random, so this is a count sketch: rows that meet by chance cancel
    once the table is centred, and its squares count the pairs of rows that share both categories.
    """
    rows = max(table.sum(), 1)
    first, second = table.sum(axis=1) / rows, table.sum(axis=0) / rows
    each_with_itself = (1 - first @ first) * (1 - second @ second)
    return np.square(table - rows * np.outer(first, second)).sum() / rows - each_with_itself
