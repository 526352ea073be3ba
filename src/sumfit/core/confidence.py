"""From a readout's scores to logits whose softmax can be believed."""

from dataclasses import dataclass

import numpy as np

from sumfit.core.arrays import Array

LOG_SHARPNESS_RANGE = (0.5, 4.0)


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
