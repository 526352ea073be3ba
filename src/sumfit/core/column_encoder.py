"""Small integer features of a table's rows, in which a linear model can draw curved boundaries.

A number is cut at its quantiles into ramps, and a category is an indicator. The other features are
triangle waves along random mixes of a few columns' ranks. What this needs of the data is taken from
the first rows and frozen. Given that, every machine makes the same features: each step is integer
arithmetic or one correctly rounded operation.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, State, inner, random_uniform
from sumfit.core.cells import (
    CALENDAR_TERMS,
    Indicators,
    Term,
    check_saved_keys,
    column_of,
    find,
    term_keys,
    term_of,
    values_in,
    which_of,
)
from sumfit.core.expansion import PEAK
from sumfit.core.graph import Value
from sumfit.errors import expect

# The constants were chosen on held-out training rows of five tables.
KNOTS = 12
"""Quantiles of a column's values, and as many again of its distinct values."""

NAMED_CATEGORIES, SPARE_INDICATORS = 48, 8
"""A column's commonest categories have an indicator each. Rarer and later ones share a few."""

MOST_DETAIL, TOTAL_DETAIL = 3, 50
"""The column that says most of the label has this many times the usual knots and categories, and
all the columns together have at most so many times."""

WAVES = ((2, 0.5), (16, 0.33))
"""In turn: how many draws of a column a wave mixes, and its periods to a deviation of the mix."""

RANK_UNIT, WEIGHT_UNIT = 64, 32
PERIOD = 2**12
CATEGORY_WEIGHT = 1.5


class Waves(NamedTuple):
    weights: Array
    """A row for each wave, over the ranks and then the indicators."""

    phases: Array
    groups: Array
    """Waves of one kind that start from one column are a group."""


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    owners: Array
    """The column of each ramp. A column's ramps stand together, in order."""

    lows: Array
    highs: Array
    rises: Array
    """How much each ramp adds to its column's rank, in deviations times ``RANK_UNIT``."""

    fills: Array
    """For each column, what a gap is taken for."""

    keys: Array
    """Of the indicators."""

    shares: Array
    """How often each column is drawn for a wave. It goes by what the column says of the label,
    and a little by its entropy, since some matter only together. Rare flags seldom are."""

    @classmethod
    def of(cls, cells: Array, classes: Array) -> Self:
        """``classes`` has a number for each row's label."""
        entropies, told = np.array([_information(column, classes) for column in cells.T]).T
        varied, telling = (entropies.clip(max=2) / 2) ** 2, (told / max(told.max(), 1e-9)) ** 0.5
        shares, details = 0.1 * varied + telling, varied.clip(0.25) / 2 + MOST_DETAIL * telling
        details *= min(TOTAL_DETAIL / details.sum(), 1)
        parts = [cls._of_column(cells[:, [n]], n, detail) for n, detail in enumerate(details)]
        arrays = (np.concatenate(own) for own in zip(*parts, strict=True))
        return cls(*arrays, np.rint(900 * shares).astype(np.int64) + 1)  # type: ignore[call-arg]

    @staticmethod
    def _of_column(cells: Array, column: int, detail: float) -> tuple[Array, ...]:
        seen, counts = np.unique(Indicators.of(cells, False).keys, return_counts=True)
        named, values = term_of(seen) == Term.CATEGORY, np.sort(values_in(cells[:, 0]))
        values = values[~np.isnan(values)]
        commonest = which_of(seen[named][np.argsort(-counts[named], kind="stable")])
        spare = np.arange(0 if len(values) else SPARE_INDICATORS)
        categories = np.union1d(commonest[: max(int(NAMED_CATEGORIES * detail), 2)], spare)
        calendar = np.arange(CALENDAR_TERMS if (term_of(seen) == Term.CALENDAR).any() else 0)
        kinds = {Term.GAP: np.zeros(1), Term.CATEGORY: categories, Term.CALENDAR: calendar}
        keys = np.concatenate([term_keys(column, *kind) for kind in kinds.items()])
        knots, ranks = _knots(values, max(int(KNOTS * detail), 1))
        fill = knots[np.abs(ranks).argmin()] if len(knots) else 0.0
        rises = np.diff(np.rint(ranks * RANK_UNIT).astype(np.int64))
        return (
            np.full(len(rises), column),
            knots[:-1],
            knots[1:],
            rises,
            np.array([fill]),
            keys,
        )

    def arrays(self) -> dict[str, Array]:
        return {f"encoder.{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_state(cls, state: State, columns: int) -> Self:
        def array(name: str, dtype: type, length: int | None) -> Array:
            found = state.array(f"encoder.{name}", dtype, length)
            return found.astype(np.int64) if dtype is int else found

        owners, keys, shares = (
            array("owners", int, None),
            array("keys", int, None),
            array("shares", int, columns),
        )
        lows, highs = (array(name, np.float64, len(owners)) for name in ("lows", "highs"))
        rises, fills = array("rises", int, len(owners)), array("fills", np.float64, columns)
        expect((np.diff(owners, prepend=0, append=columns - 1) >= 0).all(), "ramps of its columns")
        expect(((lows < highs) & (rises >= 0) & (rises <= 6 * RANK_UNIT)).all(), "ramps that rise")
        check_saved_keys(keys, columns)
        expect(((shares > 0) & (shares < 1000)).all(), "a share for each column")
        return cls(owners, lows, highs, rises, fills, keys, shares)

    @cached_property
    def ranked(self) -> tuple[Array, Array]:
        """The columns that have a rank, and where the ramps of each start."""
        return np.unique(self.owners, return_index=True)

    def waves(self, seed: int, count: int) -> Waves:
        """Wave j never depends on ``count``."""
        orders, periods = np.array(WAVES).T[:, np.arange(count) % len(WAVES)]
        most, totals = max(order for order, _ in WAVES), np.cumsum(self.shares)
        draws = random_uniform(seed, "waves", count, most + 1)
        chosen = np.searchsorted(totals, draws[:, :most] * totals[-1])
        chosen = np.where(np.arange(most) < orders[:, None], chosen, chosen[:, :1])
        used = np.zeros((count, len(totals)), bool)
        np.put_along_axis(used, chosen, True, axis=1)
        inputs, ranks = np.append(self.ranked[0], column_of(self.keys)), len(self.ranked[0])
        weights = 2 * random_uniform(seed, "wave weights", count, len(inputs)) - 1
        weights = np.rint(weights * WEIGHT_UNIT) * used[:, inputs]
        weights[:, ranks:] *= CATEGORY_WEIGHT
        # A row has one indicator of a column on, so the column's share of the mix is about one's.
        categorical = used.sum(axis=1) - used[:, self.ranked[0]].sum(axis=1)
        squares = (
            np.square(weights[:, :ranks]).sum(axis=1)
            + categorical * (CATEGORY_WEIGHT * WEIGHT_UNIT) ** 2 / 3
        )
        weights *= (periods * PERIOD / RANK_UNIT / np.sqrt(squares.clip(WEIGHT_UNIT)))[:, None]
        groups = chosen[:, 0] * len(WAVES) + np.arange(count) % len(WAVES)
        return Waves(np.rint(weights).astype(np.float32), np.floor(draws[:, -1] * PERIOD), groups)

    def encode(self, cells: Array, waves: Waves) -> list[Array]:
        """The ramps, the indicators and the waves."""
        values = values_in(cells)
        values = np.where(np.isnan(values), self.fills, values)[:, self.owners]
        climbed = ((values - self.lows) / (self.highs - self.lows)).clip(0, 1)
        ranks = np.add.reduceat(np.rint(climbed * self.rises), self.ranked[1], axis=1)
        rows, keys = Indicators.of(cells, False)
        spare = (term_of(keys) == Term.CATEGORY) & ~find(keys, self.keys)[1]
        keys[spare] = term_keys(
            column_of(keys[spare]), Term.CATEGORY, keys[spare] % SPARE_INDICATORS
        )
        indicators = Indicators(rows, keys).matrix(len(cells), self.keys)
        inputs = np.hstack([ranks, indicators * RANK_UNIT], dtype=np.float32)
        turns = inner(inputs, waves.weights).astype(np.int32)  # whole numbers below 2^24
        turns += waves.phases.astype(np.int32)
        heights = (np.abs((turns & (PERIOD - 1)) - PERIOD // 2) * 2 * PEAK + PERIOD // 4) // (
            PERIOD // 2
        )
        return [np.rint(climbed * PEAK), indicators * PEAK, heights - PEAK]

    def export(self, x: Value, waves: Waves) -> Value:
        """For rows of numbers with no gaps."""
        values = x.cast(np.float64).columns(self.owners)
        climbed = ((values - self.lows) / (self.highs - self.lows)).clip(0, 1)
        weights = waves.weights[:, np.searchsorted(self.ranked[0], self.owners)]
        turns = ((climbed * self.rises).round() @ weights.T + waves.phases) / PERIOD
        heights = (abs(turns - turns.op("Floor") - 0.5) * 4 * PEAK + 0.5).op("Floor") - PEAK
        indicators = values.max() * np.zeros(len(self.keys))
        return (climbed * PEAK).round().op("Concat", indicators, heights, axis=1)


def _information(cells: Array, classes: Array) -> tuple[float, float]:
    """A column's entropy, and what it tells of the classes beyond chance, in nats."""

    def entropy(*parts: Array) -> tuple[float, int]:
        shares = np.unique(
            np.ravel_multi_index(parts, [len(cells) + 1] * len(parts)), return_counts=True
        )[1] / len(cells)
        return float(-shares @ np.log(shares)), len(shares) - 1

    distinct, bins = np.unique(cells, return_inverse=True)
    if len(distinct) > NAMED_CATEGORIES and not np.isnan(values_in(cells)).all():
        bins = np.searchsorted(np.sort(bins), bins) * 16 // len(cells)
    (own, free), (theirs, also_free), (both, _) = (
        entropy(bins),
        entropy(classes),
        entropy(bins, classes),
    )
    chance = free * also_free
    return own, max(own + theirs - both - (chance + 3 * (2 * chance) ** 0.5) / (2 * len(cells)), 0)


def _knots(values: Array, count: int) -> tuple[Array, Array]:
    """Where sorted values are cut, and the standardised rank there.

    A last knot lies far out at each end, for later rows outside the first ones' range.
    """
    if not len(values):
        return values, values
    shares, both = np.linspace(0, 1, count + 1), (values, np.unique(values))
    knots = np.union1d(*(np.quantile(own, shares, method="nearest") for own in both))
    below, up_to = (np.searchsorted(values, knots, side) for side in ("left", "right"))
    ranks = ((below + up_to) / len(values) - 1) * 3**0.5
    reach = 4 * (np.ptp(knots) or abs(knots[0]) or 1)
    return np.r_[knots[0] - reach, knots, knots[-1] + reach], np.r_[-3, ranks, 3]
