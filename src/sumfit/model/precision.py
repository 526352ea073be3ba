"""The confidence from which answers keep a precision, with a guarantee from a labelled sample.

Of the sample's ``k`` surest answers, ``e`` were wrong. They show a precision ``p`` if so few errors
would have a chance of at most ``RISK`` were it any lower: ``binomial_cdf(e; k, 1 - p) <= RISK``.

The tests run in a fixed order, from surer answers to less sure ones, and stop at the first that
fails. So all together they err no more often than one does. That is fixed-sequence testing, as in
Learn then Test (Angelopoulos et al. 2021). They start where the confidences alone, with no regard
to which answers were wrong, say that a test is likeliest to pass.
"""

from math import ceil, log
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import bdtr

from sumfit.errors import expect, whole_number
from sumfit.limits import MAX_ROWS
from sumfit.linalg import Array

RISK = 0.1
"""The share of samples from which a promised precision may turn out not to hold."""
STEPS = 64
"""How many thresholds are kept, with about as many of the sample's rows between each two."""


class ErrorCounts(NamedTuple):
    """At each of some rising doubts, how many answers had no more, and how many of those erred.

    An answer's doubt is one less its confidence.
    """

    doubts: list[float]
    answers: list[int]
    errors: list[int]

    @classmethod
    def of(cls, confidence: Array, right: Array) -> Self:
        """Count a sample's answers, given the confidence of each and whether it was right."""
        doubts = np.sort(1 - confidence)
        steps = np.quantile(doubts, np.arange(1, STEPS + 1) / STEPS, method="higher")
        steps = np.unique([float(f"{1.001 * step:.4g}") for step in steps])  # short, rounded up
        both = doubts, np.sort(1 - confidence[~right])
        return cls(steps.tolist(), *(each.searchsorted(steps, "right").tolist() for each in both))

    @property
    def size(self) -> int:
        return self.answers[-1]

    def most_doubt(self, precision: float) -> float:
        """Return the doubt up to which answers keep this precision, or -1 if that is not shown."""
        answers, allowed = np.array(self.answers), 1 - precision
        expected = np.cumsum(np.diff(answers, prepend=0) * self.doubts)
        start = int(np.argmax((allowed * answers - expected) / np.sqrt(answers)))
        passes = bdtr(self.errors, answers, allowed)[start:] <= RISK
        passed = int(np.logical_and.accumulate(passes).sum())
        return self.doubts[start + passed - 1] if passed else -1.0

    def share_answered(self, precision: float) -> float:
        """Return the share of the sample that is answered at this precision."""
        passed = np.searchsorted(self.doubts, self.most_doubt(precision), "right")
        return [0, *self.answers][passed] / self.size

    def rows_needed(self, precision: float) -> int | None:
        """Return about how large a sample like this would show the precision, if any would."""
        for size in np.geomspace(self.size, 100 * self.size, 30)[1:]:
            size = int(float(f"{max(size, fewest_rows(precision)):.2g}"))
            answers, errors = np.ceil(np.multiply(self[1:], size / self.size)).astype(int).tolist()
            if self._replace(answers=answers, errors=errors).most_doubt(precision) >= 0:
                return size
        return None

    @classmethod
    def from_record(cls, saved: Any) -> Self:
        doubts, answers, errors = saved
        expect(len(doubts) == len(answers) > 0 and doubts == sorted(doubts), "rising doubts")
        expect(all(type(doubt) is float for doubt in doubts), "doubts")
        for count, wrong in zip(answers, errors, strict=True):
            whole_number("number of errors", wrong, 0, whole_number("answers", count, 1, MAX_ROWS))
        return cls(doubts, answers, errors)


def fewest_rows(precision: float) -> int:
    """Return the size of the smallest sample that can show a precision, if it has no error."""
    return ceil(log(RISK) / log(precision))
