"""The default ridge, from the evidence, or marginal likelihood, of Gaussian slopes and noise.

For ``n`` rows, the singular values ``s`` of the scaled design, the targets' parts ``z`` along its
singular vectors, and a ridge ``k``::

    misfit(k)          = least squares' residuals + sum of z^2 k / (s^2 + k)
    -2 log evidence(k) = outputs ((n - 1) log misfit(k) + sum of log(1 + s^2 / k))

Each ``k`` stands for a share of the targets' variance that the features explain, and every share
is taken to be as likely beforehand. The ridge is the one whose logarithm is then expected. Columns
are scaled each to its own deviation or all alike, whichever has the greater evidence.
"""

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


def default_ridge(squares: Quadratic, rows: int, always: bool) -> Array | None:
    """Return the root of each slope's ridge. A well-posed fit has none, unless ``always``."""
    deviations = squares.deviations
    if rows < 3 or not deviations.any() or not (squares.rest > 0 or squares.targets[1:].any()):
        return None
    standardised = _Evidence(squares, rows, deviations)
    always = always or standardised.is_nearly_collinear()
    if not always and standardised.is_well_posed():
        return None
    alike = _Evidence(squares, rows, (deviations > 0) * np.mean(deviations**2) ** 0.5)
    best = max(standardised, alike, key=lambda found: found.log_total)
    return best.scales * best.ridge(always) ** 0.5


class _Evidence:
    """How well each of the ``RIDGES`` explains some rows, whose columns have these scales."""

    def __init__(self, squares: Quadratic, rows: int, scales: Array) -> None:
        self.scales, self._rows, self._mass = scales, rows, squares.constant_norm**2
        varies, targets = np.flatnonzero(scales), squares.targets[1:]
        design = squares.design[1:, 1 + varies] / scales[varies]
        left, singular, _ = np.linalg.svd(design, full_matrices=False)
        used = singular > RANK_TOLERANCE * singular.max()
        along, self._spectrum = left[:, used].T @ targets, singular[used] ** 2 / self._mass
        residuals = max(squares.rest, 0) + np.square(targets - left[:, used] @ along).sum()
        total = residuals + np.square(along).sum()

        shrunk = RIDGES[:, None] / (self._spectrum + RIDGES[:, None])
        self._freedom, self._least_misfit = (1 - shrunk).sum(axis=1), residuals / total
        self._misfit = (residuals + shrunk @ np.square(along).sum(axis=1)) / total
        for_each_output = np.log(shrunk).sum(axis=1) - (rows - 1) * np.log(self._misfit)
        unexplained = RIDGES / (RIDGES + len(varies) / rows)
        logs = along.shape[1] * for_each_output / 2 + np.log(unexplained * (1 - unexplained))
        self.log_total = float(logsumexp(logs))
        self._belief = np.exp(logs - self.log_total)

    def is_nearly_collinear(self) -> bool:
        spectrum = self._spectrum
        return len(spectrum) > FEW_FEATURES and spectrum[0] > MOST_CONDITION**2 * spectrum[-1]

    def is_well_posed(self) -> bool:
        """Return whether the rows are many for a few features, or a ridge would gain little.

        A fit's error exceeds the noise by about its degrees of freedom for each row to spare. The
        residuals bound that noise, nine times in ten.
        """
        rows, rank = self._rows, len(self._spectrum)
        if rank <= min(FEW_FEATURES, rows / ROWS_A_FEATURE):
            return True
        if (spare := rows - 1 - rank) < 1:
            return False
        noise = self._misfit.clip(0, self._least_misfit * (rows - 1) / chdtri(spare, 0.9))
        excess = rank / max(spare - 1, 1) - self._freedom / rows
        return bool(self._belief @ (noise * excess) <= WORTH_A_RIDGE)

    def ridge(self, always: bool) -> float:
        """Return the expected ridge. One that is ``always`` due has a floor."""
        signal = np.count_nonzero(self.scales) / self._rows * (self._belief @ self._misfit)
        least = signal / MOST_SIGNAL if always else 0.0
        return float(self._mass * max(np.exp(self._belief @ np.log(RIDGES)), least))
