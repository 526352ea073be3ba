"""How much each task's rows count when a model is solved, and what that does to each class."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.tally import Label

LEAST_WEIGHT = 2.0**-20
"""No task weighs less when solving, so that every class keeps a place in the readout."""

RULED_OUT = -1e4
"""Added to the logit of a class that only tasks of no preference have."""


def shares_of(masses: Mapping[Label, float], chosen: Mapping[Label, float]) -> dict[Label, float]:
    """A task with none chosen gets its share of the rows, and the chosen split the rest."""
    total = sum(masses.values())
    shares = {name: mass / total for name, mass in masses.items()}
    chosen = {name: value for name, value in chosen.items() if name in shares}
    if not any(chosen.values()):
        return shares
    scale = sum(shares[name] for name in chosen) / sum(chosen.values())
    return shares | {name: value * scale for name, value in chosen.items()}


def to_effective_rows(weights: Array, rows: Array) -> Array:
    """The weights, scaled so that the rows add up to as many equal ones as would say as much."""
    weights = weights / weights.max()
    return weights * (weights @ rows) / (np.square(weights) @ rows)


class Weights(NamedTuple):
    """By task, oldest first. A row weighs the product of its task's preference and freshness."""

    rows: Array
    preference: Array
    freshness: Array

    @classmethod
    def of(
        cls, rows: Mapping[Label, int], chosen: Mapping[Label, float], half_life: float | None
    ) -> Self:
        sizes, preference = np.array([*rows.values()], float), np.ones(len(rows))
        if chosen:
            shares = [
                0 if chosen.get(k) == 0 else own for k, own in shares_of(rows, chosen).items()
            ]
            preference = np.array(shares) * sizes.sum() / sum(shares) / sizes
        ages = (np.flatnonzero(preference)[-1] - np.arange(len(rows))).clip(0)
        return cls(sizes, preference, 0.5 ** np.minimum(ages / (half_life or np.inf), 1000))

    @property
    def of_a_row(self) -> Array:
        """The heaviest is 1."""
        weights = self.preference * self.freshness
        return weights / weights.max()

    @property
    def heaviest(self) -> int:
        """The position of the latest task whose rows weigh most."""
        return int(np.flatnonzero(self.of_a_row > 0.999)[-1])

    def for_solving(self) -> Array:
        return to_effective_rows(self.of_a_row.clip(LEAST_WEIGHT), self.rows)

    def of_classes(self, counts: Array) -> tuple[Array, Array]:
        """From each task's rows by class: what a class's count is multiplied by in its prior, and
        what is added to its logit.

        A class gains or loses by how much more its rows weigh than those of all classes do. One
        that has stopped coming also fades as its latest rows do, and the faster the more of its
        rows would have come since. So a rare class is not starved for having missed a few tasks.
        """
        plain, rows = counts.sum(axis=0), self.rows * self.preference
        counts = counts * self.preference[:, None]
        preferred, latest = counts.sum(axis=0), len(rows) - 1 - (counts[::-1] > 0).argmax(axis=0)
        # One more row, of the usual age, steadies the classes that have few.
        usual = preferred * (self.freshness @ rows) / rows.sum()
        gain = preferred / plain * (self.freshness @ counts + 1) / (usual + 1)
        until = np.cumsum(rows)[latest].clip(1e-300)
        missed = preferred / until * (rows.sum() - until).clip(0)
        faded = np.log(self.freshness[latest]) * np.log1p(missed)
        logits = np.log(gain.clip(1e-300, 1)) + faded
        return gain.clip(1), np.where(preferred > 0, logits.clip(RULED_OUT / 2), RULED_OUT)
