"""Rows that are kept out of training, and what they tell of an encoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize_scalar

from sumfit.core.arrays import Array, scatter_keys
from sumfit.core.forms import Settings
from sumfit.core.readout import Softened
from sumfit.core.tally import Label
from sumfit.data.columns import EMBEDDINGS
from sumfit.data.examples import Examples
from sumfit.display import counted
from sumfit.encoders.kinds import VECTOR
from sumfit.errors import SumfitError
from sumfit.model import learning
from sumfit.model.answers import Predictor
from sumfit.model.model import Model

LEAST_HELD, MOST_HELD = 200, 500
"""A tenth of the inputs are held out, within these bounds, but never more than a fifth."""

FEWEST_HELD = 10
SOFTEST = 0.01


class Split(NamedTuple):
    """The positions of the rows to train on, and of those held out. Equal rows count once."""

    trained: Array
    held: Array

    @classmethod
    def of(cls, x: Array, labels: Sequence[Label], seed: int) -> Self:
        """Each class gives its share, and keeps a row. No input is on both sides."""
        inputs = np.unique(x.astype(np.float16), axis=0, return_inverse=True)[1].ravel()
        classes = np.unique(list(map(str, labels)), return_inverse=True)[1]
        rows = np.unique(np.column_stack([inputs, classes]), axis=0, return_index=True)[1]
        rows = np.random.default_rng(seed).permutation(rows)
        rows = rows[np.argsort(classes[rows], kind="stable")]
        spare = rows[1:][np.diff(classes[rows]) == 0]
        count = min(int(np.clip(len(rows) // 10, LEAST_HELD, MOST_HELD)), len(rows) // 5)
        chosen = spare[np.argsort(scatter_keys(np.arange(len(spare))))[:count]]
        if len(chosen) < FEWEST_HELD:
            raise SumfitError(
                f"Of {counted(len(rows), 'distinct row')} in {counted(classes.max() + 1, 'class')}"
                ", too few can be held out to test an adapted encoder. That takes "
                f"{5 * FEWEST_HELD} rows, and several to a class. Give more, or do not adapt."
            )
        is_held = np.isin(inputs[rows], inputs[chosen])
        return cls(np.sort(rows[~is_held]), np.sort(rows[is_held]))


@dataclass(frozen=True, eq=False)
class HeldOutTest:
    """A default model of the trained rows' embeddings, and the held-out rows to put to it."""

    model: Model
    x: Array
    truths: list[set[Label]]

    @classmethod
    def of(cls, x: Array, labels: Sequence[Label], split: Split) -> Self:
        rows = Examples(VECTOR, x[split.trained], [labels[row] for row in split.trained])
        blank = Model(settings=Settings.of(), asked_columns=EMBEDDINGS)
        model = learning.learn(blank, [rows], as_typed=True).model
        truths = [set(labels[row] if model.multilabel else [labels[row]]) for row in split.held]
        return cls(model, x[split.held], truths)

    def score(self) -> float:
        """Accuracy or, with several labels to a row, micro-F1."""
        pairs = list(zip(self.truths, self._answered(1)[0], strict=True))
        return (
            2 * sum(len(a & b) for a, b in pairs) / max(sum(len(a) + len(b) for a, b in pairs), 1)
        )

    def honest_lead(self) -> float:
        """The readout's lead under which its confidence best predicts being right, by log loss."""

        def loss(power: float) -> float:
            answers, sure = self._answered(np.exp(power))
            right = np.array([a == b for a, b in zip(answers, self.truths, strict=True)])
            # One more row that is half wrong keeps a flawless few from vouching for certainty.
            right = (right * len(sure) + 0.5) / (len(sure) + 1)
            return -(right * np.log(sure + 1e-9) + (1 - right) * np.log(1 - sure + 1e-9)).sum()

        power = minimize_scalar(loss, bounds=(np.log(SOFTEST), 0), options={"xatol": 0.02}).x
        return float(np.exp(power) * self.model.readout().lead)

    def _answered(self, factor: float) -> tuple[list[set[Label]], Array]:
        """The labels that each held-out row is given, and the confidence in them."""
        readout = Softened(self.model.readout(), factor)
        answers = replace(Predictor.of(self.model), readout=readout).answer_vectors(self.x)
        best = answers.best().tolist()
        return [set(own if self.model.multilabel else [own]) for own in best], answers.confidence()
