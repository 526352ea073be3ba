"""The linear models that methods are compared with: SGD, replay, and the joint fit.

All work on ``z = (x - origin) / divisor``, which has unit length on average. With n rows of d
numbers and k classes or targets, x and z are (n, d), and the weights W are (d + 1, k). A classifier
gives ``p = softmax([z, 1] W)``, and a regression ``p = [z, 1] W``. A step of SGD on b rows, whose
one-hot labels or targets are y, is ``W -= rate / b * [z, 1]' (p - y)``.
"""

from math import ceil
from typing import Any, Self

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV

from sumfit.data.columns import are_embeddings
from sumfit.errors import BudgetError, format_size, non_negative, whole_number
from sumfit.linalg import Array, softmax
from sumfit.sums.base import positions


def _is_regression(y: Array) -> bool:
    """Return whether these are targets, which come as columns, and not labels."""
    return y.ndim == 2


class SequentialSGD:
    """The lower reference, trained on each task in turn with nothing to stop it forgetting."""

    BATCH_ROWS = 32
    SOFTMAX_RATE, SQUARED_RATE = 2.0, 0.5
    """The second is over the rows' mean squared length, which keeps least squares stable.
    The option ``rate`` multiplies either."""

    def __init__(self, seed: int, epochs: int = 10, rate: float = 1.0) -> None:
        self._random, self._rate = np.random.default_rng(seed), non_negative("rate", rate)
        self._epochs = whole_number("number of epochs", epochs, 1, 10_000)
        self._weights, self.classes_ = np.zeros((0, 0), np.float32), list[Any]()

    @property
    def nbytes(self) -> int:
        """The size of the weights."""
        return self._weights.nbytes

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Add weights for any new classes, and train on these rows alone."""
        if not self._weights.size:
            self._origin, self._divisor = _origin_and_divisor(x)
            self._weights = np.zeros((x.shape[1] + 1, 0), np.float32)
        rows = self._features(x)
        if _is_regression(y):
            targets, rate = y, self.SQUARED_RATE / np.square(rows).sum(axis=1).mean()
        else:
            self.classes_ += sorted(set(y.tolist()) - set(self.classes_))
            places = positions(y.tolist(), self.classes_)
            targets, rate = places[:, None] == np.arange(len(self.classes_)), self.SOFTMAX_RATE
        new_columns = targets.shape[1] - self._weights.shape[1]
        self._weights = np.pad(self._weights, [(0, 0), (0, new_columns)])
        batches = ceil(len(y) / self.BATCH_ROWS)
        for _ in range(self._epochs):
            for batch in np.array_split(self._random.permutation(len(y)), batches):
                scores = rows[batch] @ self._weights
                errors = (softmax(scores) if self.classes_ else scores) - targets[batch]
                self._weights -= self._rate * rate / len(batch) * rows[batch].T @ errors
        return self

    def predict(self, x: Array) -> Array:
        """Return each row's likeliest label, or its targets."""
        scores = self._features(x) @ self._weights
        return np.array(self.classes_, object)[scores.argmax(axis=1)] if self.classes_ else scores

    def predict_proba(self, x: Array) -> Array:
        return softmax(self._features(x) @ self._weights)

    def _features(self, x: Array) -> Array:
        """Return the rows standardised as the first task's were, with a column of ones."""
        standardised = (x - self._origin) / self._divisor
        return np.column_stack([standardised, np.ones(len(x))]).astype(np.float32)


class Replay(SequentialSGD):
    """SGD that keeps a uniform sample of earlier rows, as large as a budget has room for.

    It trains on each task with as many rows again from the sample, which may repeat.
    """

    def __init__(self, seed: int, budget: int = 2**20, epochs: int = 10, rate: float = 1.0) -> None:
        super().__init__(seed, epochs, rate)
        self._budget, self._seen = budget, 0
        self._kept: list[Array] = []
        """The sample's rows and their answers."""

    @property
    def nbytes(self) -> int:
        """The size of the weights and the sample's rows, with four bytes for each answer."""
        x, y = self._kept
        return super().nbytes + x.nbytes + 4 * y.size

    def partial_fit(self, x: Array, y: Array) -> Self:
        x = x.astype(np.float32)
        old_x, old_y = self._kept or (x[:0], y[:0])
        again = np.resize(self._random.permutation(len(old_y)), min(self._seen, len(y)))
        super().partial_fit(np.concatenate([old_x[again], x]), np.concatenate([old_y[again], y]))
        room = (self._budget - super().nbytes) // (x[0].nbytes + 4 * np.size(y[0]))
        if room < 1:
            raise BudgetError(f"{format_size(self._budget)} has no room for a row. Give more.")
        size = min(room, self._seen + len(y))
        of_old = min(self._random.hypergeometric(self._seen, len(y), size), len(old_y))
        old = self._random.permutation(len(old_y))[:of_old]
        new = self._random.permutation(len(y))[: size - of_old]
        self._kept = [np.concatenate([a[old], b[new]]) for a, b in [(old_x, x), (old_y, y)]]
        self._seen += len(y)
        return self


class JointFit:
    """The upper reference: logistic or ridge regression that keeps every row, and is refitted."""

    def __init__(self) -> None:
        self._xs: list[Array] = []
        self._ys: list[Array] = []

    @property
    def nbytes(self) -> int:
        """The size of the rows that are kept."""
        return sum(x.nbytes for x in self._xs)

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Keep these rows, and fit afresh on all the rows so far."""
        self._xs.append(x)
        self._ys.append(y)
        x, y = np.concatenate(self._xs), np.concatenate(self._ys)
        self._origin, self._divisor = _origin_and_divisor(x)
        if _is_regression(y):
            self.classes_ = np.zeros(0)
            self._model = RidgeCV(np.logspace(-6, 4, 11)).fit(self._standardised(x), y)
            return self
        self.classes_, places = np.unique(y, return_inverse=True)
        if len(self.classes_) > 1:
            self._model = LogisticRegression(C=10, max_iter=1000, tol=1e-5)
            self._model.fit(self._standardised(x), places)
        return self

    def predict(self, x: Array) -> Array:
        """Return each row's likeliest label, or its targets."""
        if not len(self.classes_):
            return self._model.predict(self._standardised(x))
        return self.classes_[self.predict_proba(x).argmax(axis=1)]

    def predict_proba(self, x: Array) -> Array:
        if len(self.classes_) == 1:
            return np.ones((len(x), 1))
        return self._model.predict_proba(self._standardised(x))

    def _standardised(self, x: Array) -> Array:
        return (x - self._origin) / self._divisor


def _origin_and_divisor(x: Array) -> tuple[Array, Array]:
    """Return what centres rows and gives them unit length on average. Raw columns scale apart."""
    variance = x.var(axis=0).mean(keepdims=True) if are_embeddings(x[:1000]) else x.var(axis=0)
    return x.mean(axis=0), np.sqrt(np.where(variance > 0, variance, 1) * x.shape[1])
