"""Exact memory: for each class, integer sums of its rows' linear features and of their products.

The sums are the same in any order and on any machine.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack, solve_triangular

from sumfit.core.arrays import Array, Matrix, State, blocks
from sumfit.core.budget import packed_bytes, require_room, task_width
from sumfit.core.expansion import FLOAT32_ROWS, PEAK, Expansion
from sumfit.core.forms.by_class import ByClass
from sumfit.core.forms.gaussians import Gaussians
from sumfit.core.forms.scatter import LEADING, Moments, Scatter
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.packing import Packing, pack, unpack
from sumfit.core.readout import Readout
from sumfit.core.summary import BUDGET, EXACT_LAWS, Option
from sumfit.core.tally import Label, Targets, check_counts, never_learned
from sumfit.core.yardstick import Yardstick
from sumfit.errors import expect, quoted, whole_number
from sumfit.limits import MAX_WIDTH

LEAST_FEATURES = 64
AMPLE_WIDTH = 8
"""Accuracy falls steeply below this width."""

RECORD_BYTES = 32
"""The most that a class's count, sum of squares and two packings take."""


@dataclass(frozen=True, eq=False)
class ClassRecord:
    """The sums of one class, whose rows' features are ``H``."""

    linear: int
    """How many linear features a row has, before any are dropped."""

    count: int
    squares: int
    """The sum of ``H``'s squares over all of those."""

    sums: Array
    products: Array
    """The first ``width`` rows of ``H'H``, each from its diagonal entry on, end to end."""

    @classmethod
    def of(cls, h: Array, features: int, width: int, kernel: Kernel) -> Self:
        kept = h[:, :features]
        products = kernel.products(kept[:, :width], kept)[_upper(width, features)]
        squares = int(np.einsum("ij,ij->i", h, h).sum(dtype=np.float64))
        sums = kept.sum(axis=0).astype(np.int64)
        return cls(h.shape[1], len(h), squares, sums, products.astype(_integers_for(len(h))))

    @property
    def width(self) -> int:
        features = len(self.sums)
        return bisect_left(
            range(features), len(self.products), key=lambda k: _product_count(k, features)
        )

    def plus(self, other: Self, weight: int) -> Self:
        dtype = _integers_for(self.count + abs(weight) * other.count)
        products = np.multiply(other.products, weight, dtype=dtype)
        products += self.products
        count, squares = self.count + weight * other.count, self.squares + weight * other.squares
        return type(self)(self.linear, count, squares, self.sums + weight * other.sums, products)

    def leading(self, features: int, width: int) -> Self:
        """Features are dropped only at width 0, so the products that stay are a prefix."""
        products = self.products[: _product_count(width, features)].copy()
        return replace(self, sums=self.sums[:features], products=products)

    def is_possible(self) -> bool:
        """Whether some rows could have given these sums, as far as cheap bounds can tell."""
        diagonal = self.products[_product_count(np.arange(self.width), len(self.sums))].astype(
            float
        )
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
        """A pickle leaves out what is cached."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def packed(self) -> list[tuple[Packing, Array]]:
        return [pack(self.sums), pack(self.products)]

    @cached_property
    def scatter(self) -> Scatter:
        return self._moments().scatter()

    @cached_property
    def moments(self) -> Moments:
        return self._moments()

    def _moments(self) -> Moments:
        mean = (self.sums / self.count).astype(np.float32)
        centre = float(np.square(self.sums, dtype=np.float64).sum()) / self.count
        trace = max(self.squares * len(mean) / self.linear - centre, 0)
        return Moments(self.count, mean, self._factor(), trace)

    def _factor(self) -> Array:
        """The Nystrom factor ``F`` of the centred products.

        ``F'F`` is the class's scatter once the width reaches its rank, and lies below it before.
        """
        features, width = len(self.sums), self.width
        rows = np.zeros((width, features))
        rows[_upper(width, features)] = self.products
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


class WeighedRecord(NamedTuple):
    """A class of several tasks together, with only what solving needs of a record."""

    scatter: Scatter

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.scatter.count


@dataclass(frozen=True, eq=False)
class ClassSums(ByClass[ClassRecord]):
    """A smaller budget lowers ``products_width``, and at 0 drops features too."""

    form = "classes"
    method = "exact"
    options: ClassVar[Mapping[str, Option]] = {
        "width": Option(None, partial(whole_number, "width", least=0, most=MAX_WIDTH)),
        "budget": BUDGET,
    }
    laws = (*EXACT_LAWS, "erases a label")
    multilabel_method = "wide"
    keeps_tasks = solves_tasks_apart = True
    batch_rows = 32768

    products_width: int

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        linear = Expansion(dim, 0, options["seed"]).linear
        width = linear if options["width"] is None else min(options["width"], linear)
        return cls(Expansion(dim, linear, options["seed"]), {}, width)

    @property
    def width(self) -> int:
        return self.products_width

    @property
    def detail(self) -> int:
        return self.expansion.width + self.width

    @property
    def is_cramped(self) -> bool:
        """If it is narrow, and its classes have far more rows than that holds the scatter of."""
        most = min(self.tally.rows / max(len(self.classes), 1) / 2, self.expansion.linear, LEADING)
        return self.width < most

    @property
    def linear_features(self) -> Expansion | None:
        return self.expansion if self.expansion.width == self.expansion.linear else None

    @property
    def greatest_length(self) -> float:
        return min(self.expansion.length_cap, self.expansion.worst_length)

    def linear_sums(self, labels: Sequence[Label], width: int) -> tuple[Array, Array]:
        features = self.expansion.width
        sums, gram = (np.zeros((rows, features), np.int64) for rows in (len(labels), width))
        for place, label in enumerate(labels):
            if record := self.classes.get(label):
                sums[place] = record.sums
                gram[_upper(width, features)] += record.leading(features, width).products
        return sums, gram

    def is_much_narrower(self, earlier: Self) -> bool:
        """The first rows of the products hold most of a class's scatter."""
        fewer_features = self.expansion.width < 0.9 * earlier.expansion.width
        return fewer_features or self.width < min(earlier.width / 2, LEADING)

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        whole = replace(self.expansion, width=self.expansion.linear)
        h = np.empty(rows.shape, np.int8)
        for block in blocks(len(rows), 1024):
            h[block] = whole.capped(whole.expand(rows[block]))
        shape = self.expansion.width, self.width
        records = (
            (label, ClassRecord.of(h[own[block]].astype(np.float32), *shape, kernel))
            for label, own in targets.groups().items()
            for block in blocks(len(own), min(FLOAT32_ROWS, 2**22 // whole.width))
        )
        return self._with(records, weight)

    def add(self, other: Self, weight: int = 1) -> Self:
        detail = min(self.detail, other.detail)
        return self._leading(detail)._with(other._leading(detail).classes.items(), weight)

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        renamed = ((names[k], record) for k, record in self.classes.items() if k in names)
        return self.without_classes(names)._with(renamed, 1)

    def reserve(self, rows: int, counts: Array, room: int | None) -> Self:
        if room is None:
            return self
        require_room(self._planned_bytes(counts, min(LEAST_FEATURES, self.detail)), room)
        return self._leading(self._fitting(counts, room))

    def reserve_as_task(self, rows: int, counts: Array, own: int, room: int) -> Self:
        """A task never drops features, since all the others would lose them too."""
        features = self.expansion.width
        require_room(self._planned_bytes(counts, features), room)
        sure, most = (self._fitting(counts, size) - features for size in (own, room))
        return self._leading(features + task_width(sure, most, AMPLE_WIDTH, self.width))

    def narrow(self, room: int | None) -> Self:
        return self.reserve(self.tally.rows, self.tally.counts, room)

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        classes = [record.scatter for record in self.classes.values()]
        return Gaussians.of(self.expansion, classes, lacks_only_weak=False)

    @classmethod
    def weighed(cls, tasks: Sequence[Self], weights: Array) -> Self:
        """Each task is factorised by itself. Its classes have fewer rows than those of all the
        tasks together, so the same width holds more of their scatter."""
        narrowest, classes = min(tasks, key=lambda task: task.detail), dict[Label, Any]()
        for label, (places, parts) in cls._by_class(tasks).items():
            classes[label] = WeighedRecord(Moments.weighed(parts, weights[places]))
        return replace(narrowest, classes=classes)

    @classmethod
    def yardstick(cls, tasks: Sequence[Self], labels: Sequence[Label]) -> Yardstick:
        features, by_class = min(task.expansion.width for task in tasks), cls._by_class(tasks)
        spreads = np.array([Moments.spread_within(by_class[label][1]) for label in labels])

        def sums(task: Self) -> Array:
            return np.array([record.sums[:features] for record in task.classes.values()])

        return Yardstick.steadied(sums, *spreads.T)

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
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        expansion = Expansion.from_fields(state.fields, options["seed"])
        features, linear = expansion.width, expansion.linear
        width = whole_number("width", state.fields["products"], 0, linear)
        expect(features == linear or (features < linear and not width), "linear features")
        counts = state.array("counts", int, len(labels))
        check_counts(counts, sum(counts.tolist()))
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
            classes[label] = replace(record, products=record.products.astype(_integers_for(count)))
        return cls(expansion, classes, width)

    def _with(self, records: Iterable[tuple[Label, ClassRecord]], weight: int) -> Self:
        """With each record counted ``weight`` more times. A class with no rows left disappears."""
        classes, features = dict(self.classes), self.expansion.width
        products = np.zeros(_product_count(self.width, features), np.int16)
        nothing = ClassRecord(self.expansion.linear, 0, 0, np.zeros(features, np.int64), products)
        for label, record in records:
            classes[label] = classes.get(label, nothing).plus(record, weight)
            if weight < 0 and not classes[label].is_possible():
                raise never_learned(f"the rows labelled {quoted(label)}")
        return replace(self, classes={k: c for k, c in classes.items() if c.count})

    @staticmethod
    def _by_class(tasks: Sequence["ClassSums"]) -> dict[Label, tuple[list[int], list[Moments]]]:
        """The positions of the tasks that have each class, and its moments in them."""
        features = min(task.expansion.width for task in tasks)
        found: dict[Label, tuple[list[int], list[Moments]]] = {}
        for place, task in enumerate(tasks):
            own = task if task.expansion.width == features else task._leading(features)
            for label, record in own.classes.items():
                places, parts = found.setdefault(label, ([], []))
                places.append(place)
                parts.append(record.moments)
        return found

    def _planned_bytes(self, counts: Array, detail: int) -> int:
        """For the most bits that each class's count could need, so that order cannot matter."""
        sum_bits, product_bits = (
            int(np.frexp(2.0 * peak * counts)[1].sum()) for peak in (PEAK, PEAK**2)
        )
        features, width = self._shape(detail)
        products = product_bits * packed_bytes(_product_count(width, features), 1)
        return sum_bits * packed_bytes(features, 1) + products + RECORD_BYTES * (len(counts) + 7)

    def _fitting(self, counts: Array, room: int) -> int:
        """The most detail that the room allows."""
        planned = partial(self._planned_bytes, counts)
        if planned(self.detail) <= room:
            return self.detail
        return bisect_right(range(1, self.detail), room, key=planned)

    def _shape(self, detail: int) -> tuple[int, int]:
        """The features and the width that make up this much detail."""
        return min(detail, self.expansion.linear), max(detail - self.expansion.linear, 0)

    def _leading(self, detail: int) -> Self:
        if detail == self.detail:
            return self
        features, width = self._shape(detail)
        classes = {k: record.leading(features, width) for k, record in self.classes.items()}
        return type(self)(replace(self.expansion, width=features), classes, width)


def _product_count(width: Any, features: int) -> Any:
    return width * features - width * (width - 1) // 2


@lru_cache(maxsize=2)
def _upper(width: int, features: int) -> Array:
    return np.arange(width)[:, None] <= np.arange(features)


def _integers_for(rows: int) -> np.dtype[Any]:
    """The smallest type that holds this many rows' products."""
    return np.min_scalar_type(-(PEAK**2) * max(rows, 1))
