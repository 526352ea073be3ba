"""The default memory for tables: exact sums of the rows' terms, and of their products.

For terms ``T`` of shape (rows, terms), as ``sums.cells`` makes them, it keeps each class's count
and sum, the diagonal of ``T'T``, and those first rows of ``T'T`` that the plan pairs.

Nothing is fitted. A term is there once any row has it, so new categories may come at any time, and
shards merge with no agreement beforehand.

Float sums would depend on the order of the rows, and would let one huge value, learned and then
forgotten, wipe out the digits of its column. So a value is written ``x UNIT = sum d[k] 2^(20 k)``.
BLAS multiplies the digits ``d`` exactly, and their products are shifted and added as integers.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from sumfit.errors import expect, whole_number
from sumfit.hardware import cores, in_threads
from sumfit.limits import MAX_TABLE_COLUMNS
from sumfit.linalg import Array, Matrix, blocks, dense
from sumfit.linalg.state import FloatCode, RowCode, State
from sumfit.sums import base, cells
from sumfit.sums.base import EXACT_LAWS, UNLIMITED, Label, Options, Room, Sums, Tally, Targets
from sumfit.sums.cells import (
    CategoryCounts,
    Counts,
    Indicators,
    Plan,
    Term,
    Terms,
    column_of,
    find_keys,
    term_keys,
    term_of,
)

MOST_BYTES = 24 * 2**20
"""The sums stop growing here whatever the budget, at about 2,800 terms, to keep solving quick."""
BATCH_CELLS, THREADS = 2**21, 4
"""A batch of about this many cells is summed in this many parts, side by side."""
LEAST_WEIGHT = 2.0**-20
"""No task weighs less when solving, so that every class keeps a place in the readout."""
DIGIT_BITS = 20
FRACTION_DIGITS = 8
UNIT = 1 << (DIGIT_BITS * FRACTION_DIGITS)
"""The integer that stands for 1. What lies below 1 / UNIT, about 1e-48, is dropped."""
BLOCK_ROWS = 256
"""A float64 adds up 8,192 products of two digits exactly. With fewer, a narrow product stays in the
cache, and is too small for BLAS to start threads of its own beside ours."""
FEW_ROWS = 4
"""Up to this many rows are multiplied as Python integers, which is quicker than by digits."""
MOST_BITS = 720
"""No sum of products of values within the limits is longer."""


class TableSums(Sums):
    """Sums whose rows are a table's cells, which may be gaps, categories and dates."""

    default_prior = "observed"

    @property
    def row_code(self) -> RowCode:
        return FloatCode(self.dim)

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        rows = dense(x)
        return Sums.prepare(self, np.where(np.isnan(rows), np.nan, rows))  # one NaN for all

    @abstractmethod
    def empty_columns(self) -> Array:
        """Return the positions of the columns that are known to be a gap in every row."""

    @abstractmethod
    def blurred_columns(self) -> list[int]:
        """Return the positions of the columns some of whose categories count as one."""


@dataclass(frozen=True, eq=False)
class TermSums(TableSums):
    """The default memory for tables. Its sums are Python integers, and values are in ``UNIT``."""

    form = "table"
    laws = EXACT_LAWS

    columns: int
    plan: Plan
    keys: Array
    tally: Tally
    products: Array
    """The products of each term that the plan pairs with every term."""
    squares: Array
    counted: CategoryCounts
    copies: float = 1.0
    """How many times a row of weight 1 is counted, in a ``weighted_sum``."""

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        keys, tally = np.zeros(0, np.int64), Tally.empty(0, object)
        products, squares = np.zeros((0, 0), object), np.zeros(0, object)
        return cls(dim, Plan(), keys, tally, products, squares, CategoryCounts.empty(tally))

    @classmethod
    def weighted_sum(cls, tasks: Sequence[Self], weights: Array) -> Self:
        """Add tasks up, each in a whole number of copies. The result is only for solving."""
        copies = np.rint(weights / weights.max() / LEAST_WEIGHT).astype(int)
        copies //= np.gcd.reduce(copies)
        total = cls.empty(tasks[0].dim, {}, Room())
        for task, times in zip(tasks, copies.tolist(), strict=True):
            total = total.add(task, times)
        return replace(total, copies=float(copies.max() / weights.max()))

    @property
    def dim(self) -> int:
        return self.columns

    @property
    def width(self) -> int:
        return len(self.keys)

    @property
    def detail(self) -> int:
        """Minus the plan's step, so that it too falls as the sums are narrowed."""
        return -self.plan.step

    @property
    def batch_rows(self) -> int:
        return max(BATCH_CELLS // self.dim, 8192)

    def empty_columns(self) -> Array:
        if not self.tally.rows:
            return np.arange(self.dim)
        gaps = term_of(self.keys) == Term.GAP
        return column_of(self.keys[gaps][self.tally.total[gaps] == self.tally.rows])

    def blurred_columns(self) -> list[int]:
        return [] if self.plan.counts == Counts.KEPT else list(self.plan.folded)

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        def sums_of(block: slice) -> Any:
            terms = Terms.of(rows[block], self.plan)
            keys = np.union1d(terms.measure_keys, np.unique(terms.indicators.keys))
            plan = self.plan.fitting(keys, len(targets.labels), MOST_BYTES)
            members, keys = Targets(targets.labels, targets.member[block]), plan.kept(keys)
            sums, products, squares = exact_sums(terms, plan, keys, members)
            # Adding to an empty tally drops the classes that this block lacks.
            tally = Tally.empty(len(keys), object).plus(Tally.of(members, sums))
            is_counted = plan.counted(terms.indicators.keys)
            if is_counted.any():
                on = Indicators(*(part[is_counted] for part in terms.indicators))
                counted = CategoryCounts.of(on, members)
            else:
                counted = CategoryCounts.empty(tally)
            return type(self)(self.dim, plan, keys, tally, products, squares, counted)

        parts = list(blocks(targets.rows, self.batch_rows // THREADS))
        shards = in_threads(sums_of, parts, min(cores(), THREADS))
        return self.add(reduce(type(self).add, shards), weight)

    def add(self, other: Self, weight: int = 1) -> Self:
        keys = np.union1d(self.keys, other.keys)
        classes = base.union(self.tally.labels, other.tally.labels)
        plan = self.plan.joined(other.plan).fitting(keys, len(classes), MOST_BYTES)
        mine = self.in_terms(plan, plan.kept(keys))
        theirs = other.in_terms(plan, plan.kept(other.keys))  # which may be far fewer
        places = np.searchsorted(mine.keys, theirs.keys)
        products, squares = mine.products.copy(), mine.squares.copy()
        products[np.ix_(places[: len(theirs.products)], places)] += weight * theirs.products
        squares[places] += weight * theirs.squares
        sums = np.zeros((len(theirs.tally.labels) + 1, len(squares)), object)
        sums[:, places] = np.vstack([theirs.tally.sums, theirs.tally.total])
        tally = mine.tally.plus(replace(theirs.tally, sums=sums[:-1], total=sums[-1]), weight)
        counted = mine.counted.plus(theirs.counted, weight)
        total = replace(mine, tally=tally, products=products, squares=squares, counted=counted)
        total = total.check_possible() if weight < 0 else total
        plan = plan.with_counts_that_fit(counted.planned_bytes, MOST_BYTES)
        return total.in_terms(plan, total.keys[squares != 0])

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        counted = replace(self.counted, tally=self.counted.tally.relabel(names))
        return replace(self, tally=self.tally.relabel(names), counted=counted)

    def truncate(self, room: Room) -> Self:
        if room.size >= UNLIMITED or room.awaits_rows(self.tally):  # whose terms are not yet known
            return self
        plan = self.plan.fitting(self.keys, len(self.tally.labels), room.size)
        room.require(plan.planned_bytes(self.keys, len(self.tally.labels)))
        fitted = self.in_terms(plan, plan.kept(self.keys))
        fitted = fitted.in_terms(
            plan.with_counts_that_fit(fitted.counted.planned_bytes, room.size), fitted.keys
        )
        # Values that span more than was planned for may not fit, unless there is room for any.
        most = (fitted.products.size + (len(self.tally.labels) + 4) * self.width) * MOST_BITS // 6
        most += 3 * fitted.counted.planned_bytes
        return fitted if most + 8 * self.dim < room.size else Sums.truncate(fitted, room)

    def state(self) -> State:
        saved, large = _saved_entries(self.keys, len(self.products), len(self.tally.labels))
        table = np.vstack([self.products, self.squares, self.tally.sums, self.tally.total])
        shifts, lengths, data = to_bytes(table[saved & large])
        arrays = {
            "shifts": shifts,
            "lengths": lengths,
            "large": data,
            "small": table[saved & ~large].astype(np.int64),
            "terms": self.keys,
            "counts": self.tally.arrays()["counts"],
            "folded": np.array(self.plan.folded, np.int64),
        }
        fields: dict[str, Any] = {"dim": self.dim, "step": self.plan.step}
        if self.plan.has_squares:
            fields["squares"] = True
        if self.plan.folded and self.plan.counts != Counts.NEVER_KEPT:
            fields["counts"], counted = int(self.plan.counts), self.counted.tally
            arrays["counted_keys"] = self.counted.keys
            arrays["counted"] = np.vstack([counted.sums, counted.total])
        return State(fields, arrays)

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        dim = whole_number("number of columns", state.fields["dim"], 1, MAX_TABLE_COLUMNS)
        keys, folded, small, shifts, lengths = (
            state.array(name, int, None).astype(np.int64)
            for name in ("terms", "folded", "small", "shifts", "lengths")
        )
        counts = state.array("counts", int, len(labels) + 1).astype(np.int64)
        base.check_counts(counts[:-1], int(counts[-1]))
        expect((np.diff(folded, prepend=-1, append=dim) > 0).all(), "folded columns")
        step = whole_number("step", state.fields["step"], 0, len(cells.RESOLUTIONS) - 1)
        kept = Counts(state.fields.get("counts", Counts.NEVER_KEPT) if len(folded) else Counts.KEPT)
        plan = Plan(step, tuple(folded.tolist()), kept, "squares" in state.fields)
        expect(plan.joined(plan) == plan, "squares only beside logarithms")
        expect(np.array_equal(plan.kept(keys), keys), "terms in order")
        expect(((keys >= 0) & (column_of(keys) < dim)).all(), "terms of its columns")
        paired = plan.paired(keys)
        expect((paired // 2 + len(labels)) * len(keys) <= len(small) + len(shifts), "all the sums")
        saved, large = _saved_entries(keys, paired, len(labels))
        table, data = np.zeros(saved.shape, object), state.array("large", np.uint8, None)
        table[saved & large] = from_bytes(shifts, lengths, data)
        table[saved & ~large] = small.astype(object)
        products, square = table[:paired], table[:paired, :paired]
        square[:] = np.where(saved[:paired, :paired], square, square.T)
        table[paired, :paired] = products.diagonal()
        tally = Tally(labels, counts[:-1], table[paired + 1 : -1], int(counts[-1]), table[-1])
        counted = CategoryCounts.empty(tally)
        if "counts" in state.fields:
            found = state.array("counted_keys", int, None).astype(np.int64)
            cells.check_saved_keys(found, dim)
            expect(plan.counted(found).all(), "counts of folded categories")
            rows = state.array("counted", int, len(labels) + 1, len(found)).astype(np.int64)
            counted = CategoryCounts(found, replace(tally, sums=rows[:-1], total=rows[-1]))
        sums = cls(dim, plan, keys, tally, products, table[paired], counted.check_possible())
        return sums.check_possible()

    def in_terms(self, plan: Plan, keys: Array) -> Self:
        """Return the same sums under a plan that is no wider, with only the terms of these keys."""
        if plan == self.plan and np.array_equal(keys, self.keys):
            return self
        places, known = find_keys(plan.apply(self.keys), keys)
        paired = plan.paired(keys)

        def moved(sums: Array, size: int = len(keys)) -> Array:
            """Add up the first axis of some sums into their new terms."""
            kept = (known & (places < size))[: len(sums)]
            total = np.zeros((size, *sums.shape[1:]), object)
            np.add.at(total, places[: len(sums)][kept], sums[kept])
            return total

        tally = replace(self.tally, sums=moved(self.tally.sums.T).T, total=moved(self.tally.total))
        products = moved(moved(self.products, paired).T).T
        counted = self.counted
        if (plan.folded, plan.counts) != (self.plan.folded, self.plan.counts):
            folds_now = plan.counted(self.keys) & ~self.plan.counted(self.keys)
            counted = counted.among(counted.keys, counted.tally, plan.counted(counted.keys))
            counted = counted.beside(counted.among(self.keys, self.tally, folds_now))
        return type(self)(self.dim, plan, keys, tally, products, moved(self.squares), counted)

    def check_possible(self) -> Self:
        """Return the sums, or raise if a term has a negative variance or an impossible count."""
        tally, on = self.tally, term_of(self.keys) >= Term.GAP
        if (
            (self.squares * max(tally.rows, 1) < tally.total**2).any()
            or (tally.sums[:, on] < 0).any()
            or (tally.sums[:, on] > tally.counts[:, None]).any()
            or (tally.total[on] > tally.rows).any()
        ):
            raise base.never_learned("these rows")
        return self

    def with_gaps_filled(self) -> Self:
        """Return the sums as if each gap had held its column's mean, beside its indicator."""
        places, has_gaps = find_keys(term_keys(column_of(self.keys), Term.GAP), self.keys)
        measures = np.flatnonzero(has_gaps & (term_of(self.keys) < Term.GAP))
        gaps, paired = places[measures], measures < len(self.products)
        products, sums, squares = self.products.copy(), self.tally.sums.copy(), self.squares.copy()
        total = self.tally.total.copy()
        fills = total[measures] // np.maximum(self.tally.rows - total[gaps], 1)
        squares[measures] += fills**2 * total[gaps]
        for table in (products, sums, total):
            table[..., measures] += fills * table[..., gaps]
        products[measures[paired]] += fills[paired, None] * products[gaps[paired]]
        tally = replace(self.tally, sums=sums, total=total)
        return replace(self, tally=tally, products=products, squares=squares)

    def informative_terms(self) -> Array:
        """Return the keys of the terms that vary, and are worth solving for.

        Whole numbers that a column of fractions hits by chance are left out, and so is the value of
        a flag, which its indicators give, and a square.
        """
        keys, tally, terms = self.keys, self.tally, term_of(self.keys)
        fractional = column_of(keys[(terms == Term.VALUE) & (self.squares % UNIT**2 != 0)])
        by_chance = (terms == Term.WHOLE) & np.isin(column_of(keys), fractional)
        by_chance &= cells.which_of(keys) != cells.LARGEST_WHOLE  # zero often means "none"
        is_flag = (terms == Term.VALUE) & (self.squares == tally.total * UNIT)
        is_flag &= self.plan.resolution.wholes
        varies = self.squares * tally.rows > tally.total**2
        return keys[varies & ~by_chance & ~is_flag & ~cells.are_squares(keys)]


def _saved_entries(keys: Array, paired: int, classes: int) -> tuple[Array, Array]:
    """Return masks of what a file holds, and of what is large, among all the sums stacked.

    The stack has the products, then the squares, the class sums and the total.
    """
    is_value, rows = term_of(keys) == Term.VALUE, np.arange(paired + classes + 2)[:, None]
    saved = (rows <= np.arange(len(keys))) | (rows > paired)
    return saved, is_value | np.isin(rows, np.flatnonzero(is_value[:paired]))


class _Digits(NamedTuple):
    """One digit of the terms at some ``places``, for each row, to be shifted by ``bits``."""

    places: Array
    digits: Matrix
    bits: int

    def only(self, chosen: Array) -> Self:
        """Keep the terms that a Boolean mask chooses."""
        if chosen.all():
            return self
        return self._replace(places=self.places[chosen], digits=self.digits[:, chosen])


def exact_sums(
    terms: Terms, plan: Plan, keys: Array, targets: Targets
) -> tuple[Array, Array, Array]:
    """Return, over these keys, ``targets.sums``, the products that the plan keeps, and squares."""
    paired = plan.paired(keys)
    if targets.rows <= FEW_ROWS:
        units = np.where(term_of(keys) == Term.VALUE, float(UNIT), 1.0)
        whole = np.frompyfunc(int, 1, 1)(terms.matrix(plan, keys) * units)
        members = np.vstack([dense(targets.member, int).T, np.ones(targets.rows, int)])
        return members @ whole, whole[:, :paired].T @ whole, (whole * whole).sum(axis=0)
    parts = _digits_of_terms(terms, plan, keys)
    members = sparse.hstack([targets.member, np.ones((targets.rows, 1))], "csr", np.float64)
    sums, products = (np.zeros((rows, len(keys)), object) for rows in (members.shape[1], paired))
    squares = np.zeros(len(keys), object)
    for number, left in enumerate(parts):
        sums[:, left.places] += _product(members, left.digits, left.bits)
        rows = left.only(left.places < paired)
        # Where all products are kept, those one way round give the other too.
        is_square = paired == len(keys)
        for right in parts[number if is_square else 0 :]:
            block = _product(rows.digits, right.digits, left.bits + right.bits)
            products[np.ix_(rows.places, right.places)] += block
            if is_square and right is not left:
                products[np.ix_(right.places, rows.places)] += block.T
            if len(both := np.intersect1d(left.places[left.places >= paired], right.places)):
                a, b = (part.digits[:, np.isin(part.places, both)] for part in (left, right))
                ones = np.ones((targets.rows, 1))
                squares[both] += _product(ones, a * b, left.bits + right.bits)[0]
    squares[:paired] = products.diagonal()
    return sums, products, squares


def _digits_of_terms(terms: Terms, plan: Plan, keys: Array) -> list[_Digits]:
    """Split terms into the indicators, the logarithms, and each digit of the values."""
    indicators = np.flatnonzero(term_of(keys) >= Term.GAP)
    columns, kept = find_keys(plan.apply(terms.indicators.keys), keys[indicators])
    entries = np.ones(kept.sum()), (terms.indicators.rows[kept], columns[kept])
    marks = sparse.csr_array(entries, shape=(len(terms.measures), len(indicators)))
    is_crowded = 20 * marks.nnz > np.prod(marks.shape)
    places, kept = find_keys(terms.measure_keys, keys)
    is_value = term_of(terms.measure_keys) == Term.VALUE
    parts = [_Digits(indicators, dense(marks) if is_crowded else marks, 0)]
    parts.append(_Digits(places, terms.measures, 0).only(kept & ~is_value))
    is_value &= kept
    for bits, digits in _digits_of_values(terms.measures[:, is_value]).items():
        used = np.einsum("ij,ij->j", digits, digits) > 0
        parts.append(_Digits(places[is_value], digits, bits).only(used))
    return parts


def _digits_of_values(x: Array) -> dict[int, Array]:
    """Return the signed digits of ``x UNIT``, by the number of bits that each is shifted by."""
    digits, largest = {}, np.abs(x).max(initial=0)
    for place in range(int(np.frexp(largest)[1]) // DIGIT_BITS + FRACTION_DIGITS, -1, -1):
        worth = 2.0 ** (DIGIT_BITS * (place - FRACTION_DIGITS))
        digit = np.trunc(x / worth)
        if digit.any():
            digits[DIGIT_BITS * place] = digit
            x = x - digit * worth
        elif not x.any():
            break
    return digits


def _product(left: Matrix, right: Matrix, bits: int) -> Array:
    """Return ``left' right << bits`` as Python integers. A sparse matrix holds only ones."""
    if sparse.issparse(left) or sparse.issparse(right):
        total = dense(left.T @ right).astype(np.int64)
    else:
        total = np.zeros((left.shape[1], right.shape[1]), np.int64)
        for rows in blocks(left.shape[0], BLOCK_ROWS):
            total += (left[rows].T @ right[rows]).astype(np.int64)
    return total.astype(object) << bits


def to_bytes(integers: Array) -> tuple[Array, Array, Array]:
    """Return each integer's number of trailing zero bits, its length, and all the rest's bytes."""
    shifts = [max((n & -n).bit_length() - 1, 0) for n in integers]
    odd = [n >> shift for n, shift in zip(integers, shifts, strict=True)]
    parts = [n.to_bytes(n.bit_length() // 8 + 1, "little", signed=True) for n in odd]
    lengths = np.fromiter(map(len, parts), np.int64)
    return np.array(shifts, np.int64), lengths, np.frombuffer(b"".join(parts), np.uint8)


def from_bytes(shifts: Array, lengths: Array, data: Array) -> Array:
    """Return the integers that ``to_bytes`` made these arrays from."""
    within = (shifts >= 0) & (lengths > 0) & (lengths < MOST_BITS)
    within &= shifts <= MOST_BITS - 8 * lengths
    expect(within.all() and lengths.sum() == len(data), "sums within the limit")
    whole, ends = data.tobytes(), np.cumsum(lengths).tolist()
    parts = (whole[start:end] for start, end in zip([0, *ends], ends, strict=False))
    odd = np.array([int.from_bytes(part, "little", signed=True) for part in parts], object)
    return odd << shifts.astype(object)
