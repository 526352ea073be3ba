"""What all the estimators share: scikit-learn's conventions around an immutable model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from sumfit.data.columns import EMBEDDINGS
from sumfit.errors import SumfitError
from sumfit.linalg import Array
from sumfit.model import M, Outcome, warn_of
from sumfit.storage.format import version_of
from sumfit.storage.places import Files, PathLike


class ModelEstimator(BaseEstimator, Generic[M]):
    """Each method that changes it swaps in a new ``model_`` last, so a failure changes nothing."""

    _model_type: ClassVar[Any]
    backbone: Any
    device: str | None
    model_: M

    _versions: Mapping[str, bytes] = {}
    """By path, what each file held when this model was last loaded from it or saved to it."""
    _origin: str | None = None
    """The path that it was loaded from."""

    def save(self, path: PathLike, force: bool = False) -> Self:
        """Write the model to a file, atomically. ``sumfit.load`` opens it.

        Args:
            path: The file to write or replace.
            force: Replace it even if it has changed since this model was loaded from it or saved
                to it. That loses the change: rows that were forgotten there come back.

        Returns:
            This estimator.
        """
        self._model()  # which raises if it is not fitted
        files, data, real = Files(), self._model_to_change().to_bytes(), os.path.realpath(path)

        def unless_changed() -> tuple[bytes, None]:
            found = files.version(path)
            # A file that this model only wrote may have been moved away, as checkpoints are.
            unchanged = found in (self._versions.get(real, found), version_of(data))
            if not (force or unchanged or (found is None and real != self._origin)):
                raise SumfitError(
                    f"{path} has changed since this model was loaded or saved, and saving would "
                    "undo that change. Load it again and repeat your own, or pass force=True."
                )
            return data, None

        files.edit(path, unless_changed)
        self._versions = {**self._versions, real: version_of(data)}
        return self

    @property
    def n_features_in_(self) -> int:
        """How many numbers a row has, once it is embedded."""
        return self._model().dim

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns, if the model learned from a table that had them."""
        if "features" not in self._model().columns:
            raise AttributeError("The model learned rows without column names.")
        return np.array(self.model_.columns["features"], object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = hasattr(self, "columns") and self.columns != EMBEDDINGS
        return tags

    @property
    def _asked_columns(self) -> Any:
        """The parameter ``columns``, or None for a paper's head, which has none."""
        return getattr(self, "columns", None)

    def _settings(self) -> Any:
        """Return the estimator's present parameters, checked."""
        raise NotImplementedError

    def _model(self) -> M:
        """Return the fitted model to read from, or raise ``NotFittedError``."""
        if not hasattr(self, "model_"):
            raise NotFittedError(
                f"This {type(self).__name__} has learned nothing yet. Call fit or partial_fit."
            )
        if self.model_.device != self.device:
            self.model_ = replace(self.model_, device=self.device)
        return self.model_

    def _blank_model(self) -> M:
        """Return a model with no rows and the present parameters."""
        settings = self._settings()
        model = self._model_type(settings=settings, backbone=self.backbone, device=self.device)
        return model.with_asked_columns(self._asked_columns)

    def _model_to_change(self) -> M:
        """Return the model or a blank one, or raise if the parameters no longer match it."""
        if not hasattr(self, "model_"):
            return self._blank_model()
        return self._under_parameters(self._model())

    def _under_parameters(self, model: M) -> M:
        """Return a model with the present parameters, or raise if it cannot take them."""
        model = model.with_settings(self._settings()).with_backbone(self.backbone)
        return model.with_asked_columns(self._asked_columns)

    def _change(
        self, operation: Callable[[M], Outcome[M]], creates: bool = False
    ) -> dict[str, Any]:
        """Apply an operation, and return its facts. One that ``creates`` takes a blank model."""
        if not creates:
            self._model()
        outcome = warn_of(operation(self._model_to_change()))
        if not outcome.is_dry_run:
            self.model_ = outcome.model
        return outcome.facts

    def _start_again(self, operation: Callable[[M], Outcome[M]]) -> Self:
        """Replace the model with what an operation makes of a blank one."""
        self.model_ = warn_of(operation(self._blank_model())).model
        self._versions = {}
        return self

    def _adopt(self, model: M, path: PathLike | None = None, version: bytes = b"") -> Self:
        """Take on the model that was loaded from a file, whose settings the parameters are."""
        self.backbone, self.device = model.encoder and model.encoder.spec, model.device
        self.model_ = model.with_settings(self._settings())
        if path is not None:
            self._origin = os.path.realpath(path)
            self._versions = {self._origin: version}
        return self
