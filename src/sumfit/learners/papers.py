"""The heads of the ACIL and RanPAC papers, on a frozen backbone."""

from typing import Any, cast

import numpy as np
from sklearn.base import TransformerMixin

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.arrays import Array
from sumfit.core.linear import Linear
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.answers import PIECE_ROWS
from sumfit.learners.estimator import StreamEstimator
from sumfit.learners.settings import Settings

ABLATIONS = {None: "ranpac", "linear": "ranpac-linear", "ncm": "ranpac-ncm"}


class _PaperHead(TransformerMixin, StreamEstimator):
    def transform(self, X: Any) -> Array:
        """The features ``H`` that the head is linear in."""
        model = self._model()
        features = model.learned.features
        pieces = self._examples(model, X).pieces(PIECE_ROWS)
        return np.concatenate(
            [np.zeros((0, self.width_)), *(features(model.embed(p)) for p in pieces)]
        )

    def decision_function(self, X: Any) -> Array:
        """``H @ coef_.T``, until ``calibrate`` or a prior changes it.

        With two classes, the second's score less the first's.
        """
        return super().decision_function(X) / self._head().sharpness

    @property
    def coef_(self) -> Array:
        """The head's weights, a row for each of ``classes_``."""
        return self._head().weights[self._model().live()]

    def _head(self) -> Linear:
        return cast(Linear, self._model().readout())


class ACIL(_PaperHead):
    """Analytic class-incremental learning: ridge regression by recursion on the inverse Gram.

    Parameters
    ----------
    width:
        The number of random ReLU features. The file takes ``4 width^2`` bytes.
    gamma:
        The ridge penalty.
    backbone, seed, device:
        As in ``Classifier``.
    """

    def __init__(
        self,
        width: int = 8192,
        gamma: float = 0.1,
        backbone: BackboneSpec | None = None,
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        self.width = width
        self.gamma = gamma
        self.backbone = backbone
        self.seed = seed
        self.device = device

    def _settings(self) -> Settings:
        return Settings.of("acil", self.seed, width=self.width, gamma=self.gamma)


class RanPAC(_PaperHead):
    """Ridge regression on random ReLU features. Each call is a task, and chooses the penalty.

    Parameters
    ----------
    width:
        The number of random ReLU features. The file takes ``4 width^2`` bytes.
    ablation:
        ``"linear"`` for ridge with no projection, or ``"ncm"`` for the nearest class mean.
    backbone, seed, device:
        As in ``Classifier``.
    """

    def __init__(
        self,
        width: int = 10_000,
        ablation: str | None = None,
        backbone: BackboneSpec | None = None,
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        self.width = width
        self.ablation = ablation
        self.backbone = backbone
        self.seed = seed
        self.device = device

    @property
    def penalty_(self) -> float | None:
        """The penalty that the latest task of five or more rows chose."""
        return getattr(self._model().learned, "penalty", None)

    def _settings(self) -> Settings:
        if self.ablation not in ABLATIONS:
            raise SumfitError(
                f"There is no ablation {quoted(self.ablation)}. Use one of {listed(ABLATIONS)}."
            )
        width = None if self.ablation else self.width
        return Settings.of(ABLATIONS[self.ablation], self.seed, width=width)
