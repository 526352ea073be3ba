"""The root of every estimator: a scikit-learn face on an immutable model."""

from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from sumfit.core.arrays import Array
from sumfit.errors import SumfitError
from sumfit.learners.examples import Examples
from sumfit.learners.inputs import examples_of
from sumfit.learners.model import Model
from sumfit.learners.pareto.model import ParetoModel
from sumfit.storage.files import PathLike

M = TypeVar("M", Model, ParetoModel)


class ModelEstimator(BaseEstimator, Generic[M]):
    """Each mutating method swaps in a new ``model_`` last, so a failure changes nothing."""

    backbone: Any
    device: str | None
    model_: M

    def save(self, path: PathLike) -> Self:
        """Write the model to a file, atomically. ``sumfit.load`` opens it."""
        self._continued().save(path)
        return self

    @property
    def n_features_in_(self) -> int:
        return self._model().dim

    @property
    def feature_names_in_(self) -> Array:
        if "features" not in self._model().columns:
            raise AttributeError("The model learned rows without column names.")
        return np.array(self.model_.columns["features"], object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _continued(self) -> M:
        """The model under the estimator's present parameters, or a refusal if it cannot be."""
        raise NotImplementedError

    def _model(self) -> M:
        if not hasattr(self, "model_"):
            raise NotFittedError(
                f"This {type(self).__name__} has learned nothing yet. Call fit or partial_fit."
            )
        if self.model_.device != self.device:
            self.model_ = replace(self.model_, device=self.device)
        return self.model_

    def _examples(self, model: M | None, X: Any, labels: list[Any] | None = None) -> Examples:
        reads = "any" if callable(self.backbone) else model.reads if model else None
        return replace(examples_of(X, reads), labels=labels)

    def _model_of(self, other: Any, family: type) -> M:
        if not isinstance(other, family):
            raise SumfitError(
                f"Expected another {type(self).__name__}, not a {type(other).__name__}. "
                "Open a file with sumfit.load first."
            )
        return other._model()  # type: ignore[attr-defined]
