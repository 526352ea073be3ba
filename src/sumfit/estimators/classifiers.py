"""The classifiers for growing sets of labels: sumfit's own, and the heads of two papers."""

from collections.abc import Callable
from copy import copy
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import ClassifierMixin, TransformerMixin

from sumfit.data.arguments import examples_of
from sumfit.data.columns import Asked
from sumfit.encoders.encoder import BackboneSpec
from sumfit.errors import SumfitError, listed, quoted
from sumfit.estimators.base import ModelEstimator
from sumfit.estimators.methods import ClassifierMethods, learn_rows
from sumfit.linalg import Array
from sumfit.model import Outcome, warn, warn_of
from sumfit.model.answers import PREDICT_ROWS, readout_of
from sumfit.model.model import Model
from sumfit.model.tasks import TaskRules
from sumfit.operations import adjustments
from sumfit.operations.starting import without_rows
from sumfit.readouts.base import Linear
from sumfit.storage.places import PathLike
from sumfit.sums import METHODS, Settings, methods

_UNDER_OTHER_RULES = WeakKeyDictionary[Model, Outcome[Model]]()
"""Models as they would be under rules for tasks that were assigned, and have not taken effect."""


class IncrementalClassifier(ClassifierMixin, ModelEstimator[Model], ClassifierMethods):
    """A classifier in memory."""

    _model_type = Model
    score = ClassifierMethods.score  # scikit-learn's own knows nothing of lists of labels

    _template: Model | None = None
    """The model with no rows that ``like`` gave it to start from."""

    def fit(self, X: Any, y: Any, task: Any = None, *, ids: Any = None) -> Self:
        """Start again, and learn these rows.

        Args:
            X: Texts, images, a table, or rows of numbers.
            y: A label for each, or a list of labels for each.
            task, ids: As in ``partial_fit``.

        Returns:
            This estimator.
        """
        return self._start_again(lambda blank: learn_rows(blank, X, y, task, ids))

    @staticmethod
    def like(model: "ClassifierMethods | PathLike") -> "IncrementalClassifier":
        """Return a classifier with no rows, to learn a shard that can be merged with another model.

        Args:
            model: A classifier, a stream or a model file. Its settings, encoder and columns are
                taken over.
        """
        if isinstance(model, ClassifierMethods):
            like = model._model()
        else:
            like = Model.from_bytes(Path(model).read_bytes(), str(model))
        empty = without_rows(like)
        shard = classifier_for(empty.settings, empty.rules)
        shard.backbone, shard.device = empty.encoder and empty.encoder.spec, empty.device
        shard._template = empty
        return shard

    def _model_or_blank(self) -> Model:
        return self._model() if hasattr(self, "model_") else self._blank_model()

    def _estimator_for_release(self, model: Model) -> "IncrementalClassifier":
        """Return the release's estimator, and warn if a file lacks the record of its cost."""
        if self._versions:
            warn([f"Save the model again, so that {listed(self._versions)} records this release."])
        return classifier_for(model.settings)._adopt(model)

    def _blank_model(self) -> Model:
        if self._template is None:
            return super()._blank_model()
        return self._under_parameters(replace(self._template, device=self.device))


class Classifier(IncrementalClassifier):
    """Learns classes as they come, from running sums, and keeps no example.

    Args:
        backbone: The encoder for texts or images: a model's name, a folder, a service as
            ``"http://host/v1#model"``, two of those as ``"a+b"``, or a function from a list of
            inputs to rows of numbers. None picks the default for the input.
        budget: The most that the saved file may take, in bytes or as text such as ``"1MiB"``.
        width: Fixes how much is kept of the rows. The budget then does not apply.
        memory: ``"exact"`` merges and forgets to the byte. So does ``"wide"``, which learns curved
            boundaries in a table, and takes over for embeddings with several labels. ``"compact"``
            is more accurate in a small budget, but cannot forget rows.
        seed: Picks the random features. Only models of one seed can be merged.
        device: Where torch does its work, such as ``"cuda"``.
        columns: What some of a table's columns hold, as in ``{"zip": "category"}``: ``"number"``,
            ``"category"``, ``"date"``, ``"text"``, ``"embedding"`` or ``"ignore"``. Or that rows of
            numbers are ``"raw"`` columns, or ``"embeddings"``. None goes by the first rows.
        keep: How many of the latest tasks to hold. Nothing remains of older ones.
        half_life: After this many later tasks, a task's rows weigh half.
        period: What times are cut into, to name tasks: ``"day"``, ``"week"`` or ``"month"``. Rows
            with no task then go by the clock.

    >>> clf = Classifier().fit([[0.1], [0.3], [5.0], [5.4]], ["low", "low", "mid", "mid"])
    >>> clf.partial_fit([[9.8]], ["high"]).predict([[0.0], [9.0]]).tolist()
    ['low', 'high']
    >>> clf.forget([[9.8]], ["high"]).classes_.tolist()
    ['low', 'mid']
    """

    def __init__(
        self,
        backbone: BackboneSpec | None = None,
        budget: int | str = "16MiB",
        width: int | None = None,
        memory: str = "exact",
        seed: int = 0,
        device: str | None = None,
        columns: Asked = None,
        keep: int | None = None,
        half_life: float | None = None,
        period: str | None = None,
    ) -> None:
        self.keep = keep
        self.half_life = half_life
        self.period = period
        self.columns = columns
        self.backbone = backbone
        self.budget = budget
        self.width = width
        self.memory = memory
        self.seed = seed
        self.device = device

    def shrink(self, budget: int | str) -> Self:
        """Become the model that had a smaller budget all along.

        Args:
            budget: The new budget, in bytes or as text such as ``"1MiB"``.
        """
        model = warn_of(self._under_rules()).model
        self.model_ = warn_of(adjustments.shrink(model, budget)).model
        self.budget, self.width = budget, None
        return self

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. New ``params`` for tasks take effect at once."""
        if hasattr(self, "model_"):  # on a copy first, so that a refusal changes nothing
            trial = super(Classifier, copy(self)).set_params(**params)
            self.model_ = warn_of(trial._under_rules()).model
        return super().set_params(**params)

    def _model(self) -> Model:
        return self._under_rules().model

    def _model_to_change(self) -> Model:
        """Return the model under the present rules, and warn of any tasks that those expire."""
        if hasattr(self, "model_"):
            warn_of(self._under_rules())
        return super()._model_to_change()

    def _under_rules(self) -> Outcome[Model]:
        """Return the model under the present ``keep``, ``half_life`` and ``period``.

        It does not replace ``model_``, since a call that only reads must let no task expire.
        """
        model = super()._model()
        if (self.keep, self.half_life, self.period) == astuple(model.rules):
            return Outcome(model)
        rules, roomier = self._rules(), model.adjusted(self._settings())  # a larger budget first
        known = _UNDER_OTHER_RULES.get(model)
        if not known or (known.model.rules, known.model.settings) != (rules, roomier.settings):
            known = _UNDER_OTHER_RULES[model] = adjustments.set_rules(roomier, rules)
        return known

    def _blank_model(self) -> Model:
        return replace(super()._blank_model(), rules=self._rules())

    def _rules(self) -> TaskRules:
        return TaskRules.of(self.keep, self.half_life, self.period)

    def _settings(self) -> Settings:
        name = str(self.memory).partition(":")[0]
        if name not in METHODS or name in PAPER_HEADS:
            offered = [name for name in methods() if name not in PAPER_HEADS]
            raise SumfitError(
                f"There is no memory {quoted(self.memory)}. Use one of {listed(offered)}."
            )
        if ":width" in self.memory:  # which shrink could not then take back
            raise SumfitError(f"Give the width as width=, and not in {quoted(self.memory)}.")
        budget = self.budget if "budget" in METHODS[name].options else None
        return Settings.of(self.memory, seed=self.seed, budget=budget, width=self.width)


class _PaperHead(TransformerMixin, IncrementalClassifier):
    """A paper's head, whose linear weights and features can be inspected."""

    def transform(self, X: Any) -> Array:
        """Return the features ``H`` that the head is linear in, a row for each input of ``X``."""
        model, features = self._model(), self._head().features
        pieces = examples_of(X, model.reading).pieces(PREDICT_ROWS)
        parts = (features(model.embed(piece)) for piece in pieces)
        return np.concatenate([np.zeros((0, self.width_)), *parts])

    def decision_function(self, X: Any) -> Array:
        """Return ``transform(X) @ coef_.T``, until ``calibrate`` or a prior changes it.

        With two classes, the second's score less the first's.
        """
        return super().decision_function(X) / self._head().sharpness

    @property
    def coef_(self) -> Array:
        """The head's weights, a row for each of ``classes_``."""
        return self._head().weights[self._model().live]

    def _head(self) -> Linear:
        """Return the solved linear readout."""
        return cast(Linear, readout_of(self._model()))


class ACIL(_PaperHead):
    """Analytic class-incremental learning: ridge regression by recursion on the inverse Gram.

    Args:
        width: The number of random ReLU features. The file takes ``4 width^2`` bytes.
        gamma: The ridge penalty.
        backbone, seed, device: As in ``Classifier``.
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
        return Settings.of("acil", seed=self.seed, width=self.width, gamma=self.gamma)


ABLATIONS = {None: "ranpac", "linear": "ranpac-linear", "ncm": "ranpac-ncm"}


class RanPAC(_PaperHead):
    """Ridge regression on random ReLU features. Each call is a task, and chooses the penalty.

    Args:
        width: The number of random ReLU features. The file takes ``4 width^2`` bytes.
        ablation: ``"linear"`` for ridge with no projection, or ``"ncm"`` for the nearest mean.
        backbone, seed, device: As in ``Classifier``.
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
        """The penalty that the latest task of five or more rows chose, or None."""
        return getattr(self._model().sums, "penalty", None)

    def _settings(self) -> Settings:
        if self.ablation not in ABLATIONS:
            raise SumfitError(
                f"There is no ablation {quoted(self.ablation)}. Use one of {listed(ABLATIONS)}."
            )
        width = None if self.ablation else self.width
        return Settings.of(ABLATIONS[self.ablation], seed=self.seed, width=width)


PAPER_HEADS: dict[str, Callable[..., IncrementalClassifier]] = {
    "acil": ACIL,
    **{method: partial(RanPAC, ablation=ablation) for ablation, method in ABLATIONS.items()},
}
"""The methods that have an estimator of their own. ``Classifier`` serves every other."""


def classifier_for(settings: Settings, rules: TaskRules | None = None) -> IncrementalClassifier:
    """Return the estimator whose parameters are these settings, with nothing learned."""
    given = {name: value for name, value in settings.options.items() if value is not None}
    if settings.method in PAPER_HEADS:
        return PAPER_HEADS[settings.method](**given)
    shared = {name: given.pop(name) for name in ("seed", "budget", "width") if name in given}
    options = "".join(f":{name}={value}" for name, value in given.items())
    for_tasks = rules.record() if rules else {}
    return Classifier(memory=settings.method + options, **shared, **for_tasks)
