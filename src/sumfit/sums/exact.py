"""Exact memory: for each class, integer sums of its rows' linear features and of their products.

For a class whose features are ``H``, of shape (rows, features), it keeps

    count,    sums = H'1,    squares = trace(H'H),    products = the first ``width`` rows of H'H.

These are the same in any order and on any machine. With ``Y`` the centred products, the Nystrom
factor ``F = Y[:, :width]^(-1/2) Y`` stands for the class's scatter. ``F'F`` is all of the scatter
once the width reaches its rank, and lies below it before.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Generic, Self, TypeVar

import numpy as np
from scipy.linalg import lapack, solve_triangular

from sumfit.errors import expect, quoted, whole_number
from sumfit.linalg import Array, Matrix, blocks, inner
from sumfit.linalg.gram import inner_on_device
from sumfit.linalg.state import Packing, State, pack, packed_bytes, unpack
from sumfit.sums import base
from sumfit.sums.base import EXACT_LAWS, Label, Options, Room, Sums, Tally, Targets
from sumfit.sums.expansion import FLOAT32_ROWS, PEAK, Expansion
from sumfit.sums.scatter import Moments, Scatter

LEAST_FEATURES = 64
AMPLE_WIDTH = 8
"""Accuracy falls steeply below this width."""
RECORD_BYTES = 32
"""The most that a class's count, sum of squares and two packings take."""


@dataclass(frozen=True, eq=False)
class ClassRecord:
    """The sums of one class."""

    linear: int
    """How many linear features a row has, before any are dropped. ``squares`` is of them all."""
    count: int
    squares: int
    sums: Array
    products: Array
    """Each kept row of ``H'H`` from its diagonal entry on, end to end."""

    @classmethod
    def of(cls, h: Array, features: int, width: int, device: str | None) -> Self:
        """Sum the features ``h`` of few enough rows that a float32 holds their products exactly."""
        kept = h[:, :features]
        multiply = partial(inner_on_device, device=device) if device and width else inner
        products = multiply(kept[:, :width].T, kept.T)[upper_mask(width, features)]
        squares = int(np.einsum("ij,ij->i", h, h).sum(dtype=np.float64))
        sums = kept.sum(axis=0).astype(np.int64)
        return cls(h.shape[1], len(h), squares, sums, products.astype(_integer_type(len(h))))

    @property
    def width(self) -> int:
        """The number of rows of ``H'H`` that are kept."""
        sizes = partial(_product_count, features=len(self.sums))
        return bisect_left(range(len(self.sums)), len(self.products), key=sizes)

    def plus(self, other: Self, weight: int) -> Self:
        dtype = _integer_type(self.count + abs(weight) * other.count)
        products = np.multiply(other.products, weight, dtype=dtype)
        products += self.products
        count, squares = self.count + weight * other.count, self.squares + weight * other.squares
        return type(self)(self.linear, count, squares, self.sums + weight * other.sums, products)

    def truncated(self, features: int, width: int) -> Self:
        """Keep the first features and rows. Features go only at width 0, so a prefix remains."""
        products = self.products[: _product_count(width, features)].copy()
        return replace(self, sums=self.sums[:features], products=products)

    def is_possible(self) -> bool:
        """Return whether some rows could have given these sums, as far as cheap bounds can tell."""
        starts = _product_count(np.arange(self.width), len(self.sums))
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

    def __getstate__(self) -> dict[str, Any]:
        """Leave what is cached out of a pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def packed(self) -> list[tuple[Packing, Array]]:
        """The sums and the products as a file holds them. A class that is unchanged keeps these."""
        return [pack(self.sums), pack(self.products)]

    @cached_property
    def moments(self) -> Moments:
        mean = (self.sums / self.count).astype(np.float32)
        centre = float(np.square(self.sums, dtype=np.float64).sum()) / self.count
        trace = max(self.squares * len(mean) / self.linear - centre, 0)
        return Moments(self.count, mean, self._nystrom_factor(), trace)

    @cached_property
    def scatter(self) -> Scatter:
        return self.moments.scatter()

    def _nystrom_factor(self) -> Array:
        features, width = len(self.sums), self.width
        rows = np.zeros((width, features))
        rows[upper_mask(width, features)] = self.products
        rows -= np.outer(self.sums[:width] / self.count, self.sums)  # right from the diagonal on
        rounding = 1e-9 * PEAK**2 * self.count
        if rows.diagonal().max(initial=0) <= rounding:
            return np.zeros((0, features), np.float32)
        root, pivots, rank, _ = lapack.dpstrf(rows[:, :width].T, rounding, lower=True)
        factor, root = np.empty((rank, features), np.float32), np.triu(root.T[:rank])
        factor[:, pivots - 1] = root
        if width < features:
            rest = rows[pivots[:rank] - 1, width:]
            factor[:, width:] = solve_triangular(root[:, :rank], rest, trans="T")
        return factor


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

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        whole = replace(self.expansion, width=self.expansion.linear)
        h = np.empty(rows.shape, np.int8)
        for block in blocks(len(rows), 1024):
            h[block] = whole.cap_lengths(whole.expand(rows[block]))
        shape = self.expansion.width, self.width
        records = (
            (label, ClassRecord.of(h[members[block]].astype(np.float32), *shape, device))
            for label, members in targets.groups().items()
            for block in blocks(len(members), min(FLOAT32_ROWS, 2**22 // whole.width))
        )
        return self._plus_records(records, weight)

    def add(self, other: Self, weight: int = 1) -> Self:
        detail = min(self.detail, other.detail)
        return self.at_detail(detail)._plus_records(other.at_detail(detail).classes.items(), weight)

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        renamed = ((names[k], record) for k, record in self.classes.items() if k in names)
        return self.without_classes(names)._plus_records(renamed, 1)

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
        classes = {k: record.truncated(features, width) for k, record in self.classes.items()}
        return type(self)(replace(self.expansion, width=features), classes, width)

    def state(self) -> State:
        parts = [part for record in self.classes.values() for part in record.packed]
        arrays = {
            "counts": self.tally.counts,
            "squares": np.array([record.squares for record in self.classes.values()], np.uint64),
            "leasts": np.array([packing.least for packing, _ in parts], np.int64),
            "bits": np.array([packing.bits for packing, _ in parts], np.uint8),
            "records": np.concatenate([np.zeros(0, np.uint8), *(data for _, data in parts)]),
        }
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
        shapes = [(features,), (_product_count(width, features),)] * len(labels)
        packings = list(map(Packing, shapes, leasts, bits))
        ends = np.cumsum([0, *(packing.nbytes for packing in packings)])
        data = state.array("records", np.uint8, ends[-1])
        parts = (unpack(how, data[ends[n] : ends[n + 1]]) for n, how in enumerate(packings))
        classes = {}
        for label, count, square in zip(labels, counts.tolist(), squares.tolist(), strict=True):
            record = ClassRecord(linear, count, square, next(parts).astype(np.int64), next(parts))
            expect(record.is_possible(), "sums that its rows could give")
            classes[label] = replace(record, products=record.products.astype(_integer_type(count)))
        return cls(expansion, classes, width)

    def _plus_records(self, records: Iterable[tuple[Label, ClassRecord]], weight: int) -> Self:
        """Add each record ``weight`` times, and drop empty classes. Raise if that is impossible."""
        classes, features = dict(self.classes), self.expansion.width
        products = np.zeros(_product_count(self.width, features), np.int16)
        nothing = ClassRecord(self.expansion.linear, 0, 0, np.zeros(features, np.int64), products)
        for label, record in records:
            classes[label] = classes.get(label, nothing).plus(record, weight)
            if weight < 0 and not classes[label].is_possible():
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
    return np.arange(width)[:, None] <= np.arange(features)


def _integer_type(rows: int) -> np.dtype[Any]:
    """Return the smallest type that holds this many rows' products."""
    return np.min_scalar_type(-(PEAK**2) * max(rows, 1))
