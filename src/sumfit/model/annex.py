"""What depends on a model's history. It is saved with the sums, and left out of the digest."""

import bz2
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.budget import format_size
from sumfit.core.ledger import ALL, Correction
from sumfit.core.tally import Label, Tally
from sumfit.errors import SumfitError, expect, whole_number
from sumfit.inputs.examples import check_saved_columns
from sumfit.inputs.labels import check_saved_labels
from sumfit.limits import MAX_CLASSES, MAX_ROWS
from sumfit.storage.format import canonical, parse_json

MOST_CLASS_CHANGE = 0.2
ROW_RANGE = (0.75, 4.0)
"""How far a model may move from the one that was calibrated: the share of classes that came or
went, and the rows as a multiple of those it had. `benchmarks/trust.py` measures these edges."""

CORRECTION_BYTES, KEY_BYTES = 32, 40
"""The annex keeps one of each for this many bytes of its share."""

_MOST_TEXT = 2**25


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

    @classmethod
    def from_saved(cls, saved: Any) -> Self:
        size, ranks, values = saved
        ranks = [whole_number("rank", n, 1, whole_number("size", size, 1, MAX_ROWS)) for n in ranks]
        expect(len(ranks) == len(values) > 0 and ranks == sorted(ranks), "quantiles")
        expect(all(type(value) is float for value in values), "quantiles")
        return cls(size, ranks, values)


@dataclass(frozen=True)
class Calibration:
    """What a sample of in-scope rows showed, and what the model was like at the time."""

    rows: int
    class_count: int
    classes: frozenset[Label]
    """The classes of that time that are still there."""

    familiarities: Quantiles
    sharpening: list[float] | None = None
    """The logarithm of the factor on the logits, for a close call and for a clear one."""

    truths: Quantiles | None = None
    """Of the probability given to the true label."""

    def after_change(self, classes: Sequence[Label], rows: int) -> Self | None:
        """For a model that now has these classes and rows. None if it no longer holds there."""
        kept = self.classes.intersection(classes)
        changed = (len(classes) - len(kept)) + (self.class_count - len(kept))
        if changed > MOST_CLASS_CHANGE * max(len(classes), self.class_count):
            return None
        fewest, most = (share * self.rows for share in ROW_RANGE)
        return replace(self, classes=kept) if fewest <= rows <= most else None


@dataclass(frozen=True)
class Annex:
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Column names by role, as in ``Examples``."""

    prior: str | Mapping[Label, float] | None = None
    """None for equal classes, ``"observed"``, or weights by label."""

    calibration: Calibration | None = None
    corrections: tuple[Correction, ...] = ()
    """Oldest first."""

    keys: tuple[str, ...] = ()
    """Hashes of the latest writes' idempotency keys, and of their requests."""

    uncalibrated: tuple[int, ...] = ()
    """The positions among the model's classes of those that came after the calibration."""

    def after_change(self, classes: Sequence[Label], rows: int) -> Self:
        """With nothing left of classes that have gone, nor a calibration that no longer holds."""
        prior = self.prior
        if isinstance(prior, Mapping):
            prior = {label: prior[label] for label in classes if label in prior} or None
        calibration = self.calibration and self.calibration.after_change(classes, rows)
        new = tuple(
            n for n, c in enumerate(classes) if calibration and c not in calibration.classes
        )
        return replace(self, prior=prior, calibration=calibration, uncalibrated=new)

    def relabel(self, names: Mapping[Label, Label], classes: Sequence[Label]) -> Self:
        """Rename some of ``classes``. Those given one name become one."""
        prior, calibration = self.prior, self.calibration
        if isinstance(prior, Mapping):
            weights: dict[Label, float] = defaultdict(float)
            for label in filter(prior.__contains__, classes):
                weights[names.get(label, label)] += prior[label]
            prior = dict(weights)
        if calibration:
            new = {names.get(c, c) for c in classes if c not in calibration.classes}
            calibrated = frozenset(names.get(c, c) for c in calibration.classes) - new
            calibration = replace(calibration, classes=calibrated)
        corrections = tuple(c._replace(label=names.get(c.label, c.label)) for c in self.corrections)
        return replace(self, prior=prior, calibration=calibration, corrections=corrections)

    def within(self, share: int) -> Self:
        """Fit a share of the budget, by dropping the oldest keys and corrections."""
        corrections = self.corrections[-(share // CORRECTION_BYTES) :]
        annex = replace(self, corrections=corrections, keys=self.keys[-(share // KEY_BYTES) :])
        while annex.array.nbytes > share:
            if not annex.corrections:
                raise SumfitError(
                    f"The column names and prior take {format_size(annex.array.nbytes)}, and this "
                    f"budget keeps {format_size(share)} for them. Shorten or drop them, or raise "
                    "the budget."
                )
            annex = replace(annex, corrections=annex.corrections[len(annex.corrections) // 4 + 1 :])
        return annex

    @cached_property
    def array(self) -> Array:
        prior = sorted(self.prior.items()) if isinstance(self.prior, Mapping) else self.prior
        saved: dict[str, Any] = {"columns": self.columns, "prior": prior}
        saved |= {"corrections": self.corrections, "keys": self.keys}
        if own := self.calibration:
            saved |= {
                name: getattr(own, name) for name in ("familiarities", "sharpening", "truths")
            }
            saved["calibrated"] = [own.rows, own.class_count, self.uncalibrated]
        text = canonical({name: value for name, value in saved.items() if value})
        return np.frombuffer(bz2.compress(text.encode(), 1), np.uint8)

    @classmethod
    def from_array(cls, array: Array, tally: Tally, classes: Sequence[Label]) -> Self:
        saved = parse_json(bz2.BZ2Decompressor().decompress(array.tobytes(), _MOST_TEXT))
        keys = tuple(saved.get("keys", ()))
        expect(all(re.fullmatch("[0-9a-f]{24}", key) for key in keys), "idempotency keys")
        calibration = None
        new: tuple[int, ...] = ()
        if "familiarities" in saved:
            # Format 1 does not say what the model was like, so it is taken to be unchanged.
            rows, count, new = saved.get("calibrated", [tally.rows, len(classes), ()])
            new = tuple(whole_number("class", n, 0, len(classes) - 1) for n in new)
            powers, truths = saved.get("sharpening"), saved.get("truths")
            expect(powers is None or [abs(p) < 50 for p in powers] == [True] * 2, "two powers")
            calibration = Calibration(
                whole_number("number of rows", rows, 0, MAX_ROWS),
                whole_number("number of classes", count, 0, MAX_CLASSES),
                frozenset(classes) - {classes[n] for n in new},
                Quantiles.from_saved(saved["familiarities"]),
                powers,
                None if truths is None else Quantiles.from_saved(truths),
            )
        columns, prior = check_saved_columns(saved.get("columns", {})), _prior(saved.get("prior"))
        corrections = _corrections(saved.get("corrections", ()), tally)
        return cls(columns, prior, calibration, corrections, keys, new)


def _prior(saved: Any) -> str | dict[Label, float] | None:
    if saved is None or saved == "observed":
        return saved
    check_saved_labels([label for label, _ in saved])
    expect(saved and all(type(w) is float and 1e-101 < w < 1e110 for _, w in saved), "a prior")
    return dict(saved)


def _corrections(saved: Any, tally: Tally) -> tuple[Correction, ...]:
    corrections = tuple(Correction(*entry) for entry in saved)
    for label, fingerprint, weight in corrections:
        expect(type(label) is type(tally.labels[0]), "a correction's label")
        whole_number("fingerprint", fingerprint, 0, ALL - 1)
        whole_number("weight", weight, 1, MAX_ROWS)
    return corrections
