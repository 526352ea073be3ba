"""What a model says about inputs."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sumfit.core.arrays import Array, softmax
from sumfit.core.classes import Label
from sumfit.learners.examples import Examples
from sumfit.learners.model import Model, label_array
from sumfit.learners.settings import whole_number

PIECE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Answers:
    classes: Array
    logits: Array

    @classmethod
    def of(cls, model: Model, examples: Examples) -> Self:
        readout = model.readout()
        scores = [readout.scores(model.embed(piece)) for piece in examples.pieces(PIECE_ROWS)]
        logits = np.concatenate([np.zeros((0, len(model.labels))), *scores]) * readout.sharpness
        return cls(label_array(model.labels), logits)

    def best(self) -> Array:
        return self.classes[self.logits.argmax(axis=1)]

    def probabilities(self) -> Array:
        return softmax(self.logits)

    def top(self, k: int) -> list[list[tuple[Label, float]]]:
        """Each input's ``k`` likeliest labels with their probabilities, best first."""
        k = whole_number("number of top labels", k, 1, 2**31)
        order = np.argsort(-self.logits, axis=1, kind="stable")[:, :k]
        chances = np.take_along_axis(self.probabilities(), order, axis=1)
        rows = zip(self.classes[order].tolist(), chances.tolist(), strict=True)
        return [list(zip(labels, row, strict=True)) for labels, row in rows]
