"""Regression and classification for tasks that conflict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_array

from sumfit.data.arguments import column_names, examples_of
from sumfit.data.columns import Asked
from sumfit.data.examples import Examples
from sumfit.data.labels import label_array, labels_of
from sumfit.encoders.encoder import BackboneSpec
from sumfit.errors import SumfitError
from sumfit.estimators.base import ModelEstimator
from sumfit.linalg import Array, softmax
from sumfit.pareto import preferences as choosing
from sumfit.pareto import tasks as operations
from sumfit.pareto.basis import Basis
from sumfit.pareto.batches import TaskRows
from sumfit.pareto.bounds import Loss
from sumfit.pareto.model import ParetoModel, ParetoSettings
from sumfit.sums.base import Label


class ParetoEstimator(ModelEstimator[ParetoModel]):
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
            lambda blank: operations.learn(blank, [self._rows(blank, X, y, sample_weight, task)])
        )

    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        task: Label | None = None,
        weight: float = 1.0,
        classes: Any = None,
    ) -> Self:
        """Add rows to a task.

        Args:
            X: A table, rows of numbers, texts or images.
            y: Their targets or labels.
            sample_weight: How much each row counts.
            task: The task's name. Batches without one fold into one summary of fixed size.
            weight: Multiplies the weight of every row.
            classes: All of a classifier's classes, if its first rows do not have them all.
        """

        def operation(model: ParetoModel) -> Any:
            rows = self._rows(model, X, y, sample_weight, task)
            return operations.learn(model, [rows], classes=classes, weight=weight)

        self._change(operation, creates=True)
        return self

    def merge(self, other: Self, force: bool = False) -> Self:
        """Add the tasks of a model that was fitted apart. Tasks of one name are pooled.

        Args:
            other: A model with the same loss, basis and encoder. It is not changed.
            force: Accept one whose tasks this model already has, made of the same rows.
        """
        if not isinstance(other, ParetoEstimator):
            raise SumfitError(
                f"Expected another {type(self).__name__}, not a {type(other).__name__}. Open a "
                "file with sumfit.load first."
            )
        shard = other._model()
        self._change(lambda model: operations.merge(model, shard, force=force), creates=True)
        return self

    def set_preferences(self, preferences: Mapping[Label, float] | None) -> Self:
        """Weigh the tasks anew.

        Args:
            preferences: Weights by task, where those left out get zero. None restores the
                default, which is each task's share of the rows.
        """
        self._change(lambda model: choosing.set_preferences(model, preferences))
        return self

    def remove_task(self, task: Label) -> Self:
        """Drop all that is kept of the ``task`` of this name."""
        self._change(lambda model: operations.remove_task(model, task))
        return self

    def task_losses(self) -> dict[Label, float]:
        """Return each task's mean loss, or for any loss but the squared an upper bound on it."""
        return choosing.current(self._model())["losses"]

    def forgetting(self) -> dict[Label, float]:
        """Return each task's loss less the least it could have: a bound, as in ``task_losses``."""
        return choosing.current(self._model())["forgetting"]

    def pareto_front(
        self, points: int = 41, tasks: Sequence[Label] | None = None
    ) -> list[choosing.Point]:
        """Trace the trade-off between tasks over an even grid of preferences.

        Args:
            points: The most points to give.
            tasks: The tasks to trade off, by default all. The others get no preference.

        Returns:
            For each point, its ``preferences``, ``losses`` and ``forgetting``, each by task.
        """
        return choosing.front(self._model(), points, tasks)

    def minimax_preferences(self) -> dict[Label, float]:
        """Return the preferences that minimise the worst forgetting, for ``set_preferences``."""
        return choosing.minimax(self._model())

    def best_under_caps(self, task: Label, caps: Mapping[Label, float]) -> dict[Label, float]:
        """Return the preferences that are best for one task, for ``set_preferences``.

        Args:
            task: The task to favour.
            caps: For other tasks, the most forgetting that each may suffer.
        """
        return choosing.best_under_caps(self._model(), task, caps)

    def broadcast(self) -> bytes:
        """Return the server's message to its clients: all tasks pooled into one quadratic."""
        return operations.broadcast(self._model())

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
        rows = self._rows(model, X, y, sample_weight, task)
        return operations.client_message(model, rows, refine, classes)

    def server_step(self, messages: Iterable[bytes]) -> Self:
        """Take in one round of ``messages``, each of which a client's ``client_step`` returned."""
        self._change(lambda model: operations.receive(model, messages), creates=True)
        return self

    @property
    def preferences_(self) -> dict[Label, float]:
        """The weight of each task in the fit. They add up to one."""
        return self._model().preferences()

    @property
    def basis_(self) -> Basis:
        """The basis as it was fixed. Give it as ``basis`` to models that will be merged."""
        space = self._model().space
        return replace(space.basis, dummies=space.dummies if space.basis.name else None)

    @property
    def coef_(self) -> Array:
        """The weights on the basis's features, a row for each output."""
        slopes = self._model().fit.slopes.T.copy()
        return slopes[0] if self.model_.space.flat else slopes

    @property
    def intercept_(self) -> Any:
        """The score of a row whose features are all zero, for each output."""
        intercept = self._model().fit.intercept
        return float(intercept[0]) if self.model_.space.flat else intercept

    def _model(self) -> ParetoModel:
        """Return the model under the present ridge, which shapes the fit and not the tasks."""
        self.model_ = super()._model().adjusted(self._settings())
        return self.model_

    def _settings(self) -> ParetoSettings:
        return ParetoSettings.of(
            is_classifier(self), self.loss, self.basis, self.ridge, self.decay, self.anchor
        )

    def _with_targets(self, examples: Examples, y: Any) -> Examples:
        """Return the examples with ``y`` as their target values or their labels."""
        raise NotImplementedError

    def _examples(self, X: Any) -> Examples:
        """Return the inputs ``X`` as the model reads them."""
        return examples_of(X, self._model().reading)

    def _rows(
        self, model: ParetoModel, X: Any, y: Any, sample_weight: Any, task: Label | None
    ) -> TaskRows:
        """Return a call's arguments as the rows of one task, read as this model reads them."""
        if y is None:
            raise SumfitError("This call requires y to be passed, but the target y is None.")
        examples = self._with_targets(examples_of(X, model.reading), y)
        weights = np.ones(len(examples)) if sample_weight is None else sample_weight
        return TaskRows(task, examples, np.asarray(weights, float))


class ParetoRegressor(RegressorMixin, ParetoEstimator):
    """Linear regression on a fixed basis, with a preference for each task.

    Args:
        basis: None, ``"poly:DEGREE"``, ``"fourier:COUNT"``, ``"radial:COUNT"`` or a scikit-learn
            transformer. One that is not fitted is fitted on the first rows, and then stays fixed.
        ridge: Adds ``ridge |coef|^2`` to each output's mean loss. It may change at any time. None
            is no ridge, unless a basis or categories would overfit without one.
        loss: ``"squared"``, ``"huber:DELTA"`` or a ``sumfit.Loss``.
        decay: Multiplies the weight of earlier unnamed batches whenever another arrives.
        anchor: Where a bound touches its loss: at the ``"joint"`` minimiser of the batch and the
            past, or at the batch's ``"own"``.
        backbone, device, columns: As in ``Classifier``.

    >>> X = [[0], [1], [2]]
    >>> reg = ParetoRegressor().fit(X, [0, 1, 2], task="up").partial_fit(X, [2, 1, 0], task="down")
    >>> reg.set_preferences({"up": 3, "down": 1}).coef_.round(6).tolist()
    [0.5]
    """

    def predict(self, X: Any) -> Array:
        """Return the predicted targets for the inputs ``X``, shaped like those learned."""
        scores = self._model().scores(self._examples(X))
        return scores[:, 0] if self.model_.space.flat else scores

    def _with_targets(self, examples: Examples, y: Any) -> Examples:
        values = check_array(
            y, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, ensure_min_samples=0
        )
        named = {"values": names} if (names := column_names(y)) else {}
        return replace(examples, values=values, columns={**examples.columns, **named})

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
        ridge: float | None = None,
        loss: str | Loss = "logistic",
        decay: float = 1.0,
        anchor: str = "joint",
        backbone: BackboneSpec | None = None,
        device: str | None = None,
        columns: Asked = None,
    ) -> None:
        super().__init__(basis, ridge, loss, decay, anchor, backbone, device, columns)

    @property
    def classes_(self) -> Array:
        """The labels, sorted."""
        return label_array(self._model().space.classes)

    def decision_function(self, X: Any) -> Array:
        """Return logits for the inputs ``X``. Two classes share one, as scikit-learn expects."""
        scores = self._model().scores(self._examples(X))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict_proba(self, X: Any) -> Array:
        """Return probabilities, with a row for each input of ``X`` and a column for each class."""
        return softmax(self._model().logits(self._examples(X)))

    def predict(self, X: Any) -> Array:
        """Return the likeliest label for each input of ``X``."""
        return self.classes_[self._model().logits(self._examples(X)).argmax(axis=1)]

    def _with_targets(self, examples: Examples, y: Any) -> Examples:
        return replace(examples, labels=labels_of(y))
