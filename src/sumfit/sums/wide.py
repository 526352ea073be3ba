"""Wide memory: one Gram of many random features, in integers, for all the classes together.

For features ``H`` of shape (rows, width), it keeps ``G = H'H`` and each class's count and sum. The
leading block of ``G`` is the Gram of a narrower expansion, so truncating approximates nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sumfit.errors import expect
from sumfit.limits import MAX_WIDTH
from sumfit.linalg import Array, Matrix, blocks, dense
from sumfit.linalg.gram import Gram, accumulate_int8, torch_inner, triangle_size
from sumfit.linalg.state import RowCode, State, packed_bytes
from sumfit.sums import base
from sumfit.sums.base import EXACT_LAWS, Label, Options, Room, Sums, Tally, Targets
from sumfit.sums.expansion import FLOAT32_ROWS, PEAK, Expansion

LEAST_WIDTH = 64
AMPLE_WIDTH = 768
"""A task takes more than its guaranteed room, while it can, to be this wide."""
RECENT_ROWS = 128
YOUNG_ROWS = 1024
"""Space is planned for at least this many rows, which keeps a young model's width steady."""
BLOCK_ROWS, INT8_ROWS = 1280, 8192
"""How many rows are expanded at a time on the CPU, and go into one product of 8-bit integers."""
INT8_WORK = 2048**2 * 4096
"""For fewer rows times squared width, 8-bit products save nothing, and cost about 50 MiB."""


class RecentRow(NamedTuple):
    """One row that is counted ``weight`` times in the tally, and is not yet in the Gram."""

    features: Array
    labels: tuple[Label, ...]
    weight: int


@dataclass(frozen=True, eq=False)
class WideSums(Sums):
    """Wide memory: one Gram for all the classes, and a tally of each.

    A few ``recent`` rows wait outside the ``settled`` Gram so that learning one row does not cost
    a pass over it. They are added to it before it is saved.
    """

    form = "exact"  # the name that files and digests know it by
    laws: ClassVar[tuple[str, ...]] = EXACT_LAWS
    default_prior = "tempered"

    expansion: Expansion
    tally: Tally
    settled: Gram
    recent: tuple[RecentRow, ...] = ()

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        return cls.empty_over(Expansion(dim, 0, options["seed"]), options, room)

    @classmethod
    def empty_over(cls, expansion: Any, options: Options, room: Room) -> Self:
        """Return the sums of no rows of these features, as wide as the options or the room say."""
        width = options.get("width") or _fitting_width(room, room.size, MAX_WIDTH)
        expansion = replace(expansion, width=width)
        return cls(expansion, Tally.empty(width, np.int64), Gram.zeros(width, np.float32))

    @classmethod
    def weighted_sum(cls, tasks: Sequence[Self], weights: Array) -> Self:
        """Add tasks up in floats, at the width of the narrowest. The result is only for solving."""
        width = min(task.width for task in tasks)
        tasks = [task.at_width(width) for task in tasks]
        gram = Gram.zeros(width, np.float64)
        tally = replace(Tally.empty(width, np.float64), counts=np.zeros(0, np.float64))
        for task, weight in zip(tasks, weights.tolist(), strict=True):
            gram = gram.plus(task.gram(), weight, np.float64)
            tally = tally.plus(task.tally, weight)
        return cls(tasks[0].expansion, tally, gram)

    @property
    def dim(self) -> int:
        return self.expansion.dim

    @property
    def width(self) -> int:
        return self.expansion.width

    def gram(self) -> Gram:
        """Return the Gram of every row, the recent ones included."""
        gram = self.settled
        dtype = _exact_float(self.tally.rows + sum(abs(row.weight) for row in self.recent))
        for weight in {row.weight for row in self.recent}:
            rows = np.array([row.features for row in self.recent if row.weight == weight])
            gram = gram.plus(Gram.of(self.width, [rows], np.float32), weight, dtype)
        return gram

    def diagonal(self) -> Array:
        """Return the diagonal of ``gram()``, without a pass over all of it."""
        squares = (row.weight * np.square(row.features, dtype=np.float64) for row in self.recent)
        return self.settled.diagonal() + sum(squares)

    @property
    def row_code(self) -> RowCode:
        return self.expansion.row_code

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        return self.expansion.prepare(x)

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        if len(self.recent) + targets.rows <= RECENT_ROWS:
            features = self.expansion.expand(rows)
            gram, sums = self.settled, targets.sums(features).astype(np.int64)
            places = np.split(targets.member.indices, targets.member.indptr[1:-1])
            recent = self.recent + tuple(
                RecentRow(row, tuple(targets.labels[place] for place in labels), weight)
                for row, labels in zip(features.astype(np.int8), places, strict=True)
            )
        else:
            (gram, sums), recent = self._gram_with_batch(rows, targets, weight, device), ()
        tally = self.tally.plus(Tally.of(targets, sums), weight)
        updated = type(self)(self.expansion, tally, gram, recent)
        return updated._check_possible() if weight < 0 else updated

    def add(self, other: Self, weight: int = 1) -> Self:
        width = min(self.width, other.width)
        mine, theirs = self.at_width(width), other.at_width(width)
        dtype = _exact_float(self.tally.rows + abs(weight) * other.tally.rows)
        tally = mine.tally.plus(theirs.tally, weight)
        total = type(self)(mine.expansion, tally, mine.gram().plus(theirs.gram(), weight, dtype))
        return total._check_possible() if weight < 0 else total

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.expansion, self.tally.relabel(names), self.gram())

    def truncate(self, room: Room) -> Self:
        fixed = self._expansion_bytes()
        room.require(_planned_bytes(min(LEAST_WIDTH, self.width), room) + fixed)
        width = _fitting_width(room, room.size - fixed, self.width)
        if room.guaranteed is not None:
            guaranteed = _fitting_width(room, room.guaranteed - fixed, self.width)
            width = base.task_width(guaranteed, width, AMPLE_WIDTH, MAX_WIDTH)
        return self.at_width(width)

    def at_width(self, width: int) -> Self:
        """Return the sums of the first ``width`` features."""
        if width == self.width:
            return self
        tally = replace(self.tally, sums=self.tally.sums[:, :width], total=self.tally.total[:width])
        return type(self)(replace(self.expansion, width=width), tally, self.gram().leading(width))

    def state(self) -> State:
        integers = np.int32 if 2 * PEAK**2 * self.tally.rows < 2**31 else np.int64
        arrays = {"gram": self.gram().triangle().astype(integers), **self.tally.arrays()}
        return State({"dim": self.dim, "seed": self.expansion.seed, "width": self.width}, arrays)

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        return cls.loaded_over(Expansion.from_fields(state.fields, options["seed"]), state, labels)

    @classmethod
    def loaded_over(cls, expansion: Any, state: State, labels: tuple[Label, ...]) -> Self:
        """Rebuild the sums of these features from a file's arrays."""
        tally = Tally.from_state(state, labels, expansion.width, np.int64)
        triangle = state.array("gram", int, triangle_size(expansion.width))
        most = PEAK**2 * max(tally.rows, YOUNG_ROWS)
        expect(-most <= triangle.min() and triangle.max() <= most, "sums that its rows could give")
        gram = Gram.from_triangle(expansion.width, triangle.astype(_exact_float(tally.rows)))
        return cls(expansion, tally, gram)._check_possible()

    def __getstate__(self) -> dict[str, Any]:
        """Add the recent rows to the Gram, so that a pickle holds sums and no row."""
        return vars(self) | {"settled": self.gram(), "recent": ()}

    def _expansion_bytes(self) -> int:
        """Return the bytes that a file needs for the expansion. A seed needs none."""
        return 0

    def _gram_with_batch(
        self, rows: Array, targets: Targets, weight: int, device: str | None
    ) -> tuple[Gram, Array]:
        """Return the Gram with a batch added ``weight`` times, and the batch's class sums."""
        gram, dtype = self.gram(), _exact_float(self.tally.rows + abs(weight) * targets.rows)
        if weight == 1 and dtype is np.float32:
            gram = gram.copy(dtype)
            return gram, _accumulate(gram, self.expansion, rows, targets, device)
        sums = np.zeros((len(targets.labels) + 1, self.width), np.int64)
        for span in blocks(targets.rows, FLOAT32_ROWS):
            part = Gram.zeros(self.width, np.float32)
            members = Targets(targets.labels, targets.member[span])
            sums += _accumulate(part, self.expansion, rows[span], members, device)
            gram = gram.plus(part, weight, dtype)
        return gram, sums

    def _check_possible(self) -> Self:
        """Return the sums, or raise if cheap bounds show that no rows could have given them."""
        diagonal, tally = self.diagonal(), self.tally
        squares = np.square(tally.sums, dtype=np.float64) / tally.counts[:, None]
        if (
            (diagonal > PEAK**2 * tally.rows).any()
            or (squares.max(axis=0, initial=0) > diagonal * (1 + 1e-9)).any()
            or (np.abs(tally.sums) > PEAK * tally.counts[:, None]).any()
            or (np.abs(tally.total) > PEAK * tally.rows).any()
        ):
            raise base.never_learned("these rows")
        return self


def _accumulate(
    gram: Gram, expansion: Expansion, rows: Array, targets: Targets, device: str | None
) -> Array:
    """Add the features of prepared rows to a Gram in place, and return ``targets.sums`` of them."""
    if device and isinstance(expansion, Expansion):  # a table's features are made on the CPU
        return _accumulate_on_torch(gram, expansion, rows, targets, device)
    sums = np.zeros((len(targets.labels) + 1, gram.order), np.int64)

    def features_of(block: slice) -> Array:
        features = expansion.expand(rows[block])
        np.add(sums, targets.sums(features, block).astype(np.int64), out=sums)
        return features

    if len(rows) * gram.order**2 < INT8_WORK:
        for block in blocks(len(rows), BLOCK_ROWS):
            gram.accumulate(features_of(block))
        return sums
    for span in blocks(len(rows), INT8_ROWS):
        h = np.empty((span.stop - span.start, gram.order), np.int8)
        for block in blocks(len(h), BLOCK_ROWS):
            h[block] = features_of(slice(span.start + block.start, span.start + block.stop))
        accumulate_int8(gram, h, PEAK)
    return sums


def _accumulate_on_torch(
    gram: Gram, expansion: Expansion, rows: Array, targets: Targets, device: str
) -> Array:
    """Do what ``_accumulate`` does with only 8-bit products, which tensor cores take."""
    import torch

    weights = torch.tensor(expansion.weights, device=device)
    square: Any = 0
    sums: Any = 0
    for block in blocks(len(rows), INT8_ROWS):
        q = torch.tensor(rows[block], device=device).int()
        # An entry of q can reach 2,048, so it goes in as two digits.
        projections = 64 * torch_inner(q >> 6, weights) + torch_inner(q & 63, weights)
        h = torch.cat(expansion.activate(projections.float()), dim=1).to(torch.int8).T
        member = dense(targets.member[block].T.astype(np.int8), np.int8)
        member = np.vstack([member, np.ones(len(q), np.int8)])
        sums = sums + torch_inner(torch.tensor(member, device=device), h).long()
        square = square + torch_inner(h, h).long()
    triangle = square[torch.ones_like(square, dtype=torch.bool).tril()].cpu().numpy()
    gram.entries[:] += Gram.from_triangle(gram.order, triangle.astype(gram.entries.dtype)).entries
    return sums.cpu().numpy()


def _exact_float(rows: int) -> type:
    """Return the smallest float type that holds the Gram of this many rows exactly."""
    return np.float32 if rows <= FLOAT32_ROWS else np.float64


def _planned_bytes(width: int, room: Room) -> int:
    """Return the most that the sums of the room's rows can take, whatever their values.

    It never falls as rows or classes arrive, so the width that it leaves does not depend on
    their order.
    """
    rows, classes = max(room.rows, YOUNG_ROWS), len(room.counts)
    largest = max(2 * int(room.counts.max(initial=0)), YOUNG_ROWS)
    return (
        packed_bytes(triangle_size(width), 2 * PEAK**2 * rows)
        + packed_bytes(classes * width, 2 * PEAK * largest)
        + packed_bytes(width, 2 * PEAK * rows)
        + packed_bytes(classes + 1, rows)
    )


def _fitting_width(room: Room, size: int, most: int) -> int:
    """Return the largest width up to ``most`` at which the room's rows take ``size`` bytes."""
    fitting = base.largest_fitting(most, size, lambda width: _planned_bytes(width, room))
    return max(fitting, min(LEAST_WIDTH, most))
