"""Exact memory: integer sums of integer features, the same in any order and on any machine."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, blocks, hash_rows
from sumfit.core.budget import packed_bytes, require_room
from sumfit.core.classes import Label, Tally, Targets, never_learned
from sumfit.core.discriminant import Discriminant, Step, Whitening, factorise, penalty_for
from sumfit.core.expansion import PEAK, Expansion
from sumfit.core.gram import Gram, triangle_size
from sumfit.core.ridge import label_ridge
from sumfit.core.summary import EXACT_LAWS, Readout, State, Summary
from sumfit.limits import MAX_WIDTH

MIN_WIDTH = 64
FLOAT32_ROWS = 2**24 // PEAK**2
"""Up to this many rows, every sum of products is an integer that a float32 holds exactly."""

BLOCK_ROWS = 1280
RECENT_ROWS = 128


def planned_bytes(width: int, rows: int, counts: Array) -> int:
    """The most that a summary's arrays can take, whatever the rows' values.

    It never falls as rows or classes arrive, so the width that it leaves does not depend on
    their order. The floors keep the width steady while a model is young.
    """
    rows, largest = max(rows, 1024), max(2 * int(counts.max(initial=0)), 1024)
    return (
        packed_bytes(triangle_size(width), 2 * PEAK**2 * rows)
        + packed_bytes(len(counts) * width, 2 * PEAK * largest)
        + packed_bytes(width, 2 * PEAK * rows)
        + packed_bytes(len(counts) + 1, rows)
    )


def holder(rows: int) -> type:
    """The float type that holds the Gram of this many rows exactly."""
    return np.float32 if rows <= FLOAT32_ROWS else np.float64


@dataclass(frozen=True, eq=False)
class ExactSums(Summary):
    """The Gram matrix of the features, and each class's sum of them.

    A few ``recent`` rows wait outside ``settled`` so that learning one row does not cost a pass
    over the Gram. They are already in the tally, and are added to the Gram before it is saved.
    """

    form = "exact"
    laws = EXACT_LAWS
    multilabel = True

    expansion: Expansion
    tally: Tally
    settled: Gram
    recent: tuple[Step, ...] = ()

    @classmethod
    def empty(cls, dim: int, seed: int, width: int | None, room: int | None) -> Self:
        if width is None:
            width = _planned_width(0, np.zeros(0), room or 0, MAX_WIDTH)
        gram = Gram.of(width, [], np.float32)
        return cls(Expansion(dim, width, seed), Tally.empty(width, np.int64), gram)

    @property
    def dim(self) -> int:
        return self.expansion.dim

    @property
    def width(self) -> int:
        return self.expansion.width

    def gram(self) -> Gram:
        """The Gram of every row, the recent ones included."""
        gram = self.settled
        dtype = holder(self.tally.rows + sum(abs(step.weight) for step in self.recent))
        for weight in {step.weight for step in self.recent}:
            rows = np.array([step.features for step in self.recent if step.weight == weight])
            gram = gram.plus(Gram.of(self.width, [rows], np.float32), weight, dtype)
        return gram

    def update(self, x: Matrix, targets: Targets, weight: int = 1) -> Self:
        if len(self.recent) + targets.rows <= RECENT_ROWS:
            features = self.expansion(x)
            batch = Tally.of(targets, targets.sums(features).astype(np.int64))
            steps = Step.each(features, targets, weight)
            updated = replace(
                self, tally=self.tally.plus(batch, weight), recent=self.recent + steps
            )
            return updated._possible() if weight < 0 else updated

        batch, gram = self.summed(x, targets, weight)
        updated = type(self)(self.expansion, self.tally.plus(batch, weight), gram)
        return updated._possible() if weight < 0 else updated

    def summed(self, x: Matrix, targets: Targets, weight: int) -> tuple[Tally, Gram]:
        """The batch's own tally, and the Gram with the batch added."""
        sums = np.zeros((len(targets.labels) + 1, self.width), np.int64)

        def features_of(span: slice) -> Iterator[Array]:
            for block in blocks(span.stop - span.start, BLOCK_ROWS):
                rows = slice(span.start + block.start, span.start + block.stop)
                features = self.expansion(x[rows])
                np.add(sums, targets.sums(features, rows).astype(np.int64), out=sums)
                yield features

        gram, dtype = self.gram(), holder(self.tally.rows + abs(weight) * targets.rows)
        for span in blocks(targets.rows, FLOAT32_ROWS):
            if weight == 1 and dtype is np.float32:
                gram = gram.plus_rows(features_of(span), dtype)
            else:
                gram = gram.plus(Gram.of(self.width, features_of(span), np.float32), weight, dtype)
        return Tally.of(targets, sums), gram

    def add(self, other: Self, weight: int = 1) -> Self:
        width = min(self.width, other.width)
        mine, theirs = self._leading(width), other._leading(width)
        dtype = holder(self.tally.rows + abs(weight) * other.tally.rows)
        tally = mine.tally.plus(theirs.tally, weight)
        total = type(self)(mine.expansion, tally, mine.gram().plus(theirs.gram(), weight, dtype))
        return total._possible() if weight < 0 else total

    def narrow(self, room: int | None) -> Self:
        return self.expecting(self.tally.rows, self.tally.counts, room)

    def expecting(self, rows: int, counts: Array, room: int | None) -> Self:
        """Narrowing ahead of the rows gives the same sums, for less work and memory."""
        require_room(self.least_bytes(rows, counts), room)
        if room is None:
            return self
        return self._leading(_planned_width(rows, counts, room, self.width))

    def least_bytes(self, rows: int, counts: Array) -> int:
        return planned_bytes(min(MIN_WIDTH, self.width), rows, counts)

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.expansion, self.tally.relabel(names), self.gram())

    def solve(self, earlier: Readout | None = None) -> Readout:
        trace = self._diagonal().sum()
        whitening = None
        if isinstance(earlier, Discriminant) and earlier.whitening:
            whitening = earlier.whitening.caught_up(self.settled, self.recent, self.tally, trace)
        if whitening is None:
            whitening = Whitening.of(self.gram(), self.tally, trace, self.settled, self.recent)
        return Discriminant.of(self.expansion, whitening)

    def solve_each(self) -> Readout:
        tally, trace = self.tally, self._diagonal().sum()
        mean = tally.total / tally.rows
        factor = factorise(
            self.gram(), mean[None] * tally.rows**0.5, penalty_for(trace, tally), trace
        )
        return label_ridge(
            self.expansion, mean, factor.solve(tally.sums / tally.counts[:, None] - mean), tally
        )

    def features(self, x: Matrix) -> Array:
        return self.expansion(x)

    def fingerprints(self, x: Matrix) -> Array:
        parts = blocks(x.shape[0], BLOCK_ROWS)
        return np.concatenate([hash_rows(self.expansion.quantise(x[rows])) for rows in parts])

    def state(self) -> State:
        integers = np.int32 if 2 * PEAK**2 * self.tally.rows < 2**31 else np.int64
        fields = {"dim": self.dim, "width": self.width, "seed": self.expansion.seed}
        return State(
            fields, {"gram": self.gram().triangle().astype(integers), **self.tally.arrays()}
        )

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...]) -> Self:
        expansion = Expansion(state.fields["dim"], state.fields["width"], state.fields["seed"])
        tally = Tally.from_arrays(labels, state.arrays, expansion.width, np.int64)
        triangle: Array = state.arrays["gram"].astype(holder(tally.rows))
        return cls(expansion, tally, Gram.from_triangle(expansion.width, triangle))._possible()

    def on_host(self) -> "ExactSums":
        """In main memory, with no recent rows."""
        return ExactSums(self.expansion, self.tally, Gram(self.width, self.gram().entries))

    def __reduce__(self) -> tuple[type["ExactSums"], tuple[Expansion, Tally, Gram]]:
        return ExactSums, (self.expansion, self.tally, self.on_host().settled)

    def _leading(self, width: int) -> Self:
        """The leading block of a Gram is the Gram of a narrower expansion: nothing is rounded."""
        if width == self.width:
            return self
        expansion = replace(self.expansion, width=width)
        return type(self)(expansion, self.tally.leading(width), self.gram().leading(width))

    def _diagonal(self) -> Array:
        return self.settled.diagonal() + sum(
            step.weight * np.square(step.features, dtype=np.float64) for step in self.recent
        )

    def _possible(self) -> Self:
        """Refuse sums that no rows could have given, as far as cheap bounds can tell."""
        diagonal, tally = self._diagonal(), self.tally
        squares = np.square(tally.sums, dtype=np.float64) / tally.counts[:, None]
        if (
            (diagonal > PEAK**2 * tally.rows).any()
            or (squares.max(axis=0, initial=0) > diagonal * (1 + 1e-9)).any()
            or (np.abs(tally.sums) > PEAK * tally.counts[:, None]).any()
        ):
            raise never_learned("these rows")
        return self


def _planned_width(rows: int, counts: Array, room: int, most: int) -> int:
    fitting = bisect_right(range(1, most + 1), room, key=lambda m: planned_bytes(m, rows, counts))
    return max(fitting, min(MIN_WIDTH, most))
