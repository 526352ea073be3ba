"""What a summary is solved into: scores for new rows, and how sure of them to be."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix
from sumfit.core.graph import Value


class Scores(NamedTuple):
    logits: Array
    familiarity: Array
    """For each row, higher the more it is like the rows of some class."""


CLEAR_LEAD = 6.0
"""The lead in logits at which an answer counts as mostly clear."""


def sharpened(logits: Array, powers: Sequence[float] | Array) -> Array:
    """Rescale each row, by ``exp`` of a power between that for a tie and that for a wide lead."""
    best = np.partition(logits, -min(2, logits.shape[1]), axis=1)[:, -2:]
    clear = np.tanh((best[:, -1] - best[:, 0]) / CLEAR_LEAD)
    return logits * np.exp(powers[0] + (powers[1] - powers[0]) * clear)[:, None]


class Estimate(NamedTuple):
    """The accuracy to expect on new rows like those learned, or else why that cannot be told."""

    accuracy: float | None
    why_not: str | None = None
    like_chance: bool = False
    """Whether the inputs seem to say nothing of the labels."""


class Readout(ABC):
    """A solved summary. ``live`` is always the positions of the labels that may be predicted."""

    sharpening: Sequence[float] | None = None
    """Powers for ``sharpened`` that its logits need, until a calibration gives better ones."""

    @abstractmethod
    def read(self, x: Matrix, live: Array) -> Scores:
        """Score embeddings."""

    @abstractmethod
    def export(self, x: Value, live: Array) -> Value:
        """The logits that ``read`` gives, as nodes of an ONNX graph."""

    def thresholds(self, live: Array) -> Array:
        """Where a row may have several labels, the logit above which each is given."""
        return np.zeros(len(live))

    def estimate(self, log_prior: Array) -> Estimate:
        """Only for a form that ``tests_itself``."""
        raise NotImplementedError

    def without_cache(self) -> Self:
        """Drop what is kept only to speed up the next solve."""
        return self

    @property
    def lead(self) -> float:
        """By how many logits a typical learned row's class leads. Only for one of embeddings."""
        raise NotImplementedError

    def softened(self, lead: float, share: float) -> "Readout":
        """Brought a ``share`` of the way down to this ``lead``, if its own is larger."""
        return Softened(self, (lead / max(self.lead, lead)) ** share)


@dataclass(frozen=True, eq=False)
class Softened(Readout):
    """Another readout, with its logits times a factor."""

    inner: Readout
    factor: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "sharpening", self.inner.sharpening)

    def read(self, x: Matrix, live: Array) -> Scores:
        logits, familiarity = self.inner.read(x, live)
        return Scores(logits * self.factor, familiarity)

    def export(self, x: Value, live: Array) -> Value:
        return self.inner.export(x, live) * self.factor

    def thresholds(self, live: Array) -> Array:
        return self.inner.thresholds(live) * self.factor

    def without_cache(self) -> Self:
        return type(self)(self.inner.without_cache(), self.factor)
