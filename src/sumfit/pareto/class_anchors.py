"""Bounds on the logistic loss for tasks that do not all have every class.

A batch cannot tell how the classes that it lacks should score on its rows, so no anchor that is
fixed with it will suit them later. Its rows are kept as least squares to their one-hot labels ``Y``
instead. If all rows of class ``k`` have one anchor ``a_k``, their bound is least squares to the
code ``T_k = a_k - g(a_k) / c``, as in ``bounds``. That is a linear function of what is kept, so the
anchors can be chosen anew whenever the tasks change.

They are chosen so that the pooled fit is linear discriminant analysis. Let ``D`` be the diagonal
matrix of the classes' weights, whose sum is ``N``, and ``M = Y' H Y`` for the hat matrix ``H`` of
the centred and penalised least squares. All three, and ``T``, are (classes, classes). Then::

    T = N inverse(D - r M) + intercepts        r = 1 - trace(H) / rows

With ``r = 1`` that is exact. ``r`` falls as rows become few for the features, where the estimate of
the covariance would be too sharp, and at 0 the fit is plain least squares.
"""

from collections.abc import Sequence

import numpy as np

from sumfit.linalg import Array
from sumfit.pareto.bounds import ROUNDING_MARGIN, Logistic
from sumfit.pareto.quadratic import Fit, Quadratic

LEAST_SHARE = 1e-12
"""A class with less than this share of the weight has no rows, but for rounding."""
ANCHOR_STEPS = 50
"""How many steps lead from a code to its anchor. The bound holds wherever they end."""


class LabelSums:
    """What a batch's ``least_squares()`` to its labels, or a sum of those, says of each class."""

    def __init__(self, squares: Quadratic) -> None:
        self._squares, self._outputs = squares, squares.targets.shape[1]
        self._curvature = Logistic().curvature(self._outputs)
        self.shares, self._labels = squares.origin[squares.dim :], squares.targets
        if self._outputs == 1:  # two classes share one column, which is the second's
            self.shares = np.append(1 - self.shares, self.shares)
            self._labels = np.hstack([-self._labels, self._labels])
        self._truths = np.eye(len(self.shares))[:, -self._outputs :]
        self._total = squares.constant_norm**2

    def discriminant_anchors(self, penalties: Sequence[Quadratic], rows: int) -> Array:
        """Return the anchors, (classes, outputs), whose bounds give the discriminant's fit."""
        present = self.shares > LEAST_SHARE
        penalised = Quadratic.sum([self._squares, *penalties]).minimal()
        hat_root = (self._squares.moved(penalised.origin).design @ penalised.right_inverse())[1:]
        explained = hat_root.T @ self._labels[1:, present]
        trust = max(1 - np.square(hat_root).sum() / max(rows - 1, 1), 0)
        shares, between = self.shares[present], explained.T @ explained / self._total
        slopes = np.linalg.pinv(np.diag(shares) - trust * between, hermitian=True)
        intercepts = np.log(shares) - np.diag(between @ slopes) / shares / 2

        codes = np.full((len(present), len(present)), intercepts.min() - np.log(rows + 1))
        codes[np.ix_(present, present)] = slopes - shares @ slopes + intercepts
        codes -= self.shares @ codes.mean(axis=1)
        anchors = codes = codes if self._outputs > 1 else np.diff(codes)
        for _ in range(ANCHOR_STEPS):
            anchors = codes + Logistic().gradient(anchors, self._truths) / self._curvature
        return anchors

    def anchors_at(self, fit: Fit) -> Array:
        """Return the scores that a fit gives each class's mean."""
        sums = self._labels[1:].T @ self._squares.design[1:, 1:] / self._total
        offsets = sums / np.where(self.shares > LEAST_SHARE, self.shares, np.inf)[:, None]
        return fit(self._squares.origin[: self._squares.dim] + offsets)

    def bound(self, anchors: Array) -> Quadratic:
        """Return the quadratic that lies above the rows' summed loss, given each class's anchor."""
        squares, curvature, loss = self._squares, self._curvature, Logistic()
        gradients = loss.gradient(anchors, self._truths)
        codes = anchors - gradients / curvature
        level, targets = self.shares @ codes, self._labels @ codes
        spread = self._total * self.shares @ np.square(codes - level).sum(axis=1)
        constants = loss.value(anchors, self._truths) - np.square(gradients).sum(1) / 2 / curvature
        mass = self._total * 2 / curvature
        rest = spread - np.square(targets).sum() + mass * self.shares @ constants
        origin = np.append(squares.origin[: squares.dim], level)
        root = np.hstack([squares.design, targets])
        return Quadratic(squares.dim, origin, root, rest + ROUNDING_MARGIN * (spread + mass))
