"""The readout for rows with several labels: a ridge regression for each label."""

from collections.abc import Callable

import numpy as np

from sumfit.core.arrays import Array, Matrix
from sumfit.core.classes import Tally
from sumfit.core.linear import Linear

THRESHOLD = 0.39
"""Ridge shrinks its estimates, so a label is likelier than not somewhat below one half."""

SHARPNESS = 14.0


def label_ridge(
    features: Callable[[Matrix], Array], mean: Array, solved: Array, tally: Tally
) -> Linear:
    """``solved`` is the penalised total scatter's inverse applied to the class means' offsets."""
    weights = solved * tally.counts[:, None]
    bias = tally.counts / tally.rows - weights @ mean - THRESHOLD
    return Linear(features, weights, np.asarray(bias), SHARPNESS)
