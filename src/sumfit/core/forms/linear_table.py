"""The default memory for tables: exact sums of the rows' terms, and of their products.

Nothing is fitted. A term is there once any row has it, so new categories may come at any time, and
shards merge with no agreement beforehand.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from sumfit.core import fixed_point
from sumfit.core.arrays import Array, Matrix, State, blocks
from sumfit.core.budget import require_room
from sumfit.core.cells import (
    LARGEST_WHOLE,
    Sample,
    Term,
    column_of,
    find,
    term_keys,
    term_of,
    which_of,
)
from sumfit.core.fixed_point import UNIT
from sumfit.core.forms.scoring import Inverse, Problem, nystrom
from sumfit.core.forms.table_form import TableForm
from sumfit.core.forms.table_readout import LinearReadout, linear_label_readout
from sumfit.core.forms.term_features import TermFeatures
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.readout import Readout
from sumfit.core.summary import EXACT_LAWS
from sumfit.core.tally import Label, Tally, Targets, check_counts, never_learned, union
from sumfit.core.term_products import exact_sums
from sumfit.core.terms import DETAILS, Plan, Terms
from sumfit.core.weighing import LEAST_WEIGHT
from sumfit.core.yardstick import Yardstick
from sumfit.errors import expect, whole_number
from sumfit.hardware import cores

MOST_BYTES = 24 * 2**20
"""The sums stop growing here whatever the budget, at about 2,800 terms, to keep solving quick."""

BATCH_CELLS, THREADS = 2**21, 4
"""A batch of about this many cells is summed in this many parts, side by side."""

INDICATOR_SCALE = 0.5
"""An indicator is measured in the deviation of a fair coin, so that a rare one gets no more say."""


@dataclass(frozen=True, eq=False)
class TermSums(TableForm):
    """All sums are Python integers. Those of values are in ``fixed_point.UNIT``."""

    form = "table"
    laws = EXACT_LAWS

    columns: int
    plan: Plan
    keys: Array
    tally: Tally
    products: Array
    """Of each term that the plan pairs, with every term."""

    squares: Array
    copies: float = 1.0
    """How many times a row is counted. Tasks are weighed in whole copies, to stay exact."""

    @classmethod
    def for_table(cls, sample: Sample, options: Mapping[str, Any], room: int | None) -> Self:
        return cls._zeros(sample.cells.shape[1], Plan(), np.zeros(0, np.int64))

    @property
    def dim(self) -> int:
        return self.columns

    @property
    def width(self) -> int:
        return len(self.keys)

    @property
    def detail(self) -> int:
        return -self.plan.step

    @property
    def batch_rows(self) -> int:
        return max(BATCH_CELLS // self.dim, 8192)

    def is_much_narrower(self, earlier: Self) -> bool:
        return self.detail < earlier.detail and super().is_much_narrower(earlier)

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        def sums_of(block: slice) -> Any:
            terms = Terms.of(rows[block], self.plan.detail)
            keys = np.union1d(terms.measure_keys, np.unique(terms.indicators.keys))
            plan = self.plan.fitting(keys, len(targets.labels), MOST_BYTES)
            own, keys = Targets(targets.labels, targets.member[block]), plan.kept(keys)
            sums, products, squares = exact_sums(terms, plan, keys, own)
            tally = Tally.empty(len(keys), object).plus(Tally.of(own, sums))  # less absent classes
            return type(self)(self.dim, plan, keys, tally, products, squares)

        with ThreadPoolExecutor(min(cores(), THREADS)) as pool:
            shards = pool.map(sums_of, blocks(targets.rows, self.batch_rows // THREADS))
            return self.add(reduce(type(self).add, shards), weight)

    def add(self, other: Self, weight: int = 1) -> Self:
        keys = np.union1d(self.keys, other.keys)
        classes = union(self.tally.labels, other.tally.labels)
        plan = self.plan.joined(other.plan).fitting(keys, len(classes), MOST_BYTES)
        mine, theirs = (part._in_terms(plan, plan.kept(keys)) for part in (self, other))
        total = replace(
            mine,
            tally=mine.tally.plus(theirs.tally, weight),
            products=mine.products + (theirs.products if weight == 1 else weight * theirs.products),
            squares=mine.squares + weight * theirs.squares,
        )
        total = total._check_consistent() if weight < 0 else total
        return total._in_terms(plan, total.keys[total.squares != 0])

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return replace(self, tally=self.tally.relabel(names))

    def narrow(self, room: int | None) -> Self:
        if room is None:
            return self
        plan = self.plan.fitting(self.keys, len(self.tally.labels), room)
        require_room(plan.planned_bytes(self.keys, len(self.tally.labels)), room)
        return TableForm.narrow(self._in_terms(plan, plan.kept(self.keys)), room)

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        features, problem = self._regression()
        return LinearReadout.of(features, problem, features.levels(problem.means))

    def solve_multilabel(self, kernel: Kernel = CPU, tuned: bool = True) -> Readout:
        features, problem = self._regression()
        return linear_label_readout(features, problem, features.levels)

    @classmethod
    def weighed(cls, tasks: Sequence[Self], weights: Array) -> Self:
        copies = np.rint(weights / weights.max() / LEAST_WEIGHT).astype(int)
        copies //= np.gcd.reduce(copies)
        total = cls._zeros(tasks[0].dim, Plan(), np.zeros(0, np.int64))
        for task, times in zip(tasks, copies.tolist(), strict=True):
            total = total.add(task, times)
        return replace(total, copies=float(copies.max() / weights.max()))

    @classmethod
    def yardstick(cls, tasks: Sequence[Self], labels: Sequence[Label]) -> Yardstick:
        whole = reduce(cls.add, tasks)
        keys = whole._informative()
        whole = whole._with_gaps_filled()._in_terms(whole.plan, keys)
        total, rows = whole.tally.total, whole.tally.rows

        def centred(task: Self) -> Array:
            own = task._with_gaps_filled()._in_terms(whole.plan, keys).tally
            return (own.sums * rows - np.outer(own.counts.astype(object), total)).astype(
                float
            ) / rows

        variances = (whole.squares * rows - total**2).astype(float) / rows**2
        variances[term_of(keys) >= Term.GAP] = INDICATOR_SCALE**2
        return Yardstick.of_columns(centred, tasks, variances, len(labels))

    def state(self) -> State:
        saved, large = self._saved_parts()
        table = np.vstack([self.products, self.squares, self.tally.sums, self.tally.total])
        shifts, lengths, data = fixed_point.to_bytes(table[saved & large])
        arrays = {"shifts": shifts, "lengths": lengths, "large": data}
        arrays |= {"small": table[saved & ~large].astype(np.int64), "terms": self.keys}
        arrays |= {
            "counts": self.tally.arrays()["counts"],
            "folded": np.array(self.plan.folded, np.int64),
        }
        return State({"dim": self.dim, "step": self.plan.step}, arrays)

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        dim = cls.saved_dim(state.fields)
        keys, folded, small, shifts, lengths = (
            state.array(name, int, None).astype(np.int64)
            for name in ("terms", "folded", "small", "shifts", "lengths")
        )
        counts = state.array("counts", int, len(labels) + 1).astype(np.int64)
        check_counts(counts[:-1], int(counts[-1]))
        expect((np.diff(folded, prepend=-1, append=dim) > 0).all(), "folded columns")
        plan = Plan(
            whole_number("step", state.fields["step"], 0, len(DETAILS) - 1), tuple(folded.tolist())
        )
        expect(np.array_equal(plan.kept(keys), keys), "terms in order")
        expect(((keys >= 0) & (column_of(keys) < dim)).all(), "terms of its columns")
        paired = plan.paired(keys)
        expect((paired // 2 + len(labels)) * len(keys) <= len(small) + len(shifts), "all the sums")
        empty = replace(
            cls._zeros(dim, plan, keys), tally=Tally.of_counts(dict.fromkeys(labels, 1))
        )
        saved, large = empty._saved_parts()
        table = np.zeros(saved.shape, object)
        table[saved & large] = fixed_point.from_bytes(
            shifts, lengths, state.array("large", np.uint8, None)
        )
        table[saved & ~large] = small.astype(object)
        products, square = table[:paired], table[:paired, :paired]
        square[:] = np.where(saved[:paired, :paired], square, square.T)
        table[paired, :paired] = products.diagonal()
        tally = Tally(labels, counts[:-1], table[paired + 1 : -1], int(counts[-1]), table[-1])
        return cls(dim, plan, keys, tally, products, table[paired])._check_consistent()

    @classmethod
    def _zeros(cls, dim: int, plan: Plan, keys: Array) -> Self:
        products = np.zeros((plan.paired(keys), len(keys)), object)
        return cls(
            dim, plan, keys, Tally.empty(len(keys), object), products, np.zeros(len(keys), object)
        )

    def _saved_parts(self) -> tuple[Array, Array]:
        """Of the products, squares, class sums and total, stacked: what is saved, and is large."""
        paired, is_value = len(self.products), term_of(self.keys) == Term.VALUE
        rows = np.arange(paired + len(self.tally.labels) + 2)[:, None]
        saved = (rows <= np.arange(self.width)) | (rows > paired)
        return saved, is_value | np.isin(rows, np.flatnonzero(is_value[:paired]))

    def _in_terms(self, plan: Plan, keys: Array) -> Self:
        """The same sums under a plan that is no wider. Terms that are not among ``keys`` go."""
        if plan == self.plan and np.array_equal(keys, self.keys):
            return self
        places, known = find(plan.apply(self.keys), keys)
        paired = plan.paired(keys)

        def moved(sums: Array, size: int = len(keys)) -> Array:
            """Along the first axis."""
            kept = (known & (places < size))[: len(sums)]
            total = np.zeros((size, *sums.shape[1:]), object)
            np.add.at(total, places[: len(sums)][kept], sums[kept])
            return total

        tally = replace(self.tally, sums=moved(self.tally.sums.T).T, total=moved(self.tally.total))
        products = moved(moved(self.products, paired).T).T
        return type(self)(self.dim, plan, keys, tally, products, moved(self.squares))

    def _check_consistent(self) -> Self:
        """Refuse sums that give a term a negative variance, or an impossible count."""
        tally, on = self.tally, term_of(self.keys) >= Term.GAP
        if (
            (self.squares * max(tally.rows, 1) < tally.total**2).any()
            or (tally.sums[:, on] < 0).any()
            or (tally.sums[:, on] > tally.counts[:, None]).any()
            or (tally.total[on] > tally.rows).any()
        ):
            raise never_learned("these rows")
        return self

    def _with_gaps_filled(self) -> Self:
        """As if each gap had held its column's mean, beside its indicator."""
        places, has_gaps = find(term_keys(column_of(self.keys), Term.GAP), self.keys)
        own = np.flatnonzero(has_gaps & (term_of(self.keys) < Term.GAP))
        gaps, paired = places[own], own < len(self.products)
        products, sums, squares = self.products.copy(), self.tally.sums.copy(), self.squares.copy()
        total = self.tally.total.copy()
        fills = total[own] // np.maximum(self.tally.rows - total[gaps], 1)
        squares[own] += fills**2 * total[gaps]
        for table in (products, sums, total):
            table[..., own] += fills * table[..., gaps]
        products[own[paired]] += fills[paired, None] * products[gaps[paired]]
        tally = replace(self.tally, sums=sums, total=total)
        return replace(self, tally=tally, products=products, squares=squares)

    def _informative(self) -> Array:
        """The terms that vary. Of those, whole numbers that a column of fractions hits by chance
        are left out, and so is the value of a flag, which its indicators give."""
        keys, tally, terms = self.keys, self.tally, term_of(self.keys)
        fractional = column_of(keys[(terms == Term.VALUE) & (self.squares % UNIT**2 != 0)])
        by_chance = (terms == Term.WHOLE) & np.isin(column_of(keys), fractional)
        by_chance &= which_of(keys) != LARGEST_WHOLE  # zero often means "none"
        is_flag = (terms == Term.VALUE) & (self.squares == tally.total * UNIT)
        is_flag &= self.plan.detail.wholes
        return keys[(self.squares * tally.rows > tally.total**2) & ~by_chance & ~is_flag]

    def _regression(self) -> tuple[TermFeatures, Problem]:
        """Centring is exact, so a column's offset costs no digits."""
        keys = self._informative()
        used = self._with_gaps_filled()._in_terms(self.plan, keys)
        tally, terms, paired = used.tally, term_of(keys), len(used.products)
        rows, total, counts = tally.rows, tally.total, tally.counts.astype(object)[:, None]
        squares = (used.squares * rows - total**2).astype(float) / rows
        scale = np.where(terms < Term.GAP, np.sqrt(squares.clip(1) / rows), INDICATOR_SCALE)
        scatter = (used.products * rows - np.outer(total[:paired], total)).astype(float) / rows
        scatter /= np.outer(scale[:paired], scale) * self.copies
        means = (tally.sums * rows - total * counts).astype(float) / np.outer(
            tally.counts, rows * scale
        )
        invert, sizes = partial(Inverse.of_square, scatter), tally.counts / self.copies
        if paired < len(keys):
            between, diagonal = means * np.sqrt(sizes)[:, None], squares / scale**2 / self.copies
            invert = partial(Inverse.of_factor, *nystrom(scatter, diagonal, between))
        units = np.where(terms == Term.VALUE, float(UNIT), 1)
        features = TermFeatures(self.plan, keys, total.astype(float) / rows / units, scale / units)
        kinds = keys >> 32, terms, terms == Term.VALUE
        return features, Problem(invert, means, sizes, rows / self.copies, *kinds)
