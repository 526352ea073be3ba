"""What the two Pareto estimators share: scikit-learn's conventions around a ``ParetoModel``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.arrays import Array
from sumfit.core.classes import Label
from sumfit.core.pareto.bounds import Batch
from sumfit.core.pareto.losses import Loss
from sumfit.errors import SumfitError
from sumfit.learners.base import ModelEstimator
from sumfit.learners.examples import Examples
from sumfit.learners.pareto import choosing, learning
from sumfit.learners.pareto.basis import Basis
from sumfit.learners.pareto.model import ParetoModel
from sumfit.learners.pareto.settings import ParetoSettings, non_negative


class ParetoEstimator(ModelEstimator[ParetoModel]):
    """Minimises ``sum_t a_t L_t``, for tasks' mean losses ``L_t`` and preferences ``a_t``."""

    def __init__(
        self,
        basis: Any = None,
        ridge: float = 0.0,
        loss: str | Loss = "squared",
        decay: float = 1.0,
        anchor: str = "joint",
        backbone: BackboneSpec | None = None,
        device: str | None = None,
    ) -> None:
        self.basis = basis
        self.ridge = ridge
        self.loss = loss
        self.decay = decay
        self.anchor = anchor
        self.backbone = backbone
        self.device = device

    def _settings(self) -> ParetoSettings:
        return ParetoSettings.of(
            is_classifier(self), self.loss, self.ridge, self.decay, self.anchor
        )

    def _with_targets(self, examples: Examples, y: Any) -> Examples:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, task: Label | None = None) -> Self:
        """Start again, and learn these rows."""
        self.model_ = learning.learn(*self._batch(None, X, y, sample_weight), task)
        return self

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
        """Add rows to the named ``task``, or with no name to one summary of fixed size.

        ``weight`` multiplies the weight of every row. ``classes`` lists all of a classifier's
        classes, if its first rows do not have them all.
        """
        model, batch = self._batch(self._so_far(), X, y, sample_weight, weight, classes)
        self.model_ = learning.learn(model, batch, task)
        return self

    def set_preferences(self, preferences: Mapping[Label, float] | None) -> Self:
        """Weigh the tasks anew. Tasks left out get zero, and None restores shares of the rows."""
        self.model_ = self._model().preferring(preferences)
        return self

    def remove_task(self, task: Label) -> Self:
        self.model_ = self._model().without(task)
        return self

    def task_losses(self) -> dict[Label, float]:
        """Each task's mean loss. For any loss but the squared, an upper bound on it."""
        return choosing.current(self._model())["losses"]

    def forgetting(self) -> dict[Label, float]:
        """Each task's loss less the least it could have. A bound, like ``task_losses``."""
        return choosing.current(self._model())["forgetting"]

    def pareto_front(
        self, points: int = 41, tasks: Sequence[Label] | None = None
    ) -> list[choosing.Point]:
        """``preferences``, ``losses`` and ``forgetting`` over an even grid of preferences."""
        return choosing.front(self._model(), points, tasks)

    def minimax_preferences(self) -> dict[Label, float]:
        """The preferences that minimise the worst forgetting, for ``set_preferences``."""
        return choosing.minimax(self._model())

    def best_under_caps(self, task: Label, caps: Mapping[Label, float]) -> dict[Label, float]:
        """The preferences best for ``task`` while the others' forgetting is within the caps."""
        return choosing.best_under_caps(self._model(), task, caps)

    def merge(self, other: Self) -> Self:
        """Add the tasks of a model that was fitted apart. Tasks of one name are pooled."""
        theirs = self._model_of(other, ParetoEstimator)
        self.model_ = learning.merge(self._so_far() or self._blank(theirs), theirs)
        return self

    def broadcast(self) -> bytes:
        """The server's message to its clients: all tasks pooled into one quadratic."""
        return learning.broadcast(self._model())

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
        """A client's message: its rows' count and quadratic. This estimator is not changed.

        With ``refine``, the rows are those of the last round, and their bound is moved to the
        broadcast fit. Repeating that converges to the fit on all the rows.
        """
        model = None
        if broadcast is not None:
            model = self._adopted(learning.opened(broadcast, "The broadcast")[0])
        model, batch = self._batch(model, X, y, sample_weight, classes=classes)
        return learning.message(model, batch, task, refine)

    def server_step(self, messages: Iterable[bytes]) -> Self:
        """Take in one round of clients' messages."""
        sent = [learning.opened(data, f"Message {n}") for n, data in enumerate(messages)]
        if not sent:
            raise SumfitError("There are no messages. Pass a list of what client_step returned.")
        self.model_ = learning.received(self._so_far() or self._blank(sent[0][0]), sent)
        return self

    @property
    def preferences_(self) -> dict[Label, float]:
        return self._model().preferences()

    @property
    def basis_(self) -> Basis:
        """The basis as it was fixed. Give it as ``basis`` to models that will be merged."""
        return self._model().space.basis

    @property
    def coef_(self) -> Array:
        """The weights on the basis's features, a row for each output."""
        slopes = self._model().fit().slopes.T.copy()
        return slopes[0] if self.model_.space.flat else slopes

    @property
    def intercept_(self) -> Any:
        intercept = self._model().fit().intercept
        return float(intercept[0]) if self.model_.space.flat else intercept

    def _scores(self, X: Any) -> Array:
        return self._model().scores(self._examples(self.model_, X))

    def _continued(self) -> ParetoModel:
        return self._adopted(self._model())

    def _so_far(self) -> ParetoModel | None:
        return self._continued() if hasattr(self, "model_") else None

    def _adopted(self, model: ParetoModel) -> ParetoModel:
        """A model under this estimator's parameters, with what a file or message left out."""
        settings, basis = self._settings(), Basis.name_of(self.basis)
        model = learning.continued(
            model, settings, settings.classifies, basis, self.backbone, self.device
        )
        return replace(model, space=replace(model.space, basis=model.space.basis.given(self.basis)))

    def _blank(self, like: ParetoModel) -> ParetoModel:
        return self._adopted(replace(like, tasks={}))

    def _batch(
        self,
        model: ParetoModel | None,
        X: Any,
        y: Any,
        sample_weight: Any,
        weight: float = 1.0,
        classes: Any = None,
    ) -> tuple[ParetoModel, Batch]:
        if y is None:
            raise SumfitError("This call requires y to be passed, but the target y is None.")
        examples = self._with_targets(self._examples(model, X), y)
        if classes is not None:
            learning.check_classes(model, self._settings(), classes)
        if model is None:
            settings = self._settings()
            model, examples = learning.started(
                settings, examples, self.basis, classes, self.backbone, self.device
            )
        weights = (
            np.ones(len(examples)) if sample_weight is None else np.asarray(sample_weight, float)
        )
        return model, learning.batch_of(model, examples, weights * non_negative("weight", weight))
