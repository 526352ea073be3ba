"""What sums are solved into: a readout, which scores new rows. Also the priors added to its logits.

A model's probabilities are ``softmax(sharpened(logits) + log prior)``, or with several labels to a
row the sigmoid of each logit. Logits have the shape (rows, live classes). They even out for an
input that lies outside every class's ``Scope``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import log
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from sumfit.linalg import Array, Matrix, inner, unit_rows
from sumfit.sums.base import Label

# For ``Scope``, chosen on held-out training rows with other data sets' rows as the strangers.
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
    """The cosines that the classes' own rows have to their means.

    A class has ``n`` rows of about one length ``L``, with the mean ``m`` and the scatter ``S``. The
    mean cosine between two of its rows, and that between a new row and ``m``, are

        r = 1 - trace(S) / ((n - 1) L^2),        usual = r / sqrt(r + (1 - r) / n).

    The variance of the second is that of the rows along ``m``. An input's *typicality* for a class
    is its cosine's standard score, so about 5% of its rows are under -1.64.

    A model trusts its answer in full down to one typicality, and hardly at all below another. Its
    probabilities are ``trust p + (1 - trust) / classes``, which keeps the labels in their order.
    """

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
    """Return how far the answers to inputs of this typicality are trusted, up to 1."""
    return ((typicality - DISTRUSTED) / (TRUSTED - DISTRUSTED)).clip(LEAST_TRUST, 1)


FeatureMap: TypeAlias = Callable[[Matrix], Array]
"""A function from embedded rows to the features that a readout works on."""
NO_ESTIMATE = "it needs exact or compact memory, embeddings and one label a row"
LEAST_TESTED = 20
"""Fewer rows than this say nothing of accuracy."""
CHANCE_NATS = 5.0
"""Labels that explain less than this, over all the rows tested, look like chance."""
MOST_STEPS, SETTLED_POWER = 30, 0.005
"""``fit_sharpening`` stops after this many steps, or at one that is shorter than this."""
# The rest were chosen on held-out training rows.
UNEVEN_PENALTY = 4
"""The cost of the squared difference between the two powers of a sharpening."""
CLEAR_LEAD = 6.0
"""The lead in logits at which an answer counts as mostly clear."""
GUESSED_LEAD = 2.5
"""With no rows to test, a clear case is taken to lead by this times ``log(classes + 1)``."""
SETTLED_ROWS = 500
"""A class with this many rows is not new, so its size is taken at face value."""
TEMPERED_ROWS, TEMPERED_POWER = 50, 0.7
"""A class weighs in proportion to its rows up to this many, and then by this power of them."""


class Scores(NamedTuple):
    logits: Array
    familiarity: Array
    """For each row, higher the more it is like the rows of some class."""
    typicality: Array | None = None
    """As in ``Scope``, by row and class, or in one column for all. None if the sums cannot tell."""


class Estimate(NamedTuple):
    """The accuracy to expect on new rows like those learned, or else why that cannot be told."""

    accuracy: float | None
    why_not: str | None = None
    like_chance: bool = False
    """Whether the inputs seem to say nothing of the labels."""


class Readout(ABC):
    """Solved sums. ``live`` is always the positions of the labels that may be predicted."""

    sharpening: Sequence[float] | None = None
    """Powers for ``sharpened`` that its logits need, until a calibration gives better ones."""
    prior_share: float = 1.0
    """The factor on the prior's logits, for as long as ``sharpening`` applies."""

    @abstractmethod
    def read(self, x: Matrix, live: Array) -> Scores:
        """Score embedded rows."""

    def thresholds(self, live: Array) -> Array:
        """Return the logit above which each label is given, where a row may have several."""
        return np.zeros(len(live))

    def estimate(self, log_prior: Array) -> Estimate:
        """Estimate its accuracy under a prior that has an entry for every label, live or not."""
        return Estimate(None, NO_ESTIMATE)

    def usual_lead(self) -> float | None:
        """Return the mean of ``leads`` on new rows like those learned, if it has tested that."""
        return None

    def lending_its_tuning(self) -> Self | None:
        """Return it so that, as the earlier readout of a solve, it spares that its tuning.

        Such a solve depends a little on history, so it serves only for a quick suggestion. A
        readout that has no tuning to lend returns None.
        """
        return None

    def without_cache(self) -> Self:
        """Return it without what is kept only to speed up the next solve."""
        return self

    @property
    def lead(self) -> float:
        """The logits by which a typical learned row's class leads, in a readout of embeddings."""
        raise NotImplementedError

    def softened(self, lead: float, share: float) -> "Readout":
        """Return it scaled a ``share`` of the way down to this ``lead``, if its lead is larger."""
        return Softened(self, (lead / max(self.lead, lead)) ** share)


@dataclass(frozen=True, eq=False)
class Softened(Readout):
    """Another readout, with its logits multiplied by a factor."""

    inner: Readout
    factor: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "sharpening", self.inner.sharpening)

    def read(self, x: Matrix, live: Array) -> Scores:
        scores = self.inner.read(x, live)
        return scores._replace(logits=scores.logits * self.factor)

    def thresholds(self, live: Array) -> Array:
        return self.inner.thresholds(live) * self.factor

    def without_cache(self) -> Self:
        return type(self)(self.inner.without_cache(), self.factor)


@dataclass(frozen=True, eq=False)
class Linear(Readout):
    """The logits ``sharpness (weights h + bias)``, for a row's features ``h``."""

    features: FeatureMap
    weights: Array
    bias: Array | float
    sharpness: float = 1.0
    gap: float = 1.0
    """How much higher a class scores on its learned rows than on others."""
    scope: Scope | None = None

    @property
    def lead(self) -> float:
        return self.sharpness * self.gap

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.features(x).astype(np.float64, copy=False)
        scores = (inner(features, self.weights) + self.bias)[:, live]
        typicality = self.scope and self.scope.typicality(self.scope.cosines(features, live), live)
        return Scores(scores * self.sharpness, scores.max(axis=1), typicality)


def sharpened(logits: Array, powers: Sequence[float] | Array) -> Array:
    """Rescale each row, by ``exp`` of a power between that for a tie and that for a wide lead."""
    return logits * np.exp(powers[0] + (powers[1] - powers[0]) * _clearness(logits))[:, None]


def _clearness(logits: Array) -> Array:
    """Return how clearly each row's best logit leads, from 0 for a tie towards 1."""
    return np.tanh(leads(logits) / CLEAR_LEAD)


def leads(logits: Array) -> Array:
    """Return how far each row's best logit is above the next."""
    best = np.partition(logits, -min(2, logits.shape[1]), axis=1)[:, -2:]
    return best[:, -1] - best[:, 0]


def fit_sharpening(logits: Array, prior: Array, weight: float = 1) -> list[float]:
    """Return the powers for ``sharpened`` under which confidence best predicts being right.

    This is a logistic regression by Fisher scoring, in which each row has this ``weight``. The
    powers are held near zero, so that a small or easy sample cannot send them off. ``logits`` and
    ``prior`` have a column for each row, less the entry of that row's true class.
    """
    clear = _clearness(logits.T)
    mix, powers = np.array([1 - clear, clear]), np.zeros(2)
    penalty = 2 * np.eye(2) + 2 * UNEVEN_PENALTY * np.array([[1, -1], [-1, 1]])
    last, pace = np.zeros(2), 1.0
    for _ in range(MOST_STEPS):
        scaled = logits * np.exp(powers @ mix).astype(logits.dtype)
        totals = scaled + prior
        others, best = column_softmax(totals), (totals.argmax(axis=0), np.arange(len(clear)))
        sure, others[best] = others[best], 0
        right = np.exp(-100.0 * totals[best])  # not a step, which rounding could tip
        doubt = others.sum(axis=0) + 1e-30
        # The slope, in the power, of the log odds of the best label.
        slopes = scaled[best] - np.einsum("ij,ij->j", others, scaled) / doubt
        errors = weight * slopes * (sure - right)
        bends = weight * slopes**2 * sure * doubt + errors.clip(0)
        step = np.linalg.solve(mix * bends @ mix.T + penalty, mix @ errors + penalty @ powers)
        pace /= 2 if step @ last < 0 else 1  # or best labels that swap could make it swing
        last = pace * step.clip(-1, 1)
        powers -= last
        if np.abs(last).max() < SETTLED_POWER:
            break
    return powers.tolist()


def column_softmax(logits: Array) -> Array:
    """Return the softmax down each column. A floor keeps slow, denormal numbers out."""
    odds = np.exp(np.maximum(logits - logits.max(axis=0), -40))
    return odds / odds.sum(axis=0)


def guessed_lead(classes: int) -> float:
    """Return the logits by which a clear case is taken to lead, for want of rows to test."""
    return GUESSED_LEAD * log(classes + 1)


def centring_loss(classes: int) -> float:
    """Return the share of the gap between two classes that is left when scores are centred."""
    return max(1 - 1 / classes, 0.5)


def at_best(values: Array, scores: Array) -> Array:
    """Return each row's value for the class that scores highest for it."""
    return values[np.arange(len(values)), scores.argmax(axis=1)]


def rows_if_settled(counts: Array) -> Array:
    """Return each class's rows, taking one that is small enough to be new for a typical one."""
    typical = np.quantile(counts, 0.5, method="lower")  # of two classes, the smaller
    return np.maximum(counts, min(typical, SETTLED_ROWS))


def _tempered(counts: Array) -> Array:
    """Return weights by which large classes gain, and no class is starved for being new."""
    sizes = rows_if_settled(counts) / TEMPERED_ROWS
    return np.minimum(sizes, sizes**TEMPERED_POWER)


PRIORS: dict[str, Callable[[Array], Array]] = {
    "tempered": _tempered,
    "balanced": lambda counts: np.ones(len(counts)),
    "observed": lambda counts: counts,
}
"""By name, the classes' weights as a function of their rows."""


def log_prior(prior: str | Mapping[Label, float], classes: Sequence[Label], counts: Array) -> Array:
    """Return what a prior adds to each logit. A class that given weights lack gets their mean."""
    if isinstance(prior, str):
        weights = PRIORS[prior](counts)
    else:
        usual = sum(prior.values()) / len(prior)
        weights = np.array([prior.get(label, usual) for label in classes])
    return np.log(weights / weights.mean())
