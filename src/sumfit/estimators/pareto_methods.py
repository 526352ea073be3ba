"""The methods that the Pareto estimators and a store's Pareto streams share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from sumfit.data.arguments import column_names, examples_of
from sumfit.data.labels import label_array, labels_of
from sumfit.errors import SumfitError
from sumfit.linalg import Array, softmax
from sumfit.model import Outcome
from sumfit.operations import CREATES, OPERATIONS
from sumfit.pareto import answers
from sumfit.pareto import tasks as operations
from sumfit.pareto.answers import ParetoPredictor
from sumfit.pareto.basis import Basis
from sumfit.pareto.batches import TaskRows
from sumfit.pareto.model import ParetoModel
from sumfit.sums.base import Label


class ParetoMethods:
    """A method that changes the model returns this object. If it raises, nothing has changed."""

    def _model(self) -> ParetoModel:
        """Return the model as it is now."""
        raise NotImplementedError

    def _change(
        self, operation: Callable[[ParetoModel], Outcome[ParetoModel]], creates: bool = False
    ) -> dict[str, Any]:
        """Keep an operation's model and return its facts. One that ``creates`` may be the first."""
        raise NotImplementedError

    def _predictor(self) -> ParetoPredictor:
        """Return the solved model, which answers inputs."""
        return ParetoPredictor.of(self._model())

    def _write(self, name: str, *data: Any, **arguments: Any) -> None:
        """Change the model by the operation of this name in the table."""
        row = OPERATIONS[name]
        self._change(lambda model: row.pareto(model, *data, **arguments), CREATES in row.access)

    def predict(self, X: Any) -> Array:
        """Return for each input of ``X`` the likeliest label, or targets shaped as learned."""
        predictor = self._predictor()
        examples = examples_of(X, predictor.reading)
        if predictor.classes:
            return label_array(predictor.classes)[predictor.logits(examples).argmax(axis=1)]
        scores = predictor.scores(examples)
        return scores[:, 0] if predictor.model.space.flat else scores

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

        def learn(model: ParetoModel) -> Outcome[ParetoModel]:
            rows = task_rows(model, X, y, sample_weight, task)
            return OPERATIONS["learn"].pareto(model, [rows], classes=classes, weight=weight)

        self._change(learn, creates=True)
        return self

    def merge(self, other: "ParetoMethods", force: bool = False) -> Self:
        """Add the tasks of a model that was fitted apart. Tasks of one name are pooled.

        Args:
            other: A model with the same loss, basis and encoder. It is not changed.
            force: Accept one whose tasks this model already has, made of the same rows.
        """
        if not isinstance(other, ParetoMethods):
            raise SumfitError(
                f"Expected another {type(self).__name__}, not a {type(other).__name__}. Open a "
                "file with sumfit.load first."
            )
        self._write("merge", other._model(), force=force)
        return self

    def set_preferences(self, preferences: Mapping[Label, float] | None) -> Self:
        """Weigh the tasks anew.

        Args:
            preferences: Weights by task, where those left out get zero. None restores the
                default, which is each task's share of the rows.
        """
        self._write("set_preferences", preferences)
        return self

    def remove_task(self, task: Label) -> Self:
        """Drop all that is kept of the ``task`` of this name."""
        self._write("remove_task", task)
        return self

    def task_losses(self) -> dict[Label, float]:
        """Return each task's mean loss, or for any loss but the squared an upper bound on it."""
        return answers.current(self._model())["losses"]

    def forgetting(self) -> dict[Label, float]:
        """Return each task's loss less the least it could have: a bound, as in ``task_losses``."""
        return answers.current(self._model())["forgetting"]

    def pareto_front(
        self, points: int = 41, tasks: Sequence[Label] | None = None
    ) -> list[answers.Point]:
        """Trace the trade-off between tasks over an even grid of preferences.

        Args:
            points: The most points to give.
            tasks: The tasks to trade off, by default all. The others get no preference.

        Returns:
            For each point, its ``preferences``, ``losses`` and ``forgetting``, each by task.
        """
        return answers.front(self._model(), points, tasks)

    def minimax_preferences(self) -> dict[Label, float]:
        """Return the preferences that minimise the worst forgetting, for ``set_preferences``."""
        return answers.minimax(self._model())

    def best_under_caps(self, task: Label, caps: Mapping[Label, float]) -> dict[Label, float]:
        """Return the preferences that are best for one task, for ``set_preferences``.

        Args:
            task: The task to favour.
            caps: For other tasks, the most forgetting that each may suffer.
        """
        return answers.best_under_caps(self._model(), task, caps)

    def broadcast(self) -> bytes:
        """Return the server's message to its clients: all tasks pooled into one quadratic."""
        return operations.broadcast(self._model())

    def server_step(self, messages: Iterable[bytes]) -> Self:
        """Take in one round of ``messages``, each of which a client's ``client_step`` returned."""
        self._write("server_step", messages)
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
        predictor = self._predictor()
        slopes = predictor.fit.slopes.T.copy()
        return slopes[0] if predictor.model.space.flat else slopes

    @property
    def intercept_(self) -> Any:
        """The score of a row whose features are all zero, for each output."""
        predictor = self._predictor()
        intercept = predictor.fit.intercept
        return float(intercept[0]) if predictor.model.space.flat else intercept


class ParetoClassMethods(ParetoMethods):
    """The further methods of a Pareto classifier."""

    @property
    def classes_(self) -> Array:
        """The labels, sorted."""
        return label_array(self._model().space.classes)

    def decision_function(self, X: Any) -> Array:
        """Return logits for the inputs ``X``. Two classes share one, as scikit-learn expects."""
        logits = self._logits(X)
        return logits[:, 1] if logits.shape[1] == 2 else logits

    def predict_proba(self, X: Any) -> Array:
        """Return probabilities, with a row for each input of ``X`` and a column for each class."""
        return softmax(self._logits(X))

    def _logits(self, X: Any) -> Array:
        predictor = self._predictor()
        return predictor.logits(examples_of(X, predictor.reading))


def task_rows(
    model: ParetoModel, X: Any, y: Any, sample_weight: Any, task: Label | None
) -> TaskRows:
    """Return a call's arguments as the rows of one task, read as this model reads them."""
    from sklearn.utils import check_array  # slow to import, and the server needs none of it

    if y is None:
        raise SumfitError("This call requires y to be passed, but the target y is None.")
    examples = examples_of(X, model.reading)
    if model.settings.classifies:
        examples = replace(examples, labels=labels_of(y))
    else:
        values = check_array(
            y, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, ensure_min_samples=0
        )
        named = {"values": names} if (names := column_names(y)) else {}
        examples = replace(examples, values=values, columns={**examples.columns, **named})
    weights = np.ones(len(examples)) if sample_weight is None else sample_weight
    return TaskRows(task, examples, np.asarray(weights, float))
