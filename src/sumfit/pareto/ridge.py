"""The default ridge, from the evidence, or marginal likelihood, of Gaussian slopes and noise.

For ``n`` rows, the singular values ``s`` of the scaled design, the targets' parts ``z`` along its
singular vectors, and a ridge ``k``::

    misfit(k)          = least squares' residuals + sum of z^2 k / (s^2 + k)
    -2 log evidence(k) = outputs ((n - 1) log misfit(k) + sum of log(1 + s^2 / k))

Each ``k`` stands for a share of the targets' variance that the features explain, and every share
is taken to be as likely beforehand. The ridge is the one whose logarithm is then expected. Columns
are scaled each to its own deviation or all alike, whichever has the greater evidence.

Rows of unequal weights ``r`` count as ``n = (sum of r)^2 / sum of r^2``, which is Kish's effective
sample size.
"""

from collections.abc import Sequence
from functools import cache
from math import log2
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtri, logsumexp

from sumfit.linalg import Array
from sumfit.pareto.quadratic import RANK_TOLERANCE, Quadratic

RIDGES = np.logspace(-10, 5, 121)
"""The ridges that are tried, for each unit of the rows' weight."""

# The constants from here on were chosen on held-out rows.
MOST_SIGNAL = 5
"""A ridge stands for a belief in how widely the fit varies. Where one is always due, that is at
most this many times the targets' variance."""
FEW_FEATURES, ROWS_A_FEATURE, WORTH_A_RIDGE = 20, 10, 0.03
"""A fit is well posed if it has few features and rows enough for each, or if a ridge is not
expected to add this much to its R^2."""
MOST_CONDITION = 1e4
"""Many features that are more nearly collinear than this always get a ridge, since least squares on
them swings widely between the rows."""


def default_ridges(
    squares: Quadratic, rows: int, always: bool, groups: Sequence[list[int]]
) -> list[Array | None]:
    """Return, for each group of outputs, the root of each slope's ridge.

    A well-posed fit has none, unless ``always``. Several groups' ridges are rounded to powers of
    two, so that even hundreds of them take only a few solves.
    """
    deviations = squares.deviations
    if rows < 3 or not deviations.any():
        return [None] * len(groups)
    standardised = _Spectrum.of(squares, deviations)
    alike = cache(lambda: _Spectrum.of(squares, (deviations > 0) * np.mean(deviations**2) ** 0.5))
    always = always or standardised.is_nearly_collinear()

    def ridge_of(outputs: list[int]) -> Array | None:
        if not (standardised.residuals[outputs].any() or standardised.along[:, outputs].any()):
            return None
        evidence = _Evidence(standardised, rows, outputs)
        if not always and evidence.is_well_posed():
            return None
        best = max(evidence, _Evidence(alike(), rows, outputs), key=lambda found: found.log_total)
        ridge = best.ridge(always) if len(groups) == 1 else 2.0 ** round(log2(best.ridge(always)))
        return best.scales * ridge**0.5 * squares.constant_norm

    return list(map(ridge_of, groups))


class _Spectrum(NamedTuple):
    """The singular values of a design whose columns have these scales, and the targets' parts."""

    scales: Array
    variances: Array
    """``s^2``, for each unit of the rows' weight."""
    along: Array
    """``z``, with a column for each output."""
    residuals: Array
    """What least squares leaves of each output."""

    @classmethod
    def of(cls, squares: Quadratic, scales: Array) -> Self:
        varies, targets = np.flatnonzero(scales), squares.targets[1:]
        design = squares.design[1:, 1 + varies] / scales[varies]
        left, singular, _ = np.linalg.svd(design, full_matrices=False)
        used = singular > RANK_TOLERANCE * singular.max()
        along = left[:, used].T @ targets
        shares = squares.misfits + np.full(targets.shape[1], 1e-300)
        residuals = max(squares.rest, 0) * (shares / shares.sum())
        residuals += np.square(targets - left[:, used] @ along).sum(axis=0)
        return cls(scales, singular[used] ** 2 / squares.constant_norm**2, along, residuals)

    def is_nearly_collinear(self) -> bool:
        variances = self.variances
        return len(variances) > FEW_FEATURES and variances[0] > MOST_CONDITION**2 * variances[-1]


class _Evidence:
    """How well each of the ``RIDGES`` explains some outputs of so many rows."""

    def __init__(self, spectrum: _Spectrum, rows: int, outputs: list[int]) -> None:
        self.scales, self._rows, self._rank = spectrum.scales, rows, len(spectrum.variances)
        along, residuals = spectrum.along[:, outputs], spectrum.residuals[outputs].sum()
        total = residuals + np.square(along).sum()

        shrunk = RIDGES[:, None] / (spectrum.variances + RIDGES[:, None])
        self._freedom, self._least_misfit = (1 - shrunk).sum(axis=1), residuals / total
        self._misfit = (residuals + shrunk @ np.square(along).sum(axis=1)) / total
        for_each_output = np.log(shrunk).sum(axis=1) - (rows - 1) * np.log(self._misfit)
        unexplained = RIDGES / (RIDGES + np.count_nonzero(self.scales) / rows)
        logs = along.shape[1] * for_each_output / 2 + np.log(unexplained * (1 - unexplained))
        self.log_total = float(logsumexp(logs))
        self._belief = np.exp(logs - self.log_total)

    def is_well_posed(self) -> bool:
        """Return whether the rows are many for a few features, or a ridge would gain little.

        A fit's error exceeds the noise by about its degrees of freedom for each row to spare. The
        residuals bound that noise, nine times in ten.
        """
        rows, rank = self._rows, self._rank
        if rank <= min(FEW_FEATURES, rows / ROWS_A_FEATURE):
            return True
        if (spare := rows - 1 - rank) < 1:
            return False
        noise = self._misfit.clip(0, self._least_misfit * (rows - 1) / chdtri(spare, 0.9))
        excess = rank / max(spare - 1, 1) - self._freedom / rows
        return bool(self._belief @ (noise * excess) <= WORTH_A_RIDGE)

    def ridge(self, always: bool) -> float:
        """Return the expected ridge for a unit of weight. One ``always`` due has a floor."""
        signal = np.count_nonzero(self.scales) / self._rows * (self._belief @ self._misfit)
        least = signal / MOST_SIGNAL if always else 0.0
        return float(max(np.exp(self._belief @ np.log(RIDGES)), least))
