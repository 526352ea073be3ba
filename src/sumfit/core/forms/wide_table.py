"""Wide memory for tables: one Gram of the features of a frozen column encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, State, dense, random_words
from sumfit.core.cells import Sample, Term, column_of, term_of
from sumfit.core.column_encoder import ColumnEncoder, Waves
from sumfit.core.expansion import PEAK
from sumfit.core.forms.scoring import Inverse, Problem
from sumfit.core.forms.table_form import TableForm
from sumfit.core.forms.table_readout import NOT_EXPORTED, CurvedReadout, curved_label_readout
from sumfit.core.forms.wide import WideSums
from sumfit.core.graph import Value
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.readout import Readout
from sumfit.core.summary import EXACT_LAWS
from sumfit.core.tally import Label, Targets
from sumfit.core.yardstick import Yardstick
from sumfit.errors import SumfitError, expect, whole_number
from sumfit.limits import MAX_WIDTH

FEATURE_SCALE = PEAK / 2
"""About the deviation of a ramp, of a wave, or of an indicator that is on half the time."""

RAMP, INDICATOR, WAVE = range(3)


@dataclass(frozen=True, eq=False)
class TableExpansion:
    """``width`` features of rows. Feature j never depends on ``width``.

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
        kinds = np.append(self.plain[0], np.full(len(self.waves.groups), WAVE))[self.order]
        return kinds, np.append(self.plain[1], self.waves.groups)[self.order] * (WAVE + 1) + kinds


@dataclass(frozen=True, eq=False)
class WideTableSums(TableForm, WideSums):
    form = "wide table"
    laws = (*EXACT_LAWS, "among models that share its column encoder")

    expansion: TableExpansion  # type: ignore[assignment]

    @classmethod
    def for_table(cls, sample: Sample, options: Mapping[str, Any], room: int | None) -> Self:
        return cls._empty(
            TableExpansion(ColumnEncoder.of(*sample), 0, options["seed"]), options, room
        )

    def emptied(self, options: Mapping[str, Any], room: int | None) -> Self:
        return self._empty(self.expansion, options, room)

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        expect(state.fields["seed"] == options["seed"], "one seed throughout")
        width = whole_number("width", state.fields["width"], 1, MAX_WIDTH)
        encoder = ColumnEncoder.from_state(state, cls.saved_dim(state.fields))
        return cls._loaded(TableExpansion(encoder, width, options["seed"]), state, labels)

    def state(self) -> State:
        fields = {"dim": self.dim, "seed": self.expansion.seed, "width": self.width}
        return State(fields, self._arrays() | self.expansion.encoder.arrays())

    @property
    def frozen(self) -> str:
        parts = (
            array.astype("<f8").tobytes() for array in self.expansion.encoder.arrays().values()
        )
        return sha256(b"".join(parts)).hexdigest()[:12]

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        return super().update(rows, targets, weight, CPU)  # torch has only embeddings' features

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        features, problem = self._regression()
        return CurvedReadout.of(features, problem, problem.tuned())

    def solve_multilabel(self, kernel: Kernel = CPU, tuned: bool = True) -> Readout:
        return curved_label_readout(*self._regression())

    @classmethod
    def yardstick(cls, tasks: Sequence[Self], labels: Sequence[Label]) -> Yardstick:
        whole = cls.weighed(tasks, np.ones(len(tasks)))
        rows, total = whole.tally.rows, whole.tally.total
        variances = whole._diagonal() / rows - np.square(total / rows)
        return Yardstick.of_columns(
            lambda task: task.tally.sums[:, : whole.width], tasks, variances, len(labels)
        )

    @property
    def _own_bytes(self) -> int:
        return sum(8 * (array.size + 8) for array in self.expansion.encoder.arrays().values())

    def _regression(self) -> "tuple[CentredFeatures, Problem]":
        tally, (kinds, groups) = self.tally, self.expansion.kinds_and_groups()
        origin, gram = tally.total / tally.rows, self.gram().copy(np.float64)
        gram.accumulate(origin[None], -float(tally.rows))
        invert = partial(Inverse.of_square, gram.lower() / FEATURE_SCALE**2)
        means = (tally.sums / tally.counts[:, None] - origin) / FEATURE_SCALE
        problem = Problem(
            invert, means, tally.counts, tally.rows, groups, kinds, np.zeros(self.width, bool)
        )
        return CentredFeatures(self.expansion, origin), problem


@dataclass(frozen=True, eq=False)
class CentredFeatures:
    expansion: TableExpansion
    origin: Array

    def __call__(self, x: Matrix) -> Array:
        features = self.expansion.expand(dense(x))
        return (features - self.origin) / FEATURE_SCALE

    def export(self, x: Value) -> Value:
        own = self.expansion
        if (term_of(own.encoder.keys) != Term.GAP).any():
            raise SumfitError(NOT_EXPORTED)
        return (own.encoder.export(x, own.waves).columns(own.order) - self.origin) / FEATURE_SCALE
