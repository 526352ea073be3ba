"""The readouts of tables: from their regression of the classes to logits.

By default, with a class's centre ``c`` among the canonical variates ``u`` of a row's terms:

    logit = (c . u - |c|^2 / 2 - what that overstates for rare indicators) / temperature

In wide memory there are features enough for the regression's estimates ``e`` to be probabilities.
They are kept above zero by their error, and ``logit = power log(e) - log(share of the rows)``. The
power grows with how much of the labels they explain, since a ridge pulls sure cases to the middle.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from math import exp, log
from typing import NamedTuple, Self

import numpy as np

from sumfit.limits import MAX_TABLE_VALUE
from sumfit.linalg import Array, Matrix, dense, inner
from sumfit.readouts.base import Estimate, FeatureMap, Linear, Readout, Scores
from sumfit.readouts.categories import WithCounts
from sumfit.readouts.multilabel import LabelProbabilities, above_zero
from sumfit.readouts.regression import CanonicalVariates, Inverse, Regression, Ridge, nystrom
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
from sumfit.sums.expansion import PEAK
from sumfit.sums.table import UNIT, TermSums
from sumfit.sums.wide_table import TableExpansion, WideTableSums

FAR_RATIOS, FAR_TYPICALITIES = np.log([1, 2.5, 30, 1000]), np.array([0, -1.64, -2, -4])
"""A row's typicality, by its squared distance from the nearest class over the usual one. In a table
an extreme value is mostly good evidence, so only a row that is very far loses its confidence."""
INDICATOR_SCALE = 0.5
"""An indicator is measured in the deviation of a fair coin, so that a rare one gets no more say."""
FEATURE_SCALE = PEAK / 2
"""About the deviation of a ramp, of a wave, or of an indicator that is on half the time."""
NO_ESTIMATE = "a table's sums do not keep how each class's own rows vary"
MOST_BETWEEN = Fraction(1, 9)
"""A column is swamped if it is this near to having two levels. Uniform values are at 0.8."""
LEAST_LEFT = UNIT**2 >> 80
"""What the square leaves is rounding alone if its deviation is under about 1e-12."""

# The rest were chosen on held-out training rows of a dozen tables.
SOFTENING, MOST_GAINED = 1.2, 0.5
"""Indicators and logarithms have heavy tails, so a lead that rests on them is less sure than
discriminant analysis believes, the more so among many classes."""
DOUBT = 0.04
"""Plain measurements have heavier tails than Gaussians too. That shows where the classes seem far
apart, so the temperature rises at least by this share of their squared distance."""
FULL_LIFT = 2.0
"""An indicator counts in full for a class that has it up to this much more often than all do.
Past that, its weight is cut."""
TRUSTED_ROWS = 60
"""In a class with fewer rows than this, that cut is mostly chance, and so is held back."""
LEAST_WEIGHT_CUT, TRUSTED_WEIGHT_CUT = 0.5, 0.75
"""The cut is of at most this many times the weight that an indicator would have alone."""
POWER, POWER_BY_RIVALRY = 1.3, 3.5
"""With labels fully explained, the power exceeds 1 by this, and by more among many classes."""
LEAST_UNEXPLAINED = 0.01


def solve_linear(sums: TermSums, several_labels: bool) -> Readout:
    """Solve the default memory: its terms, and any categories that it keeps as counts."""
    keys = sums.informative_terms()
    readout = _solve_terms(*term_regression(sums, keys[~sums.plan.counted(keys)]), several_labels)
    if not len(sums.counted.keys):
        return readout
    novelties = _novelties(sums, keys)
    return WithCounts.of(readout, sums.counted, sums.copies, novelties, several_labels)


def _novelties(sums: TermSums, keys: Array) -> dict[int, float]:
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


def _solve_terms(features: "TermFeatures", regression: Regression, several_labels: bool) -> Readout:
    """Solve a table's terms. Each of several labels gets the logit that it would alone."""
    if not several_labels:
        return LinearReadout.of(features, regression)
    weights, biases = [], []
    for pair, ridge in regression.for_each_label():
        canonical = CanonicalVariates.of(ridge, pair.counts)
        both, bias = features.indicators(pair.means).corrected(canonical, pair.counts)
        weights.append(both[1] - both[0])
        biases.append(np.diff(bias + np.log(pair.counts))[0])
    return Linear(features, np.array(weights), np.array(biases))


def solve_curved(sums: WideTableSums, several_labels: bool) -> Readout:
    """Solve wide memory. Each of several labels gets the probability that it would alone."""
    tally, (kinds, groups) = sums.tally, sums.expansion.kinds_and_groups()
    origin, gram = tally.total / tally.rows, sums.gram().copy(np.float64)
    gram.accumulate(origin[None], -float(tally.rows))
    invert = partial(Inverse.of_square, gram.lower() / FEATURE_SCALE**2)
    means = (tally.sums / tally.counts[:, None] - origin) / FEATURE_SCALE
    is_plain, features = np.zeros(sums.width, bool), CentredFeatures(sums.expansion, origin)
    regression = Regression(invert, means, tally.counts, tally.rows, groups, kinds, is_plain)
    if not several_labels:
        return CurvedReadout.of(features, regression, regression.tuned())
    alone = (CurvedReadout.of(features, *pair) for pair in regression.for_each_label())
    parts = [(one.weights[1], one.shares[1], one.errors[1], one.power) for one in alone]
    weights, shares, errors, powers = map(np.array, zip(*parts, strict=True))
    halves = np.full(len(shares), 0.5)
    return LabelProbabilities(Linear(features, weights, shares), errors, powers, halves)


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
        """Work them out for these keys, and for the squares that set far-off values aside."""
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
        if left <= ss * rows**2 * LEAST_LEFT:  # it has two values, or one
            continue
        # kurtosis - 1 - skew^2 is zero for just two values, and is `left unit^2 / xx^3`.
        squared_skew = Fraction((xs * unit - 2 * total[s - 1] * xx) ** 2, xx**3)
        has_two_levels = Fraction(left * unit**2, xx**3) < MOST_BETWEEN * (1 + squared_skew)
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


@dataclass(frozen=True, eq=False)
class CentredFeatures:
    """The map from a table's rows to the features of wide memory, centred and scaled."""

    expansion: TableExpansion
    origin: Array

    def __call__(self, x: Matrix) -> Array:
        return (self.expansion.expand(dense(x)) - self.origin) / FEATURE_SCALE


class Temperature(NamedTuple):
    """What discriminant analysis's logits are divided by."""

    softening: float
    doubt: float

    @classmethod
    def of(cls, regression: Regression, ridge: Ridge, canonical: CanonicalVariates) -> Self:
        """Set it by how much of the classes' separation rests on other than plain features."""
        if not (rivalry := _rivalry(regression.counts)):
            return cls(0, 0)
        gained, counts = 1.0, regression.counts
        if regression.is_plain.any():
            plain = CanonicalVariates.of(regression.on_plain_features(ridge), counts)
            gained -= (counts @ plain.bias) / min(counts @ canonical.bias, -1e-9)
        softening = SOFTENING * float(np.clip(gained, 0, MOST_GAINED)) * rivalry
        return cls(softening, DOUBT * (1 - exp(-rivalry)))

    def __call__(self, canonical: CanonicalVariates) -> float:
        return 1 + max(self.softening, self.doubt and self.doubt * canonical.separation)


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


@dataclass(frozen=True, eq=False)
class LinearReadout(Readout):
    """The default readout. A row that lacks terms is answered by the regression without them."""

    features: TermFeatures
    ridge: Ridge
    counts: Array
    canonical: CanonicalVariates
    indicators: IndicatorLifts
    temperature: Temperature
    precision: Inverse
    """It measures how far a row lies from those learned."""

    @classmethod
    def of(cls, features: TermFeatures, regression: Regression) -> Self:
        ridge, indicators = regression.tuned(), features.indicators(regression.means)
        canonical = CanonicalVariates.of(ridge, regression.counts)
        temperature = Temperature.of(regression, ridge, canonical)
        counts, precision = regression.counts, regression.plain_precision()
        return cls(features, ridge, counts, canonical, indicators, temperature, precision)

    def weights_and_bias(self, canonical: CanonicalVariates) -> tuple[Array, Array]:
        """Return the linear map from features to logits that these variates give."""
        weights, bias = self.indicators.corrected(canonical, self.counts)
        return weights / self.temperature(canonical), bias / self.temperature(canonical)

    @cached_property
    def with_all_features(self) -> tuple[Array, Array]:
        """The weights and biases for a row that lacks no term."""
        return self.weights_and_bias(self.canonical)

    def read(self, x: Matrix, live: Array) -> Scores:
        features, unknown_terms = self.features(x), self.features.unknown_terms(x)
        logits = inner(features, self.with_all_features[0]) + self.with_all_features[1]
        distances, alike = self.canonical.distances(features, live), dict[bytes, list[int]]()
        familiarity = -distances - self.precision.lengths(features) * self.counts.sum()
        for row in np.flatnonzero(unknown_terms.any(axis=1)).tolist():
            alike.setdefault(unknown_terms[row].tobytes(), []).append(row)
        for rows in alike.values():
            ridge = self.ridge.without(np.flatnonzero(unknown_terms[rows[0]]))
            canonical = CanonicalVariates.of(ridge, self.counts)
            weights, bias = self.weights_and_bias(canonical)
            logits[rows] = inner(features[rows], weights) + bias
            distances[rows] = canonical.distances(features[rows], live)
        ratios = np.log1p(distances.clip(0)) - np.log1p(len(self.canonical.directions))
        typicality = np.interp(ratios, FAR_RATIOS, FAR_TYPICALITIES)
        return Scores(logits[:, live], familiarity, typicality[:, None])

    def estimate(self, log_prior: Array) -> Estimate:
        return Estimate(None, NO_ESTIMATE, self.canonical.like_chance)


@dataclass(frozen=True, eq=False)
class CurvedReadout(Readout):
    """The readout of wide memory, whose regression estimates the classes' probabilities."""

    features: FeatureMap
    weights: Array
    shares: Array
    log_prior: Array
    """The prior that the estimates hold. It is taken out, for the model to put in its own."""
    errors: Array
    power: float
    canonical: CanonicalVariates
    precisions: Array
    """These weigh the features' squares, to measure how far a row lies from those learned."""

    @classmethod
    def of(cls, features: FeatureMap, regression: Regression, ridge: Ridge) -> Self:
        counts, rows = regression.counts, regression.rows
        fitted = float((ridge.weights * ridge.targets).sum()) / max(len(counts) - 1, 1)
        leverage = ridge.leverage(rows)
        explained = float(np.clip((fitted - leverage) / (1 - leverage), 0, 1))
        unexplained = 1 + LEAST_UNEXPLAINED - explained
        variance = counts * (rows - counts + 1) * unexplained * (leverage + 1 / rows)
        return cls(
            features,
            inner((ridge.mixing * counts).T, ridge.weights.T),
            counts / rows,
            np.log(counts.clip(1) / rows),
            np.sqrt(variance) / rows,
            1 + explained**2 * (POWER + POWER_BY_RIVALRY * min(_rivalry(counts), 1)),
            CanonicalVariates.of(ridge, counts),
            ridge.unfitted * rows,
        )

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.features(x)
        estimates = inner(features, self.weights[live]) + self.shares[live]
        logits = self.power * np.log(above_zero(estimates, self.errors[live]))
        distances = self.canonical.distances(features, live) + np.square(features) @ self.precisions
        return Scores(logits - self.log_prior[live], -distances)

    def estimate(self, log_prior: Array) -> Estimate:
        return Estimate(None, NO_ESTIMATE, self.canonical.like_chance)


def _rivalry(counts: Array) -> float:
    """Return the classes' entropy beyond that of two equal ones."""
    shares = counts / counts.sum()
    return max(-float(shares @ np.log(shares)) - log(2), 0)
