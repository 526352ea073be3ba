"""Exact memory: for each class, integer sums of its rows' linear features and of their products.

For a class whose features are ``H``, of shape (rows, features), it keeps

    count,    sums = H'1,    squares = trace(H'H),    products = the first ``width`` rows of H'H.

These are the same in any order and on any machine. With ``Y`` the centred products, the Nystrom
factor ``F = Y[:, :width]^(-1/2) Y`` stands for the class's scatter. ``F'F`` is all of the scatter
once the width reaches its rank, and lies below it before.

A small class holds fewer rows. For the factor ``F`` of those, without centring, ``H'H - F'F`` is
positive semidefinite, so no entry of it is larger than its trace, ``squares - |F|^2``. Where that
is under ``MOST_LACKING``, rounding ``F'F`` gives every other row exactly, on any machine.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np
from scipy.linalg import blas, lapack

from sumfit.errors import ModelFileError, expect, quoted, whole_number
from sumfit.linalg import Array, Matrix, blocks, inner
from sumfit.linalg.gram import inner_on_device
from sumfit.linalg.state import Packing, RiceCode, RowCode, State, pack, packed_bytes, unpack
from sumfit.sums import base
from sumfit.sums.base import EXACT_LAWS, Label, Options, Room, Sums, Tally, Targets
from sumfit.sums.expansion import FLOAT32_ROWS, PEAK, Expansion
from sumfit.sums.scatter import Moments

LEAST_FEATURES = 64
AMPLE_WIDTH = 8
"""Accuracy falls steeply below this width."""
RECORD_BYTES = 32
"""The most that a class's count, sum of squares, rows held and two packings take."""

# These decide how many rows of its Gram a class holds in a file, so they must never change.
ROW_STEP = 8  # it holds a multiple of this many
SPARE_ROWS = 4  # and this many more than its rank, so that the factor is well conditioned
LEAST_PIVOT = 1e-3  # a smaller pivot is only rounding
MOST_LACKING = 0.05  # the part of the trace that a factor may lack through rounding
MOST_SMALL_COUNT = 2**16  # with more examples, rounding would near those two, so all rows are held

RecordMaker: TypeAlias = Callable[[int], "ClassRecord"]
"""A function that makes one class's record with the given number of rows of ``H'H``."""


@dataclass(frozen=True, eq=False)
class CachingRecord:
    """A class's record, whose cached properties are left out of a pickle."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class ClassRecord(CachingRecord):
    """The sums of one class."""

    linear: int
    """How many linear features a row has, before any are dropped. ``squares`` is of them all."""
    width: int
    count: int
    squares: int
    sums: Array
    products: Array
    """The first rows of ``H'H``, each from its diagonal entry on, end to end. They are as many as
    the ``width``, or the fewest that determine all the others."""

    @classmethod
    def of(cls, h: Array, width: int, features: int, device: str | None) -> Self:
        """Sum the features ``h`` of few enough rows that a float32 holds their products exactly."""
        kept = h[:, :features]
        multiply = partial(inner_on_device, device=device) if device and width else inner
        products = multiply(kept[:, :width].T, kept.T)[upper_mask(width, features)]
        squares = int(np.einsum("ij,ij->i", h, h).sum(dtype=np.float64))
        sums = kept.sum(axis=0).astype(np.int64)
        return cls(h.shape[1], width, len(h), squares, sums, products.astype(_integer_type(len(h))))

    @cached_property
    def held(self) -> int:
        """The number of rows of ``H'H`` that it holds."""
        sizes = partial(_product_count, features=len(self.sums))
        return bisect_left(range(len(self.sums)), len(self.products), key=sizes)

    def holding(self, rows: int) -> Self:
        """Return it with this many rows of ``H'H``. Raise if those held do not determine them."""
        features = len(self.sums)
        if rows <= self.held:
            products = self.products[: _product_count(rows, features)]
            return self if rows == self.held else replace(self, products=products.copy())
        if (factor := self._whole_factor()) is None:
            raise ModelFileError("The model's sums are damaged. Restore it from a backup.")
        products = np.rint(inner(factor[:, :rows].T, factor.T)[upper_mask(rows, features)])
        return replace(self, products=products.astype(self.products.dtype))

    def narrowed(self, width: int, features: int) -> Self:
        """Return it at this width. A small class loses nothing by that, nor its solved moments."""
        narrow = replace(
            self.holding(min(self.held, width)), width=width, sums=self.sums[:features]
        )
        if self.held <= width and features == len(self.sums) and "moments" in vars(self):
            vars(narrow)["moments"] = self.moments
        return narrow

    def plus(self, make_other: RecordMaker, most_rank: int, weight: int) -> "ClassRecord":
        """Add ``weight`` copies of another record, whose rank is at most ``most_rank``."""

        def total(rows: int) -> ClassRecord:
            mine, theirs = self.holding(rows), make_other(rows)
            dtype = _integer_type(mine.count + abs(weight) * theirs.count)
            products = np.multiply(theirs.products, weight, dtype=dtype)
            products += mine.products
            count, sums = mine.count + weight * theirs.count, mine.sums + weight * theirs.sums
            squares = mine.squares + weight * theirs.squares
            return ClassRecord(self.linear, self.width, count, squares, sums, products)

        if weight > 0 and self.held == self.width and self.count:  # adding never lowers a rank
            return total(self.width)
        my_rank = min(self.count, self.held - SPARE_ROWS)  # at most
        return _smallest_record(total, my_rank + (most_rank if weight > 0 else 0), self.width)

    def is_possible(self) -> bool:
        """Return whether some rows could have given these sums, as far as cheap bounds can tell."""
        starts = _product_count(np.arange(self.held), len(self.sums))
        diagonal = self.products[starts].astype(float)
        least = np.square(self.sums, dtype=np.float64) / max(self.count, 1) * (1 - 1e-9)
        most = PEAK**2 * self.count
        return bool(
            -most <= int(self.products.min(initial=0))
            and int(self.products.max(initial=0)) <= most
            and least.max() <= most
            and (least[: len(diagonal)] <= diagonal).all()
            and diagonal.sum() * (1 - 1e-9) + least[len(diagonal) :].sum() <= self.squares
            and self.squares <= most * self.linear
        )

    @cached_property
    def packed(self) -> list[tuple[Packing, Array]]:
        """The sums and the products as a file holds them. A class that is unchanged keeps these."""
        return [pack(self.sums), pack(self.products)]

    @cached_property
    def moments(self) -> Moments:
        mean = (self.sums / self.count).astype(np.float32)
        centre = float(np.square(self.sums, dtype=np.float64).sum()) / self.count
        trace = max(self.squares * len(mean) / self.linear - centre, 0)
        rows, sums = self._rows(), self.sums
        if len(rows):  # subtract an outer product in place
            blas.dger(-1 / self.count, sums, sums[: len(rows)], a=rows.T, overwrite_a=True)
        factor = _nystrom_factor(rows, 1e-9 * PEAK**2 * self.count)
        return Moments(self.count, mean, factor.astype(np.float32), trace)

    @cached_property
    def rank(self) -> int | None:
        """The rank of ``H'H`` if the rows held determine all the others, and otherwise None."""
        factor = self._whole_factor()
        return None if factor is None else len(factor)

    def _whole_factor(self) -> Array | None:
        """Return an ``F`` for which ``F'F`` rounds to ``H'H``, or None if it holds too few rows."""
        if self.count > MOST_SMALL_COUNT:
            return None
        factor = _nystrom_factor(self._rows(), LEAST_PIVOT)
        lacking = self.squares - np.einsum("ij,ij->", factor, factor)
        is_whole = abs(lacking) <= MOST_LACKING and len(factor) + SPARE_ROWS <= self.held
        return factor if is_whole else None

    def _rows(self) -> Array:
        """Return the rows of ``H'H`` that it holds, valid from the diagonal on."""
        rows = np.zeros((self.held, len(self.sums)))
        rows[upper_mask(*rows.shape)] = self.products
        return rows


def _nystrom_factor(rows: Array, rounding: float) -> Array:
    """Return the factor ``F`` of a matrix's first rows, leaving out pivots under ``rounding``."""
    held, features = rows.shape
    if rows.diagonal().max(initial=0) <= rounding:
        return np.zeros((0, features))
    root, pivots, rank, _ = lapack.dpstrf(rows[:, :held].T, rounding, lower=True)
    factor, root = np.empty((rank, features)), np.triu(root.T[:rank])
    factor[:, :held] = root.take(np.argsort(pivots), axis=1)
    if held < features:
        rest = rows[pivots[:rank] - 1, held:]
        factor[:, held:] = blas.dtrsm(1, root[:, :rank], rest.T, side=True, overwrite_b=True).T
    return factor


def _smallest_record(make: RecordMaker, guess: int, width: int) -> ClassRecord:
    """Return a class's record with the fewest rows that determine the others, or with ``width``.

    The ``guess`` of its rank only saves time.
    """
    record = make(min(_rows_for(guess), width))
    while record.rank is None and record.held < width:
        record = make(min(2 * record.held, width))
    if record.rank is None:
        return record
    # The first of these nearly always suffices, unless two inputs differ only in a late feature.
    smaller = map(record.holding, range(_rows_for(record.rank), record.held, ROW_STEP))
    return next((fewer for fewer in smaller if fewer.rank is not None), record)


def _rows_for(rank: int) -> int:
    """Return the fewest rows that a class of this rank may hold."""
    return -(-(rank + SPARE_ROWS) // ROW_STEP) * ROW_STEP


Record = TypeVar("Record")


@dataclass(frozen=True, eq=False)
class SumsByClass(Sums, Generic[Record]):
    """Sums with a record for each class. None depends on another, so a class is simply dropped."""

    default_prior = "tempered"

    expansion: Expansion
    classes: Mapping[Label, Record]

    def __post_init__(self) -> None:
        ordered: dict[Label, Any] = {label: self.classes[label] for label in sorted(self.classes)}
        tally = Tally.of_counts({label: record.count for label, record in ordered.items()})
        vars(self).update(classes=ordered, tally=tally)

    @property
    def dim(self) -> int:
        return self.expansion.dim

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        return self.expansion.prepare(x)

    def without_classes(self, labels: Collection[Label]) -> Self:
        return replace(self, classes={k: c for k, c in self.classes.items() if k not in labels})


@dataclass(frozen=True, eq=False)
class ClassSums(SumsByClass[ClassRecord]):
    """Exact memory. A smaller budget lowers the width, and at width 0 drops features too."""

    form = "classes"
    laws = (*EXACT_LAWS, "erases a label")
    batch_rows = 32768

    product_rows: int

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        linear = Expansion(dim, 0, options["seed"]).linear
        width = linear if options["width"] is None else min(options["width"], linear)
        return cls(Expansion(dim, linear, options["seed"]), {}, width)

    @property
    def width(self) -> int:
        return self.product_rows

    @property
    def detail(self) -> int:
        return self.expansion.width + self.width

    @property
    def row_code(self) -> RowCode:
        return RiceCode(self.expansion.linear, self.expansion.length_cap)

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        """Return all the rows' linear features, whatever the detail, and their fingerprints."""
        whole = replace(self.expansion, width=self.expansion.linear)
        quantised, prints = whole.prepare(x)
        h = np.empty(quantised.shape, np.int8)
        for block in blocks(len(h), 1024):
            h[block] = whole.cap_lengths(whole.expand(quantised[block]))
        return h, prints

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        parts = (
            (label, rows[members[block]].astype(np.float32))
            for label, members in targets.groups().items()
            for block in blocks(len(members), min(FLOAT32_ROWS, 2**22 // self.expansion.linear))
        )
        summed = partial(ClassRecord.of, features=self.expansion.width, device=device)
        return self._plus(((k, len(part), partial(summed, part)) for k, part in parts), weight)

    def with_extra_rows(
        self, x: Matrix, labels: Sequence[Label], device: str | None, cache: dict[Label, Any]
    ) -> Self:
        """Add the rows only to classes that have changed. The others keep their solved moments."""
        sources = {label: record.moments for label, record in self.classes.items()}
        same = {
            label: record
            for label, (source, record) in [*cache.items()]
            if source is sources.get(label)
            and (record.held < min(record.width, self.width) or record.width == self.width)
            and len(record.sums) == self.expansion.width
        }
        rows = [row for row, label in enumerate(labels) if label not in same]
        changed, added = [labels[row] for row in rows], self
        if rows:
            added = super().with_extra_rows(x[rows], changed, device, cache)
            cache.update((label, (sources.get(label), added.classes[label])) for label in changed)
        return replace(added, classes={**added.classes, **same})

    def add(self, other: Self, weight: int = 1) -> Self:
        detail = min(self.detail, other.detail)
        theirs = other.at_detail(detail).classes.items()
        return self.at_detail(detail)._plus(((k, c.held, c.holding) for k, c in theirs), weight)

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        renamed = ((names[k], c.held, c.holding) for k, c in self.classes.items() if k in names)
        return self.without_classes(names)._plus(renamed, 1)

    def truncate(self, room: Room) -> Self:
        planned, features = partial(self._planned_bytes, room.counts), self.expansion.width
        most = base.largest_fitting(self.detail, room.size, planned)
        if room.guaranteed is None:
            room.require(planned(min(LEAST_FEATURES, self.detail)))
            return self.at_detail(most)
        # A named task never drops features, since all the other tasks would lose them too.
        room.require(planned(features))
        guaranteed = base.largest_fitting(self.detail, room.guaranteed, planned)
        width = base.task_width(guaranteed - features, most - features, AMPLE_WIDTH, self.width)
        return self.at_detail(features + width)

    def at_detail(self, detail: int) -> Self:
        """Return the sums truncated to this much detail, which is features plus width."""
        if detail == self.detail:
            return self
        features, width = self._shape(detail)
        classes = {  # features go only at width 0, when no products are left
            label: record.narrowed(width, features) for label, record in self.classes.items()
        }
        return type(self)(replace(self.expansion, width=features), classes, width)

    def state(self) -> State:
        records = self.classes.values()
        parts = [part for record in records for part in record.packed]
        arrays = {
            "counts": self.tally.counts,
            "squares": np.array([record.squares for record in records], np.uint64),
            "leasts": np.array([packing.least for packing, _ in parts], np.int64),
            "bits": np.array([packing.bits for packing, _ in parts], np.uint8),
            "records": np.concatenate([np.zeros(0, np.uint8), *(data for _, data in parts)]),
        }
        if min(held := [record.held for record in records], default=self.width) < self.width:
            arrays["held"] = np.array(held, np.uint16)
        return State(vars(self.expansion) | {"products": self.width}, arrays)

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        expansion = Expansion.from_fields(state.fields, options["seed"])
        features, linear = expansion.width, expansion.linear
        width = whole_number("width", state.fields["products"], 0, linear)
        expect(features == linear or (features < linear and not width), "linear features")
        counts = state.array("counts", int, len(labels))
        base.check_counts(counts, sum(counts.tolist()))
        squares = state.array("squares", np.uint64, len(labels))
        leasts = state.array("leasts", int, 2 * len(labels)).tolist()
        bits = state.array("bits", np.uint8, 2 * len(labels)).tolist()
        held = [width] * len(labels)
        if "held" in state.arrays:
            held = state.array("held", np.uint16, len(labels)).tolist()
        expect(set(held) <= {width, *range(ROW_STEP, width, ROW_STEP)}, "rows held")
        shapes = [(n,) for rows in held for n in (features, _product_count(rows, features))]
        packings = list(map(Packing, shapes, leasts, bits))
        ends = np.cumsum([0, *(packing.nbytes for packing in packings)])
        data = state.array("records", np.uint8, ends[-1])
        parts = (unpack(how, data[ends[n] : ends[n + 1]]) for n, how in enumerate(packings))
        classes = {}
        for label, count, square in zip(labels, counts.tolist(), squares.tolist(), strict=True):
            sums, products = next(parts).astype(np.int64), next(parts)
            record = ClassRecord(linear, width, count, square, sums, products)
            expect(record.is_possible(), "sums that its rows could give")
            classes[label] = replace(record, products=products.astype(_integer_type(count)))
        return cls(expansion, classes, width)

    def _plus(self, parts: Iterable[tuple[Label, int, RecordMaker]], weight: int) -> Self:
        """Add parts, each a label, a bound on rank and a record, ``weight`` times, or raise."""
        classes, zeros = dict(self.classes), np.zeros(self.expansion.width, np.int64)
        products = np.zeros(_product_count(min(ROW_STEP, self.width), len(zeros)), np.int16)
        nothing = ClassRecord(self.expansion.linear, self.width, 0, 0, zeros, products)
        for label, most_rank, make in parts:
            before = classes.get(label, nothing)
            after = classes[label] = before.plus(make, most_rank, weight)
            # Taking out rows that a small class really has leaves it small.
            if weight < 0 and (not after.is_possible() or (before.held < after.held == self.width)):
                raise base.never_learned(f"the rows labelled {quoted(label)}")
        return replace(self, classes={k: c for k, c in classes.items() if c.count})

    def _planned_bytes(self, counts: Array, detail: int) -> int:
        """Return the most bytes that classes of these sizes could take, whatever their rows."""
        sum_bits = int(np.frexp(2.0 * PEAK * counts)[1].sum())
        product_bits = int(np.frexp(2.0 * PEAK**2 * counts)[1].sum())
        features, width = self._shape(detail)
        products = product_bits * packed_bytes(_product_count(width, features), 1)
        return sum_bits * packed_bytes(features, 1) + products + RECORD_BYTES * (len(counts) + 7)

    def _shape(self, detail: int) -> tuple[int, int]:
        """Split an amount of detail into its number of features and its width."""
        return min(detail, self.expansion.linear), max(detail - self.expansion.linear, 0)


def moments_by_class(tasks: Sequence[ClassSums]) -> dict[Label, dict[int, Moments]]:
    """Return each class's moments by the position of their task, in the features that all have."""
    features = min(task.expansion.width for task in tasks)
    found: dict[Label, dict[int, Moments]] = {}
    for place, task in enumerate(tasks):
        shared = task if task.expansion.width == features else task.at_detail(features)
        for label, record in shared.classes.items():
            found.setdefault(label, {})[place] = record.moments
    return dict(sorted(found.items()))


def _product_count(width: Any, features: int) -> Any:
    """Return the number of entries in the first ``width`` rows of an upper triangle."""
    return width * features - width * (width - 1) // 2


@lru_cache(maxsize=2)
def upper_mask(width: int, features: int) -> Array:
    """Return the Boolean mask of the entries on and above a matrix's diagonal."""
    return ~np.tri(width, features, -1, bool)


def _integer_type(rows: int) -> np.dtype[Any]:
    """Return the smallest type that holds this many rows' products."""
    return np.min_scalar_type(-(PEAK**2) * max(rows, 1))
