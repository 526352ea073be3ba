"""What a private release keeps: estimates of each class's mean, and of the rows' covariance.

From noisy class sums ``s``, counts ``n`` and first rows of the Gram ``G``, for rows of length 1:

    mean = s / n,    covariance = G / total - sum s s' / n / sum n

Each estimate carries its variance, and merging averages estimates by their inverse variances. All
here is worked out from sums that already have their noise, so none of it costs privacy.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.errors import SumfitError, expect
from sumfit.limits import MAX_ROWS
from sumfit.linalg import Array, Matrix, inner
from sumfit.linalg.state import State
from sumfit.sums import base
from sumfit.sums.base import Label, Options, Room, Sums, Tally, Targets
from sumfit.sums.expansion import Expansion

LENGTH_SPREAD = 0.1
"""How much the lengths of the classes' means differ, as a share."""
DOUBTFUL = 2.0
"""A class whose sum stands out from the noise by this many deviations counts half."""
LEAST_COUNTED = 0.3
"""The least share of a doubtful class's rows that counts, lest chance make the prior uneven."""
LEAST_STANDING = 0.3
"""No class is taken to stand out from the noise by fewer deviations."""
SHORTEST_MEAN = 0.05
"""The usual length of a class's mean is taken to be at least this."""


class Noisy(NamedTuple):
    """Values with Gaussian noise of this standard deviation."""

    values: Array
    deviation: float

    def over(self, unit: float) -> Self:
        """Divide the values, and their noise, by a unit."""
        return type(self)(self.values / unit, self.deviation / unit)


class Means(NamedTuple):
    """The estimates of the classes' means."""

    values: Array
    variances: Array
    """For each class, the variance of each number in its mean."""
    weights: Array
    """How much each counts in a merge."""


class Covariance(NamedTuple):
    """The first rows, if any, of the covariance within the classes."""

    values: Array
    variances: Array
    """For each row, the variance of each number in it."""

    def plus(self, other: Self) -> Self:
        """Average two estimates by their inverse variances, in the rows that both have."""
        longer, shorter = sorted((self, other), key=lambda part: -len(part.values))
        values, variances = (part.astype(float) for part in longer)
        both = slice(len(shorter.values))
        share = variances[both] / (variances[both] + shorter.variances)
        values[both] += share[:, None] * (shorter.values - values[both])
        variances[both] = share * shorter.variances
        return type(self)(values, variances)


@dataclass(frozen=True, eq=False)
class PrivateMeans(Sums):
    """A private release. It predicts and merges with other releases, but cannot learn."""

    form = "private"
    laws = ("differentially private", "merges with other releases, to rounding")
    default_prior = "tempered"
    can_forget = False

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
        """Estimate it from the classes' noisy counts and sums, and the first rows of their Gram."""
        sums, dim = sums.over(expansion.usual_length), expansion.width
        rows, trust = _estimated_rows(counts, sums)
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
        return cls._rounded(expansion, labels, rows * trust.clip(LEAST_COUNTED), means, covariance)

    @classmethod
    def _rounded(
        cls, expansion: Expansion, labels: Sequence[Label], counts: Array, *parts: Any
    ) -> Self:
        """Build it with each number rounded as a file holds it."""
        whole = np.rint(counts).clip(1, MAX_ROWS).astype(np.int64).tolist()
        means, covariance = (type(p)(*(part.astype(np.float32) for part in p)) for p in parts)
        tally = Tally.of_counts(dict(zip(labels, whole, strict=True)))
        return cls(expansion, tally, means, covariance)

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        raise SumfitError("A private model cannot be started. Learn another, and release that.")

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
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
        covariance = self.covariance.plus(other.covariance)
        return self._pooled(labels, counts, means, means.weights, covariance)

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        labels, counts = [names.get(label, label) for label in self.tally.labels], self.tally.counts
        return self._pooled(labels, counts, self.means, counts, self.covariance)

    def without_classes(self, labels: Collection[Label]) -> Self:
        kept = [n for n, label in enumerate(self.tally.labels) if label not in labels]
        means, counts = Means(*(part[kept] for part in self.means)), self.tally.counts[kept]
        labels = [self.tally.labels[n] for n in kept]
        return self._rounded(self.expansion, labels, counts, means, self.covariance)

    def state(self) -> State:
        arrays = {f"means.{name}": part for name, part in self.means._asdict().items()}
        arrays |= {f"covariance.{name}": part for name, part in self.covariance._asdict().items()}
        return State(dict(vars(self.expansion)), arrays | {"counts": self.tally.counts})

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        expansion, classes = Expansion.from_fields(state.fields, options["seed"]), len(labels)
        counts, dim = state.array("counts", int, classes), expansion.linear
        base.check_counts(counts, sum(counts.tolist()))
        means = Means(
            state.array("means.values", np.float32, classes, dim),
            *(state.array(f"means.{name}", np.float32, classes) for name in Means._fields[1:]),
        )
        noise = state.array("covariance.variances", np.float32, None)
        values = state.array("covariance.values", np.float32, len(noise), dim)
        covariance = Covariance(values, noise)
        expect(expansion.width == dim >= len(noise), "linear features")
        expect(all((part > 0).all() for part in (*means[1:], noise)), "positive variances")
        sizes = (np.abs(part).max(initial=0) for part in (*means[:2], *covariance))
        expect(max(sizes) < 1e12, "estimates that its rows could give")
        return cls._rounded(expansion, labels, counts, means, covariance)

    def _pooled(
        self,
        labels: list[Label],
        counts: Array,
        means: Means,
        shares: Array,
        covariance: Covariance,
    ) -> Self:
        """Average the means that have one label, in proportion to their ``shares``."""

        def summed(values: Array) -> Array:
            return base.sum_by_label(values.astype(float), labels, base.union(labels))

        shares, total = shares.astype(float), summed(shares)
        values = summed(means.values * shares[:, None]) / total[:, None]
        variances = summed(means.variances * shares**2) / total**2
        pooled = Means(values, variances, summed(means.weights))
        return self._rounded(self.expansion, base.union(labels), summed(counts), pooled, covariance)


def _estimated_rows(counts: Noisy, sums: Noisy) -> tuple[Array, Array]:
    """Return how many rows each class has if it has any, and how far to trust that it has.

    Most of the privacy goes to the sums, so a sum's length tells a small class's rows better than
    its count does.
    """
    dim, noise = sums.values.shape[1], sums.deviation**2
    squares, error = np.square(sums.values).sum(axis=1) - dim * noise, noise * (2 * dim) ** 0.5
    lengths = np.sqrt(np.maximum(squares, error))
    usual = float(np.clip(lengths.sum() / max(counts.values.sum(), 1), SHORTEST_MEAN, 1))
    doubts = (LENGTH_SPREAD * lengths) ** 2 + noise * (1 + dim * noise / 2 / lengths**2)
    weights = counts.deviation**-2, usual**2 / doubts
    rows = (weights[0] * counts.values + weights[1] * lengths / usual) / sum(weights)
    standing = np.maximum((squares / error).clip(LEAST_STANDING), counts.values / counts.deviation)
    return rows.clip(np.maximum(lengths, 1)), standing**2 / (standing**2 + DOUBTFUL**2)
