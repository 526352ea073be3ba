"""Wide memory: one Gram of many random features, in integers, for all the classes together."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, State, blocks
from sumfit.core.budget import packed_bytes, require_room, task_width
from sumfit.core.expansion import FLOAT32_ROWS, PEAK, Expansion
from sumfit.core.forms.discriminant import (
    Discriminant,
    RecentRow,
    Whitening,
    factorise,
)
from sumfit.core.forms.multilabel import multilabel_readout
from sumfit.core.forms.penalty import lightest_penalty
from sumfit.core.gram import Gram, triangle_size
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.readout import Readout
from sumfit.core.summary import BUDGET, EXACT_LAWS, Option, Summary, width_option
from sumfit.core.tally import Label, Tally, Targets, never_learned
from sumfit.core.yardstick import Yardstick
from sumfit.errors import expect
from sumfit.limits import MAX_WIDTH

MIN_WIDTH = 64
AMPLE_WIDTH = 768
"""A task takes more than its own room, while it can, to be this wide."""

RECENT_ROWS = 128
YOUNG_ROWS = 1024
"""Space is planned for at least this many rows, which keeps a young model's width steady."""


@dataclass(frozen=True, eq=False)
class WideSums(Summary):
    """The Gram matrix of the features, and each class's sum of them.

    A few ``recent`` rows wait outside ``settled`` so that learning one row does not cost a pass
    over the Gram. They are already in the tally, and are added to the Gram before it is saved.
    """

    form = "exact"  # as format 1 has it, and so every digest
    method: ClassVar[str | None] = "wide"
    options: ClassVar[Mapping[str, Option]] = {"width": width_option(None), "budget": BUDGET}
    laws: ClassVar[tuple[str, ...]] = EXACT_LAWS
    default_prior = "tempered"
    can_multilabel = tests_itself = keeps_tasks = True

    expansion: Expansion
    tally: Tally
    settled: Gram
    recent: tuple[RecentRow, ...] = ()

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        return cls._empty(Expansion(dim, 0, options["seed"]), options, room)

    @classmethod
    def _empty(cls, expansion: Any, options: Mapping[str, Any], room: int | None) -> Self:
        width = options.get("width") or _planned_width(0, np.zeros(0), room or 0, MAX_WIDTH)
        expansion = replace(expansion, width=width)
        return cls(expansion, Tally.empty(width, np.int64), Gram.zeros(width, np.float32))

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        return cls._loaded(Expansion.from_fields(state.fields, options["seed"]), state, labels)

    @classmethod
    def _loaded(cls, expansion: Any, state: State, labels: tuple[Label, ...]) -> Self:
        tally = Tally.from_state(state, labels, expansion.width, np.int64)
        triangle = state.array("gram", int, triangle_size(expansion.width))
        most = PEAK**2 * max(tally.rows, YOUNG_ROWS)
        expect(-most <= triangle.min() and triangle.max() <= most, "sums that its rows could give")
        gram = Gram.from_triangle(expansion.width, triangle.astype(gram_dtype(tally.rows)))
        return cls(expansion, tally, gram)._check_consistent()

    def state(self) -> State:
        return State(dict(vars(self.expansion)), self._arrays())

    def _arrays(self) -> dict[str, Array]:
        integers = np.int32 if 2 * PEAK**2 * self.tally.rows < 2**31 else np.int64
        return {"gram": self.gram().triangle().astype(integers), **self.tally.arrays()}

    @property
    def _own_bytes(self) -> int:
        """What it saves besides the sums."""
        return 0

    @property
    def dim(self) -> int:
        return self.expansion.dim

    @property
    def width(self) -> int:
        return self.expansion.width

    @property
    def is_cramped(self) -> bool:
        return self.width < min(self.tally.rows / 2, 2 * AMPLE_WIDTH)

    @property
    def linear_features(self) -> Expansion | None:
        is_whole = not self.takes_cells and self.width >= self.expansion.linear
        return replace(self.expansion, width=self.expansion.linear) if is_whole else None

    @property
    def greatest_length(self) -> float:
        return self.expansion.worst_length

    def linear_sums(self, labels: Sequence[Label], width: int) -> tuple[Array, Array]:
        linear, places = self.expansion.linear, {k: n for n, k in enumerate(self.tally.labels)}
        sums = np.pad(self.tally.sums[:, :linear], [(0, 1), (0, 0)])
        gram = self.gram().leading(linear).lower().T[:width].astype(np.int64)
        return sums[[places.get(label, -1) for label in labels]], gram

    def gram(self) -> Gram:
        """The Gram of every row, the recent ones included."""
        gram = self.settled
        dtype = gram_dtype(self.tally.rows + sum(abs(row.weight) for row in self.recent))
        for weight in {row.weight for row in self.recent}:
            rows = np.array([row.features for row in self.recent if row.weight == weight])
            gram = gram.plus(Gram.of(self.width, [rows], np.float32), weight, dtype)
        return gram

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        return self.expansion.prepare(x)

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        if len(self.recent) + targets.rows <= RECENT_ROWS:
            features = self.expansion.expand(rows)
            sums = targets.sums(features).astype(np.int64)
            gram, recent = self.settled, self.recent + RecentRow.each(features, targets, weight)
        else:
            (gram, sums), recent = self._accumulate(rows, targets, weight, kernel), ()
        tally = self.tally.plus(Tally.of(targets, sums), weight)
        updated = type(self)(self.expansion, tally, gram, recent)
        return updated._check_consistent() if weight < 0 else updated

    def add(self, other: Self, weight: int = 1) -> Self:
        width = min(self.width, other.width)
        mine, theirs = self._leading(width), other._leading(width)
        dtype = gram_dtype(self.tally.rows + abs(weight) * other.tally.rows)
        tally = mine.tally.plus(theirs.tally, weight)
        total = type(self)(mine.expansion, tally, mine.gram().plus(theirs.gram(), weight, dtype))
        return total._check_consistent() if weight < 0 else total

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.expansion, self.tally.relabel(names), self.gram())

    def reserve(self, rows: int, counts: Array, room: int | None) -> Self:
        """Narrowing ahead of the rows gives the same sums, for less work and memory."""
        if room is None:
            return self
        require_room(
            _planned_bytes(min(MIN_WIDTH, self.width), rows, counts) + self._own_bytes, room
        )
        return self._leading(_planned_width(rows, counts, room - self._own_bytes, self.width))

    def reserve_as_task(self, rows: int, counts: Array, own: int, room: int) -> Self:
        most = self.reserve(rows, counts, room)
        sure = _planned_width(rows, counts, own - self._own_bytes, self.width)
        return most._leading(task_width(sure, most.width, AMPLE_WIDTH, MAX_WIDTH))

    def narrow(self, room: int | None) -> Self:
        return self.reserve(self.tally.rows, self.tally.counts, room)

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        known = earlier.tried if isinstance(earlier, Discriminant) else {}
        gram, rows = cache(self.gram), (self.settled, self.recent)

        def whiten(penalty: float) -> Whitening:
            updated = known[penalty].with_recent_rows(*rows) if penalty in known else None
            return updated or Whitening.of(gram(), self.tally, penalty, *rows, kernel)

        lightest = lightest_penalty(self._diagonal().sum(), self.tally)
        return Discriminant.of(self.expansion, whiten, lightest, tuned)

    def solve_multilabel(self, kernel: Kernel = CPU, tuned: bool = True) -> Readout:
        tally, gram = self.tally, self.gram()
        mean, lightest = tally.total / tally.rows, lightest_penalty(gram.diagonal().sum(), tally)

        def solve(rows: Array, penalty: float) -> Array:
            return factorise(gram, mean[None] * tally.rows**0.5, penalty, kernel).solve(rows)

        offsets = tally.sums / tally.counts[:, None] - mean
        return multilabel_readout(self.expansion, mean, offsets, tally, solve, lightest, tuned)

    @classmethod
    def weighed(cls, tasks: Sequence[Self], weights: Array) -> Self:
        expansion = min(tasks, key=lambda task: task.width).expansion
        gram = Gram.zeros(expansion.width, np.float64)
        for task, weight in zip(tasks, weights.tolist(), strict=True):
            gram = gram.plus(task.gram().leading(gram.order), weight, np.float64)
        return cls(
            expansion, Tally.weighed([t.tally.leading(gram.order) for t in tasks], weights), gram
        )

    @classmethod
    def yardstick(cls, tasks: Sequence[Self], labels: Sequence[Label]) -> Yardstick:
        """On the linear features, which say the most of where a class lies."""
        whole = cls.weighed(tasks, np.ones(len(tasks)))
        whole = whole._leading(min(whole.width, whole.expansion.linear))
        tally, lower = whole.tally, np.tril(whole.gram().lower())
        between = tally.sums / np.sqrt(tally.counts)[:, None]
        if tally.counts.sum() != tally.rows:  # rows have several labels
            between = tally.total[None] / tally.rows**0.5
        scatter = lower + np.tril(lower, -1).T - between.T @ between
        return Yardstick.of_pooled(
            lambda task: task.tally.sums[:, : whole.width], scatter, tally.rows, len(labels)
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds sums, and no recent row."""
        return vars(self) | {"settled": self.gram(), "recent": ()}

    def _accumulate(
        self, rows: Array, targets: Targets, weight: int, kernel: Kernel
    ) -> tuple[Gram, Array]:
        """The Gram with a batch added, and the batch's own sums."""
        gram, dtype = self.gram(), gram_dtype(self.tally.rows + abs(weight) * targets.rows)
        if weight == 1 and dtype is np.float32:
            gram = gram.copy(dtype)
            return gram, kernel.accumulate(gram, self.expansion, rows, targets)
        sums = np.zeros((len(targets.labels) + 1, self.width), np.int64)
        for span in blocks(targets.rows, FLOAT32_ROWS):
            part = Gram.zeros(self.width, np.float32)
            own = Targets(targets.labels, targets.member[span])
            sums += kernel.accumulate(part, self.expansion, rows[span], own)
            gram = gram.plus(part, weight, dtype)
        return gram, sums

    def _leading(self, width: int) -> Self:
        """The leading block of a Gram is the Gram of a narrower expansion: nothing is rounded."""
        if width == self.width:
            return self
        expansion = replace(self.expansion, width=width)
        return type(self)(expansion, self.tally.leading(width), self.gram().leading(width))

    def _diagonal(self) -> Array:
        return self.settled.diagonal() + sum(
            row.weight * np.square(row.features, dtype=np.float64) for row in self.recent
        )

    def _check_consistent(self) -> Self:
        """Refuse sums that no rows could have given, as far as cheap bounds can tell."""
        diagonal, tally = self._diagonal(), self.tally
        squares = np.square(tally.sums, dtype=np.float64) / tally.counts[:, None]
        if (
            (diagonal > PEAK**2 * tally.rows).any()
            or (squares.max(axis=0, initial=0) > diagonal * (1 + 1e-9)).any()
            or (np.abs(tally.sums) > PEAK * tally.counts[:, None]).any()
            or (np.abs(tally.total) > PEAK * tally.rows).any()
        ):
            raise never_learned("these rows")
        return self


def gram_dtype(rows: int) -> type:
    """The float type that holds the Gram of this many rows exactly."""
    return np.float32 if rows <= FLOAT32_ROWS else np.float64


def _planned_bytes(width: int, rows: int, counts: Array) -> int:
    """The most that a summary's arrays can take, whatever the rows' values.

    It never falls as rows or classes arrive, so the width that it leaves does not depend on
    their order.
    """
    rows, largest = max(rows, YOUNG_ROWS), max(2 * int(counts.max(initial=0)), YOUNG_ROWS)
    return (
        packed_bytes(triangle_size(width), 2 * PEAK**2 * rows)
        + packed_bytes(len(counts) * width, 2 * PEAK * largest)
        + packed_bytes(width, 2 * PEAK * rows)
        + packed_bytes(len(counts) + 1, rows)
    )


def _planned_width(rows: int, counts: Array, room: int, most: int) -> int:
    fitting = bisect_right(range(1, most + 1), room, key=lambda m: _planned_bytes(m, rows, counts))
    return max(fitting, min(MIN_WIDTH, most))
