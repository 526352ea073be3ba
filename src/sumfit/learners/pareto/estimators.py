"""Regression and classification for tasks that conflict."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.arrays import Array, softmax
from sumfit.core.pareto.losses import Loss
from sumfit.learners.examples import Examples
from sumfit.learners.inputs import column_names, labels_of
from sumfit.learners.model import label_array
from sumfit.learners.pareto.estimator import ParetoEstimator
from sumfit.learners.pareto.model import logits_of


class ParetoRegressor(RegressorMixin, ParetoEstimator):
    """Linear regression on a fixed basis, with a preference for each task.

    Parameters
    ----------
    basis:
        None, ``"poly:DEGREE"``, ``"fourier:COUNT"``, ``"radial:COUNT"`` or a scikit-learn
        transformer. One that is not fitted is fitted on the first rows, and then stays fixed.
    ridge:
        Adds ``ridge |coef|^2`` to each output's mean loss.
    loss:
        ``"squared"``, ``"huber:DELTA"`` or a ``sumfit.Loss``.
    decay:
        Multiplies the weight of earlier unnamed batches whenever another arrives.
    anchor:
        Where a bound touches its loss: at the ``"joint"`` minimiser of the batch and the past, or
        at the batch's ``"own"``.
    backbone, device:
        As in ``Classifier``.
    """

    def predict(self, X: Any) -> Array:
        scores = self._scores(X)
        return scores[:, 0] if self.model_.space.flat else scores

    def _with_targets(self, examples: Examples, y: Any) -> Examples:
        values = check_array(
            y, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, ensure_min_samples=0
        )
        names = column_names(y)
        if not names:
            return replace(examples, values=values)
        return replace(examples, values=values, columns={**examples.columns, "values": names})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class ParetoClassifier(ClassifierMixin, ParetoEstimator):
    """Logistic regression with a preference for each task, through quadratic upper bounds.

    The parameters are those of ``ParetoRegressor``, with ``"logistic"`` as the loss. All classes
    must be known at the first call.
    """

    def __init__(
        self,
        basis: Any = None,
        ridge: float = 0.0,
        loss: str | Loss = "logistic",
        decay: float = 1.0,
        anchor: str = "joint",
        backbone: BackboneSpec | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(basis, ridge, loss, decay, anchor, backbone, device)

    @property
    def classes_(self) -> Array:
        return label_array(self._model().space.classes)

    def decision_function(self, X: Any) -> Array:
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict_proba(self, X: Any) -> Array:
        return softmax(logits_of(self._scores(X)))

    def predict(self, X: Any) -> Array:
        return self.classes_[logits_of(self._scores(X)).argmax(axis=1)]

    def _with_targets(self, examples: Examples, y: Any) -> Examples:
        return replace(examples, labels=labels_of(y))
