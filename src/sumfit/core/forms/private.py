"""What a private release keeps: estimates of each class's mean, and of the rows' covariance.

All here is worked out from sums that already have their noise, so none of it costs privacy.
Features are scaled so that a row has length 1.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, State, inner
from sumfit.core.expansion import Expansion
from sumfit.core.forms.noisy_means import Covariance, Means, noisy_readout
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.readout import Readout
from sumfit.core.summary import Summary
from sumfit.core.tally import Label, Tally, Targets, check_counts, spread, union
from sumfit.errors import SumfitError, expect
from sumfit.limits import MAX_ROWS

LENGTH_SPREAD = 0.1
"""How much the lengths of the classes' means differ, as a share."""

DOUBTFUL = 2.0
"""A class whose sum stands out from the noise by this many deviations counts half."""

LEAST_COUNTED = 0.3
"""Of a doubtful class's rows, so that chance does not make the prior uneven."""


class Noisy(NamedTuple):
    values: Array
    deviation: float

    def over(self, unit: float) -> Self:
        return type(self)(self.values / unit, self.deviation / unit)


@dataclass(frozen=True, eq=False)
class PrivateMeans(Summary):
    """Merging averages the estimates, each weighed by how well it is known."""

    form = method = "private"
    laws = ("differentially private", "merges with other releases, to rounding")
    default_prior = "tempered"
    can_learn = can_forget = False

    expansion: Expansion
    tally: Tally
    """Its counts are estimates too."""

    means: Means
    covariance: Covariance

    @classmethod
    def of(
        cls,
        expansion: Expansion,
        labels: Sequence[Label],
        counts: Noisy,
        sums: Noisy,
        products: Noisy,
    ) -> Self:
        """From the classes' counts and sums, and the first rows of the Gram of them all."""
        sums, dim = sums.over(expansion.usual_length), expansion.width
        rows, trust = _rows(counts, sums)
        # A mean is also uncertain for having few rows.
        variances = (sums.deviation / rows) ** 2 + 1 / (2 * dim * rows)
        means = Means(sums.values / rows[:, None], variances, trust / variances)
        covariance = Covariance(products.values, np.zeros(0))
        if width := len(products.values):
            products = products.over(expansion.usual_length**2)
            # In wide memory it also has the rows of any classes that were left out.
            total = max(np.trace(products.values) * dim / width, 1)
            between = inner(means.values.T[:width], sums.values.T)
            between[np.diag_indices(width)] -= (sums.deviation**2 / rows).sum()
            noise = np.full(width, (products.deviation / total) ** 2 + 1 / (dim**2 * total))
            covariance = Covariance(products.values / total - between / rows.sum(), noise)
        return cls._of(expansion, labels, rows * trust.clip(LEAST_COUNTED), means, covariance)

    @classmethod
    def _of(cls, expansion: Expansion, labels: Sequence[Label], counts: Array, *parts: Any) -> Self:
        """With each number as a file holds it."""
        whole = np.rint(counts).clip(1, MAX_ROWS).astype(np.int64).tolist()
        means, covariance = (type(p)(*(own.astype(np.float32) for own in p)) for p in parts)
        return cls(
            expansion, Tally.of_counts(dict(zip(labels, whole, strict=True))), means, covariance
        )

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        raise SumfitError("A private model cannot be started. Learn another, and release that.")

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        raise NotImplementedError("it cannot learn")

    @property
    def dim(self) -> int:
        return self.expansion.dim

    @property
    def width(self) -> int:
        return len(self.covariance.values)

    def add(self, other: Self, weight: int = 1) -> Self:
        means = Means(*map(np.concatenate, zip(self.means, other.means, strict=True)))
        labels = [*self.tally.labels, *other.tally.labels]
        counts = np.append(self.tally.counts, other.tally.counts)
        return self._pooled(
            labels, counts, means, means.weights, self.covariance.plus(other.covariance)
        )

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        labels, counts = [names.get(label, label) for label in self.tally.labels], self.tally.counts
        return self._pooled(labels, counts, self.means, counts, self.covariance)

    def without_classes(self, labels: Collection[Label]) -> Self:
        kept = [n for n, label in enumerate(self.tally.labels) if label not in labels]
        means, counts = Means(*(own[kept] for own in self.means)), self.tally.counts[kept]
        labels = [self.tally.labels[n] for n in kept]
        return self._of(self.expansion, labels, counts, means, self.covariance)

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        readout = noisy_readout(self.expansion, self.means, self.tally.counts, self.covariance)
        return replace(readout, weights=readout.weights / self.expansion.usual_length)

    def state(self) -> State:
        arrays = {f"means.{name}": own for name, own in self.means._asdict().items()}
        arrays |= {f"covariance.{name}": own for name, own in self.covariance._asdict().items()}
        return State(dict(vars(self.expansion)), arrays | {"counts": self.tally.counts})

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        expansion, classes = Expansion.from_fields(state.fields, options["seed"]), len(labels)
        counts, dim = state.array("counts", int, classes), expansion.linear
        check_counts(counts, sum(counts.tolist()))
        means = Means(
            state.array("means.values", np.float32, classes, dim),
            *(state.array(f"means.{name}", np.float32, classes) for name in Means._fields[1:]),
        )
        noise = state.array("covariance.variances", np.float32, None)
        covariance = Covariance(
            state.array("covariance.values", np.float32, len(noise), dim), noise
        )
        expect(expansion.width == dim >= len(noise), "linear features")
        expect(all((own > 0).all() for own in (*means[1:], noise)), "positive variances")
        sizes = (np.abs(own).max(initial=0) for own in (*means[:2], *covariance))
        expect(max(sizes) < 1e12, "estimates that its rows could give")
        return cls._of(expansion, labels, counts, means, covariance)

    def _pooled(
        self,
        labels: list[Label],
        counts: Array,
        means: Means,
        shares: Array,
        covariance: Covariance,
    ) -> Self:
        """The means that have one label are averaged, in proportion to their ``shares``."""

        def summed(values: Array) -> Array:
            return spread(values.astype(float), labels, union(labels))

        shares, total = shares.astype(float), summed(shares)
        values = summed(means.values * shares[:, None]) / total[:, None]
        pooled = Means(
            values, summed(means.variances * shares**2) / total**2, summed(means.weights)
        )
        return self._of(self.expansion, union(labels), summed(counts), pooled, covariance)


def _rows(counts: Noisy, sums: Noisy) -> tuple[Array, Array]:
    """How many rows each class has if it has any, and how far to trust that it has.

    Most of the privacy goes to the sums, so a sum's length tells a small class's rows better than
    its count does.
    """
    dim, noise = sums.values.shape[1], sums.deviation**2
    squares, error = np.square(sums.values).sum(axis=1) - dim * noise, noise * (2 * dim) ** 0.5
    lengths = np.sqrt(np.maximum(squares, error))
    usual = float(np.clip(lengths.sum() / max(counts.values.sum(), 1), 0.05, 1))
    doubts = (LENGTH_SPREAD * lengths) ** 2 + noise * (1 + dim * noise / 2 / lengths**2)
    weights = counts.deviation**-2, usual**2 / doubts
    rows = (weights[0] * counts.values + weights[1] * lengths / usual) / sum(weights)
    standing = np.maximum((squares / error).clip(0.3), counts.values / counts.deviation)
    return rows.clip(np.maximum(lengths, 1)), standing**2 / (standing**2 + DOUBTFUL**2)
