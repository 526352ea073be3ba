"""What depends on a model's history. It is saved with the sums, and left out of the digest."""

import bz2
import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.budget import format_size
from sumfit.core.classes import Label
from sumfit.errors import SumfitError
from sumfit.storage.format import canonical

_MOST_TEXT = 2**25


class Correction(NamedTuple):
    """What it takes to undo a correction. It plays no part in predicting."""

    label: Label
    fingerprint: int
    weight: int


class Quantiles(NamedTuple):
    """Some of a sample's order statistics: the value at each rank, counting from 1."""

    size: int
    ranks: list[int]
    values: list[float]

    @classmethod
    def of(cls, sample: Array) -> Self:
        ranks = np.unique(np.geomspace(1, len(sample), 96).astype(int))
        values = np.sort(sample)[ranks - 1]
        # Short in JSON, and rounded down so that no promise is broken by it.
        short = [float(f"{value - 1e-4 * abs(value):.5g}") for value in values]
        return cls(len(sample), ranks.tolist(), short)

    def below(self, share: float) -> float:
        """A value that at most this share of fresh draws fall below, on average."""
        usable = np.searchsorted(self.ranks, share * (self.size + 1) + 1e-9, side="right")
        return self.values[usable - 1] if usable else -np.inf


@dataclass(frozen=True)
class Annex:
    columns: dict[str, Any] = field(default_factory=dict)
    """Column names by role, as in ``Examples``."""

    prior: str | list[tuple[Label, float]] | None = None
    """None for equal classes, ``"observed"``, or weights by label."""

    sharpening: list[float] | None = None
    """The logarithm of the factor on the logits, for a close call and for a clear one."""

    truths: Quantiles | None = None
    """Of the probability given to the true label, in the calibration sample."""

    familiarities: Quantiles | None = None
    corrections: tuple[Correction, ...] = ()

    keys: tuple[str, ...] = ()
    """Hashes of the latest writes' idempotency keys."""

    def array(self) -> Array:
        present = {name: value for name, value in vars(self).items() if value}
        return np.frombuffer(bz2.compress(canonical(present).encode(), 1), np.uint8)

    @classmethod
    def from_array(cls, array: Array) -> Self:
        saved = json.loads(bz2.BZ2Decompressor().decompress(array.tobytes(), _MOST_TEXT))
        for name in saved.keys() & {"truths", "familiarities"}:
            saved[name] = Quantiles(*saved[name])
        saved["corrections"] = tuple(Correction(*c) for c in saved.get("corrections", []))
        if not isinstance(saved.get("columns", {}), dict):
            raise TypeError("columns must be named by role")
        return cls(**saved | {"keys": tuple(saved.get("keys", []))})

    def within(self, share: int) -> Self:
        """Fit a share of the budget. The oldest corrections give way, and become permanent."""
        annex = replace(
            self, corrections=self.corrections[-(share // 32) :], keys=self.keys[-(share // 40) :]
        )
        while (size := annex.array().nbytes) > share:
            if not annex.corrections:
                raise SumfitError(
                    f"The column names and prior take {format_size(size)}, and this budget keeps "
                    f"{format_size(share)} for them. Shorten or drop them, or raise the budget."
                )
            annex = replace(annex, corrections=annex.corrections[len(annex.corrections) // 4 + 1 :])
        return annex
