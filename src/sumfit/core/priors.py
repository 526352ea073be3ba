"""How likely each class is before the input is seen."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.tally import Label

SETTLED_ROWS = 500
"""A class with this many rows is not new, so its size is taken at face value."""


def _tempered(counts: Array) -> Array:
    """Large classes gain by their size, and no class is starved for being new."""
    typical = np.quantile(counts, 0.5, method="lower")  # of two classes, the smaller
    return np.maximum(counts, min(typical, SETTLED_ROWS)) ** 0.7


PRIORS: dict[str, Callable[[Array], Array]] = {
    "tempered": _tempered,
    "balanced": lambda counts: np.ones(len(counts)),
    "observed": lambda counts: counts,
}
"""By name, the classes' weights as a function of their rows."""


def log_prior(prior: str | Mapping[Label, float], classes: Sequence[Label], counts: Array) -> Array:
    """A class that given weights do not list gets their mean."""
    if isinstance(prior, str):
        weights = PRIORS[prior](counts)
    else:
        usual = sum(prior.values()) / len(prior)
        weights = np.array([prior.get(label, usual) for label in classes])
    return np.log(weights / weights.mean())
