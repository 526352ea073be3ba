"""What an adapted encoder knows of its training: the rows that it saw, and how new ones fared.

For a row's embedding ``u``, of ``dim`` numbers and unit length::

    sketch(u) = S u / sqrt(16)        S is a fixed (16, dim) matrix of random signs
    u was trained on    if |sketch(u) - s| <= SAME_ROW for some s of ``sketches``, (rows, 16)
    u is alike          if u . m >= least_cosine for some m of ``means``, (classes, dim)
"""

import base64
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.encoders import settings_in
from sumfit.errors import expect, whole_number
from sumfit.limits import MAX_COLUMNS, MAX_ROWS
from sumfit.linalg import Array, Matrix, blocks, inner, random_uniform, unit_rows

RECORD_FILE = "adaptation.json"

ALIKE, TRAINED = EXPOSURES = 1, 2
"""What an adapted encoder has seen of a row: others like it, or the row itself."""
SKETCH_NUMBERS = 16
SAME_ROW = 0.005
"""Sketches this close are of one row. Half precision moves one a tenth as far."""
ALIKE_SHARE = 0.8
"""A row is alike if it is as near a class's mean as this share of the held-out rows were."""
ALIKE_BY_CHANCE = 0.25
"""In unrelated sets of texts, up to this share of the rows were alike."""


class Adaptation(NamedTuple):
    """What a model records of its encoder's training.

    Training draws the rows of a class together, and a new row that is misread lands among another
    class's. So the sums make that task look easier than it is, and a model goes by these figures.
    """

    rows: int
    accuracy: float
    """The accuracy on held-out rows."""
    lead: float
    """The ``Readout.lead`` at which confidence matched that accuracy."""

    @classmethod
    def from_record(cls, record: Any) -> Self:
        """Return the figures that a file records, with each checked."""
        rows, accuracy, lead = cls(**record)
        expect(type(accuracy) is float and 0 <= accuracy <= 1, "an adaptation's accuracy")
        expect(type(lead) is float and 1e-12 < lead < 1e12, "an adaptation's lead")
        return cls(whole_number("number of rows", rows, 1, MAX_ROWS), accuracy, lead)


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """What an adapted encoder's folder records of its training."""

    adaptation: Adaptation
    sketches: Array
    """A few projections of each row's embedding, by which it is known again after any rounding."""
    means: Array
    """The direction of each class."""
    least_cosine: float

    @classmethod
    def of(cls, adaptation: Adaptation, trained: Array, sums: Array, held: Array) -> Self:
        """Make the record from the embeddings trained on, their class sums, and those held out."""
        sketches = np.unique(_sketched(unit_rows(trained)).astype("<f2"), axis=0)
        means = unit_rows(sums).astype("<f2")
        least = np.quantile(inner(unit_rows(held), means).max(axis=1), 1 - ALIKE_SHARE)
        return cls(adaptation, sketches, means, round(float(least), 4))

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Return the record in an encoder's folder, or None if the encoder was not adapted."""
        if not (folder / RECORD_FILE).is_file():
            return None
        saved = settings_in(folder, RECORD_FILE)
        dim = whole_number("dim", saved["dim"], 1, MAX_COLUMNS)
        sketches, means = (
            np.frombuffer(base64.b64decode(saved[name]), "<f2").reshape(-1, width)
            for name, width in [("sketches", SKETCH_NUMBERS), ("means", dim)]
        )
        adaptation = Adaptation.from_record(saved["adaptation"])
        return cls(adaptation, sketches, means, float(saved["least_cosine"]))

    def save(self, folder: Path, report: dict[str, Any]) -> None:
        """Write the record into an encoder's folder, with a ``report`` for people to read."""
        saved: dict[str, Any] = {"report": report, "adaptation": self.adaptation._asdict()}
        saved |= {"dim": self.means.shape[1], "least_cosine": self.least_cosine}
        for name in ("sketches", "means"):
            saved[name] = base64.b64encode(getattr(self, name).tobytes()).decode()
        (folder / RECORD_FILE).write_text(json.dumps(saved, indent=2) + "\n")

    def exposure(self, x: Matrix) -> Array:
        """Return ``TRAINED``, ``ALIKE`` or 0 for each row. Any cells come before its embedding."""
        found = np.zeros(x.shape[0], np.int8)
        for rows in blocks(len(found), 1024):
            unit = unit_rows(x[rows, -self.means.shape[1] :])
            distances = self._tree.query(_sketched(unit), distance_upper_bound=SAME_ROW)[0]
            is_alike = inner(unit, self.means).max(axis=1) >= self.least_cosine
            found[rows] = np.where(np.isfinite(distances), TRAINED, np.where(is_alike, ALIKE, 0))
        return found

    @cached_property
    def _tree(self) -> Any:
        """An index of the sketches, for finding the nearest."""
        from scipy.spatial import KDTree

        return KDTree(self.sketches)


def _sketched(unit: Array) -> Array:
    """Return the sketches of unit rows, which lie about as far apart as the rows do."""
    signs = np.sign(random_uniform(0, "sketch", SKETCH_NUMBERS, unit.shape[1]) - 0.5)
    return inner(unit, signs) / SKETCH_NUMBERS**0.5
