"""From a readout's scores to logits whose softmax can be believed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sumfit.core.arrays import Array

LOG_SHARPNESS_RANGE = (0.5, 4.0)
CLEAR_LEAD = 6.0


@dataclass(frozen=True, eq=False)
class Sharpness:
    """Logits are scores times ``exp(base[best] + top_slope top + cosine_slope cosine)``.

    ``best`` is the winning class, ``top`` its score, and ``cosine`` that of the row to its mean.
    The readouts' coefficients minimise the log loss on held-out training rows of four data sets,
    cut to many counts of classes and rows.
    """

    base: Array
    top_slope: float
    cosine_slope: float

    def logits(self, scores: Array, best: Array, cosines: Array) -> Array:
        power = self.base[best] + self.top_slope * scores.max(axis=1) + self.cosine_slope * cosines
        return scores * np.exp(np.clip(power, *LOG_SHARPNESS_RANGE))[:, None]


def sharpened(logits: Array, powers: Sequence[float] | Array) -> Array:
    """Rescale each row, by ``exp`` of a power between that for a tie and that for a wide lead."""
    ranked = np.sort(logits, axis=1)[:, -2:]
    clear = np.tanh((ranked[:, -1] - ranked[:, 0]) / CLEAR_LEAD)
    return logits * np.exp(powers[0] + (powers[1] - powers[0]) * clear)[:, None]
