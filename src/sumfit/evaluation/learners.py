"""The learners of a study: sumfit's methods, a user's estimators, and two references.

Both references are a softmax layer, ``p = softmax([z, 1] W)``, on the standardised rows
``z = (x - origin) / divisor``. With n rows of d numbers in k classes, x and z are (n, d), W is
(d + 1, k) and p is (n, k). A step of SGD on b rows is ``W -= RATE / b * [z, 1]' (p - onehot(y))``.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from sumfit.core import forms
from sumfit.core.arrays import Array, softmax
from sumfit.data.columns import are_embeddings
from sumfit.errors import SumfitError, listed, quoted
from sumfit.estimators.classifiers import IncrementalClassifier, classifier_for

DEFAULT_METHODS = ("exact", "sgd", "joint")

Factory = Callable[[int], Any]
"""A function from a seed to a new learner, which has ``partial_fit`` and ``predict``."""


def factories_for(methods: Sequence[str] | Mapping[str, Any]) -> dict[str, Factory]:
    """Return a factory for each title, from methods' names or from titles mapped to methods."""
    if not isinstance(methods, Mapping):
        methods = {name: name for name in ([methods] if isinstance(methods, str) else methods)}
    if not methods or not all(isinstance(title, str) for title in methods):
        raise SumfitError("Give the methods as a list of names, or a dict of titles to estimators.")
    return {title: _factory(method) for title, method in methods.items()}


def _factory(method: Any) -> Factory:
    """Return the factory for an estimator, or for the name of a reference or form of memory."""
    if not isinstance(method, str):
        names = {"seed", "random_state"} & method.get_params().keys()
        return lambda seed: clone(method).set_params(**dict.fromkeys(names, seed))
    references: dict[str, Factory] = {"sgd": SequentialSGD, "joint": lambda seed: JointLogistic()}
    if method in references:
        return references[method]
    if method.partition(":")[0] not in forms.methods():
        known = listed([*forms.methods(), *references])
        raise SumfitError(
            f"There is no method {quoted(method)}. Use one of {known}, with any options after "
            "colons, as in exact:budget=1MiB or ranpac:width=2000."
        )
    settings = forms.Settings.of(method)
    return lambda seed: classifier_for(settings.overridden(seed=seed))


def state_bytes(learner: Any) -> int:
    """Return the size of what a learner keeps: its model file, its ``nbytes``, or its pickle."""
    if isinstance(learner, IncrementalClassifier):
        return len(learner.model_.to_bytes())
    return getattr(learner, "nbytes", None) or len(pickle.dumps(learner))


class SequentialSGD:
    """The lower reference, trained on each task in turn with nothing to stop it forgetting."""

    EPOCHS = 10
    BATCH_ROWS = 32
    RATE = 2.0

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._labels: list[object] = []

    @property
    def nbytes(self) -> int:
        """Return the size of the weights."""
        return self._weights.nbytes

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Add weights for any new classes, and train on these rows alone."""
        if not self._labels:
            self._origin, self._divisor = _origin_and_divisor(x)
            self._weights = np.zeros((x.shape[1] + 1, 0), np.float32)
        new = sorted(set(y.tolist()) - set(self._labels))
        self._labels += new
        self._weights = np.pad(self._weights, [(0, 0), (0, len(new))])
        index = {label: place for place, label in enumerate(self._labels)}
        targets = np.array([index[label] for label in y.tolist()])
        rows = self._features(x)
        batches = ceil(len(y) / self.BATCH_ROWS)
        for _ in range(self.EPOCHS):
            for batch in np.array_split(self._rng.permutation(len(y)), batches):
                errors = softmax(rows[batch] @ self._weights)
                errors[np.arange(len(batch)), targets[batch]] -= 1
                self._weights -= self.RATE / len(batch) * rows[batch].T @ errors
        return self

    def predict(self, x: Array) -> Array:
        """Return the likeliest label of each row."""
        return np.array(self._labels, object)[(self._features(x) @ self._weights).argmax(axis=1)]

    def _features(self, x: Array) -> Array:
        """Return the rows standardised as the first task's were, with a column of ones."""
        standardised = (x - self._origin) / self._divisor
        return np.column_stack([standardised, np.ones(len(x))]).astype(np.float32)


class JointLogistic:
    """The upper reference: logistic regression that keeps every row, and is refitted on all."""

    def __init__(self) -> None:
        self._xs: list[Array] = []
        self._ys: list[Array] = []

    @property
    def nbytes(self) -> int:
        """Return the size of the rows that are kept."""
        return sum(x.nbytes for x in self._xs)

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Keep these rows, and fit afresh on all the rows so far."""
        self._xs.append(x)
        self._ys.append(y)
        x = np.concatenate(self._xs)
        self._labels, targets = np.unique(np.concatenate(self._ys), return_inverse=True)
        self._origin, self._divisor = _origin_and_divisor(x)
        if len(self._labels) > 1:
            self._model = LogisticRegression(C=10, max_iter=1000, tol=1e-5)
            self._model.fit((x - self._origin) / self._divisor, targets)
        return self

    def predict(self, x: Array) -> Array:
        """Return the likeliest label of each row."""
        if len(self._labels) == 1:
            return self._labels.repeat(len(x))
        return self._labels[self._model.predict((x - self._origin) / self._divisor)]


def _origin_and_divisor(x: Array) -> tuple[Array, Array]:
    """Return what centres rows and gives them unit length on average. Raw columns scale apart."""
    variance = x.var(axis=0).mean(keepdims=True) if are_embeddings(x[:1000]) else x.var(axis=0)
    return x.mean(axis=0), np.sqrt(np.where(variance > 0, variance, 1) * x.shape[1])
