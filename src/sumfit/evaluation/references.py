"""The lower and upper references of a continual-learning study."""

from typing import Self

import numpy as np
from sklearn.linear_model import LogisticRegression

from sumfit.core.arrays import Array, softmax
from sumfit.data.columns import are_embeddings


def _scale(x: Array) -> tuple[Array, Array]:
    """An origin and a divisor that give rows unit length on average. Raw columns get their own."""
    variance = x.var(axis=0).mean(keepdims=True) if are_embeddings(x[:1000]) else x.var(axis=0)
    return x.mean(axis=0), np.sqrt(np.where(variance > 0, variance, 1) * x.shape[1])


class SequentialSGD:
    """A softmax layer trained on each task in turn, with nothing to stop it forgetting."""

    EPOCHS, BATCH, RATE = 10, 32, 2.0

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._labels: list[object] = []

    @property
    def nbytes(self) -> int:
        return self._weights.nbytes

    def partial_fit(self, x: Array, y: Array) -> Self:
        if not self._labels:
            self._origin, self._divisor = _scale(x)
            self._weights = np.zeros((x.shape[1] + 1, 0), np.float32)
        self._labels += sorted(set(y.tolist()) - set(self._labels))
        self._weights = np.pad(
            self._weights, [(0, 0), (0, len(self._labels) - self._weights.shape[1])]
        )
        index = {label: place for place, label in enumerate(self._labels)}
        rows, own = self._rows(x), np.array([index[label] for label in y.tolist()])
        for _ in range(self.EPOCHS):
            for batch in np.array_split(self._rng.permutation(len(y)), -(-len(y) // self.BATCH)):
                errors = softmax(rows[batch] @ self._weights)
                errors[np.arange(len(batch)), own[batch]] -= 1
                self._weights -= self.RATE / len(batch) * rows[batch].T @ errors
        return self

    def predict(self, x: Array) -> Array:
        return np.array(self._labels, object)[(self._rows(x) @ self._weights).argmax(axis=1)]

    def _rows(self, x: Array) -> Array:
        return np.column_stack([(x - self._origin) / self._divisor, np.ones(len(x))]).astype(
            np.float32
        )


class JointLogistic:
    """Logistic regression that keeps every row, and is fitted again on all of them."""

    def __init__(self, seed: int) -> None:
        self._xs: list[Array] = []
        self._ys: list[Array] = []

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._xs)

    def partial_fit(self, x: Array, y: Array) -> Self:
        self._xs.append(x)
        self._ys.append(y)
        x = np.concatenate(self._xs)
        self._labels, own = np.unique(np.concatenate(self._ys), return_inverse=True)
        self._origin, self._divisor = _scale(x)
        if len(self._labels) > 1:
            self._model = LogisticRegression(C=10, max_iter=1000, tol=1e-5)
            self._model.fit((x - self._origin) / self._divisor, own)
        return self

    def predict(self, x: Array) -> Array:
        if len(self._labels) == 1:
            return self._labels.repeat(len(x))
        return self._labels[self._model.predict((x - self._origin) / self._divisor)]
