"""What all the classifying estimators share: scikit-learn's conventions around a ``Model``."""

from typing import Any, Self

from sklearn.base import ClassifierMixin

from sumfit.core.arrays import Array
from sumfit.core.classes import Label
from sumfit.errors import SumfitError
from sumfit.learners import learning
from sumfit.learners.answers import Answers
from sumfit.learners.base import ModelEstimator
from sumfit.learners.inputs import labels_of
from sumfit.learners.model import Model, label_array
from sumfit.learners.settings import Settings
from sumfit.storage.files import PathLike


class StreamEstimator(ClassifierMixin, ModelEstimator[Model]):
    def _settings(self) -> Settings:
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Start again, and learn these rows."""
        return self._learn(Model(self._settings(), device=self.device), X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more rows. New classes may come at any call, so ``classes`` is not needed."""
        if not hasattr(self, "model_"):
            return self.fit(X, y)
        return self._learn(self._continued(), X, y)

    def predict(self, X: Any) -> Array:
        """The likeliest label for each input."""
        return self._answers(X).best()

    def predict_proba(self, X: Any) -> Array:
        """Probabilities, with a column for each of ``classes_``."""
        return self._answers(X).probabilities()

    def decision_function(self, X: Any) -> Array:
        """Logits. With two classes there is one, for the second, as scikit-learn expects."""
        logits = self._answers(X).logits
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def top_k(self, X: Any, k: int = 3) -> list[list[tuple[Label, float]]]:
        """For each input, its ``k`` likeliest ``(label, probability)`` pairs, best first."""
        return self._answers(X).top(k)

    def merge(self, other: "StreamEstimator") -> Self:
        """Add all that another model has learned. The other is not changed."""
        theirs = self._model_of(other, StreamEstimator)
        if hasattr(self, "model_"):
            self.model_ = learning.merge(self._continued(), theirs)
        else:
            empty = Model(self._settings(), device=self.device)
            self.model_ = learning.merge(learning.emptied(empty, theirs, self.backbone), theirs)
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
        self.model_ = learning.subtract(
            self._continued(), self._model_of(other, StreamEstimator), force
        )
        return self

    def save(self, path: PathLike) -> Self:
        """Write the model to a file, atomically. ``sumfit.load`` opens it."""
        self._continued().save(path)
        return self

    def digest(self) -> str:
        """A hash of what was learned: sums, labels, basis and encoder."""
        return self._model().digest()

    @property
    def classes_(self) -> Array:
        return label_array(self._model().labels)

    @property
    def class_count_(self) -> Array:
        """How many rows each of ``classes_`` has."""
        return self._model().learned.tally.counts.copy()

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

    def _answers(self, X: Any) -> Answers:
        return Answers.of(self._model(), self._examples(self.model_, X))
