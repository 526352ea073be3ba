"""Regression and classification for tasks that conflict."""

from typing import Any, Self

from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier

from sumfit.data.columns import Asked
from sumfit.encoders.encoder import BackboneSpec
from sumfit.estimators.base import ModelEstimator
from sumfit.estimators.pareto_methods import ParetoClassMethods, ParetoMethods, task_rows
from sumfit.pareto import tasks as operations
from sumfit.pareto.bounds import Loss
from sumfit.pareto.model import ParetoModel, ParetoSettings
from sumfit.sums.base import Label


class ParetoEstimator(ModelEstimator[ParetoModel], ParetoMethods):
    """Minimises ``sum_t a_t L_t``, for tasks' mean losses ``L_t`` and preferences ``a_t``.

    A method that changes the model returns the estimator. If it raises, nothing has changed.
    """

    _model_type = ParetoModel

    def __init__(
        self,
        basis: Any = None,
        ridge: float | None = None,
        loss: str | Loss = "squared",
        decay: float = 1.0,
        anchor: str = "joint",
        backbone: BackboneSpec | None = None,
        device: str | None = None,
        columns: Asked = None,
    ) -> None:
        self.basis = basis
        self.ridge = ridge
        self.loss = loss
        self.decay = decay
        self.anchor = anchor
        self.backbone = backbone
        self.device = device
        self.columns = columns

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, task: Label | None = None) -> Self:
        """Start again, and learn these rows. The arguments are those of ``partial_fit``."""
        return self._start_again(
            lambda blank: operations.learn(blank, [task_rows(blank, X, y, sample_weight, task)])
        )

    def client_step(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        task: Label | None = None,
        broadcast: bytes | None = None,
        refine: bool = False,
        classes: Any = None,
    ) -> bytes:
        """Summarise a client's rows for the server. This estimator is not changed.

        Args:
            X, y, sample_weight, task, classes: As in ``partial_fit``.
            broadcast: The server's last message, if there has been one.
            refine: The rows are those of the last round, and their bound is moved to the
                broadcast fit. Repeating that converges to the fit on all the rows.

        Returns:
            A message for ``server_step``: the rows' count and quadratic.
        """
        model = self._blank_model()
        model = model if broadcast is None else operations.open_broadcast(model, broadcast)
        rows = task_rows(model, X, y, sample_weight, task)
        return operations.client_message(model, rows, refine, classes)

    def _model(self) -> ParetoModel:
        """Return the model under the present ridge, which shapes the fit and not the tasks."""
        self.model_ = super()._model().adjusted(self._settings())
        return self.model_

    def _settings(self) -> ParetoSettings:
        return ParetoSettings.of(
            is_classifier(self), self.loss, self.basis, self.ridge, self.decay, self.anchor
        )


class ParetoRegressor(RegressorMixin, ParetoEstimator):
    """Linear regression on a fixed basis, with a preference for each task.

    Args:
        basis: None, ``"poly:DEGREE"``, ``"fourier:COUNT"``, ``"radial:COUNT"`` or a scikit-learn
            transformer. One that is not fitted is fitted on the first rows, and then stays fixed.
        ridge: Adds ``ridge |coef|^2`` to each output's mean loss. It may change at any time. None
            is exact least squares, unless the rows are few for the features.
        loss: ``"squared"``, ``"huber:DELTA"`` or a ``sumfit.Loss``.
        decay: Multiplies the weight of earlier unnamed batches whenever another arrives.
        anchor: Where a bound touches its loss: at the ``"joint"`` minimiser of the batch and the
            past, or at the batch's ``"own"``. If a classifier's first batch lacks some classes, the
            joint anchors are chosen class by class.
        backbone, device, columns: As in ``Classifier``.

    >>> X = [[0], [1], [2]]
    >>> reg = ParetoRegressor().fit(X, [0, 1, 2], task="up").partial_fit(X, [2, 1, 0], task="down")
    >>> reg.set_preferences({"up": 3, "down": 1}).coef_.round(6).tolist()
    [0.5]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class ParetoClassifier(ClassifierMixin, ParetoEstimator, ParetoClassMethods):
    """Logistic regression with a preference for each task, through quadratic upper bounds.

    The parameters are those of ``ParetoRegressor``, with ``"logistic"`` as the loss. All classes
    must be known at the first call.
    """

    def __init__(
        self,
        basis: Any = None,
        ridge: float | None = None,
        loss: str | Loss = "logistic",
        decay: float = 1.0,
        anchor: str = "joint",
        backbone: BackboneSpec | None = None,
        device: str | None = None,
        columns: Asked = None,
    ) -> None:
        super().__init__(basis, ridge, loss, decay, anchor, backbone, device, columns)
