"""The calls that ask a classifier questions, whether it is in memory or in a store."""

from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.classes import Label
from sumfit.learners.answers import Answers
from sumfit.learners.settings import whole_number


class Answering:
    def _answers(self, X: Any) -> Answers:
        raise NotImplementedError

    def predict(self, X: Any, abstain: float | None = None) -> Array:
        """Each input's likeliest label or, in a multi-label model, its list of labels.

        With ``abstain``, the share of in-scope input that may be lost, inputs that seem out of
        scope get None. That needs ``calibrate``.
        """
        answers = self._answers(X)
        if abstain is None:
            return answers.best()
        return np.where(answers.abstains(abstain), np.array(None), answers.best())

    def predict_proba(self, X: Any) -> Array:
        """Probabilities, with a column for each of ``classes_``."""
        return self._answers(X).probabilities()

    def decision_function(self, X: Any) -> Array:
        """Logits. With two classes there is one, for the second, as scikit-learn expects."""
        answers = self._answers(X)
        binary = len(answers.classes) == 2 and not answers.predictor.multilabel
        return answers.logits[:, 1] - answers.logits[:, 0] if binary else answers.logits

    def top_k(self, X: Any, k: int = 3) -> list[list[tuple[Label, float]]]:
        """For each input, its ``k`` likeliest ``(label, probability)`` pairs, best first."""
        return self._answers(X).top(k)

    def predict_sets(self, X: Any, coverage: float = 0.95) -> list[list[Label]]:
        """For each input, labels that include the true one this often. Needs ``calibrate``."""
        return self._answers(X).sets(coverage)

    def out_of_scope(self, X: Any) -> Array:
        """A score that is higher the less an input is like any class."""
        return -self._answers(X).familiarity

    def worth_labelling(self, X: Any, count: int = 10) -> Array:
        """The positions of the inputs whose answers are closest to changing."""
        margins = self._answers(X).margins()
        return np.argsort(margins, kind="stable")[: whole_number("count", count, 1, 2**62)]
