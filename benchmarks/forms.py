"""The forms of memory that lost the study in ``frontier.py``, and its two references.

Each learns batches, keeps between them only what it would save, and is charged its saved bytes.
Those on wide memory's features share its readout, so only the summary differs.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, eigh

import sumfit
from sumfit.linalg import Array, blocks, inner, unit_rows
from sumfit.linalg.gram import Gram, triangle_size
from sumfit.linalg.state import State, packed_bytes, to_json
from sumfit.model.budget import sums_bytes
from sumfit.readouts.wide import blend, lightest_penalty
from sumfit.storage.format import encode
from sumfit.sums.base import Tally, Targets
from sumfit.sums.compact import ScaledRows
from sumfit.sums.expansion import PEAK, Expansion

WIDEST = 16_384


def saved_bytes(model: Any) -> int:
    if hasattr(model, "model_"):
        return len(model.model_.to_bytes())
    return model.saved_bytes()


def largest(size: Callable[[int], float], budget: int, classes: int, most: int) -> int:
    return bisect_right(range(1, most + 1), sums_bytes(budget, 24 * classes, 0), key=size)


class Expanded:
    """Class sums of integer features, and some record of their scatter.

    These forms are told the final rows and classes, which spares them from narrowing.
    """

    def __init__(self, width: int, dim: int) -> None:
        self.expansion, self.tally, self.trace = (
            Expansion(dim, width, 0),
            Tally.empty(width, np.int64),
            0.0,
        )

    @staticmethod
    def sums_bytes(width: int, rows: int, classes: int) -> int:
        return packed_bytes((classes + 2) * width, 2 * PEAK * 8 * rows // classes)

    def partial_fit(self, x: Array, y: Array) -> Self:
        targets, h = Targets.of(y.tolist()), self.expansion(x)
        self.tally = self.tally.plus(Tally.of(targets, targets.sums(h).astype(np.int64)))
        self.trace += float(np.einsum("ij,ij->i", h, h).sum(dtype=float))
        self.take(h, targets)
        return self

    def predict(self, x: Array) -> Array:
        tally = self.tally
        means = tally.sums / tally.counts[:, None]
        origin = means.mean(axis=0)
        directions = self.solve(means - origin, lightest_penalty(self.trace, tally))
        reach = np.einsum("ci,ci->c", means - origin, directions).clip(1e-12)
        scales, bias = blend(reach, tally.counts)
        weights = directions * scales[:, None]
        bias -= weights @ origin
        guesses = [
            (inner(self.expansion(x[rows]), weights) + bias).argmax(1)
            for rows in blocks(len(x), 1024)
        ]
        return np.array(tally.labels)[np.concatenate(guesses)]

    def saved_bytes(self) -> int:
        arrays = {"labels": to_json(self.tally.labels), **self.tally.arrays(), **self.arrays()}
        return len(encode(State({}, arrays)))

    def take(self, h: Array, targets: Targets) -> None:
        raise NotImplementedError

    def solve(self, rows: Array, penalty: float) -> Array:
        raise NotImplementedError

    def arrays(self) -> dict[str, Array]:
        raise NotImplementedError

    def scatter_rows(self, h: Array, targets: Targets) -> Array:
        """Rows whose outer products are what this batch adds to the within-class scatter."""
        own = np.searchsorted(self.tally.labels, targets.labels)
        added, after = targets.counts[:, None], self.tally.counts[own, None]
        sums = targets.sums(h)[:-1]
        before = (self.tally.sums[own] - sums) / np.maximum(after - added, 1)
        shifts = (sums / added - before) * np.sqrt(added * (after - added) / after)
        return np.vstack([h - targets.member @ (sums / added).astype("f4"), shifts.astype("f4")])


class BlockDiagonal(Expanded):
    """Four independent exact Grams, about twice as wide together as one."""

    def __init__(self, budget: int, dim: int, rows: int, classes: int) -> None:
        def size(side: int) -> int:
            gram = packed_bytes(4 * triangle_size(side), 2 * PEAK**2 * rows)
            return gram + self.sums_bytes(4 * side, rows, classes)

        side = largest(size, budget, classes, WIDEST // 4)
        super().__init__(4 * side, dim)
        self.grams = [Gram.zeros(side, np.float32) for _ in range(4)]

    def take(self, h: Array, targets: Targets) -> None:
        for gram, part in zip(self.grams, np.hsplit(h, 4), strict=True):
            gram.accumulate(part)

    def solve(self, rows: Array, penalty: float) -> Array:
        less = np.hsplit(self.tally.sums / np.sqrt(self.tally.counts)[:, None], 4)
        parts = zip(self.grams, less, np.hsplit(rows, 4), strict=True)
        return np.hstack(
            [gram.cholesky(penalty / 4, np.float32, means).solve(r) for gram, means, r in parts]
        )

    def arrays(self) -> dict[str, Array]:
        return {"grams": np.array([gram.triangle() for gram in self.grams], np.int32)}


class Diagonal(Expanded):
    """No interactions at all, so nearly every byte buys width."""

    def __init__(self, budget: int, dim: int, rows: int, classes: int) -> None:
        width = largest(
            lambda m: self.sums_bytes(m, rows, classes) + 4 * m, budget, classes, WIDEST
        )
        super().__init__(width, dim)
        self.squares = np.zeros(width, np.int64)

    def take(self, h: Array, targets: Targets) -> None:
        self.squares += np.einsum("ij,ij->j", h, h).astype(np.int64)

    def solve(self, rows: Array, penalty: float) -> Array:
        return rows / (
            self.squares - (self.tally.sums**2 / self.tally.counts[:, None]).sum(0) + penalty
        )

    def arrays(self) -> dict[str, Array]:
        return {"squares": self.squares}


class Sketch(Expanded):
    """The scatter's leading directions at 8 bits, kept up by truncation, plus a diagonal."""

    def __init__(self, budget: int, dim: int, rows: int, classes: int) -> None:
        def size(rank: int) -> int:
            return 4 * rank * (rank + 5) + self.sums_bytes(4 * rank, rows, classes)

        self.rank = largest(size, budget, classes, WIDEST // 4)
        super().__init__(4 * self.rank, dim)
        self.factor, self.squares = (
            ScaledRows.of(np.zeros((0, 4 * self.rank))),
            np.zeros(4 * self.rank, "f4"),
        )

    def take(self, h: Array, targets: Targets) -> None:
        rows = self.scatter_rows(h, targets)
        self.squares += np.square(rows).sum(axis=0)
        for block in blocks(len(rows), max(self.rank, 600)):
            both = np.vstack([self.factor.rows().astype("f4"), rows[block]])
            vectors = eigh(inner(both, both), driver="evd")[1][:, ::-1][:, : self.rank]
            self.factor = ScaledRows.of(inner(vectors.T, both.T)).rounded(8, self.rank)

    def solve(self, rows: Array, penalty: float) -> Array:
        factor = self.factor.rows()
        scale = 1 / (np.maximum(self.squares - np.square(factor).sum(axis=0), 0) + penalty)
        small = cho_factor(np.eye(len(factor)) + (factor * scale) @ factor.T)
        return (rows - cho_solve(small, factor @ (rows * scale).T).T @ factor) * scale

    def arrays(self) -> dict[str, Array]:
        return {"codes": self.factor.codes, "steps": self.factor.steps, "squares": self.squares}


class QuantisedCholesky(Expanded):
    """The scatter's Cholesky factor at 5 bits, rounded again after every batch."""

    BITS = 5

    def __init__(self, budget: int, dim: int, rows: int, classes: int) -> None:
        def size(m: int) -> int:
            return self.BITS * triangle_size(m) // 8 + 8 * m + self.sums_bytes(m, rows, classes)

        width = largest(size, budget, classes, WIDEST)
        super().__init__(width, dim)
        self.floor = float(width)  # about the least penalty, built in so that the factor exists
        self.diagonal = np.full(width, self.floor**0.5, "f4")
        self.codes, self.steps = np.zeros((width, width), np.int8), np.ones((width, 1), "f4")

    def scatter(self) -> Array:
        root = self.codes * self.steps
        np.fill_diagonal(root, self.diagonal)
        return root.T @ root

    def take(self, h: Array, targets: Targets) -> None:
        rows, top = self.scatter_rows(h, targets), 2 ** (self.BITS - 1) - 1
        root = cholesky(self.scatter() + rows.T @ rows, overwrite_a=True, check_finite=False)
        self.diagonal = root.diagonal().copy()
        np.fill_diagonal(root, 0)
        self.steps = np.maximum(np.abs(root).max(axis=1, keepdims=True) / top, 1e-9)
        self.codes = np.rint(root / self.steps).astype(np.int8)

    def solve(self, rows: Array, penalty: float) -> Array:
        extra = max(penalty - self.floor, 0) * np.eye(len(self.codes))
        return cho_solve(cho_factor(self.scatter() + extra), rows.T).T

    def arrays(self) -> dict[str, Array]:
        codes = self.codes[np.triu_indices(len(self.codes), 1)]
        return {"codes": codes, "steps": self.steps, "diagonal": self.diagonal}


class FactorsAndGram:
    """Half the budget each to compact and wide memory, with their logits averaged."""

    def __init__(self, budget: int, dim: int, rows: int, classes: int) -> None:
        self.halves = [sumfit.Classifier(budget=budget // 2, memory=m) for m in ("compact", "wide")]

    def partial_fit(self, x: Array, y: Array) -> Self:
        for half in self.halves:
            half.partial_fit(x, y)
        return self

    def predict(self, x: Array) -> Array:
        return self.halves[0].classes_[
            sum(half.decision_function(x) for half in self.halves).argmax(1)
        ]

    def saved_bytes(self) -> int:
        return sum(map(saved_bytes, self.halves))


def ranpac(budget: int, dim: int, rows: int, classes: int) -> sumfit.RanPAC:
    return sumfit.RanPAC(
        largest(lambda m: 8 * triangle_size(m) + 8 * (classes + 1) * m, budget, classes, WIDEST)
    )


class Neighbours:
    """Keeps data: embeddings in 8, 4, 2 or 1 bits, and past that a random share of them."""

    def __init__(self, budget: int, dim: int, rows: int, classes: int) -> None:
        room = sums_bytes(budget, 24 * classes, 0)
        self.bits = next((b for b in (8, 4, 2) if rows * (dim * b / 8 + 1) <= room), 1)
        self.share, self.rng = room / (rows * (dim * self.bits / 8 + 1)), np.random.default_rng(0)
        self.codes: list[Array] = []
        self.labels: list[Array] = []

    def partial_fit(self, x: Array, y: Array) -> Self:
        kept = self.rng.permutation(len(y))[: int(self.share * len(y))]
        step = {8: 0.031, 4: 0.335, 2: 0.996, 1: 1.6}[self.bits] / x.shape[
            1
        ] ** 0.5  # best for a normal
        half = 2 ** (self.bits - 1)
        self.codes.append(
            np.clip(np.floor(unit_rows(x[kept]) / step), -half, half - 1).astype(np.int8)
        )
        self.labels.append(y[kept])
        return self

    def predict(self, x: Array) -> Array:
        classes, own = np.unique(np.concatenate(self.labels), return_inverse=True)
        stored, guesses = unit_rows(np.vstack(self.codes) + 0.5).astype("f4"), []
        for rows in blocks(len(x), 500):
            cosines = inner(unit_rows(x[rows]).astype("f4"), stored)
            near = np.argpartition(cosines, -20, axis=1)[:, -20:]
            votes = np.exp(30 * np.take_along_axis(cosines, near, axis=1))
            guesses += [np.bincount(*vote).argmax() for vote in zip(own[near], votes, strict=True)]
        return classes[guesses]

    def saved_bytes(self) -> int:
        classes, own = np.unique(np.concatenate(self.labels), return_inverse=True)
        return len(
            encode(
                State(
                    {},
                    {
                        "codes": np.vstack(self.codes),
                        "own": own,
                        "labels": to_json(classes.tolist()),
                    },
                )
            )
        )
