"""What metadata holds: a calibration and its errors, a task's scorecard, and a release's cost."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, fsum, log
from numbers import Real
from secrets import token_hex
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import bdtr

from sumfit.errors import SumfitError, expect, quoted, whole_number
from sumfit.limits import MAX_CLASSES, MAX_ROWS
from sumfit.linalg import Array
from sumfit.storage.migrations import FORMER_SOLVERS
from sumfit.sums.base import Label

RISK = 0.1
"""The share of samples from which a promised precision may turn out not to hold."""
THRESHOLDS = 64
"""How many thresholds are kept, with about as many of the sample's rows between each two."""

# How far a model may move from the one that was calibrated. `benchmarks/trust.py` measures these.
MOST_CLASS_CHANGE = 0.2
"""The share of its classes that may come or go."""
ROW_RANGE = (0.75, 4.0)
"""Its rows, as a multiple of those that it had."""
KEPT_QUANTILES = 96
STEPS = 32
"""Familiarity is counted in this many steps to a unit, and past 1 in steps that grow with it."""
UNFAMILIAR = 0.05
"""A row is unfamiliar if it is less familiar than all but this share of earlier tasks' rows."""
LEAST_EARLIER_ROWS = 40
EPSILONS, DELTAS, MOST_ROWS_PER_PERSON = (0.01, 1000.0), (1e-12, 0.01), 10_000


class ErrorCounts(NamedTuple):
    """At each of some rising doubts, how many answers had no more, and how many of those erred.

    An answer's doubt is one less its confidence.

    Of the sample's ``k`` surest answers, ``e`` were wrong. They show a precision ``p`` if so few
    errors would have a chance of at most ``RISK`` were it any lower:
    ``binomial_cdf(e; k, 1 - p) <= RISK``.

    The tests run in a fixed order, from surer answers to less sure ones, and stop at the first that
    fails. So all together they err no more often than one does. That is fixed-sequence testing, as
    in Learn then Test (Angelopoulos et al. 2021). They start where the confidences alone, with no
    regard to which answers were wrong, say that a test is likeliest to pass.
    """

    doubts: list[float]
    answers: list[int]
    errors: list[int]

    @classmethod
    def of(cls, confidence: Array, right: Array) -> Self:
        """Count a sample's answers, given the confidence of each and whether it was right."""
        doubts = np.sort(1 - confidence)
        steps = np.quantile(doubts, np.arange(1, THRESHOLDS + 1) / THRESHOLDS, method="higher")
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


class Quantiles(NamedTuple):
    """Some of a sample's order statistics: the value at each rank, counting from 1."""

    size: int
    ranks: list[int]
    values: list[float]

    @classmethod
    def of(cls, sample: Array) -> Self:
        """Keep some of a sample's order statistics, the more densely among its lowest."""
        ranks = np.unique(np.geomspace(1, len(sample), KEPT_QUANTILES).astype(int))
        values = np.sort(sample)[ranks - 1]
        # Short in JSON, and rounded down so that no promise is broken by it.
        short = [float(f"{value - 1e-4 * abs(value):.5g}") for value in values]
        return cls(len(sample), ranks.tolist(), short)

    def below(self, share: float) -> float:
        """Return a value that at most this share of fresh draws fall below, on average."""
        usable = np.searchsorted(self.ranks, share * (self.size + 1) + 1e-9, side="right")
        return self.values[usable - 1] if usable else -np.inf

    @classmethod
    def from_record(cls, saved: Any) -> Self:
        size, ranks, values = saved
        ranks = [whole_number("rank", n, 1, whole_number("size", size, 1, MAX_ROWS)) for n in ranks]
        expect(len(ranks) == len(values) > 0 and ranks == sorted(ranks), "quantiles")
        expect(all(type(value) is float for value in values), "quantiles")
        return cls(size, ranks, values)


@dataclass(frozen=True)
class Calibration:
    """What a sample of in-scope rows showed, and what the model was like at the time."""

    rows: int
    class_count: int
    classes: tuple[Label, ...]
    """The model's classes now."""
    newer: frozenset[Label]
    """The classes that came after the calibration."""
    familiarities: Quantiles
    sharpening: list[float] | None = None
    """The logarithm of the factor on the logits, for a close call and for a clear one."""
    truths: Quantiles | None = None
    """The quantiles of the probability that was given to the true label."""
    errors: ErrorCounts | None = None
    typicality: list[float] | None = None
    """The mean and the deviation of the sample's typicality, which the sums take for 0 and 1."""
    former_solver: str | None = None
    """If it was made on a former readout, the name of that in ``FORMER_SOLVERS``."""

    def after_change(self, classes: Sequence[Label], rows: int) -> Self | None:
        """Return it for a model that now has these classes and rows, or None if it has lapsed."""
        newer = frozenset(classes) - (set(self.classes) - self.newer)
        gone = self.class_count - (len(classes) - len(newer))
        if len(newer) + gone > MOST_CLASS_CHANGE * max(len(classes), self.class_count):
            return None
        fewest, most = (share * self.rows for share in ROW_RANGE)
        if not fewest <= rows <= most:
            return None
        return replace(self, classes=tuple(classes), newer=newer)

    @property
    def newer_positions(self) -> list[int]:
        """The positions among the classes of those that came after the calibration."""
        return [n for n, label in enumerate(self.classes) if label in self.newer]

    def record(self) -> dict[str, Any]:
        """Return its part of a file's JSON."""
        names = "familiarities", "sharpening", "truths", "errors", "typicality"
        saved = {name: getattr(self, name) for name in names}
        saved["calibrated"] = [self.rows, self.class_count, self.newer_positions]
        return saved | {name: name == self.former_solver for name in FORMER_SOLVERS}

    @classmethod
    def from_record(cls, saved: Mapping[str, Any], classes: Sequence[Label]) -> Self:
        """Rebuild it from a file's JSON, for a model with these classes."""
        (rows, count, newer), powers = saved["calibrated"], saved.get("sharpening")
        expect(powers is None or [abs(p) < 50 for p in powers] == [True] * 2, "two powers")
        usual = saved.get("typicality")
        expect(usual is None or (np.isfinite(usual).sum() == 2 and usual[1] >= 1), "a scale")
        return cls(
            whole_number("number of rows", rows, 0, MAX_ROWS),
            whole_number("number of classes", count, 0, MAX_CLASSES),
            tuple(classes),
            frozenset(classes[whole_number("class", n, 0, MAX_CLASSES)] for n in newer),
            Quantiles.from_record(saved["familiarities"]),
            powers,
            Quantiles.from_record(saved["truths"]) if "truths" in saved else None,
            ErrorCounts.from_record(saved["errors"]) if "errors" in saved else None,
            usual,
            next((name for name in FORMER_SOLVERS if name in saved), None),
        )


@dataclass(frozen=True)
class Scorecard:
    """How the rows of one task were answered before they were learned, as counts alone."""

    right: int = 0
    confidence: int = 0
    """The sum of the answers' probabilities, in thousandths."""
    new: int = 0
    """The rows with a label that the model did not have yet."""
    familiarity: Mapping[int, int] = field(default_factory=dict)
    """The rows at each step."""

    @classmethod
    def of(cls, right: Array, confidence: Array, new: Array, familiarity: Array) -> Self:
        """Build it from these four facts about each of the rows tested."""
        steps = Counter(np.floor(np.arcsinh(familiarity) * STEPS).astype(int).tolist())
        return cls(int(right.sum()), round(1000 * float(confidence.sum())), int(new.sum()), steps)

    @property
    def rows(self) -> int:
        return sum(self.familiarity.values())

    def plus(self, other: Self) -> Self:
        return type(self)(
            self.right + other.right,
            self.confidence + other.confidence,
            self.new + other.new,
            Counter(self.familiarity) + Counter(other.familiarity),
        )

    def minus(self, other: Self) -> Self:
        """Take out the rows of another scorecard, if this one can have them all."""
        mine, theirs = Counter(self.familiarity), Counter(other.familiarity)
        counts = self.right - other.right, self.confidence - other.confidence, self.new - other.new
        left = type(self)(*counts, mine - theirs)
        most = max(left.right, left.confidence / 1000, left.new)
        return left if theirs <= mine and min(counts) >= 0 and most <= left.rows else self

    def unfamiliar_share(self, earlier: Sequence[Self]) -> float | None:
        """Return the share of its rows that earlier tasks make unfamiliar, or None if too few.

        While nothing changes, that is about ``UNFAMILIAR``.
        """
        usual = sum((Counter(card.familiarity) for card in earlier), Counter[int]())
        if usual.total() < LEAST_EARLIER_ROWS:
            return None
        left, below = UNFAMILIAR * usual.total(), 0.0
        for step in sorted(usual.keys() | self.familiarity.keys()):
            if usual[step] >= left:  # the line runs through this step
                return (below + self.familiarity.get(step, 0) * left / usual[step]) / self.rows
            left, below = left - usual[step], below + self.familiarity.get(step, 0)
        return None

    def record(self) -> list[Any]:
        return [self.right, self.confidence, self.new, sorted(self.familiarity.items())]

    @classmethod
    def from_record(cls, right: Any, confidence: Any, new: Any, steps: Any) -> Self:
        counts = {
            whole_number("step", step, -(2**16), 2**16): whole_number("rows", rows, 1, MAX_ROWS)
            for step, rows in steps
        }
        rows = sum(counts.values())
        expect(rows, "tested rows")
        right, new = (whole_number("rows", count, 0, rows) for count in (right, new))
        return cls(right, whole_number("confidence", confidence, 0, 1000 * rows), new, counts)


class Spend(NamedTuple):
    """One release's guarantee. Its source records it, and so does the release."""

    name: str
    """Random, so that one release is never counted twice."""
    epsilon: float
    delta: float
    rows_per_person: int

    @classmethod
    def of(cls, epsilon: Any, delta: Any, rows_per_person: Any) -> Self:
        """Check what a user gave."""
        for what, value, (least, most) in ("epsilon", epsilon, EPSILONS), ("delta", delta, DELTAS):
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not (is_number and least <= float(value) <= most):
                raise SumfitError(
                    f"The {what} is {quoted(value)}. Give a number from {least:g} to {most:g}."
                )
        rows = whole_number("number of rows per person", rows_per_person, 1, MOST_ROWS_PER_PERSON)
        return cls(token_hex(6), float(epsilon), float(delta), rows)

    @classmethod
    def from_record(cls, record: Any) -> Self:
        name, *figures = record
        expect(re.fullmatch("[0-9a-f]{12}", name), "the name of a release")
        return cls.of(*figures)._replace(name=name)


def total_privacy(spends: Sequence[Spend]) -> dict[str, Any] | None:
    """Return the guarantee for someone in all these releases, and each one's, or else None."""
    if not spends:
        return None
    return {
        "epsilon": fsum(spend.epsilon for spend in spends),
        "delta": fsum(spend.delta for spend in spends),
        "rows_per_person": min(spend.rows_per_person for spend in spends),
        "releases": [spend._asdict() for spend in spends],
    }
