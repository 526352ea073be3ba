"""Wide memory for tables: one Gram of small integer features that can draw curved boundaries.

A frozen column encoder makes three kinds of feature, each rounded to at most ``PEAK``:

    ramp       clip((x - low) / (high - low), 0, 1), between two quantiles of a column
    indicator  1 for a gap, a category, or a date's month, weekday or hour
    wave       triangle(w . r + phase), for a few columns' ranks and indicators r, and random w

What this needs of the data is taken from the first rows and frozen. Given that, every machine makes
the same features: each step is integer arithmetic or one correctly rounded operation.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple, Self

import numpy as np

from sumfit.errors import expect, whole_number
from sumfit.limits import MAX_TABLE_COLUMNS, MAX_WIDTH
from sumfit.linalg import Array, inner, random_uniform, random_words
from sumfit.linalg.state import State
from sumfit.sums.base import EXACT_LAWS, Label, Options, Room
from sumfit.sums.cells import (
    CALENDAR_TERMS,
    Indicators,
    Term,
    check_saved_keys,
    column_of,
    find_keys,
    term_keys,
    term_of,
    values_in,
    which_of,
)
from sumfit.sums.expansion import PEAK
from sumfit.sums.table import TableSums
from sumfit.sums.wide import WideSums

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
ENTROPY_SHARE = 0.1
"""A column is drawn for waves this much by its entropy, since some matter only together."""
FULL_ENTROPY, LEAST_VARIED = 2, 0.25
"""A column with this many nats counts as fully varied, and none as less than this share."""
SHARE_UNIT = 900
LABEL_BINS, CHANCE_DEVIATIONS = 16, 3
"""To tell what a column says of the label, it is cut into these bins, and chance is taken off."""
OUTER_RANK, OUTER_REACH = 3, 4
"""The last knots have this rank, and lie this many ranges out, for rows unlike the first."""
RAMP, INDICATOR, WAVE = range(3)


class Waves(NamedTuple):
    """The random mixes that the waves run along."""

    weights: Array
    """A row for each wave, over the ranks and then the indicators."""
    phases: Array
    groups: Array
    """Waves of one kind that start from one column are a group."""


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Where each column is cut into ramps and which indicators it has, fixed by the first rows."""

    owners: Array
    """The column of each ramp. A column's ramps stand together, in order."""
    lows: Array
    highs: Array
    rises: Array
    """How much each ramp adds to its column's rank, in deviations times ``RANK_UNIT``."""
    fills: Array
    """For each column, what a gap is taken for."""
    keys: Array
    """The keys of the indicators."""
    shares: Array
    """How often each column is drawn for a wave, mostly by what it says of the label."""

    @classmethod
    def fit(cls, cells: Array, classes: Array) -> Self:
        """Fit it to a sample of cells. ``classes`` has a number for each row's label."""
        entropies, told = np.array([_information(column, classes) for column in cells.T]).T
        varied = (entropies.clip(max=FULL_ENTROPY) / FULL_ENTROPY) ** 2
        telling = (told / max(told.max(), 1e-9)) ** 0.5
        details = varied.clip(LEAST_VARIED) / 2 + MOST_DETAIL * telling
        details *= min(TOTAL_DETAIL / details.sum(), 1)
        parts = [cls._fit_column(cells[:, [n]], n, detail) for n, detail in enumerate(details)]
        shares = np.rint(SHARE_UNIT * (ENTROPY_SHARE * varied + telling)).astype(np.int64) + 1
        return cls(*[*map(np.concatenate, zip(*parts, strict=True)), shares])

    @staticmethod
    def _fit_column(cells: Array, column: int, detail: float) -> tuple[Array, ...]:
        """Return one column's part of each field, with ``detail`` times the usual knots."""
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
        return np.full(len(rises), column), knots[:-1], knots[1:], rises, np.array([fill]), keys

    def arrays(self) -> dict[str, Array]:
        """Return the arrays that a file holds of it."""
        return {f"encoder.{field.name}": getattr(self, field.name) for field in fields(self)}

    @cached_property
    def hash(self) -> str:
        parts = (array.astype("<f8").tobytes() for array in self.arrays().values())
        return sha256(b"".join(parts)).hexdigest()[:12]

    @classmethod
    def from_state(cls, state: State, columns: int) -> Self:
        def array(name: str, dtype: type, length: int | None) -> Array:
            found = state.array(f"encoder.{name}", dtype, length)
            return found.astype(np.int64) if dtype is int else found

        owners, keys = array("owners", int, None), array("keys", int, None)
        shares = array("shares", int, columns)
        lows, highs = (array(name, np.float64, len(owners)) for name in ("lows", "highs"))
        rises, fills = array("rises", int, len(owners)), array("fills", np.float64, columns)
        expect((np.diff(owners, prepend=0, append=columns - 1) >= 0).all(), "ramps of its columns")
        do_rise = (lows < highs) & (rises >= 0) & (rises <= 2 * OUTER_RANK * RANK_UNIT)
        expect(do_rise.all(), "ramps that rise")
        check_saved_keys(keys, columns)
        expect(((shares > 0) & (shares < 1000)).all(), "a share for each column")
        return cls(owners, lows, highs, rises, fills, keys, shares)

    @cached_property
    def ranked(self) -> tuple[Array, Array]:
        """The columns that have a rank, and where the ramps of each start."""
        return np.unique(self.owners, return_index=True)

    def waves(self, seed: int, count: int) -> Waves:
        """Draw this many waves. Wave j never depends on ``count``."""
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
        squares = np.square(weights[:, :ranks]).sum(axis=1)
        squares += categorical * (CATEGORY_WEIGHT * WEIGHT_UNIT) ** 2 / 3
        weights *= (periods * PERIOD / RANK_UNIT / np.sqrt(squares.clip(WEIGHT_UNIT)))[:, None]
        groups = chosen[:, 0] * len(WAVES) + np.arange(count) % len(WAVES)
        return Waves(np.rint(weights).astype(np.float32), np.floor(draws[:, -1] * PERIOD), groups)

    def encode(self, cells: Array, waves: Waves) -> list[Array]:
        """Return some rows' ramps, indicators and waves, as whole numbers with ``PEAK`` for 1."""
        values = values_in(cells)
        values = np.where(np.isnan(values), self.fills, values)[:, self.owners]
        climbed = ((values - self.lows) / (self.highs - self.lows)).clip(0, 1)
        ranks = np.add.reduceat(np.rint(climbed * self.rises), self.ranked[1], axis=1)
        rows, keys = Indicators.of(cells, False)
        spare = (term_of(keys) == Term.CATEGORY) & ~find_keys(keys, self.keys)[1]
        buckets = keys[spare] % SPARE_INDICATORS
        keys[spare] = term_keys(column_of(keys[spare]), Term.CATEGORY, buckets)
        indicators = Indicators(rows, keys).matrix(len(cells), self.keys)
        inputs = np.hstack([ranks, indicators * RANK_UNIT], dtype=np.float32)
        turns = inner(inputs, waves.weights).astype(np.int32)  # whole numbers below 2^24
        turns += waves.phases.astype(np.int32)
        triangle = np.abs((turns & (PERIOD - 1)) - PERIOD // 2)
        heights = (triangle * 2 * PEAK + PERIOD // 4) // (PERIOD // 2)
        return [np.rint(climbed * PEAK), indicators * PEAK, heights - PEAK]


def _information(cells: Array, classes: Array) -> tuple[float, float]:
    """Return a column's entropy, and its mutual information with the classes beyond chance."""

    def entropy(*parts: Array) -> tuple[float, int]:
        joint = np.ravel_multi_index(parts, [len(cells) + 1] * len(parts))
        shares = np.unique(joint, return_counts=True)[1] / len(cells)
        return float(-shares @ np.log(shares)), len(shares) - 1

    distinct, bins = np.unique(cells, return_inverse=True)
    if len(distinct) > NAMED_CATEGORIES and not np.isnan(values_in(cells)).all():
        bins = np.searchsorted(np.sort(bins), bins) * LABEL_BINS // len(cells)
    (of_column, column_freedom), (of_classes, class_freedom) = entropy(bins), entropy(classes)
    freedom = column_freedom * class_freedom  # of the chi-square variable that chance gives
    chance = (freedom + CHANCE_DEVIATIONS * (2 * freedom) ** 0.5) / (2 * len(cells))
    return of_column, max(of_column + of_classes - entropy(bins, classes)[0] - chance, 0)


def _knots(values: Array, count: int) -> tuple[Array, Array]:
    """Return the points at which sorted values are cut into ramps, and their standardised ranks."""
    if not len(values):
        return values, values
    shares, both = np.linspace(0, 1, count + 1), (values, np.unique(values))
    knots = np.union1d(*(np.quantile(sample, shares, method="nearest") for sample in both))
    below, up_to = (np.searchsorted(values, knots, side) for side in ("left", "right"))
    ranks = ((below + up_to) / len(values) - 1) * 3**0.5
    reach = OUTER_REACH * (np.ptp(knots) or abs(knots[0]) or 1)
    return np.r_[knots[0] - reach, knots, knots[-1] + reach], np.r_[-OUTER_RANK, ranks, OUTER_RANK]


@dataclass(frozen=True, eq=False)
class TableExpansion:
    """The map from a table's rows to ``width`` features. No feature depends on the width.

    Waves take turns with the others, which are shuffled, so a narrow model sees every column.
    """

    encoder: ColumnEncoder
    width: int
    seed: int

    @property
    def dim(self) -> int:
        return len(self.encoder.fills)

    @cached_property
    def plain(self) -> tuple[Array, Array]:
        """The kind and the column of each feature that is not a wave."""
        columns = [self.encoder.owners, column_of(self.encoder.keys)]
        return np.repeat([RAMP, INDICATOR], list(map(len, columns))), np.concatenate(columns)

    @cached_property
    def order(self) -> Array:
        """Each feature's place among the plain ones followed by the waves."""
        count = len(self.plain[0])
        shuffled = np.argsort(random_words(self.seed, "plain", count), kind="stable")
        turns = np.column_stack([shuffled, count + np.arange(count)]).ravel()
        return np.append(turns, np.arange(2 * count, self.width))[: self.width]

    @cached_property
    def waves(self) -> Waves:
        return self.encoder.waves(self.seed, max(self.order.max() + 1 - len(self.plain[0]), 1))

    def expand(self, cells: Array) -> Array:
        parts = self.encoder.encode(cells, self.waves)
        return np.hstack(parts, dtype=np.float32, casting="unsafe").take(self.order, axis=1)

    def kinds_and_groups(self) -> tuple[Array, Array]:
        """Return each feature's kind, and a number for the group that shares its penalty."""
        kinds = np.append(self.plain[0], np.full(len(self.waves.groups), WAVE))[self.order]
        return kinds, np.append(self.plain[1], self.waves.groups)[self.order] * (WAVE + 1) + kinds


@dataclass(frozen=True, eq=False)
class WideTableSums(TableSums, WideSums):
    """Wide memory over a table's features. Only sums that share a column encoder can be added."""

    form = "wide table"
    laws = (*EXACT_LAWS, "among models that share its column encoder")

    expansion: TableExpansion  # type: ignore[assignment]

    def emptied(self, options: Options, room: Room) -> Self:
        return self.empty_over(self.expansion, options, room)

    def empty_columns(self) -> Array:
        keys, totals = self._indicator_totals()
        return column_of(keys[(term_of(keys) == Term.GAP) & (totals == PEAK * self.tally.rows)])

    def blurred_columns(self) -> list[int]:
        """Return those with rows in several spare indicators, where categories meet by chance."""
        keys, totals = self._indicator_totals()
        is_spare = (term_of(keys) == Term.CATEGORY) & (which_of(keys) < SPARE_INDICATORS)
        used = np.bincount(column_of(keys[is_spare & (totals > 0)]))
        return np.flatnonzero(used > 1).tolist()

    def _indicator_totals(self) -> tuple[Array, Array]:
        """Return the keys of the indicators among its features, and the sum of each."""
        encoder = self.expansion.encoder
        order = self.expansion.order - len(encoder.owners)
        is_indicator = (order >= 0) & (order < len(encoder.keys))
        return encoder.keys[order[is_indicator]], self.tally.total[is_indicator]

    def state(self) -> State:
        fields, arrays = super().state()
        return State(fields, arrays | self.expansion.encoder.arrays())

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        expect(state.fields["seed"] == options["seed"], "one seed throughout")
        width = whole_number("width", state.fields["width"], 1, MAX_WIDTH)
        dim = whole_number("number of columns", state.fields["dim"], 1, MAX_TABLE_COLUMNS)
        encoder = ColumnEncoder.from_state(state, dim)
        return cls.loaded_over(TableExpansion(encoder, width, options["seed"]), state, labels)

    def _expansion_bytes(self) -> int:
        return sum(8 * (array.size + 8) for array in self.expansion.encoder.arrays().values())
