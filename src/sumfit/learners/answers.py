"""What a model says about inputs."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from sumfit.backbones.encoder import Encoder
from sumfit.core.arrays import Array, softmax
from sumfit.core.classes import Label
from sumfit.core.confidence import sharpened
from sumfit.core.summary import Readout
from sumfit.errors import SumfitError, quoted
from sumfit.learners.annex import Annex
from sumfit.learners.embedding import embed
from sumfit.learners.examples import Examples
from sumfit.learners.model import Model, label_array
from sumfit.learners.settings import whole_number

PIECE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Predictor:
    """All of a model that predicting needs, which leaves out the sums."""

    readout: Readout
    classes: Array
    live: Array
    log_prior: Array | float
    multilabel: bool
    annex: Annex
    encoder: Encoder | None
    device: str | None
    dim: int

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(
            model.readout(),
            label_array(model.classes),
            model.live(),
            log_prior(model),
            model.multilabel,
            replace(model.annex, corrections=(), keys=()),
            model.encoder,
            model.device,
            model.dim,
        )

    @property
    def reads(self) -> str | None:
        return self.encoder.kind if self.encoder else None

    def lean(self) -> Self:
        return replace(self, readout=self.readout.lean())

    def answers(self, examples: Examples) -> "Answers":
        how = self.encoder, self.device, self.annex.columns.get("features"), self.dim
        parts = [
            self.readout.read(embed(piece, *how), self.live)
            for piece in examples.pieces(PIECE_ROWS)
        ]
        evidence = np.concatenate([np.zeros((0, len(self.live))), *(part.logits for part in parts)])
        familiarity = np.concatenate([[], *(part.familiarity for part in parts)])
        if not np.isfinite(familiarity).all():
            place = examples.place(int(np.isfinite(familiarity).argmin()))
            raise SumfitError(f"The numbers at {place} are too large to score. Correct them.")
        logits = sharpened(evidence, self.annex.sharpening) if self.annex.sharpening else evidence
        return Answers(self, evidence, logits + self.log_prior, familiarity)


@dataclass(frozen=True, eq=False)
class Answers:
    predictor: Predictor
    evidence: Array
    """The readout's logits, before any calibration or prior."""

    logits: Array
    familiarity: Array
    """Higher for inputs that are more like those learned."""

    @staticmethod
    def of(model: Model, examples: Examples) -> "Answers":
        return Predictor.of(model).answers(examples)

    @property
    def classes(self) -> Array:
        return self.predictor.classes

    def best(self) -> Array:
        """Each input's label or, in a multi-label model, its list of labels."""
        if not self.predictor.multilabel:
            return self.classes[self.logits.argmax(axis=1)]
        return np.fromiter(self._ranked(self.logits > 0), object, len(self.evidence))

    def probabilities(self) -> Array:
        if self.predictor.multilabel:
            return np.exp(-np.logaddexp(0, -self.logits))
        return softmax(self.logits)

    def top(self, k: int) -> list[list[tuple[Label, float]]]:
        """Each input's ``k`` likeliest labels with their probabilities, best first."""
        k = whole_number("number of top labels", k, 1, 2**31)
        order = np.argsort(-self.logits, axis=1, kind="stable")[:, :k]
        chances = np.take_along_axis(self.probabilities(), order, axis=1)
        rows = zip(self.classes[order].tolist(), chances.tolist(), strict=True)
        return [list(zip(labels, row, strict=True)) for labels, row in rows]

    def sets(self, coverage: float) -> list[list[Label]]:
        """Split conformal prediction sets, which always hold the likeliest label too."""
        if self.predictor.multilabel:
            raise SumfitError("A multi-label model has no prediction sets. Use its probabilities.")
        truths = self.predictor.annex.truths
        if truths is None:
            raise SumfitError(
                "Prediction sets need a labelled sample. Give one to calibrate first."
            )
        chances = self.probabilities()
        least = np.minimum(truths.below(1 - share("coverage", coverage)), chances.max(axis=1))
        return self._ranked(chances >= least[:, None])

    def abstains(self, lose: float) -> Array:
        """Which inputs are less familiar than all but this share of in-scope input."""
        known = self.predictor.annex.familiarities
        if known is None:
            raise SumfitError(
                "Abstaining needs a sample of in-scope inputs, which may be unlabelled. Give one "
                "to calibrate first."
            )
        threshold = known.below(share("share to lose", lose))
        if threshold == -np.inf:
            raise SumfitError(
                f"A calibration sample of {known.size:,} inputs cannot resolve {lose:g}."
                f" Calibrate on {1 / lose:,.0f} or more, or accept a larger share."
            )
        return self.familiarity < threshold

    def margins(self) -> Array:
        """How far each answer is from changing. Labelling the smallest teaches the most."""
        if self.predictor.multilabel:
            return np.abs(2 * self.probabilities() - 1).min(axis=1)
        chances = np.sort(np.pad(self.probabilities(), [(0, 0), (1, 0)]), axis=1)
        return chances[:, -1] - chances[:, -2]

    def records(
        self, top: int, abstain: float | None, coverage: float | None
    ) -> list[dict[str, Any]]:
        """Plain values for JSON. An input that is abstained on has no label."""
        skipped = np.zeros(len(self.evidence), bool) if abstain is None else self.abstains(abstain)
        sets = None if coverage is None else self.sets(coverage)
        records = []
        for row, (best, ranked) in enumerate(zip(self.best().tolist(), self.top(top), strict=True)):
            answer = None if skipped[row] else best
            record = (
                {"labels": answer}
                if self.predictor.multilabel
                else {"label": answer, "confidence": ranked[0][1]}
            )
            record["top"] = [{"label": label, "confidence": chance} for label, chance in ranked]
            record["out_of_scope"] = -float(self.familiarity[row])
            records.append(record if sets is None else record | {"set": sets[row]})
        return records

    def _ranked(self, chosen: Array) -> list[list[Label]]:
        classes, orders = self.classes, np.argsort(-self.logits, axis=1, kind="stable")
        return [
            classes[order[own[order]]].tolist() for order, own in zip(orders, chosen, strict=True)
        ]


def log_prior(model: Model) -> Array | float:
    """A class that a given prior does not list gets its mean weight."""
    prior = model.annex.prior
    if prior is None:
        return 0.0
    if isinstance(prior, str):
        weights = model.learned.tally.counts[model.live()].astype(float)
    else:
        given = dict(prior)
        usual = sum(given.values()) / len(given)
        weights = np.array([given.get(label, usual) for label in model.classes])
    return np.log(weights / weights.mean())


def share(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise SumfitError(f"The {name} is {quoted(value)}. Give a number between 0 and 1.")
    return float(value)
