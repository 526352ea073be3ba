"""How far a class's own rows lie from it, and so how typical a new input is. It needs no sample.

A class has ``n`` rows of about one length ``L``, with the mean ``m`` and the scatter ``S``. The
mean cosine between two of its rows, and that between a new row and ``m``, are

    r = 1 - trace(S) / ((n - 1) L^2),        usual = r / sqrt(r + (1 - r) / n).

The variance of the second is that of the rows along ``m``. An input's *typicality* for a class
is its cosine's standard score, so about 5% of its rows are under -1.64.

A model trusts its answer in full down to one typicality, and hardly at all below another. Its
probabilities are ``trust p + (1 - trust) / classes``, which keeps the labels in their order.
"""

from typing import NamedTuple, Self

import numpy as np

from sumfit.linalg import Array, inner, unit_rows

# All chosen on held-out training rows, with other data sets' rows as the strangers.
TRUSTED, DISTRUSTED = -2.0, -4.0
LEAST_TRUST = 0.02
POOLED_ROWS = 5
"""A class's ``r`` is drawn towards that of all classes, as if by this many rows."""
GUESSED_RATIO, GUESSED_COSINE = 2, 0.6
"""With no two rows in a class, ``r`` is this many times the cosine between classes, up to a cap."""
GUESSED_SPREAD, GUESS_ROWS = 0.45, 10
"""Where the scatter is not known, a cosine ``c`` deviates by this times ``c (1 - c)``, and at
least as it would by even noise. That guess also counts as this many rows among all classes' rows,
and their variance does among one class's."""
UNSEEN_VARIANCE = 1.5
"""With no scatter by class at all, the guessed variance is this many times larger."""
LEAST_SPREAD = 0.002
"""Rounding a row's features moves its cosine by about this."""


class Scope(NamedTuple):
    """The cosines that the classes' own rows have to their means."""

    unit_means: Array
    usual: Array
    spreads: Array

    @classmethod
    def of(cls, means: Array, rows: Array, traces: Array, along: Array, unknown: Array) -> Self:
        """Work it out from each class's mean, its distinct rows and the trace of their scatter.

        ``along`` is the known part of that scatter along the mean. ``unknown`` is the factor on the
        guessed variance: the share of the trace that is not known.
        """
        squares = np.einsum("ij,ij->i", means, means, dtype=float).clip(1e-300)
        unit_means, lengths = means / np.sqrt(squares)[:, None], squares + traces / rows
        total, count = unit_means.sum(axis=0), len(rows)
        between = (np.square(total).sum() - count) / max(count * (count - 1), 1)
        guess = np.clip(GUESSED_RATIO * between, 0, GUESSED_COSINE)
        pooled = ((traces / lengths).sum() + 1 - guess) / ((rows - 1).sum() + 1)
        apart = ((traces / lengths + POOLED_ROWS * pooled) / (rows - 1 + POOLED_ROWS)).clip(0, 1)
        usual = (1 - apart) / np.sqrt(1 - apart + apart / rows)

        # Two rows are always equally near their mean, so only those after them tell of the spread.
        freedom, of_even_noise = (rows - 2).clip(0), (1 - usual**2) / means.shape[1] ** 0.5
        guessed = np.maximum(GUESSED_SPREAD * usual * (1 - usual), of_even_noise) ** 2
        variances = along / lengths * rows / freedom.clip(1) + freedom * unknown * guessed
        overall = variances.sum() + GUESS_ROWS * np.average(guessed, weights=rows)
        overall /= freedom.sum() + GUESS_ROWS
        spreads = np.sqrt((variances + GUESS_ROWS * overall) / (freedom + GUESS_ROWS))
        return cls(unit_means, usual, spreads.clip(LEAST_SPREAD))

    @classmethod
    def of_means(cls, means: Array, rows: Array, squared_length: float, copies: float = 1) -> Self:
        """Work it out with no scatter by class, from the rows' mean squared length.

        Each distinct row has this many ``copies``, which may hide that much of its class's spread.
        """
        rows = 1 + (rows - 1) / copies
        traces = copies * rows * (squared_length - np.einsum("ij,ij->i", means, means)).clip(0)
        unknown = np.full(len(rows), UNSEEN_VARIANCE)
        return cls.of(means, rows, traces * (rows > 1), np.zeros(len(rows)), unknown)

    def cosines(self, features: Array, live: Array) -> Array:
        """Return each row's cosine to each live class's mean, in the first of its features."""
        return inner(unit_rows(features[:, : self.unit_means.shape[1]]), self.unit_means)[:, live]

    def typicality(self, cosines: Array, live: Array) -> Array:
        """Return the standard scores of those cosines."""
        return (cosines - self.usual[live]) / self.spreads[live]


def trust(typicality: Array) -> Array:
    """Return the share of their probabilities that inputs of this typicality keep."""
    return ((typicality - DISTRUSTED) / (TRUSTED - DISTRUSTED)).clip(LEAST_TRUST, 1)
