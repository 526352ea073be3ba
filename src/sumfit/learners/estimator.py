"""What all the classifying estimators share: scikit-learn's conventions around a ``Model``."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from sumfit.core.arrays import Array
from sumfit.core.classes import Label
from sumfit.errors import SumfitError, quoted, require_extra
from sumfit.learners import calibration, learning, merging, revising
from sumfit.learners.answering import Answering
from sumfit.learners.answers import Answers
from sumfit.learners.base import ModelEstimator
from sumfit.learners.inputs import labels_of
from sumfit.learners.model import Model, label_array
from sumfit.learners.settings import Settings
from sumfit.storage.files import PathLike


class StreamEstimator(Answering, ClassifierMixin, ModelEstimator[Model]):
    def _settings(self) -> Settings:
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Start again, and learn these rows."""
        return self._learn(Model(self._settings(), device=self.device), X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more rows. New classes may come at any call, so ``classes`` is not needed."""
        return self._learn(self._so_far(), X, y)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy or, in a multi-label model, micro-F1."""
        model = self._model()
        examples = learning.labelled(
            self._examples(model, X, labels_of(y)), model.labels, model.multilabel
        )
        pairs = zip(examples.labels or [], Answers.of(model, examples).best().tolist(), strict=True)
        sets = [(set(a), set(b)) if model.multilabel else ({a}, {b}) for a, b in pairs]
        shared, sizes = np.average(
            [(len(a & b), len(a) + len(b)) for a, b in sets], 0, sample_weight
        )
        return float(2 * shared / sizes) if sizes else 1.0

    def calibrate(self, X: Any, y: Any = None) -> Self:
        """Prepare to abstain, from in-scope inputs that were not learned.

        With their labels, also tune the probabilities and prepare prediction sets.
        """
        model = self._continued()
        examples = self._examples(model, X, None if y is None else labels_of(y))
        self.model_ = calibration.calibrate(model, [examples])
        return self

    def set_prior(self, prior: str | Mapping[Label, float]) -> Self:
        """``"balanced"`` (the default), ``"observed"``, or weights by label."""
        self.model_ = calibration.with_prior(self._continued(), prior)
        return self

    def correct(self, X: Any, y: Any) -> Self:
        """Make the model give these labels for these inputs, and lean to them for ones alike."""
        model = self._continued()
        self.model_ = revising.correct(model, self._examples(model, X, labels_of(y)))
        return self

    def undo_correction(self, X: Any, y: Any) -> Self:
        model = self._continued()
        self.model_ = revising.undo_correction(model, self._examples(model, X, labels_of(y)))
        return self

    def rename_label(self, old: Label, new: Label) -> Self:
        self.model_ = revising.rename(self._continued(), old, new)
        return self

    def merge_labels(self, labels: Sequence[Label], into: Label) -> Self:
        """Make several labels one, as if they had been learned so."""
        self.model_ = revising.merge_labels(self._continued(), labels, into)
        return self

    def retire_label(self, label: Label) -> Self:
        """Stop predicting a label. Only compact memory also erases it."""
        model = revising.retire(self._continued(), [label])
        if model.retired:
            warnings.warn(f"{quoted(label)} is retired. {revising.NOT_ERASED}.", stacklevel=2)
        self.model_ = model
        return self

    def merge(self, other: "StreamEstimator") -> Self:
        """Add all that another model has learned. The other is not changed."""
        theirs = self._model_of(other, StreamEstimator)
        mine = self._so_far()
        self.model_ = merging.merge(
            mine if mine.summary else merging.emptied(mine, theirs, self.backbone), theirs
        )
        return self

    def forget(self, X: Any, y: Any, force: bool = False) -> Self:
        """Unlearn rows, as if they had never been seen. Rows that were not learned are refused.

        A model with more rows than it keeps fingerprints for cannot check that, and needs
        ``force``.
        """
        model = self._continued()
        self.model_ = learning.forget(model, [self._examples(model, X, labels_of(y))], force)
        return self

    def subtract(self, other: "StreamEstimator", force: bool = False) -> Self:
        """Unlearn all the rows of another model, with the same check as ``forget``."""
        self.model_ = merging.subtract(
            self._continued(), self._model_of(other, StreamEstimator), force
        )
        return self

    def export(self, path: PathLike) -> Self:
        """Write a predict-only ONNX graph from embeddings to probabilities."""
        require_extra("export", "Exporting", "onnx")
        from sumfit.learners.export import export

        export(self._model(), path)
        return self

    def digest(self) -> str:
        """A hash of what was learned: sums, labels, basis and encoder."""
        return self._model().digest()

    @property
    def classes_(self) -> Array:
        return label_array(self._model().classes)

    @property
    def class_count_(self) -> Array:
        """How many rows each of ``classes_`` has."""
        return self._model().learned.tally.counts[self.model_.live()]

    @property
    def width_(self) -> int:
        """How many features the model sums."""
        return self._model().learned.width

    def _learn(self, model: Model, X: Any, y: Any) -> Self:
        examples = self._examples(model, X, labels_of(y))
        if not len(examples) and model.summary is None:
            raise SumfitError("X has no rows. Give at least one labelled row.")
        self.model_ = learning.learn(model, [examples], self.backbone)
        return self

    def _continued(self) -> Model:
        return learning.continued(self._model(), self._settings(), self.backbone)

    def _so_far(self) -> Model:
        if hasattr(self, "model_"):
            return self._continued()
        return Model(self._settings(), device=self.device)

    def _answers(self, X: Any) -> Answers:
        return Answers.of(self._model(), self._examples(self.model_, X))
