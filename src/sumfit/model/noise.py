"""The noise of one release. OpenDP draws it, and says what each draw costs.

Costs are in zero-concentrated differential privacy, where they add. docs/privacy.md has the proof.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import opendp.prelude as dp

from sumfit.core.arrays import Array
from sumfit.core.forms import Noisy
from sumfit.core.tally import Label
from sumfit.errors import SumfitError
from sumfit.model.spending import Spend

LABELS_DELTA = 0.05
"""The share of delta that is the chance of showing a label which only one person has."""

SLACK = 1 - 1e-9
"""So that rounding cannot make the parts add up to more than the whole."""


class Noise:
    """Each call takes a ``share`` of what is left, so together they never exceed the guarantee."""

    def __init__(self, spend: Spend, selects_labels: bool) -> None:
        dp.enable_features("contrib")
        self._rows, self._labels_delta = spend.rows_per_person, 0.0
        if selects_labels:
            self._labels_delta = spend.delta * LABELS_DELTA
        self.left = _cost_allowed(spend.epsilon, (spend.delta - self._labels_delta) * SLACK)

    def scale(self, sensitivity: float, share: float) -> float:
        """The deviation of the noise on a vector that one row moves by at most this length."""
        return _least_scale(sensitivity * self._rows, self.left * share * SLACK)

    def added(self, values: Array, sensitivity: float, share: float) -> Noisy:
        """Integers, each with a discrete Gaussian added."""
        mechanism = _gaussian(scale := self.scale(sensitivity, share))
        self.left -= mechanism.map(sensitivity * self._rows)
        noisy = mechanism(np.ascontiguousarray(values, np.int64).ravel())
        return Noisy(np.reshape(noisy, values.shape).astype(float), scale)

    def selected(self, counts: Mapping[Label, int], share: float) -> tuple[list[Label], Noisy, int]:
        """The labels whose noisy counts pass a threshold, those counts, and the threshold."""
        scale, labels = self.scale(1.0, share), sorted(counts)
        domain = dp.map_domain(dp.atom_domain(T=str), dp.atom_domain(T="i64"))
        metric = dp.l02inf_distance(dp.absolute_distance(T=float))
        mechanism: Callable[[int], Any] = partial(
            dp.m.make_gaussian_threshold, domain, metric, scale
        )
        # A person's rows may each have another label, or all have one.
        person = self._rows, float(self._rows), float(self._rows)
        bounds = self._rows, self._rows + 2 + int(20 * scale)
        if mechanism(bounds[1]).map(person)[1] > self._labels_delta:
            raise SumfitError(
                "Labels cannot be chosen privately at so small a delta, for so many rows to a "
                "person. Give them as a public list (classes=, --classes)."
            )
        # OpenDP gives the chance of passing a threshold, and keeps counts that merely reach it.
        threshold = 1 + dp.binary_search(
            lambda least: mechanism(least).map(person)[1] <= self._labels_delta, bounds
        )
        self.left -= mechanism(threshold).map(person)[0]
        self._labels_delta = 0.0
        passed = mechanism(threshold)({str(n): counts[label] for n, label in enumerate(labels)})
        places = sorted(map(int, passed))
        noisy = Noisy(np.array([passed[str(n)] for n in places], float), scale)
        return [labels[n] for n in places], noisy, threshold


@lru_cache(maxsize=16)
def _cost_allowed(epsilon: float, delta: float) -> float:
    def converted(scale: float) -> Any:
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(_gaussian(scale)), delta)

    return _gaussian(dp.binary_search_param(converted, 1.0, (epsilon, delta), T=float)).map(1.0)


@lru_cache(maxsize=16)
def _least_scale(sensitivity: float, cost: float) -> float:
    return dp.binary_search_param(_gaussian, sensitivity, cost, T=float)


def _gaussian(scale: float) -> Any:
    integers = dp.vector_domain(dp.atom_domain(T="i64"))
    return dp.m.make_gaussian(integers, dp.l2_distance(T=float), scale)
